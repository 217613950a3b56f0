#!/bin/sh
# Runs a command as root in a throwaway QEMU guest with no network device. PINCACHE_GUEST picks one of
# guests.sh. The default one has a Soft-RoCE device, rxe0.
# The guest is emulated, so this needs neither KVM nor root. It sees /usr and each shared directory
# read-only, at their usual paths. The output and the exit status are the command's.
#
# Usage: [PINCACHE_GUEST=NAME] boot.sh [--share DIR]... COMMAND [ARGUMENT]...
set -eu
here=$(cd "$(dirname "$0")" && pwd)
# shellcheck source=tests/system/paths.sh
. "$here/../paths.sh"
# shellcheck source=tests/system/guest/guests.sh
. "$here/guests.sh"
: "${PINCACHE_GUEST_SECONDS:=1500}"

fail() {
    echo "boot.sh: $*" >&2
    exit 1
}

"$here/kernel.sh" >&2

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
cp "$userland/bin/busybox" "$root/boot/busybox"
cp -R "$guest_dir/modules" "$root/boot/"
for file in alternatives libibverbs.d ld.so.cache; do
    [ ! -e "$userland/etc/$file" ] || cp -RP "$userland/etc/$file" "$root/etc/"
done
chmod -R a+rX "$root"
(cd "$root" && find . | cpio --quiet --create --format newc --owner 0:0) >"$work/initramfs"

set --
index=0
while read -r directory; do
    [ "$directory" != /usr ] || directory=$userland/usr
    set -- "$@" -virtfs "local,path=$directory,mount_tag=share$index,security_model=none,readonly=on,multidevs=remap"
    index=$((index + 1))
done <"$root/boot/shares"

# The serial port carries the kernel's log, and two virtio ports the command's output and exit status.
# shellcheck disable=SC2086 # a list of words
timeout --foreground "$PINCACHE_GUEST_SECONDS" $machine \
    -accel tcg -smp 2 -m 2048 -nodefaults -nic none -display none -no-reboot \
    -kernel "$guest_dir/vmlinuz" -initrd "$work/initramfs" \
    -append "console=$console quiet panic=-1 mitigations=off no_timer_check cryptomgr.notests" \
    -serial "file:$work/console" -device virtio-serial-pci \
    -chardev stdio,id=output -device virtconsole,chardev=output \
    -chardev "file,id=status,path=$work/status" -device virtconsole,chardev=status "$@" </dev/null | cat

status=$(tr -dc 0-9 <"$work/status")
if [ -z "$status" ]; then
    tail -n 60 "$work/console" >&2
    fail "the guest crashed, or did not finish in $PINCACHE_GUEST_SECONDS seconds"
fi
exit "$status"
