# Prints the rows of results.awk as a Markdown table.

function cell(contender,    value) {
    value = figure(contender)
    if (value == "" || value == "failed")
        return value
    return sprintf(value < 100 ? "%.1f %s" : "%.0f %s", value, unit)
}

BEGIN {
    print "| Row | Workload | pincache | Component | UCX | UCX, limit | grdma | No cache | Floor | Ratio | Target | |"
    print "|---|---|--:|--:|--:|--:|--:|--:|--:|--:|--:|---|"
}

{
    printf "| `%s` | %s | %s | %s | %s | %s | %s | %s | %s | %s | %s | %s |\n", name, title,
        ours == "component" ? "" : cell(ours), cell("component"), cell("ucx"), cell("ucx-limit"), cell("grdma"), cell("bare"), cell("floor"),
        ratio == "" ? "" : sprintf("%.2f", ratio), target == "-" ? "" : target, verdict
}
