#!/bin/sh
# The Open MPI component beside grdma: two ranks of Open MPI 5.0 on the uct BTL, over Soft-RoCE.
# It runs inside the guest, where run.sh has put it beside the program and the component.
set -u
stage=$(dirname "$0")
output=/tmp/output
failures=0

# check TITLE RCACHE PATTERN...: the program succeeds, and prints each pattern.
check() {
    title=$1 rcache=$2 passed=true
    shift 2
    timeout --kill-after 10 900 env PINCACHE_PRINT_STATS=on "$PINCACHE_CONDA_PREFIX/bin/mpirun" \
        --allow-run-as-root -n 2 --oversubscribe --bind-to none --prtemca prte_if_include dummy0 \
        --mca mca_base_component_path "$stage/lib/openmpi:$PINCACHE_CONDA_PREFIX/lib/openmpi" \
        --mca rcache "$rcache" --mca pml ob1 --mca osc rdma --mca accelerator null --mca coll ^ucc \
        --mca btl self,tcp,uct --mca btl_uct_memory_domains rxe0 --mca btl_uct_transports rc_verbs,ud_verbs \
        "$stage/put_rounds" >"$output" 2>&1 || passed=false
    for pattern; do
        grep -Eq "$pattern" "$output" || passed=false
    done
    if $passed; then
        echo "ok      $title"
    else
        echo "FAILED  $title"
        sed 's/^/    /' "$output"
        failures=$((failures + 1))
    fi
}

check "MPI_Put from pages replaced through libc, syscall() and inline" pincache \
    wrong_libc=0 wrong_syscall=0 wrong_inline=0 ' hits=[1-9][0-9]+ .*invalidations=[1-9][0-9]'
check "control: grdma puts wrong bytes by each route" grdma \
    'wrong_libc=[1-4]' wrong_syscall=4 wrong_inline=4
[ $failures = 0 ]
