#!/bin/sh
# Fetches the kernel of a guest in guests.sh and installs what boots it, on Debian 12 for x86-64.
# It does nothing when all is there. Only missing Debian packages need root or sudo.
#
# Kernels come from the Debian mirror that apt uses. Once that has dropped an old release, set
# PINCACHE_DEBIAN_MIRROR to one that keeps it.
#
# Usage: [PINCACHE_GUEST=NAME] kernel.sh
set -eu
here=$(cd "$(dirname "$0")" && pwd)
# shellcheck source=tests/system/paths.sh
. "$here/../paths.sh"
# shellcheck source=tests/system/debian.sh
. "$here/../debian.sh"
# shellcheck source=tests/system/guest/guests.sh
. "$here/guests.sh"
PATH=$PATH:/usr/sbin:/sbin

fail() {
    echo "kernel.sh: $*" >&2
    exit 1
}

# The label tells the main archive from that of security updates. Apt knows it only after an update.
configured_mirror() {
    # shellcheck disable=SC2016 # apt's own syntax
    apt-get indextargets --format '$(REPO_URI)' 'Origin: Debian' 'Label: Debian' | head -n 1
}

# Points apt at suite $1 alone, on a system with nothing installed. This machine's lists stay as they
# are, and its proxies still apply.
use_suite() {
    apt=$work/apt-$1
    mkdir -p "$apt/lists/partial" "$apt/archives/partial" "$apt/none"
    : >"$apt/status"
    echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror $1 main" >"$apt/sources.list"
    cat >"$apt/apt.conf" <<END
#clear APT::Architectures;
#clear APT::Update;
APT { Architecture "$architecture"; Architectures { "$architecture"; }; Sandbox::User "$(id -un)"; };
Acquire::Languages "none";
Dir { State "$apt"; State::status "$apt/status"; Cache "$apt"; };
Dir::Etc { SourceList "$apt/sources.list"; SourceParts "$apt/none"; PreferencesParts "$apt/none"; };
END
    apt-get -c "$apt/apt.conf" update -qq --error-on=any ||
        fail "cannot read $1 at $mirror: set PINCACHE_DEBIAN_MIRROR to a mirror that has it"
}

# Unpacks what was downloaded into $1, with a merged /usr. Installing would change how this machine boots.
unpack() {
    mkdir -p "$1/usr/bin" "$1/usr/sbin" "$1/usr/lib"
    ln -s usr/bin usr/sbin usr/lib "$1"
    for deb in "$apt"/archives/*.deb; do
        dpkg-deb --fsys-tarfile "$deb" | tar --extract --keep-directory-symlink --directory "$1"
    done
}

fetch_kernel() {
    use_suite "$debian"
    package=$(apt-cache -c "$apt/apt.conf" depends "linux-image-$architecture" |
        awk '$1 == "Depends:" && $2 ~ /^linux-image-/ { print $2; exit }')
    (cd "$apt/archives" && apt-get -c "$apt/apt.conf" download -qq "$package")
    unpack "$work/kernel"
    release=$(ls "$work/kernel/lib/modules")
    depmod --basedir "$work/kernel" "$release"

    # Numbered in dependency order, so that the guest can load them by name.
    mkdir -p "$work/guest/modules"
    # shellcheck disable=SC2086 # a list of words
    modprobe --dirname "$work/kernel" --set-version "$release" --show-depends --all \
        virtio_pci virtio_console 9pnet_virtio 9p $modules >"$work/order"
    awk '$1 == "insmod" && !seen[$2]++ { printf "%02d %s\n", n++, $2 }' "$work/order" |
        while read -r position module; do
            cp "$module" "$work/guest/modules/$position-${module##*/}"
        done
    find "$work/guest/modules" -name '*.xz' -exec unxz {} +
    mv "$work/kernel/boot/vmlinuz-$release" "$work/guest/vmlinuz"
}

# The release of the cross compiler's C library, and of the other guests' /usr.
fetch_userland() {
    use_suite bookworm
    # shellcheck disable=SC2086 # a list of words
    apt-get -c "$apt/apt.conf" install -y -qq --download-only --no-install-recommends $guest_packages
    unpack "$work/guest/root"
}

install_packages "cpio kmod xz-utils debian-archive-keyring $host_packages"
recipe="$debian $architecture $modules $guest_packages"
[ "$(cat "$guest_dir/recipe" 2>/dev/null)" != "$recipe" ] || exit 0

mirror=${PINCACHE_DEBIAN_MIRROR:-$(configured_mirror)}
if [ -z "$mirror" ]; then
    as_root apt-get update -qq
    mirror=$(configured_mirror)
fi
[ -n "$mirror" ] || fail "apt uses no Debian mirror: set PINCACHE_DEBIAN_MIRROR"

# Beside the result, so that a rename makes it appear whole or not at all.
mkdir -p "$(dirname "$guest_dir")"
work=$(mktemp -d "$guest_dir.XXXXXX")
trap 'rm -rf "$work"' EXIT
fetch_kernel
[ -z "$userland" ] || fetch_userland
echo "$recipe" >"$work/guest/recipe"
rm -rf "$guest_dir"
mv -T "$work/guest" "$guest_dir"
