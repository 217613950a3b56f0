#!/usr/bin/env bash
# Breaks the Rust library in one way at a time, in a copy of the tree, and expects the checks to notice.
# The changes go by public names, so they do not depend on which file holds an item.
#
# Usage: source.sh WORK_DIRECTORY
set -eu
shopt -s globstar

work=$(realpath "$1")
cd "$(dirname "$0")/../../.."
root=$PWD
# shellcheck source=tests/compat/controls/expect.sh
. tests/compat/controls/expect.sh
export CARGO_TARGET_DIR=$work/build

fresh_copy() {
    rm -rf "$work/tree"
    mkdir "$work/tree"
    cd "$work/tree"
    tar -C "$root" --exclude=./target --exclude=./.git -c . | tar -xm
}

# change SED_SCRIPT [NEW_ITEMS]: either may be empty.
change() {
    [ -z "$1" ] || edit "$1" src/**/*.rs
    echo "${2:-}" >>src/lib.rs
    # A library that does not compile proves nothing.
    cargo check --quiet --package pincache --all-features
}

# replace_evict_one SIGNATURE
replace_evict_one() {
    change 's/\bevict_one\b/evict_oldest/g' "impl<R: Registrar> Cache<R> { $1 { todo!() } }"
}

attributes='(#\[[^\n]*\n)*'

caught "a method's name" rust_api 'named .evict_one' change 's/\bevict_one\b/evict_oldest/g'
caught "a return type" rust_api 'Cache::evict_one' replace_evict_one 'pub fn evict_one(&self) -> usize'
caught "a parameter's type" rust_api 'Cache::evict_one' replace_evict_one 'pub fn evict_one(&mut self) -> bool'
caught "a method made unsafe" rust_api 'found unsafe fn' replace_evict_one 'pub unsafe fn evict_one(&self) -> bool'
caught "a new bound" rust_api 'Copy. is not satisfied' \
    replace_evict_one 'pub fn evict_one(&self) -> bool where R: Copy'
caught "a lost const" rust_api 'non-const' change 's/pub const (fn device\(self\))/pub \1/'
# An implementation that never applies turns the automatic one off.
caught "a lost auto trait" rust_api 'Revocation.*Shareable|PhantomPinned' \
    change '' "impl Unpin for Revocation where for<'a> (&'a u8, std::marker::PhantomPinned): Unpin {}"
caught "a lost derived trait" rust_api 'EntryStatus: .*Hash' change "s/, Hash(\)\]\n${attributes}pub enum EntryStatus)/\1/"
caught "a variant's number" rust_api 'Mode::Cached as u8' change 's/pub enum Mode \{/& Added,/'
caught "a feature's name" rust_features 'does not have (that|these) feature' \
    edit 's/\nkey-table =/\nkeys =/; s/"key-table"/"keys"/g' Cargo.toml loom_tests/Cargo.toml
caught "a default feature" rust_features 'backend::mlock' edit 's/(\ndefault = [^\n]*), "mlock"/\1/' Cargo.toml
caught "a value's spelling" spellings 'infinity' change 's/"infinity"/"endless"/g'

allowed "no change" rust_api true
allowed "a new method, trait implementation and variant" rust_api \
    change 's/(pub enum ErrorKind \{(\n [^\n]*)*)\n\}/\1 Added }/' \
    'impl Region { pub fn added() {} } impl From<u8> for Region { fn from(_: u8) -> Self { todo!() } }'
[ "$failures" = 0 ]
