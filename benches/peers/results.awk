# Reads the samples, sorted by value, and then the rows. For each row it sets the variables that
# table.awk and chart.awk print: name, unit, target, ours, title and ratio ("" if unknown).

# The figure of one contender on this row's workload: a number, "failed", or "" if it did not run.
function figure(contender,    key) {
    key = workload SUBSEP contender
    if (key in failed)
        return "failed"
    if (!(key in taken))
        return ""
    return samples[key, statistic[key] == "best" ? 1 : int((taken[key] + 1) / 2)]
}

NR == FNR {
    key = $1 SUBSEP $2
    if ($3 == "failed") {
        failed[key] = 1
    } else {
        samples[key, ++taken[key]] = $3 + 0
        statistic[key] = $4
    }
    next
}

{
    name = $1; workload = $2; unit = $3; target = $4; ours = $5; title = $8
    best = ""
    count = split($6, baselines, ",")
    for (i = 1; i <= count; i++) {
        value = figure(baselines[i])
        if (value != "failed" && (best == "" || value < best))
            best = value
    }
    ratio = best == "" || figure(ours) == "failed" ? "" : figure(ours) / best
}
