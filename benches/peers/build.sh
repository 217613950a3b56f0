#!/bin/sh
# Builds the driver for each named contender into DIRECTORY. pincache must be installed in DIRECTORY/prefix.
# UCX is conda-forge's where tests/system/install.sh has put it, and otherwise the system's.
#
# Usage: build.sh DIRECTORY CONTENDER...
set -eu
here=$(cd "$(dirname "$0")" && pwd)
# shellcheck source=tests/system/paths.sh
. "$here/../../tests/system/paths.sh"
mkdir -p "$1"
out=$(cd "$1" && pwd)
shift

ucx=$PINCACHE_CONDA_PREFIX
[ -e "$ucx/include/ucs/memory/rcache.h" ] || ucx=/usr

compile() {
    "${CC:-cc}" -std=gnu11 -D_GNU_SOURCE -O2 -g -Wall -Wextra -Werror -pthread \
        -DCONTENDER="\"contenders/$contender.h\"" -o "$out/$contender" "$here/driver.c" "$here/measure.c" "$@"
}

# shellcheck disable=SC2046 # mpicc prints lists of words
for contender; do
    case $contender in
    pincache) compile -DUCX_LIBRARY="\"$(find "$ucx/lib" -maxdepth 2 -name libucs.so.0 | head -n 1)\"" -I"$out/prefix/include" -L"$out/prefix/lib" -Wl,-rpath,"$out/prefix/lib" -lpincache ;;
    ucx) compile -isystem "$ucx/include" -L"$ucx/lib" -Wl,-rpath,"$ucx/lib" -lucs -lucm ;;
    grdma) compile $(mpicc --showme:incdirs | sed 's/[^ ]*/-isystem &/g') $(mpicc --showme:libdirs | sed 's/[^ ]*/-L&/g') -lopen-pal ;;
    component)
        make -s -C "$here/../.." install-openmpi PREFIX="$out/prefix" DESTDIR=
        compile $(mpicc --showme:incdirs | sed 's/[^ ]*/-isystem &/g') $(mpicc --showme:libdirs | sed 's/[^ ]*/-L&/g') -lopen-pal \
            -DCOMPONENT_PATH="\"$out/prefix/lib/openmpi:$(ompi_info --path pkglibdir --parsable | cut -d: -f3)\""
        ;;
    bare) compile ;;
    floor)
        "${CC:-cc}" -O2 -Wall -Wextra -Werror -fPIC -shared -o "$out/libempty.so" "$here/empty.c"
        compile -L"$out" -Wl,-rpath,"$out" -lempty
        ;;
    esac
done

echo "UCX $(awk '/define UCP_API_M(AJ|IN)OR / { printf "%s%s", dot, $3; dot = "." }' "$ucx/include/ucp/api/ucp_version.h")," \
    "Open MPI $(ompi_info --version | sed -n '1s/.* v//p')" >"$out/versions"
