# Checks that are too slow for every change. `make test-deep` takes up to an hour on 2 cores.

SOAK_SECONDS ?= 600
CHAOS_SEEDS ?= 20

DEEP_PARTS := test-compat-deep test-system-runtimes test-stacks test-asan test-tsan test-linux-5.10 test-aarch64 test-chaos test-soak
.PHONY: test-deep $(DEEP_PARTS)

test-deep: $(DEEP_PARTS)

test-asan:
	tests/deep/sanitize.sh address

test-tsan:
	tests/deep/sanitize.sh thread

# Real kernels in QEMU. SUITES and FILTER pick among the tests; see tests/system/guest/run.sh.
test-linux-5.10 test-aarch64:
	PINCACHE_GUEST=$(@:test-%=%) tests/system/guest/run.sh $(SUITES)

# `pincache run` on the other rungs, and under hpcc.
test-stacks:
	tests/system/install.sh packages conda
	tests/system/guest/run.sh more-stacks hpcc

test-chaos:
	for seed in $$(seq $(CHAOS_SEEDS)); do \
	    echo "PINTEST_SEED=$$seed"; \
	    PINTEST_SEED=$$seed cargo test --quiet --package pincache --test stress chaos:: || exit; \
	done

test-soak:
	PINTEST_SOAK_SECONDS=$(SOAK_SECONDS) cargo test --package pincache --test stress soak:: -- --nocapture

# The Open MPI component beside grdma, on Soft-RoCE.
.PHONY: test-component-guest
test-deep: test-component-guest
test-component-guest:
	tests/system/guest/component/run.sh
