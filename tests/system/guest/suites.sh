#!/bin/sh
# The tests that run inside the guest. run.sh puts this file beside the programs that it runs.
# Time limits only catch hangs: they are many times what an emulated guest on a busy host needs.
# shellcheck disable=SC2317 # tests are called through `check`
set -u
stage=$(dirname "$0")
output=/tmp/output
failures=0
system=$(uname -srm)

# Runs one test, and shows the output of its last program if it fails.
check() {
    title=$1
    shift
    started=$(date +%s)
    if "$@"; then
        echo "ok      $title ($(($(date +%s) - started)) s)"
    else
        echo "FAILED  $title"
        sed 's/^/    /' "$output"
        failures=$((failures + 1))
    fi
}

exits_with() {
    expected=$1
    shift
    timeout --kill-after 10 900 "$@" >"$output" 2>&1
    status=$?
    [ $status = "$expected" ] || ! echo "exit status $status, not $expected" >>"$output"
}

# The largest value of NAME=N in the output: for the MPI tests, that of the sending rank.
counter() {
    grep -o "\b$1=[0-9]*" "$output" | cut -d= -f2 | sort -n | tail -n 1
}

# Asserts on counters, as in `counters hits -gt 0 failures -eq 0`.
counters() {
    while [ $# -gt 0 ]; do
        test "$(counter "$1")" "$2" "$3" || ! echo "expected $1 $2 $3" >>"$output" || return 1
        shift 3
    done
}

# However slow the guest is, each thread makes enough transfers to free some buffers.
head -c 1000003 /dev/urandom >/tmp/data
transfer="$stage/pincache transfer /tmp/data --backend verbs --duration 3"

moves_right_bytes() {
    # shellcheck disable=SC2086 # a list of words
    exits_with 0 env PINCACHE_PRINT_STATS=on $transfer --monitor "$1" &&
        grep -qx "monitor *$2" "$output" &&
        counters hits -gt 0 invalidations -gt 0
}

moves_wrong_bytes() {
    # shellcheck disable=SC2086 # a list of words
    exits_with 1 $transfer --monitor external && grep -q 'bytes were wrong' "$output"
}

doctor_lists_the_device() {
    exits_with 0 "$stage/pincache" doctor &&
        grep -q 'rxe0 *port 1, Ethernet, active' "$output" &&
        grep -q 'verbs *works' "$output"
}

refuses_an_unknown_device() {
    # shellcheck disable=SC2086 # a list of words
    exits_with 2 $transfer --device rxe1 && grep -q 'no RDMA device called rxe1' "$output"
}

suite_transfers() {
    check "doctor lists the device" doctor_lists_the_device
    check "an unknown device is refused" refuses_an_unknown_device
    check "verbs transfers, default monitor" moves_right_bytes auto hooks+userfaultfd
    check "verbs transfers, userfaultfd alone" moves_right_bytes userfaultfd userfaultfd
    check "verbs transfers, hooks alone" moves_right_bytes hooks hooks
    check "control: with no monitor, verbs moves wrong bytes" moves_wrong_bytes
}

# With the cache's own limit lifted, only the kernel's refusals make it evict. The threads keep
# 128 buffers between them, and the limit leaves room for about 60 pages.
under_memlock_limit() {
    user=$1
    shift
    # shellcheck disable=SC2086 # a list of words
    exits_with 0 prlimit --memlock=$((320 * 1024)) setpriv --reuid "$user" --regid nogroup --clear-groups \
        env PINCACHE_PRINT_STATS=on PINCACHE_MAX_BYTES=unlimited $transfer --threads 16 &&
        counters hits -gt 0 failures -eq 0 "$@"
}

suite_memlock() {
    check "a user at the memlock limit evicts and retries" under_memlock_limit nobody retries -gt 0 evictions -gt 0
    check "control: root is not charged, and never retries" under_memlock_limit root retries -eq 0
}

# Runs a test program. A test that lacks a facility, such as real pins, fails instead of skipping.
run_tests() {
    program=$stage/$1-tests
    shift
    exits_with 0 env CI=true "$program" "$@"
}

tests_pass() {
    # shellcheck disable=SC2086 # a list of words
    run_tests "$@" $FILTER || return 1
    sed -n 's/.*skipped: [^ ]*: \([^(]*\).*/skipped \1/p' "$output" | sort -u
    grep 'test result: ok. [1-9]' "$output"
}

# A control proves nothing if it was skipped, or renamed.
control_passes() {
    run_tests monitor "$1" && grep -q 'test result: ok. 1 passed' "$output" && ! grep -q 'skipped: ' "$output"
}

suite_monitors() {
    check "the monitor tests on $system" tests_pass monitor
    check "control: with no monitor, io_uring moves wrong bytes" \
        control_passes address_reuse::control_with_no_monitor_bytes_are_wrong
}

# The threshold makes glibc unmap each buffer that the example frees.
loopback() {
    exits_with "$1" env MALLOC_MMAP_THRESHOLD_=65536 PINCACHE_MONITOR="$2" "$stage/verbs_loopback" &&
        grep -q "$3" "$output"
}

loopback_is_intact() {
    loopback 0 auto '^48 messages arrived intact' && counters hits -gt 0 invalidations -gt 0
}

# These tests skip where there is no device, which here is a failure. The guest has no need to check the header.
device_tests_pass() {
    tests_pass verbs --skip declarations_match_the_header && ! grep -q 'skipped: ' "$output"
}

suite_verbs() {
    check "the loopback example" loopback_is_intact
    check "control: with no monitor, wrong bytes arrive in it" loopback 1 external '^wrong bytes arrived'
    check "the verbs backend's options" device_tests_pass
}

# For a kernel that is there because it copies pinned pages.
suite_copying() {
    check "control: mprotect leaves a stale key" control_passes old_kernels::control_with_no_monitor_mprotect
    check "control: fork leaves a stale key" control_passes old_kernels::control_with_no_monitor_fork
}

suite_io_uring() {
    check "the io_uring backend on $system" tests_pass io_uring
    check "tuned rings" tests_pass rings
    check "its unit tests" tests_pass unit backend::io_uring
}

# What does not depend on the kernel, for another processor.
suite_portable() {
    check "the unit tests on $system" tests_pass unit
    check "the policy tests on $system" tests_pass policy
}

# shellcheck source=tests/system/guest/stacks/suites.sh
. "$stage/stacks.sh"

for suite; do
    "suite_$(echo "$suite" | tr - _)"
done
[ $failures = 0 ]
