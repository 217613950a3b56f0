#!/usr/bin/env bash
# Tests an installed `pincache run`, with no device. `make test-system-run` calls it.
#
# Usage: run.sh PREFIX WORK_DIRECTORY
# shellcheck disable=SC2016,SC2317 # other shells expand some words; tests are called through `check`
set -eu

prefix=$1 work=$2
here=$(cd "$(dirname "$0")" && pwd)
# shellcheck source=tests/system/paths.sh
. "$here/../../../tests/system/paths.sh"
# shellcheck source=capi/tests/runner.sh
. "$here/../../tests/runner.sh"
conda=$PINCACHE_CONDA_PREFIX
forget_settings

read -ra cc <<<"${CC:-cc} -O1 -Wall -Wextra -Werror"
run=("$prefix/bin/pincache" run)
# Debian's rdma-core is older than ibv_reg_mr_ex.
new_headers=(-isystem "$conda/include")

# ends STATUS WORDS COMMAND...: its output has these words, or is empty if they are.
ends() {
    local status=0
    "${@:3}" >"$work/output" 2>&1 || status=$?
    cat "$work/output"
    [ $status = "$1" ] || { echo "status $status, not $1"; return 1; }
    if [ -n "$2" ]; then grep -qF -- "$2" "$work/output"; else [ ! -s "$work/output" ]; fi
}

layouts_agree() {
    local compile=("${cc[@]}" -fsyntax-only "-I$prefix/include" "$here/layouts.c")
    "${compile[@]}"
    "${compile[@]}" "${new_headers[@]}" -DHAS_REG_MR_EX
    ends 1 'static assertion failed' "${compile[@]}" -DFLAW=1 >/dev/null
}

# An export that the real library has under another version would never be called.
versions_agree() {
    exports() { nm --dynamic --defined-only --just-symbols "$@" | sort; }
    exports "$conda/lib/libibverbs.so.1" "$conda/lib/libfabric.so.1" >"$work/real"
    exports "$prefix/lib/pincache/libpincache-run.so" | grep '^[a-z]' | comm -23 - "$work/real" |
        diff - <(printf '%s\n' mprotect pincache_run_report pkey_mprotect)
}

becomes_the_program() {
    ends 42 '' "${run[@]}" -- sh -c 'exit 42'
    ends 143 '' "${run[@]}" sh -c 'kill $$'
    ends 0 '<--help><a b><><--json>' "${run[@]}" printf '<%s>' --help 'a b' '' --json
    sh -c 'echo $$; exec "$@" sh -c "echo \$\$"' sh "${run[@]}" | uniq | wc -l | grep -x 1
}

inherits_as_without_us() {
    local setup show=(sh -c 'grep ^Sig[IB] /proc/self/status; [ -e /proc/self/fd/0 ] && echo open || echo closed')
    for setup in : "trap '' PIPE" 'exec <&-'; do
        (eval "$setup"; exec "${show[@]}") | tee -a "$work/inherited" >"$work/expected"
        (eval "$setup"; exec "${run[@]}" "${show[@]}") | diff "$work/expected" -
    done
    # The control: each setup shows.
    [ "$(sort -u "$work/inherited" | wc -l)" = 5 ]
}

refuses_bad_input() {
    ends 127 'cannot run no-such-program' "${run[@]}" no-such-program
    ends 126 "cannot run $here/host.c" "${run[@]}" "$here/host.c"
    ends 2 PROGRAM "${run[@]}"
    ends 2 'cannot be used with' "${run[@]}" --print-env true
    ends 2 'only with --print-env' "${run[@]}" --json true
    ends 2 'verbs, libfabric, ucx, openmpi' "${run[@]}" --without mpich true
    ends 2 PINCACHE_MAX_BYTES env PINCACHE_MAX_BYTES=lots "${run[@]}" true
    ends 2 PINCACHE_MONITOR env PINCACHE_MONITOR=psychic "${run[@]}" true
    ends 2 contradicts env PINCACHE_MAX_BYTES=2M PINCACHE_HARD_MAX_BYTES=1M "${run[@]}" true
    ends 1 '' sh -c "$(PINCACHE_MAX_BYTES=lots "${run[@]}" --print-env 2>/dev/null)"
}

finds_its_prefix() {
    install -D "$prefix/bin/pincache" "$work/bare/bin/pincache"
    ends 2 'make install' "$work/bare/bin/pincache" run true
    cp -a "$prefix" "$work/a b"
    ends 2 'without a space' "$work/a b/bin/pincache" run true
    mv "$work/a b" "$work/it's-moved"
    ln -s "$work/it's-moved/bin/pincache" "$work/link"
    ends 0 "$work/it's-moved/lib/libpincache.so.0" env -i "$work/link" run /bin/cat /proc/self/maps
    eval "$("$work/link" run --print-env)"
    ends 0 "$work/it's-moved/lib/pincache/" cat /proc/self/maps
}

prints_what_it_would_set() {
    local options=(--print-stats --cache-remote --without openmpi)
    export LD_PRELOAD=libm.so.6 FI_MR_CACHE_MONITOR=memhooks UCX_RCACHE_ENABLE=y UCX_IB_MEM_REG_OVERHEAD=1us
    variables() { grep -v -e ^_= -e ^PINCACHE_RUN_PID= -e ^SHLVL= | sort; }
    "${run[@]}" "${options[@]}" env 2>/dev/null | variables >"$work/set"
    for _ in once twice; do
        eval "$("${run[@]}" "${options[@]}" --print-env)"
        env | variables | diff "$work/set" -
    done
    [[ $LD_PRELOAD = libm.so.6:* && ! -v FI_MR_CACHE_MONITOR && $UCX_RCACHE_ENABLE = n && $UCX_IB_MEM_REG_OVERHEAD = 1us ]]
    "${run[@]}" --print-env --json | jq -e '.FI_MR_CACHE_MONITOR == null and .PINCACHE_PROCESS_BUDGET == "on"'
    "$prefix/bin/pincache" doctor --json | jq -e '.advice | all(contains("PINCACHE_RUN") | not)'
}

leaves_stacks_alone() {
    "${run[@]}" --print-env --json --without verbs,libfabric |
        jq -e '.PINCACHE_RUN_WITHOUT == "verbs,libfabric,ucx" and (keys | all(test("^(UCX|FI|OMPI)_") | not))'
    FI_MR_CACHE_MONITOR=disabled ends 0 disabled "${run[@]}" printenv FI_MR_CACHE_MONITOR
    ends 0 UCX_RCACHE_ENABLE=n env UCX_RCACHE_ENABLE=n "${run[@]}" --without ucx env
    eval "$("${run[@]}" --print-env)"
    ends 0 UCX_RCACHE_ENABLE=n env
    ends 1 '' "${run[@]}" --without ucx printenv UCX_RCACHE_ENABLE
}

selects_an_installed_component() {
    cp -a "$prefix" "$work/mpi"
    install -D /dev/null "$work/mpi/lib/openmpi/mca_rcache_pincache.so"
    local show=("$work/mpi/bin/pincache" run printenv) path=OMPI_MCA_mca_base_component_path
    ends 0 ^grdma "${show[@]}" OMPI_MCA_rcache
    ends 0 "$work/mpi/lib/openmpi:SYSTEM_DEFAULT" "${show[@]}" $path
    ends 0 "$work/mpi/lib/openmpi:/mine" env $path=/mine "${show[@]}" $path
    ends 1 '' "${run[@]}" printenv OMPI_MCA_rcache
}

# build_plugin SONAME
build_plugin() {
    "${cc[@]}" "$here/host.c" -ldl -o "$work/host"
    "${cc[@]}" "${new_headers[@]}" -shared -fPIC "$here/stand_in.c" -o "$work/$1" \
        "-Wl,-soname,$1,--version-script=$here/stand_in.map"
    "${cc[@]}" "${new_headers[@]}" -shared -fPIC "$here/plugin.c" "$work/$1" "-Wl,-rpath,$work" -o "$work/plugin.so"
}

serves_a_plugin() {
    build_plugin "$1"
    ends 0 'pincache: layer=verbs rung=' "${run[@]}" --print-stats "$work/host" "$work/plugin.so"
    [ "$(grep -c '^pincache: ' "$work/output")" = 1 ]
    ends 1 'key_of(ibv_reg_mr_iova2' "$work/host" "$work/plugin.so"
}

patches_only_for_a_layer() {
    build_plugin libibverbs.so.1
    ends 0 'libc is untouched' "${run[@]}" "$work/host"
    ends 0 'libc is untouched' "${run[@]}" "$work/host" libibverbs.so.1
    ends 0 'libc is patched' "${run[@]}" "$work/host" "$work/plugin.so"
    # Nor does it print unasked.
    [ "$(wc -l <"$work/output")" = 1 ]
}

says_why_no_layer_was_reached() {
    build_plugin libibverbs.so.1
    "${cc[@]}" -x c -include stdio.h - -o "$work/buffering" <<<'int main(void) { printf("unfinished"); }'
    # It closes stderr in an exit handler.
    ends 0 'no layer was reached in cat. At its end it had none of' "${run[@]}" --print-stats cat
    ends 0 'It loaded libibverbs, but registered no' env PINCACHE_PRINT_STATS=Yes "${run[@]}" "$work/host" libibverbs.so.1
    ends 0 'It loaded libfabric, but opened no' "${run[@]}" --print-stats "$work/host" libfabric.so.1
    ends 0 'unfinishedpincache: no layer' "${run[@]}" --print-stats "$work/buffering"
    ends 0 'reached in bash' "${run[@]}" --print-stats bash -c 'cat; (exit 0); cat; exit 0'
    [ "$(wc -l <"$work/output")" = 1 ]
    ends 1 'the verbs layer had no cache: bad value "lots" for PINCACHE_MAX_BYTES' \
        "${run[@]}" --print-stats env PINCACHE_MAX_BYTES=lots "$work/host" "$work/plugin.so"
}

traces_where_it_was_started() {
    (cd "$work" && "${run[@]}" --trace -- sh -c 'cd / && printenv PINCACHE_TRACE') | grep -xF "$work/pincache.trace"
    ends 2 'is a directory' "${run[@]}" --trace "$work" -- true
}

runs_a_sanitized_program() {
    "${cc[@]}" -fsanitize=address "$here/host.c" -ldl -o "$work/sanitized"
    ends 0 'libc is' "${run[@]}" "$work/sanitized"
    ends 1 'does not come first' "${run[@]}" env -u ASAN_OPTIONS "$work/sanitized"
}

check "the declarations agree with the real headers" layouts_agree
check "the exports have the real libraries' versions" versions_agree
check "it becomes the program" becomes_the_program
check "signals and descriptors are inherited" inherits_as_without_us
check "bad input" refuses_bad_input
check "it finds its prefix" finds_its_prefix
check "--print-env" prints_what_it_would_set
check "--without" leaves_stacks_alone
check "the component is selected if it is installed" selects_an_installed_component
check "libibverbs behind a plugin" serves_a_plugin libibverbs.so.1
check "libibverbs under a wheel's name" serves_a_plugin libibverbs-0a1b2c3d.so.1
check "nothing is patched until a layer is reached" patches_only_for_a_layer
check "it says why no layer was reached" says_why_no_layer_was_reached
check "--trace" traces_where_it_was_started
check "AddressSanitizer" runs_a_sanitized_program
[ "$failures" = 0 ]
