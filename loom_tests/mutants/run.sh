#!/usr/bin/env bash
# Breaks the protocol in each way that mutants.txt lists, one at a time and in a copy of the tree, and
# fails unless the named models notice.
#
#   run.sh [NAME...]   all mutants, or those named
#   run.sh --check     only checks that each still applies to the source
set -euo pipefail

root=$(cd "$(dirname "$0")/../.." && pwd)
work=${CARGO_TARGET_DIR:-$root/target}/mutants
check_only=false
if [[ ${1:-} == --check ]]; then
    check_only=true
    shift
fi
wanted=" $* "
caught=0
survived=0

# Prints the file with its one occurrence of OLD replaced by NEW. White space matches any, or none.
mutate() {
    OLD=$2 NEW=$3 perl -0777 -pe '
        my $pattern = join "\\s*", map { quotemeta } $ENV{OLD} =~ /\w+|\S/g;
        s/$pattern/$ENV{NEW}/g == 1 or die "$ARGV does not have exactly one: $ENV{OLD}\n";
    ' "$root/$1"
}

models() {
    (cd "$work/tree" && RUSTFLAGS="--cfg pincache_loom" CARGO_TARGET_DIR=$work/build RUST_BACKTRACE=0 \
        CARGO_PROFILE_LOOM_OPT_LEVEL=1 CARGO_PROFILE_LOOM_INCREMENTAL=true \
        cargo test --quiet --package pincache-loom-tests --profile loom "$@" </dev/null)
}

try() {
    local name=$1 file=$2 old=$3 new=$4 filter=$5
    if $check_only; then
        mutate "$file" "$old" "$new" >/dev/null
        return
    fi
    [[ $wanted == "  " || $wanted == *" $name "* ]] || return 0
    mutate "$file" "$old" "$new" >"$work/tree/$file"
    # A mutant that does not compile proves nothing.
    models --no-run 2>"$work/$name.log" || { cat "$work/$name.log" && exit 1; }
    if models -- "$filter" --test-threads=1 --nocapture >"$work/$name.log" 2>&1; then
        echo "SURVIVED  $name"
        survived=$((survived + 1))
    else
        echo "caught    $name: $(grep -m1 -A1 'panicked at' "$work/$name.log" | tail -n 1 | cut -c1-90)"
        caught=$((caught + 1))
    fi
    cp "$root/$file" "$work/tree/$file"
}

if ! $check_only; then
    rm -rf "$work/tree"
    mkdir -p "$work/tree"
    tar -C "$root" --exclude=./target --exclude=./.git -c . | tar -C "$work/tree" -xm
    # The control: the models pass on the unchanged source.
    [[ $wanted != "  " ]] || models
fi

while read -r key value; do
    case $key in
    mutant) name=$value ;;
    in) file=$value ;;
    -) old=$value ;;
    +) new=$value ;;
    caught-by) try "$name" "$file" "$old" "$new" "$value" ;;
    esac
done <"$root/loom_tests/mutants/mutants.txt"

$check_only || echo "mutants: $caught passed, $survived failed"
[[ $survived == 0 ]]
