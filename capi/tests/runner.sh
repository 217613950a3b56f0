# shellcheck shell=bash
# What the C library's tests and the host system tests share. Source it, and set $work first.

failures=0

# check NAME COMMAND...: runs one test, and shows its output only if it fails. The status 77 means
# "skipped", with the reason as the last line of output; that is a failure when CI=true.
check() {
    local name=$1 log=${work:?}/last.log status
    shift
    # Not part of a condition, where the shell would ignore `set -e`.
    set +e
    (set -e -o pipefail; "$@") >"$log" 2>&1 </dev/null
    status=$?
    set -e
    if [ "$status" = 0 ]; then
        echo "ok       $name"
    elif [ "$status" = 77 ] && [ "${CI:-}" != true ]; then
        echo "skipped  $name: $(tail -n 1 "$log")"
    else
        echo "FAILED   $name (status $status)"
        tail -n 60 "$log" | sed 's/^/    /'
        failures=$((failures + 1))
    fi
}

# need PROGRAM: skips the test if it is missing.
need() {
    command -v "$1" >/dev/null || { echo "$1 is not installed"; exit 77; }
}

# Unsets the variables with which the user configures the library.
forget_settings() {
    local name
    for name in "${!PINCACHE_@}"; do unset "$name"; done
}

# extract_c_blocks PAGE DIRECTORY: writes the page's C code blocks to 1.c, 2.c, ...
extract_c_blocks() {
    mkdir -p "$2"
    awk -v directory="$2" '
        /^```/ { file = $0 == "```c" ? directory "/" ++count ".c" : ""; next }
        file { print >file }' "$1"
}
