#!/bin/sh
# Installs what `make test-compat`, `test-system` and `bench-peers` need, on Debian for x86-64.
# Each step is skipped when its result is there. Only missing Debian packages need root or sudo.
#
# Usage: install.sh [packages] [kernel] [conda] [glibc] [runtimes]
# The default is all but `runtimes`, the large compilers that only `make test-system-runtimes` needs.
set -eu
here=$(cd "$(dirname "$0")" && pwd)
# shellcheck source=tests/system/paths.sh
. "$here/paths.sh"
# shellcheck source=tests/system/debian.sh
. "$here/debian.sh"

# MPICH is only its library: the other packages would compete with Open MPI's for mpicc and mpirun.
debian_packages="
    build-essential pkg-config shellcheck jq gdb valgrind
    qemu-system-x86 busybox-static cpio kmod iproute2
    libibverbs-dev ibverbs-providers perftest hpcc
    libopenmpi-dev openmpi-bin netpipe-openmpi libfabric-dev libucx-dev libmpich12
    libjemalloc2 libmimalloc-dev libtcmalloc-minimal4"
runtime_packages="clang libclang-rt-dev golang-go"
conda_packages="openmpi=5.0 mpi4py=4.1 ucx=1.22 libfabric=2.6 python=3.12"

conda_is_complete() {
    for package in $conda_packages; do
        set -- "$PINCACHE_CONDA_PREFIX/conda-meta/${package%=*}-${package#*=}".*.json
        [ -e "$1" ] || return 1
    done
}

# from_conda_forge PREFIX PACKAGE...
from_conda_forge() {
    prefix=$1
    shift
    tool=$(command -v micromamba || command -v mamba || command -v conda) || {
        echo "install.sh: $* come from conda-forge: put micromamba, mamba or conda on the PATH" >&2
        return 1
    }
    verb=create
    [ ! -d "$prefix/conda-meta" ] || verb=install
    "$tool" "$verb" --yes --quiet --prefix "$prefix" --override-channels --channel conda-forge "$@"
}

install_conda() {
    # shellcheck disable=SC2086 # a list of words
    conda_is_complete || from_conda_forge "$PINCACHE_CONDA_PREFIX" $conda_packages
}

# These sysroots have the glibc of AlmaLinux 8 and 9, and of Rocky Linux 10.
install_glibc() {
    for version in $glibc_versions; do
        root=$PINCACHE_GLIBC_PREFIX-$version
        if [ ! -e "$root/x86_64-conda-linux-gnu/sysroot/lib64/libc.so.6" ] || [ ! -e "$root/lib/libgcc_s.so.1" ]; then
            from_conda_forge "$root" "sysroot_linux-64=$version" libgcc
        fi
    done
}

[ $# -gt 0 ] || set -- packages kernel conda glibc
for step; do
    case $step in
    packages) install_packages "$debian_packages" ;;
    kernel) "$here/guest/kernel.sh" ;;
    conda) install_conda ;;
    glibc) install_glibc ;;
    runtimes) install_packages "$runtime_packages" ;;
    *)
        echo "usage: install.sh [packages] [kernel] [conda] [glibc] [runtimes]" >&2
        exit 2
        ;;
    esac
done
