# make bench-peers                    every row of workloads.tsv; redraws docs/peers.svg
# make bench-peers ROWS="hot miss"    only these rows; ROUNDS=N measures each N times
#
# Needs UCX's and Open MPI's headers: `tests/system/install.sh packages conda` installs them.

PEERS_DIR := $(abspath $(or $(CARGO_TARGET_DIR),target))/peers

.PHONY: bench-peers
bench-peers:
	$(MAKE) --no-print-directory install-lib PREFIX=$(PEERS_DIR)/prefix DESTDIR=
	$(CARGO) build --release --example peers-hot
	cp $(PEERS_DIR)/../release/examples/peers-hot $(PEERS_DIR)/rust
	benches/peers/build.sh $(PEERS_DIR) pincache ucx grdma bare floor
	@CHART=$(if $(ROWS),,docs/peers.svg) benches/peers/run.sh $(PEERS_DIR) $(ROWS)
