#!/bin/sh
# Runs rows of workloads.tsv (all by default) and prints their table. `make bench-peers` builds the drivers
# and calls this. Each measurement is a process of its own, and the contenders take turns in every round,
# so that a slow spell of the machine falls on all of them.
#
# Usage: [ROUNDS=N] [CHART=FILE.svg] run.sh DRIVER_DIRECTORY [ROW]...
set -eu
here=$(cd "$(dirname "$0")" && pwd)
drivers=${1:?usage: run.sh DRIVER_DIRECTORY [ROW]...}
shift
: "${ROUNDS:=3}"
export LC_ALL=C

grep -v '^#' "$here/workloads.tsv" >"$drivers/all-rows"
[ $# -gt 0 ] || set -- '[^	]*'
for row; do
    grep "^$row	" "$drivers/all-rows" || {
        echo "run.sh: no row is called $row. There are: $(cut -f1 "$drivers/all-rows" | xargs)" >&2
        exit 2
    }
done >"$drivers/rows"

# Rows that share a workload share its measurements.
awk -F '\t' '{
    count = split($5 "," $6 "," $7, contenders, ",")
    for (i = 1; i <= count; i++)
        if (contenders[i] != "-" && !seen[$2, contenders[i]]++)
            print $2, contenders[i]
}' "$drivers/rows" | sort -s -k1,1 >"$drivers/runs"

status=0
for round in $(seq "$ROUNDS"); do
    echo "round $round of $ROUNDS" >&2
    while read -r workload contender; do
        driver=${contender%%-*}
        variant=${contender#"$driver"}
        if ! figure=$(timeout 30 "$drivers/$driver" "$workload" "${variant#-}" </dev/null); then
            echo "run.sh: $contender failed on $workload" >&2
            figure=failed
            # A peer's failure is shown in the table. Only ours fails the run.
            case $driver in pincache | rust | component) status=1 ;; esac
        fi
        printf '%s\t%s\t%s\n' "$workload" "$contender" "$figure"
    done <"$drivers/runs"
done >"$drivers/samples"

report() {
    sort -t '	' -k3,3g "$drivers/samples" | awk -F '\t' -f "$here/results.awk" -f "$here/$1" - "$drivers/rows"
}

report table.awk
echo
echo "$(cat "$drivers/versions"); $(sed -n 's/^model name.*: //p' /proc/cpuinfo | head -n 1), $(nproc) cores, Linux $(uname -r | cut -d. -f1,2)."
[ -z "${CHART-}" ] || report chart.awk >"$CHART"
exit $status
