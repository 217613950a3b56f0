# shellcheck shell=bash
# The checks that the release is kept. Source it from the repository's root, after runner.sh.
#
# Those of Rust look at the tree in the working directory. The others look at the installation in $prefix.

compat=$PWD/tests/compat
read -ra cc <<<"${CC:-cc}"
cc+=(-Wall -Wextra -Werror "-I$PWD/capi/tests")

rust_api() {
    cargo check --quiet --package pincache-compat --all-features
}

# A feature must give its items without the help of another.
rust_features() {
    local feature
    for feature in "" defaults io-uring mlock key-table cuda verbs; do
        cargo check --quiet --package pincache-compat --features "$feature"
    done
}

spellings() {
    cargo test --quiet --package pincache-compat --test spellings
}

c_header() {
    awk -f "$compat/abi.awk" "$compat/released/pincache.h" >"${work:?}/abi.c"
    "${cc[@]}" -std=c11 "-I${prefix:?}/include" -fsyntax-only "$work/abi.c"
}

# exports NM_ARGUMENT...
exports() {
    local symbol
    nm --defined-only --extern-only --just-symbols "$@" >"$work/symbols"
    "${cc[@]}" -E -P "$compat/released/pincache.h" | grep -o 'pincache_[a-z_]*(' | tr -d '(' |
        while read -r symbol; do
            grep -qx "$symbol" "$work/symbols" || { echo "${*: -1} lacks $symbol"; return 1; }
        done
}

c_symbols() {
    exports --dynamic --without-symbol-versions "$prefix/lib/libpincache.so.0"
    exports "$prefix/lib/libpincache.a"
    readelf -d "$prefix/lib/libpincache.so" | grep -F 'soname: [libpincache.so.0]' ||
        { echo "the soname changed"; return 1; }
}

settings() {
    "${cc[@]}" -pthread "-I$compat/released" "$compat/settings.c" "-L$prefix/lib" -lpincache \
        "-Wl,-rpath,$prefix/lib" -o "$work/settings"
    timeout 120 "$work/settings"
}

mca_parameters() {
    local setting name value
    for setting in max_bytes=4G max_regions=64k max_idle_regions=unlimited hard_max_bytes=8GiB \
        hard_max_regions=1m merge=off print_stats=on; do
        name=rcache_pincache_${setting%=*} value=${setting#*=}
        env "OMPI_MCA_mca_base_component_path=$prefix/lib/openmpi" "OMPI_MCA_$name=$value" \
            ompi_info --param rcache pincache --level 9 --parsable >"$work/parameters"
        grep -x "mca:rcache:pincache:param:$name:value:$value" "$work/parameters" ||
            { echo "$name does not take $value"; return 1; }
    done
}

# reports CONDITION ARGUMENT...: the program succeeds, and jq finds the condition true of its output.
reports() {
    "$prefix/bin/pincache" "${@:2}" >"$work/report.json"
    jq --exit-status "$1" "$work/report.json" || { echo "not true of 'pincache ${*:2}': $1"; return 1; }
}

# accepts ARGUMENT...: they are parsed, but nothing runs, so the machine need not support them.
accepts() {
    "$prefix/bin/pincache" "$@" --help >"$work/help"
}

flags() {
    local value status=0
    echo data >"$work/data"
    reports '.threads == 2 and .backend == "mlock" and .monitor == "external" and .source_bytes == 5' \
        transfer --threads 2 --duration 10ms --backend mlock --monitor external --json "$work/data"
    reports '.threads == 1 and .backend == "mlock" and .monitor == "external" and .cached.seconds >= 0.1' \
        --json transfer -t 1 -d 0.1 -b mlock -m external "$work/data"
    reports '.threads == 4 and .source_bytes == 16777216' transfer -d 0 --json
    reports '.monitor == "external"' doctor --monitor external --json
    reports '.monitor == "external"' --json doctor -m external

    for value in auto io_uring io-uring mlock verbs MLOCK; do accepts transfer --backend $value; done
    for value in 2 0.5 300ms 1.5s 10min; do accepts transfer --duration $value; done
    for value in auto hooks userfaultfd uffd external; do
        accepts doctor --monitor $value
        accepts transfer --monitor $value
    done
    accepts transfer --threads 1024 --backend verbs --device mlx5_0
    grep -F '[default: 1.5s]' "$work/help" || { echo "the default duration changed"; return 1; }
    for value in --version -V --help -h help; do "$prefix/bin/pincache" $value >/dev/null; done

    "$prefix/bin/pincache" transfer "$work/no-such-file" || status=$?
    [ $status = 2 ] || { echo "a command that could not run gave $status, not 2"; return 1; }
}

# has_shape COMMAND: the last report has the released fields of that command.
has_shape() {
    # jq takes 1.0 for an integer, where a typed parser would not.
    sed -E 's/([0-9])\.0\b/\1.5/g' "$work/report.json" |
        jq --exit-status --slurpfile released "$compat/released/$1.json" --from-file "$compat/shape.jq"
}

# Every function of the real library that two_devices.c lacks does nothing.
build_two_devices() {
    nm --dynamic --defined-only --just-symbols --without-symbol-versions \
        "$("${cc[@]}" -print-file-name=libibverbs.so)" | sort -u |
        sed -n 's/^ibv_.*/__attribute__((weak)) long &(void) { return 0; }/p' >"$work/stubs.c"
    mkdir -p "$work/verbs"
    "${cc[@]}" -shared -fPIC "$compat/two_devices.c" "$work/stubs.c" -o "$work/verbs/libibverbs.so.1"
}

# The options are those that leave no list empty.
json_fields() {
    reports '.backend == "mlock"' transfer --json --duration 0 --backend mlock "$compat/released/pincache.h"
    has_shape transfer

    build_two_devices
    LD_LIBRARY_PATH=$work/verbs reports '["io_uring", "mlock", "verbs"] - [.backends[].name] == []' \
        doctor --json --monitor external
    has_shape doctor
    reports '["noticed", "missed", "not_cached"] - [.replacements[].verdict] == []' doctor --json --monitor hooks
}
