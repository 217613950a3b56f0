# shellcheck shell=sh disable=SC2317,SC2154,SC2086 # part of ../suites.sh; the variables are lists of words
# The suites of `pincache run`, on the programs that build.sh made.
conda=$PINCACHE_CONDA_PREFIX
run="$stage/prefix/bin/pincache run --print-stats"
blind="env PINCACHE_MONITOR=external $run"

# layer NAME RUNG [COUNTER TEST VALUE]...: asserts on the lines of one layer.
layer() {
    mv "$output" /tmp/whole
    grep "^pincache: layer=$1 rung=$2 " /tmp/whole >"$output" || echo "no line of $1 on $2" >>/tmp/whole
    shift 2
    [ -s "$output" ] && counters "$@"
    status=$?
    grep '^expected' "$output" >>/tmp/whole
    mv /tmp/whole "$output"
    return $status
}

# fresh LAYER RUNG COMMAND...: no round is wrong, although the layer had hits in each.
fresh() {
    name=$1 rung=$2
    shift 2
    exits_with 0 "$@" && counters wrong_libc -eq 0 wrong_syscall -eq 0 wrong_inline -eq 0 &&
        layer "$name" "$rung" hits -ge 30 invalidations -ge 12
}

# What a stack's own cache does: it hooks libc's functions, and nothing below them.
stale_below_libc() {
    exits_with 0 "$@" && counters wrong_syscall -gt 0 wrong_inline -gt 0
}

stale_in_each_way() {
    stale_below_libc "$@" && counters wrong_libc -gt 0
}

never_hits() {
    exits_with 0 "$@" && counters wrong_libc -eq 0 && layer verbs external hits -eq 0 misses -ge 60
}

# differs_in PROBES COMMAND...: it answers as verbs alone does, but for just these probes.
differs_in() {
    probes=$1
    shift
    [ -s /tmp/answers ] || "$stage/verbs_answers" >/tmp/answers
    exits_with 0 "$@" && grep -qx finished /tmp/answers && grep -qx 'send: works' "$output" || return 1
    differing=$(grep -v '^pincache: ' "$output" | diff /tmp/answers - | sed -n 's/^< \([^:]*\).*/\1/p' | paste -sd,)
    [ "$differing" = "$probes" ] || ! echo "the answers differ in: $differing" >>"$output"
}

child_ends_with() {
    exits_with 0 env RDMAV_FORK_SAFE=1 PINCACHE_FLUSH_BEFORE_FORK="$1" $run "$stage/verbs_answers" fork &&
        grep -q "deregistered memory: status $2\$" "$output"
}

under_pressure() {
    user=$1
    shift
    exits_with 0 prlimit --memlock=$((320 * 1024)) setpriv --reuid "$user" --regid nogroup --clear-groups \
        env PINCACHE_MAX_BYTES=unlimited $run "$stage/verbs_pressure" &&
        layer verbs hooks+userfaultfd hits -gt 0 "$@"
}

# beside_the_layer PROGRAM RUNG EVICTIONS: what happens to the program's own cache while the layer fills the budget.
beside_the_layer() {
    exits_with 0 env PINCACHE_MAX_REGIONS=4 $run "$stage/$1" && counters own_evictions -eq "$3" &&
        layer verbs "$2" misses -ge 8
}

suite_run_verbs() {
    rounds=$stage/verbs_rounds
    check "verbs" fresh verbs hooks+userfaultfd $run "$rounds"
    check "control: with no monitor, verbs is stale" stale_in_each_way $blind "$rounds"
    check "verbs with remote rights is not cached by default" never_hits $blind "$rounds" remote
    check "verbs with --cache-remote" fresh verbs hooks+userfaultfd $run --cache-remote "$rounds" remote
    check "control: with no monitor, that is stale" stale_in_each_way $blind --cache-remote "$rounds" remote

    # The manual lists these two.
    lkey="lkey after deregistration" raw="memory made read-only through syscall()"
    check "verbs gives its own answers" differs_in "$lkey,$raw" $run "$stage/verbs_answers"
    check "--cache-remote changes one more" \
        differs_in "$lkey,rkey after deregistration,$raw" $run --cache-remote "$stage/verbs_answers"
    check "--without verbs changes none" differs_in "" $run --without verbs "$stage/verbs_answers"
    check "control: what UCX gets changes many" differs_in "lkey overrun,read into a read-only region,$lkey,rkey \
overrun,rkey after deregistration,peer's write to a read-only region,peer's write to a local region,$raw" \
        $run "$stage/answers_as_ucx"

    check "a child gets deregistered pages after ibv_fork_init" child_ends_with on 0
    check "control: with no flush, it crashes" child_ends_with off 11
    check "threads at the memlock limit" under_pressure nobody retries -gt 0 failures -eq 0
    check "control: root never retries" under_pressure root retries -eq 0
    check "a program that links the library shares the monitor and the budget" \
        beside_the_layer with_library hooks+userfaultfd 1
    check "control: a static copy shares neither" beside_the_layer with_own_copy userfaultfd 0
}

# on_libfabric MAJOR TEST COMMAND...: Debian has 1.17, and conda-forge 2.6.
on_libfabric() {
    major=$1
    shift
    (
        # By default its completion queue is larger than Soft-RoCE allows.
        export FI_PROVIDER=verbs,ofi_rxm FI_VERBS_IFACE=dummy0 FI_UNIVERSE_SIZE=4
        [ "$major" = 1 ] || export LD_LIBRARY_PATH="$conda/lib"
        "$@" "$stage/fabric_rounds" && counters version -eq "$major" reused -gt 0
    )
}

fresh_and_unpatched() {
    fresh libfabric "$@" && counters patched -eq 0
}

stale_and_patched() {
    stale_below_libc "$@" && counters patched -eq 1
}

suite_libfabric() {
    for major in 1 2; do
        check "libfabric $major.x with two domains" \
            on_libfabric $major fresh_and_unpatched hooks+userfaultfd env FI_MR_CACHE_MONITOR=memhooks $run
        check "control: with its own monitor it is stale" on_libfabric $major stale_and_patched $run --without libfabric
    done
}

ucx="env UCX_TLS=rc_verbs,ud_verbs UCX_PROTO_INFO=y"

zero_copy_protocols() {
    grep -o '[a-z -]*zero-copy[a-z -]*' "$output" | sort -u
}

alone_is_stale() {
    stale_below_libc "$@" && zero_copy_protocols >/tmp/protocols && [ -s /tmp/protocols ]
}

fresh_with_the_same_protocols() {
    fresh verbs hooks+userfaultfd "$@" && zero_copy_protocols | cmp /tmp/protocols - && ! grep -q WARN "$output"
}

loses_protocols() {
    exits_with 0 "$@" && ! zero_copy_protocols | cmp -s /tmp/protocols -
}

suite_ucx() {
    check "control: UCX alone is stale" alone_is_stale $ucx "$stage/ucx_rounds"
    check "UCX, with the same zero-copy protocols" fresh_with_the_same_protocols $ucx $run "$stage/ucx_rounds"
    check "control: with UCX's own guess of a registration's cost, it has fewer" \
        loses_protocols $ucx UCX_IB_MEM_REG_OVERHEAD=16us $run "$stage/ucx_rounds"
}

mpirun="$conda/bin/mpirun --allow-run-as-root -n 2 --oversubscribe --bind-to none --prtemca prte_if_include dummy0
    --mca accelerator null --mca coll ^ucc"
pml_ucx="env UCX_TLS=rc_verbs,ud_verbs,self $mpirun --mca pml ucx --mca osc ucx --mca btl self
    --mca pml_ucx_tls any --mca pml_ucx_devices any"
btl_uct="$mpirun --mca pml ob1 --mca osc rdma --mca btl self,tcp,uct
    --mca btl_uct_memory_domains rxe0 --mca btl_uct_transports rc_verbs,ud_verbs"

suite_mpi() {
    check "Open MPI on pml ucx" fresh verbs hooks+userfaultfd $pml_ucx $run -- "$stage/mpi_rounds"
    check "control: alone it is stale" stale_below_libc $pml_ucx "$stage/mpi_rounds"
    check "Open MPI on btl uct" fresh openmpi hooks+userfaultfd $btl_uct $run -- "$stage/mpi_rounds" put
    check "control: with grdma it is stale" stale_below_libc $btl_uct $run --without openmpi -- "$stage/mpi_rounds" put
}

# perftest PROGRAM PREFIX...: a server and a client, whose output is kept.
perftest() {
    command="$1 --ib-dev rxe0 --gid-index 1 --iters 50 --size 16384 --CPU-freq"
    shift
    timeout 900 "$@" $command >/tmp/server 2>&1 &
    server=$!
    # Its port is 18515.
    until grep -qs ':4853 0*:0000 0A' /proc/net/tcp /proc/net/tcp6; do
        kill -0 $server 2>/dev/null || ! cp /tmp/server "$output" || return 1
        sleep 0.1
    done
    exits_with 0 "$@" $command 127.0.0.1 || ! kill $server || return 1
    wait $server && grep -q '^ *16384  *50 ' "$output"
}

perftest_passes() {
    perftest "$1" $run && layer verbs hooks+userfaultfd misses -gt 0 failures -eq 0
}

perftest_goes_past() {
    perftest ib_write_bw $run --without verbs && grep -q 'no layer was reached in ib_write_bw. The verbs layer is' "$output"
}

suite_perftest() {
    for program in ib_send_bw ib_write_bw ib_read_bw; do
        check "$program" perftest_passes $program
    done
    check "control: --without verbs reaches no layer" perftest_goes_past
}

# The environment as a job script would set it, for the launcher too.
from_a_job_script() {
    (eval "$($run --print-env)" && fresh "$@")
}

suite_more_stacks() {
    alone="env PINCACHE_MONITOR=userfaultfd $run"
    check "verbs on userfaultfd alone" fresh verbs userfaultfd $alone "$stage/verbs_rounds"
    check "UCX on userfaultfd alone" fresh verbs userfaultfd $ucx $alone "$stage/ucx_rounds"
    check "control: with no monitor, UCX is stale" stale_in_each_way $ucx $blind "$stage/ucx_rounds"
    check "control: --without ucx is stale" stale_below_libc $ucx $run --without ucx "$stage/ucx_rounds"
    for major in 1 2; do
        check "libfabric $major.x on userfaultfd alone" on_libfabric $major fresh_and_unpatched userfaultfd $alone
        check "control: with no monitor it is stale" on_libfabric $major stale_in_each_way $blind
    done
    check "pml ucx from a job script" from_a_job_script verbs hooks+userfaultfd $pml_ucx "$stage/mpi_rounds"
    check "btl uct from a job script" from_a_job_script openmpi hooks+userfaultfd $btl_uct "$stage/mpi_rounds" put
    check "control: with no monitor, pml ucx is stale" stale_in_each_way $pml_ucx $blind "$stage/mpi_rounds"
}

# Debian's build, on conda-forge's Open MPI. glibc unmaps each large block that it frees.
hpcc() {
    rm -rf /tmp/hpcc && mkdir /tmp/hpcc && cd /tmp/hpcc || return 1
    sed 's/^[0-9]* *Ns/256 Ns/; s/^[0-9]* *NBs/32 NBs/; s/^[0-9]* *Ps/1 Ps/' /usr/share/doc/hpcc/examples/_hpccinf.txt >hpccinf.txt
    exits_with 0 "$@" env MALLOC_MMAP_THRESHOLD_=32768 LD_LIBRARY_PATH="$conda/lib" /usr/bin/hpcc
}

# Its ring test complains on stderr only, and leaves Success=1.
hpcc_found_wrong_bytes() {
    grep -q -e FAILED -e 'ERROR: from' hpccoutf.txt "$output"
}

hpcc_passes() {
    name=$1
    shift
    hpcc "$@" && grep -qx Success=1 hpccoutf.txt && ! hpcc_found_wrong_bytes &&
        layer "$name" hooks+userfaultfd hits -gt 0 invalidations -gt 0
}

hpcc_goes_wrong() {
    hpcc "$@"
    hpcc_found_wrong_bytes
}

# advice QUERY [OPTION]...: from the traces of hpcc's ranks.
advice() {
    query=$1
    shift
    "$stage/prefix/bin/pincache" advise --json "$@" /tmp/hpcc.trace | jq -r "$query"
}

# hpcc_gets RATE VARIABLE...: its hit rate with those is within 2 points of that.
hpcc_gets() {
    predicted=$1
    shift
    hpcc env "$@" $pml_ucx $run || return 1
    sed -n 's/^pincache: layer=verbs .* hits=\([0-9]*\) misses=\([0-9]*\) .*/\1 \2/p' "$output" |
        awk -v predicted="$predicted" -v settings="$*" '{ hits += $1; all += $1 + $2 } END {
            printf "%s: predicted %.4f, got %.4f of %d requests\n", settings, predicted, hits / all, all
            exit predicted == "" || (hits / all - predicted) ^ 2 > 0.02 ^ 2 }' >/tmp/verdict
    status=$?
    tee -a "$output" </tmp/verdict
    return $status
}

hpcc_gets_what_is_recommended() {
    settings=$(advice '.settings | to_entries[] | "\(.key)=\(.value)"')
    hpcc_gets "$(advice .recommended.hit_rate)" $settings
}

# The control: that rate is far from the traced one, so repeating the trace would not do.
hpcc_loses_what_is_foretold() {
    limit=$(advice '.by_max_bytes[] | select(.enough).limit / 2')
    [ "$(advice '.what_if.hit_rate < .recorded.hit_rate - 0.1' --set "max_bytes=$limit")" = true ] &&
        hpcc_gets "$(advice .what_if.hit_rate --set "max_bytes=$limit")" "PINCACHE_MAX_BYTES=$limit"
}

suite_hpcc() {
    check "hpcc on pml ucx" hpcc_passes verbs $pml_ucx $run --trace /tmp/hpcc.trace --
    check "it gets the hit rate that advise predicts for its recommendation" hpcc_gets_what_is_recommended
    check "and for a limit that is too low" hpcc_loses_what_is_foretold
    check "control: with no monitor its results are wrong" hpcc_goes_wrong $pml_ucx $blind
}
