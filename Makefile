# `make test` needs Rust, make and a C compiler. The other targets install what they need.

CARGO ?= cargo
CARGO_TARGET_DIR ?= target

.PHONY: all test test-rust test-loom test-capi test-mutants test-packaging generated lint bench

all:
	$(CARGO) build --release --workspace --exclude pincache-loom-tests

test: test-rust test-loom test-capi

test-rust:
	$(CARGO) test --workspace --exclude pincache-loom-tests --all-features
	tests/examples.sh

# The flag swaps the library's atomics and locks for loom's, so it needs a build of its own.
LOOM = RUSTFLAGS="--cfg pincache_loom" CARGO_TARGET_DIR=$(CARGO_TARGET_DIR)/loom $(CARGO)

test-loom:
	$(LOOM) test --package pincache-loom-tests --profile loom

test-mutants:
	loom_tests/mutants/run.sh

test-packaging:
	tests/packaging/run.sh

# The files that follow from the sources. Their tests fail while they are out of date.
generated:
	REWRITE_GENERATED=1 $(CARGO) test --package pincache-capi --test header
	REWRITE_GENERATED=1 $(CARGO) test --package pincache --test manual

lint:
	$(CARGO) fmt --all --check
	$(CARGO) clippy --workspace --all-targets --all-features -- -D warnings
	$(LOOM) clippy --package pincache-loom-tests --all-targets -- -D warnings
	RUSTDOCFLAGS="-D warnings" $(CARGO) doc --workspace --no-deps --all-features
	$(CC) -Wall -Wextra -Werror -fsyntax-only tests/packaging/blocked.c
	$(CC) $(capi_run_flags) -Werror -fsyntax-only $(capi_run_sources)
	loom_tests/mutants/run.sh --check
	git ls-files -z '*.sh' .ci/run | xargs -0 shellcheck --external-sources

# BENCH picks one of operations, scaling, transfers, grants, traces and allocators.
bench:
	$(CARGO) bench --package pincache --features key-table --bench "$(or $(BENCH),*)"

-include capi/capi.mk
-include tests/compat/compat.mk
-include tests/system/system.mk
-include tests/deep/deep.mk
-include benches/peers/peers.mk
