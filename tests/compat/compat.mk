# Checks that what was released still works. tests/system/install.sh installs what they need.

compat_out := $(abspath $(CARGO_TARGET_DIR))/compat

.PHONY: test-compat test-compat-deep check-builds

test-compat:
	rm -rf "$(compat_out)/prefix"
	$(MAKE) --silent install install-openmpi DESTDIR= PREFIX="$(compat_out)/prefix"
	CC="$(CC)" tests/compat/run.sh "$(compat_out)/prefix" "$(compat_out)"
	CC="$(CC)" tests/compat/controls/installation.sh "$(compat_out)/prefix" "$(compat_out)"

test-compat-deep:
	mkdir -p "$(compat_out)"
	tests/compat/controls/source.sh "$(compat_out)"

check-builds:
	tests/compat/builds.sh
