# The C library and the Open MPI component. The root Makefile includes this file.

PREFIX ?= /usr/local
CARGO ?= cargo
MPICC ?= mpicc
OBJCOPY ?= objcopy

capi_target := $(abspath $(or $(CARGO_TARGET_DIR),target))
capi_cargo_out := $(capi_target)/release
capi_out := $(capi_target)/capi
capi_version := $(shell sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml | head -n 1)
# The same as in build.rs.
capi_soname := libpincache.so.0
# What Rust's standard library needs, where libc does not hold it all.
capi_static_libs := -lpthread -ldl -lm -lrt -lutil
capi_root = $(DESTDIR)$(abspath $(PREFIX))

.PHONY: install install-lib install-openmpi test-capi capi-build

# The layers of `pincache run`. Only a preloaded library may rely on initial-exec, which spares hits a call.
capi_run_sources := $(wildcard capi/run/*.c capi/run/verbs/*.c capi/run/libfabric/*.c)
capi_run_flags := -std=gnu11 -D_GNU_SOURCE -O2 -Wall -Wextra -Icapi/include

install: install-lib
	$(CC) $(capi_run_flags) -fPIC -shared -fvisibility=hidden -ftls-model=initial-exec $(capi_run_sources) \
	    "$(capi_cargo_out)/libpincache_capi.so" -o "$(capi_out)/libpincache-run.so" -pthread -ldl \
	    -Wl,--version-script=capi/run/exports.map -Wl,-z,now -Wl,-z,defs -Wl,-rpath,'$$ORIGIN/..'
	install -D -m 755 "$(capi_out)/libpincache-run.so" "$(capi_root)/lib/pincache/libpincache-run.so"
	$(CARGO) build --release --package pincache-cli --target-dir "$(capi_target)"
	install -D -m 755 "$(capi_cargo_out)/pincache" "$(capi_root)/bin/pincache"

install-lib: $(capi_out)/libpincache.a
	install -D -m 644 capi/include/pincache.h "$(capi_root)/include/pincache.h"
	install -D -m 644 "$<" "$(capi_root)/lib/libpincache.a"
	install -m 755 "$(capi_cargo_out)/libpincache_capi.so" "$(capi_root)/lib/libpincache.so.$(capi_version)"
	ln -sf libpincache.so.$(capi_version) "$(capi_root)/lib/$(capi_soname)"
	ln -sf $(capi_soname) "$(capi_root)/lib/libpincache.so"
	sed -e 's|@PREFIX@|$(abspath $(PREFIX))|' -e 's|@VERSION@|$(capi_version)|' \
	    -e 's|@STATIC_LIBS@|$(capi_static_libs)|' capi/pincache.pc.in >"$(capi_out)/pincache.pc"
	install -D -m 644 "$(capi_out)/pincache.pc" "$(capi_root)/lib/pkgconfig/pincache.pc"

# The component exports one symbol. It uses the shared library, which it looks for beside itself and then in
# PREFIX, and carries a copy for where there is none: see capi/openmpi/library.h. It is never unloaded,
# because Open MPI's hook may be inside it on another thread. It is built each time, since `mpicc`
# may be another Open MPI's than last time; only its libopen-pal is used, not its compiler.
install-openmpi: $(capi_out)/libpincache.a install-lib
	@command -v $(MPICC) >/dev/null || { echo "$(MPICC) is not on the path: install Open MPI" >&2; exit 1; }
	OMPI_CC="$${OMPI_CC:-$(CC)}" $(MPICC) -std=gnu11 -D_GNU_SOURCE -O2 -Wall -Wextra -fPIC -shared -fvisibility=hidden \
	    -DPINCACHE_BUILD_VERSION=$$(echo $(capi_version) | sed 's/[-+].*//; y/./,/') \
	    -DPINCACHE_SONAME='"$(capi_soname)"' $(OPENMPI_CFLAGS) \
	    -Icapi/include capi/openmpi/*.c "$<" -o "$(capi_out)/mca_rcache_pincache.so" \
	    -Wl,-rpath,'$$ORIGIN/..' -Wl,-rpath,"$(abspath $(PREFIX))/lib" \
	    -Wl,--exclude-libs,ALL -Wl,-z,nodelete -Wl,--as-needed -lopen-pal $(capi_static_libs)
	install -D -m 755 "$(capi_out)/mca_rcache_pincache.so" "$(capi_root)/lib/openmpi/mca_rcache_pincache.so"

capi-build:
	$(CARGO) build --release --package pincache-capi --target-dir "$(capi_target)"

$(capi_cargo_out)/libpincache_capi.a: capi-build ;

# Cargo's archive exports all of Rust's runtime, which would clash with any other Rust library in
# the program. Link it into one object, and keep only our symbols global.
$(capi_out)/libpincache.a: $(capi_cargo_out)/libpincache_capi.a
	mkdir -p "$(capi_out)"
	$(CC) -r -nostdlib -Wl,--gc-sections -Wl,--force-group-allocation -o "$(capi_out)/pincache.o" \
	    $$(grep -o 'pincache_[a-z_]*(' capi/include/pincache.h | sort -u | sed 's/^/-Wl,-u,/; s/($$//') "$<"
	$(OBJCOPY) --wildcard --keep-global-symbol='pincache_*' \
	    --remove-section=.llvmbc --remove-section=.llvmcmd "$(capi_out)/pincache.o"
	rm -f "$@"
	$(AR) rcs "$@" "$(capi_out)/pincache.o"

test-capi:
	$(CARGO) test --package pincache-capi --test header
	rm -rf "$(capi_out)/test"
	$(MAKE) --no-print-directory install-lib DESTDIR= PREFIX="$(capi_out)/test/prefix"
	CC="$(CC)" CXX="$(CXX)" capi/tests/run.sh "$(capi_out)/test/prefix" "$(capi_out)/test"
