# shellcheck shell=sh disable=SC2034 # for the scripts that source this
# Describes the guest that PINCACHE_GUEST names. Sourced after paths.sh.
#
#   debian, architecture  whose kernel it boots, in Debian's words
#   modules               what it loads beside the drivers of its shared directories
#   machine, console      QEMU's command and the kernel's console
#   host_packages         what it needs on this machine
#   userland              where its /usr is; empty for this machine's own
#   guest_packages        what is unpacked there
#   suites                what run.sh runs in it
: "${PINCACHE_GUEST:=linux-6.1}"
export PINCACHE_GUEST
guest_dir=$PINCACHE_GUEST_KERNEL-$PINCACHE_GUEST

architecture=amd64
modules=
machine="qemu-system-x86_64 -cpu max"
console=ttyS0
host_packages="qemu-system-x86 busybox-static"
userland=
guest_packages=
# What the monitor tests load.
libraries="libjemalloc2 libmimalloc2.0 libtcmalloc-minimal4 libucx0"

case $PINCACHE_GUEST in
linux-6.1)
    debian=bookworm
    modules="dummy crc32_generic ib_uverbs rdma_rxe rdma_ucm"
    host_packages="$host_packages $libraries iproute2 ibverbs-providers"
    suites="transfers verbs memlock monitors io_uring run-verbs libfabric ucx mpi perftest"
    ;;
linux-5.10)
    # Its io_uring is that of 5.15, which 5.10.162 took over whole, so it has buffer updates.
    debian=bullseye
    host_packages="$host_packages $libraries"
    suites="monitors copying io_uring"
    ;;
aarch64)
    # Linux 6.12 with 4 KiB pages. With 16 KiB, QEMU 7.2 goes on running code that has been patched.
    debian=trixie
    architecture=arm64
    # The architected algorithm of pointer authentication is very slow to emulate.
    machine="qemu-system-aarch64 -machine virt -cpu max,pauth-impdef=on"
    console=ttyAMA0
    host_packages="qemu-system-arm gcc-aarch64-linux-gnu libc6-dev-arm64-cross"
    userland=$guest_dir/root
    guest_packages="busybox-static coreutils dash findutils grep sed $libraries"
    suites="monitors io_uring portable"
    ;;
*)
    echo "PINCACHE_GUEST is linux-6.1, linux-5.10 or aarch64, not $PINCACHE_GUEST" >&2
    exit 2
    ;;
esac
