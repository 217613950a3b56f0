#!/usr/bin/env bash
# Tests an installed C library. `make test-capi` calls it. Usage: run.sh PREFIX WORK_DIRECTORY
set -eu

prefix=$1 work=$2
here=$(cd "$(dirname "$0")" && pwd)
# shellcheck source=capi/tests/runner.sh
. "$here/runner.sh"
forget_settings

read -ra cc <<<"${CC:-cc}"
read -ra cxx <<<"${CXX:-c++}"
strict=(-Wall -Wextra -Werror "-I$prefix/include")
shared=("-L$prefix/lib" -lpincache "-Wl,-rpath,$prefix/lib")
static=("$prefix/lib/libpincache.a" -ldl -lm)

compile() {
    "${cc[@]}" -O1 -g -pthread "${strict[@]}" "$@"
}

# build_and_run SOURCE LINK_ARGUMENT...
build_and_run() {
    compile "$@" -o "$work/program"
    timeout 60 "$work/program"
}

header_is_c99() {
    build_and_run "$here/stable_core.c" -std=c99 -pedantic "${shared[@]}"
}

header_is_cxx() {
    need "${cxx[0]}"
    "${cxx[@]}" -std=c++11 -pedantic "${strict[@]}" -x c++ "$here/stable_core.c" "${shared[@]}" \
        -o "$work/program"
    "$work/program"
}

# exports_match_header NM_ARGUMENT...
exports_match_header() {
    "${cc[@]}" -E -P "$prefix/include/pincache.h" | grep -o 'pincache_[a-z_]*(' | tr -d '(' | sort >"$work/declared"
    nm --defined-only --extern-only "$@" | awk 'NF == 3 { print $3 }' | sort | diff "$work/declared" -
}

has_soname() {
    readelf -d "$prefix/lib/libpincache.so" | grep -F 'soname: [libpincache.so.0]'
}

versions_agree() {
    local version
    version=$(sed -n '/^version = /{s///p;q}' "$here/../../Cargo.toml")
    build_and_run "$here/version.c" "-DCARGO_VERSION=$version" "${shared[@]}"
}

# links_with_pkg_config [--static -static]: an option for pkg-config, and one for the compiler.
links_with_pkg_config() {
    need pkg-config
    local flags
    flags=$(PKG_CONFIG_PATH=$prefix/lib/pkgconfig pkg-config --cflags --libs ${1:+"$1"} pincache)
    # shellcheck disable=SC2086 # a list of options
    "${cc[@]}" "$here/reports.c" $flags ${2:+"$2"} -o "$work/program"
    LD_LIBRARY_PATH=$prefix/lib "$work/program"
}

# The second copy is a plugin with the static library inside, and no special link options.
build_loader() {
    compile -shared -o "$work/plugin.so" -Wl,--whole-archive "${static[0]}" -Wl,--no-whole-archive \
        "${static[@]:1}"
    compile "$here/loading.c" -ldl -o "$work/loading"
}

forks_after_dlopen() {
    compile "$here/fork_after_dlopen.c" -ldl -o "$work/program"
    timeout 60 "$work/program" "$prefix/lib/libpincache.so"
}

hits_while_a_library_loads() {
    compile -shared -fPIC -DPLUGIN "$here/loader_lock.c" -o "$work/constructor.so"
    compile -rdynamic "$here/loader_lock.c" "${shared[@]}" -ldl -o "$work/program"
    timeout 60 "$work/program" "$work/constructor.so"
}

# cuda DRIVER_WORKS COMPILER_ARGUMENT...: against the stand-in driver of the Rust tests.
cuda() {
    compile -shared -fPIC "${@:2}" "$here/../../tests/cuda/stand_in.c" -o "$work/libcuda.so"
    LD_LIBRARY_PATH=$work build_and_run "$here/cuda.c" "-DDRIVER_WORKS=$1" "-L$work" -lcuda "${shared[@]}"
}

manual_compiles_and_runs() {
    local source
    extract_c_blocks "$here/../../docs/embedding-c.md" "$work/manual"
    build_and_run "$work/manual/1.c" "${shared[@]}"
    for source in "$work"/manual/*.c; do
        compile -std=c99 -include errno.h -include pincache.h -c "$source" -o /dev/null
    done
}

check "the header is C99" header_is_c99
check "the header is C++" header_is_cxx
check "the shared library exports the header's functions only" exports_match_header -D "$prefix/lib/libpincache.so"
check "the static library exports the header's functions only" exports_match_header "${static[0]}"
check "the shared library has a soname" has_soname
check "the header, the library and Cargo have one version" versions_agree
check "pkg-config" links_with_pkg_config
check "pkg-config, fully static" links_with_pkg_config --static -static
for test in requests background pieces holds errors reports budgets insight device revocation signals exiting coroutines cancelling no_memory mappings; do
    check "$test, shared" build_and_run "$here/$test.c" "${shared[@]}"
    check "$test, static" build_and_run "$here/$test.c" "${static[@]}"
done
check "small stacks" build_and_run "$here/stacks.c" -DTLS_KIB=0 "${shared[@]}"
check "small stacks, with much thread-local storage" build_and_run "$here/stacks.c" -DTLS_KIB=2048 "${shared[@]}"
check "no hit takes the loader's lock" hits_while_a_library_loads
check "a fork after dlopen allocates nothing" forks_after_dlopen
check "CUDA, on a stand-in driver" cuda 1
check "CUDA, with no GPU" cuda 0 -DINIT_STATUS=100
check "the static library links into a plugin" build_loader
check "dlclose and two copies, library first" timeout 60 "$work/loading" "$prefix/lib/libpincache.so" "$work/plugin.so"
check "dlclose and two copies, plugin first" timeout 60 "$work/loading" "$work/plugin.so" "$prefix/lib/libpincache.so"
check "the manual's code" manual_compiles_and_runs
[ "$failures" = 0 ]
