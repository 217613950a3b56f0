#!/usr/bin/env bash
# Counts the instructions that the C library runs for a hit and its release, and fails above a limit.
# Unlike a time, that number is the same on every x86-64 processor.
#
# Usage: instructions.sh PREFIX WORK_DIRECTORY LIMIT
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
prefix=$1 work=$2 limit=$3
hits=10000

"${CC:-cc}" -O2 -Wall -Wextra -Werror "-I$prefix/include" "$here/instructions.c" -o "$work/instructions" \
    "-L$prefix/lib" "-Wl,-rpath,$prefix/lib" -lpincache

# count HITS FLAGS: all that runs inside the two functions, what they call included.
count() {
    valgrind --tool=callgrind --callgrind-out-file=/dev/null --toggle-collect=pincache_register \
        --toggle-collect=pincache_release "$work/instructions" "$@" 2>&1 | awk '/Collected :/ { print $NF }'
}

# each FLAGS: the difference of two runs leaves the miss and the first hit out.
each() {
    echo $((($(count $((2 * hits)) "$1") - $(count $hits "$1")) / hits))
}

fast=$(each 0) general=$(each 4)
echo "a hit and its release: $fast instructions, of at most $limit; off the fast path: $general"
((fast > 0 && fast <= limit))
# The control: an exact request takes the general path, which the limit must refuse.
((general > limit))
