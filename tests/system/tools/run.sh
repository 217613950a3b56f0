#!/usr/bin/env bash
# Runs a program that uses the C library under GCC's sanitizers, valgrind and a debugger.
#
# Usage: run.sh [PREFIX]     tests the library that is installed there, instead of building one
set -eu
# shellcheck source=tests/system/tools/common.sh
. "$(dirname "$0")/common.sh"

# Each breakpoint stops every thread, the reader among them, while others are inside free() or a purge.
under_gdb() {
    need gdb
    timeout -k 5 60 gdb -nx -batch -return-child-result -ex 'set displaced-stepping off' \
        -ex 'break ring_read_byte' -ex 'ignore 1 1000000' -ex run --args "$work/$1" auto "$2"
}

# is_deadlocked PID: a thread waits for the reader, which the debugger has stopped while it waits for that thread.
is_deadlocked() {
    grep -qs userfaultfd_event_wait /proc/"$1"/task/*/wchan && grep -qsF '(pincache-uffd) t' /proc/"$1"/task/*/stat
}

# A timeout alone would take a slow machine for a hang.
hangs_under_gdb() {
    need gdb
    local watcher program='' seen=0
    under_gdb "$1" 100000 >"$work/output" &
    watcher=$!
    while [ $seen -lt 10 ] && sleep 0.1 && kill -0 $watcher; do
        program=$(sed -n 's/^process //p' "$work/output")
        if is_deadlocked "$program"; then seen=$((seen + 1)); else seen=0; fi
    done
    [ $seen = 10 ]
    kill -KILL "$program"
    wait $watcher || true
}

# under_valgrind MONITOR FLAG... Without a fair scheduler the purging thread starves the others, and
# without a list of freed blocks an address goes straight to the next thread.
under_valgrind() {
    need valgrind
    timeout -k 5 120 valgrind --quiet --fair-sched=yes --freelist-vol=0 "${@:2}" "$work/large" "$1" 20
}

# Without a quarantine, an address goes straight to the next thread.
export ASAN_OPTIONS=quarantine_size_mb=0
export TSAN_OPTIONS="halt_on_error=1 suppressions='$here/tsan.supp'"
for sanitizer in address thread leak; do
    build "$sanitizer" handover.c -fsanitize="$sanitizer"
    check "$sanitizer sanitizer: the control is stale" exits_stale handover "$sanitizer" external
    check "$sanitizer sanitizer" on hooks+userfaultfd handover "$sanitizer" auto
    check "$sanitizer sanitizer, hooks alone" on hooks handover "$sanitizer" hooks
done
build race handover.c -fsanitize=thread -DRACE
check "thread sanitizer: the program's own race is reported" exits_with 66 handover race auto

# valgrind unmaps only blocks that are larger than its arenas.
build large handover.c -DBLOCK='(8 << 20)'
check "valgrind: the control is stale" exits_stale under_valgrind external
# It has no userfaultfd, and by default goes on running the code that libc had before the patch.
check "valgrind" on none under_valgrind auto --error-exitcode=0
check "valgrind --smc-check=all" on hooks under_valgrind auto --smc-check=all --error-exitcode=0
check "valgrind reports no error" under_valgrind auto --error-exitcode=9
check "valgrind --smc-check=all reports no error" under_valgrind auto --smc-check=all --error-exitcode=9

build plain handover.c
build unstoppable handover.c -DPURGE_INLINE
check "gdb: the control hangs" hangs_under_gdb unstoppable
check "gdb" on hooks+userfaultfd under_gdb plain 100

build hidden scavenger.c
build go scavenger.c -rdynamic
check "a runtime like Go's: the control is stale" exits_stale "$work/hidden" hooks
check "a runtime like Go's" on hooks+userfaultfd "$work/go" auto
check "a runtime like Go's, hooks alone" on hooks "$work/go" hooks
[ "$failures" = 0 ]
