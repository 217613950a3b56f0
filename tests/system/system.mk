# Tests on real verbs and real MPI programs. tests/system/install.sh installs what they need.

.PHONY: test-system test-system-guest test-system-host test-system-libc test-system-tools test-system-runtimes test-system-run

# One after the other even under -j: they build the same library, and each wants every core.
test-system:
	$(MAKE) --no-print-directory test-system-libc
	$(MAKE) --no-print-directory test-system-tools
	$(MAKE) --no-print-directory test-system-run
	$(MAKE) --no-print-directory test-system-guest
	$(MAKE) --no-print-directory test-system-host

# SUITES picks among: transfers memlock monitors verbs run-verbs libfabric ucx mpi perftest
test-system-guest:
	tests/system/guest/run.sh $(SUITES)

test-system-host:
	. tests/system/paths.sh && tests/system/host/run.sh

# What `pincache run` does with no device. The guest has the real stacks.
test-system-run:
	rm -rf "$(capi_out)/run-test"
	$(MAKE) -s install DESTDIR= PREFIX="$(capi_out)/run-test/prefix"
	capi/run/tests/run.sh "$(capi_out)/run-test/prefix" "$(capi_out)/run-test"

# The hooks beside UCX, Open MPI, MPICH and libfabric, and on other versions of glibc.
test-system-libc:
	tests/system/install.sh packages conda glibc
	tests/system/libc/run.sh

# A user's program under sanitizers, valgrind and gdb.
test-system-tools:
	tests/system/install.sh packages
	tests/system/tools/run.sh

# MemorySanitizer and Go. Not part of test-system, since clang and Go are large.
test-system-runtimes:
	tests/system/install.sh packages runtimes
	tests/system/tools/runtimes.sh
