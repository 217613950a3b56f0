# Prints the rows of results.awk as a Markdown table, and on stderr those that are above their targets.

function cell(contender,    value) {
    value = figure(contender)
    if (value == "" || value == "failed")
        return value
    return sprintf(value < 100 ? "%.1f %s" : "%.0f %s", value, unit)
}

BEGIN {
    print "| Row | Workload | pincache | Component | UCX | UCX, limit | grdma | No cache | Floor | Ratio |"
    print "|---|---|--:|--:|--:|--:|--:|--:|--:|--:|"
}

{
    printf "| `%s` | %s | %s | %s | %s | %s | %s | %s | %s | %s |\n", name, title,
        ours == "component" ? "" : cell(ours), cell("component"), cell("ucx"), cell("ucx-limit"), cell("grdma"), cell("bare"), cell("floor"),
        ratio == "" ? "" : sprintf("%.2f", ratio)
    if (ratio != "" && target != "-" && ratio > target + 0)
        above = above sprintf(" %s %.2f (%s)", name, ratio, target)
}

END {
    fflush()
    if (above != "")
        print "Above their targets:" above >"/dev/stderr"
}
