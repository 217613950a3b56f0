#!/usr/bin/env bash
# Fails if the tree or an installation of it breaks the release. `make test-compat` calls it.
#
# Usage: run.sh PREFIX WORK_DIRECTORY
set -eu

prefix=$(realpath "$1") work=$(realpath "$2")
cd "$(dirname "$0")/../.."
# shellcheck source=capi/tests/runner.sh
. capi/tests/runner.sh
# shellcheck source=tests/compat/checks.sh
. tests/compat/checks.sh
forget_settings

check "Rust items, types and traits" rust_api
check "cargo features" rust_features
check "C constants, types and layouts" c_header
check "C symbols" c_symbols
check "settings: spellings" spellings
check "settings: defaults, effects, variables and printed statistics" settings
check "settings: MCA parameters" mca_parameters
check "flags" flags
check "JSON fields" json_fields
[ "$failures" = 0 ]
