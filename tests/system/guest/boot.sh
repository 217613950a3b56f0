#!/bin/sh
# Runs a command as root in a throwaway QEMU guest that has a Soft-RoCE device, rxe0, and no network device.
# The guest is emulated, so this needs neither KVM nor root. It sees /usr and each shared directory
# read-only, at their usual paths. The output and the exit status are the command's.
#
# Usage: boot.sh [--share DIR]... COMMAND [ARGUMENT]...
set -eu
here=$(cd "$(dirname "$0")" && pwd)
# shellcheck source=tests/system/paths.sh
. "$here/../paths.sh"
: "${PINCACHE_GUEST_SECONDS:=1500}"

fail() {
    echo "boot.sh: $*" >&2
    exit 1
}

[ -e "$PINCACHE_GUEST_KERNEL/vmlinuz" ] || fail "no kernel in $PINCACHE_GUEST_KERNEL: run tests/system/install.sh"

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
root=$work/root
mkdir -p "$root/boot" "$root/etc"

echo /usr >"$root/boot/shares"
while [ "${1-}" = --share ]; do
    (cd "${2:?--share needs a directory}" && pwd) >>"$root/boot/shares"
    shift 2
done
[ $# -gt 0 ] || fail "usage: boot.sh [--share DIR]... COMMAND [ARGUMENT]..."
printf '%s\0' "$@" >"$root/boot/command"

cp "$here/init" "$root/init"
cp "$(command -v busybox)" "$root/boot/busybox"
cp -R "$PINCACHE_GUEST_KERNEL/modules" "$root/boot/"
cp -RP /etc/alternatives /etc/libibverbs.d /etc/ld.so.cache "$root/etc/"
chmod -R a+rX "$root"
(cd "$root" && find . | cpio --quiet --create --format newc --owner 0:0) >"$work/initramfs"

set --
index=0
while read -r directory; do
    set -- "$@" -virtfs "local,path=$directory,mount_tag=share$index,security_model=none,readonly=on,multidevs=remap"
    index=$((index + 1))
done <"$root/boot/shares"

# The three serial ports carry the kernel's log, the command's output and its exit status.
timeout --foreground "$PINCACHE_GUEST_SECONDS" qemu-system-x86_64 \
    -accel tcg -cpu max -smp 2 -m 2048 -nodefaults -nic none -display none -no-reboot \
    -kernel "$PINCACHE_GUEST_KERNEL/vmlinuz" -initrd "$work/initramfs" \
    -append "console=ttyS0 quiet panic=-1 mitigations=off no_timer_check cryptomgr.notests" \
    -serial "file:$work/console" -serial stdio -serial "file:$work/status" "$@" </dev/null | cat

status=$(tr -dc 0-9 <"$work/status")
if [ -z "$status" ]; then
    tail -n 60 "$work/console" >&2
    fail "the guest crashed, or did not finish in $PINCACHE_GUEST_SECONDS seconds"
fi
exit "$status"
