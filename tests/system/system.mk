# Tests on real verbs and real MPI programs. tests/system/install.sh installs what they need.

.PHONY: test-system test-system-guest test-system-host

# One after the other even under -j: both build the Open MPI component, and both want every core.
test-system:
	$(MAKE) --no-print-directory test-system-guest
	$(MAKE) --no-print-directory test-system-host

# SUITES picks among: transfers memlock monitors mpi
test-system-guest:
	tests/system/guest/run.sh $(SUITES)

test-system-host:
	. tests/system/paths.sh && tests/system/host/run.sh
