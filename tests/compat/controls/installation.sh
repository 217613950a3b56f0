#!/usr/bin/env bash
# Breaks a copy of an installation in one way at a time, and expects the checks to notice.
#
# Usage: installation.sh PREFIX WORK_DIRECTORY
set -eu

original=$(realpath "$1") work=$(realpath "$2")
prefix=$work/broken
cd "$(dirname "$0")/../../.."
# shellcheck source=tests/compat/controls/expect.sh
. tests/compat/controls/expect.sh

fresh_copy() {
    rm -rf "$prefix"
    cp -a "$original" "$prefix"
}

header() {
    edit "$1" "$prefix/include/pincache.h"
}

# append STRUCTURE FIELD
append() {
    header "s/(\nstruct $1 \{(\n [^\n]*)*)/\1\n    $2;/"
}

grow_the_header() {
    append pincache_stats 'uint64_t added'
    append pincache_request 'uint64_t added'
    append pincache_entry 'uint64_t added'
    header 's/\nsize_t pincache_flush/\n#define PINCACHE_ADDED 1\nint pincache_added(void);&/'
}

library() {
    edit "$1" "$prefix/lib/libpincache.so.0"
}

# interpose MACRO=STATEMENT: see interpose.c.
interpose() {
    "${cc[@]}" -shared -fPIC "-I$prefix/include" "-D$1" "$compat/controls/interpose.c" -ldl -o "$work/interpose.so"
    export LD_PRELOAD=$work/interpose.so
}

# program ARGUMENT_EDIT OUTPUT_EDIT: wraps the program. The first is a bash substitution, and the second sed's.
program() {
    cat >"$prefix/bin/pincache" <<EOF
#!/usr/bin/env bash
set -o pipefail
"$original/bin/pincache" "\${@$1}" | sed -E '$2'
EOF
}

caught "a field in the middle of pincache_stats_t" c_header 'pincache_stats.evictions moved' \
    header 's/\n    uint64_t evictions;/\n    uint64_t added;&/'
caught "a field's type" c_header 'pincache_entry.status changed its type' header 's/uint32_t status;/int32_t status;/'
caught "a field after pincache_usage_t" c_header 'pincache_usage changed its size' \
    append pincache_usage 'uint64_t added'
caught "a field in the padding of pincache_allocation_t" c_header 'missing.*added' \
    append pincache_allocation 'uint32_t added'
caught "a constant" c_header 'PINCACHE_FLAG_BYPASS changed' header 's/(define PINCACHE_FLAG_BYPASS) 1/\1 4/'
caught "a constant of 0 that is gone" c_header 'PINCACHE_MEMORY_HOST changed' \
    header 's/#define PINCACHE_MEMORY_HOST 0//'
caught "a parameter's type" c_header 'conflicting types for .pincache_revocation_wait' \
    header 's/(pincache_revocation_wait[(][^)]*)int timeout_ms/\1long timeout_ms/'
caught "a callback's type" c_header 'pincache_entry_fn' header 's/void (\(\*pincache_entry_fn)/int \1/'
caught "a declaration that is gone" c_header 'undeclared' header 's/\nsize_t pincache_flush[^;]*;//'
allowed "new fields at the end, a constant and a function" c_header grow_the_header

caught "a symbol of the shared library" c_symbols 'so.0 lacks pincache_flush' library 's/pincache_flush/pincache_flusk/g'
caught "a symbol of the static library" c_symbols '\.a lacks pincache_flush' \
    objcopy --localize-symbol pincache_flush "$prefix/lib/libpincache.a"
caught "the soname" c_symbols 'soname changed' library 's/libpincache\.so\.0/libpincache.so.1/'

caught "a setting's name" settings 'pincache_config_set.* is -22' \
    interpose 'BEFORE_SET=if (!strcmp(name, "max_regions")) return -EINVAL'
caught "a setting with no effect" settings 'is 3, not 2' \
    interpose 'BEFORE_SET=if (!strcmp(name, "max_regions")) return 0'
caught "a variable" settings 'is 3, not 1' interpose 'BEFORE_CREATE=unsetenv("PINCACHE_MAX_IDLE_REGIONS")'
caught "a default" settings 'is [0-9]+, not 70000' interpose 'BEFORE_CREATE=setenv("PINCACHE_MAX_IDLE_REGIONS", "64k", 0)'
caught "a printed statistic" settings 'print_stats lacks held_unmaps' library 's/held_unmaps/busy_unmaps/g'
caught "an MCA parameter" mca_parameters 'max_idle_regions does not take' \
    library 's/max_idle_regions/max_lazy_regions/g'

caught "a long flag" flags "unexpected argument '--gone'" program '/#--device/--gone' ''
caught "a short flag" flags "unexpected argument '-Z'" program '/#-t/-Z' ''
caught "a flag's value" flags "invalid value 'gone'" program '/io-uring/gone' ''

caught "a JSON field of transfer" json_fields 'cached.hits is missing' program '' 's/"hits"/"hit_count"/'
caught "a JSON field of doctor" json_fields 'rdma_ports...state is missing' program '' 's/"state"/"status"/'
caught "a JSON type" json_fields 'threads is float, not integer' program '' 's/("threads": 4)/\1.0/'
caught "a JSON value" json_fields 'not true of' program '' 's/"not_cached"/"uncached"/'
allowed "new JSON fields" json_fields program '' 's/\{$/{"added": 1,/'
[ "$failures" = 0 ]
