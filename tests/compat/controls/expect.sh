# shellcheck shell=bash
# What the controls share. Source it from the repository's root, and define `fresh_copy`.

# shellcheck source=capi/tests/runner.sh
. capi/tests/runner.sh
# shellcheck source=tests/compat/checks.sh
. tests/compat/checks.sh
forget_settings

# edit SED_SCRIPT FILE...: each file is one line to sed. A control that changes nothing is an error.
edit() {
    local before
    before=$(cat "${@:2}" | cksum)
    LC_ALL=C sed --in-place --follow-symlinks --null-data --regexp-extended "$@"
    [ "$(cat "${@:2}" | cksum)" != "$before" ] || { echo "this no longer applies: $1"; return 1; }
}

# fails CHECK MESSAGE CHANGE...: after the change, the check fails, and for the right reason.
fails() {
    local status
    fresh_copy
    "${@:3}"
    set +e
    (set -e; "$1") >"${work:?}/control.log" 2>&1
    status=$?
    set -e
    cat "$work/control.log"
    [ $status != 0 ] || { echo "the break was not noticed"; return 1; }
    grep -Eq -- "$2" "$work/control.log" || { echo "the output lacks: $2"; return 1; }
}

# passes CHECK CHANGE...
passes() {
    fresh_copy
    "${@:2}"
    "$1"
}

caught() {
    check "caught: $1" fails "${@:2}"
}

allowed() {
    check "allowed: $1" passes "${@:2}"
}
