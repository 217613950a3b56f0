# shellcheck shell=sh
# Where install.sh puts the things that are not Debian packages. Sourced by the other scripts.
: "${PINCACHE_CACHE_DIR:=${XDG_CACHE_HOME:-$HOME/.cache}/pincache}"
: "${PINCACHE_CONDA_PREFIX:=$PINCACHE_CACHE_DIR/conda}"
: "${PINCACHE_GUEST_KERNEL:=$PINCACHE_CACHE_DIR/kernel}"
export PINCACHE_CONDA_PREFIX PINCACHE_GUEST_KERNEL
