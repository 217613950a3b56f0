#!/usr/bin/env bash
# Tries the committed project as a new user would, outside the checkout. Run it as an ordinary user, with
# the oldest supported Rust first on the PATH.
#
# Usage: run.sh [features] [crates] [programs] [c] [static] [blocked]     (all by default)
set -euo pipefail
unset CI

root=$(cd "$(dirname "$0")/../.." && pwd)
work=${WORK:-$(mktemp -d)}
[[ -n ${WORK:-} ]] || trap 'rm -rf "$work"' EXIT
export CARGO_TARGET_DIR=$work/target
clone=$work/clone
rm -rf "$clone"
git clone --quiet "$root" "$clone"
cd "$work"

# The first block of that language in a page of the manual.
first_block() {
    awk -v fence="\`\`\`$1" '$0 == fence { inside = 1; next } inside && $0 == "```" { exit } inside' "$clone/$2"
}

# Unpacks into $work what would be published.
package() {
    local name=$1
    shift
    (cd "$clone" && cargo package --quiet --no-verify --package "$name" "$@")
    rm -rf "${work:?}/$name"
    mkdir "$work/$name"
    tar -C "$work/$name" --strip-components 1 -xzf "$CARGO_TARGET_DIR/package/$name"-[0-9]*.crate
}

try_features() {
    "$clone/tests/compat/builds.sh" features
}

try_crates() {
    package pincache
    for source in "path = \"$work/pincache\"" "git = \"file://$clone\""; do
        rm -rf user
        cargo new --quiet --vcs none user
        echo "pincache = { $source }" >>user/Cargo.toml
        first_block rust README.md >user/src/main.rs
        (cd user && cargo run --quiet) | grep 'hits=999 misses=1 '
    done
}

try_programs() {
    # The library is on no registry yet, so the packaged program is pointed at the packaged library.
    package pincache
    package pincache-cli --exclude-lockfile
    cargo install --quiet --force --root from-package --path pincache-cli \
        --config "patch.crates-io.pincache.path = \"$work/pincache\""
    cargo install --quiet --force --root from-git --git "file://$clone" pincache-cli
    for program in from-{package,git}/bin/pincache; do
        $program transfer --duration 200ms --json | grep '"monitor":'
    done
}

try_c() {
    make --silent -C "$clone" install PREFIX="$work/prefix"
    first_block c docs/embedding-c.md >hello.c
    read -ra flags <<<"$(PKG_CONFIG_PATH=$work/prefix/lib/pkgconfig pkg-config --cflags --libs pincache)"
    cc hello.c "${flags[@]}" -Wl,-rpath,"$work/prefix/lib" -o hello
    ./hello | grep '1000 requests, 1 pinned'
    prefix/bin/pincache doctor >/dev/null
    prefix/bin/pincache run --print-stats -- ./hello 2>&1 | grep 'no layer was reached in hello'
}

try_static() {
    (cd "$clone" && RUSTFLAGS="-C target-feature=+crt-static" cargo run --quiet --package pincache \
        --example custom_registrar --target "$(rustc --print host-tuple)") >static.log
    grep '^monitor: userfaultfd' static.log
    grep '^hits=2 .* invalidations=4 ' static.log
}

try_blocked() {
    cc -Wall -Wextra -Werror "$clone/tests/packaging/blocked.c" -o blocked
    (cd "$clone" && "$work/blocked" cargo run --quiet --release -- transfer) | grep mlock
    "$work/blocked" make -C "$clone" test
}

[[ $# -gt 0 ]] || set -- features crates programs c static blocked
echo "$(rustc --version), as $(id -un)"
for step; do
    echo "== $step"
    "try_$step"
done
echo "packaging: $# passed, 0 failed"
