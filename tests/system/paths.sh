# shellcheck shell=sh
# Where install.sh puts the things that are not Debian packages. Sourced by the other scripts.
: "${PINCACHE_CACHE_DIR:=${XDG_CACHE_HOME:-$HOME/.cache}/pincache}"
: "${PINCACHE_CONDA_PREFIX:=$PINCACHE_CACHE_DIR/conda}"
: "${PINCACHE_GUEST_KERNEL:=$PINCACHE_CACHE_DIR/kernel}"
# Each of these versions is in $PINCACHE_GLIBC_PREFIX-VERSION. The oldest is first.
: "${PINCACHE_GLIBC_PREFIX:=$PINCACHE_CACHE_DIR/glibc}"
# shellcheck disable=SC2034 # for the scripts that source this
glibc_versions="2.28 2.34 2.39"
export PINCACHE_CONDA_PREFIX PINCACHE_GUEST_KERNEL
