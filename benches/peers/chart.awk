# Draws the rows of results.awk as an SVG bar chart of ratios.

function x_of(value) {
    return LEFT + (value < MAX_RATIO ? value : MAX_RATIO) * SCALE
}

function text(x, y, anchor, words) {
    return sprintf("<text x='%d' y='%d' text-anchor='%s'>%s</text>\n", x, y, anchor, words)
}

function box(x, y, width, height, colour) {
    return sprintf("<rect x='%.1f' y='%d' width='%.1f' height='%d' fill='%s'/>\n", x, y, width, height, colour)
}

BEGIN {
    LEFT = 350; TOP = 56; ROW = 22; SCALE = 130; MAX_RATIO = 3; WIDTH = 800
}

{
    y = TOP + ROW * rows++
    bars = bars text(LEFT - 8, y + 12, "end", title ($6 == "bare" ? " *" : ""))
    if (ratio != "")
        bars = bars box(LEFT, y, x_of(ratio) - LEFT, 15, $6 == "bare" ? "#9aa5b1" : ratio <= 1 ? "#2a78b5" : "#d9822b")
    bars = bars text(WIDTH - 12, y + 12, "end", ratio == "" ? "failed" : sprintf("%.2f", ratio))
}

END {
    bottom = TOP + ROW * rows
    printf "<svg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 %d %d' font-family='sans-serif' font-size='13'>\n",
        WIDTH, bottom + 34
    printf "%s", box(0, 0, WIDTH, bottom + 34, "#fff")
    printf "%s", text(WIDTH / 2, 22, "middle", "The cost of pincache as a ratio to the best peer. Shorter is better.")
    for (tick = 0; tick <= MAX_RATIO; tick += 0.5) {
        printf "%s", box(x_of(tick), TOP - 6, 1, bottom - TOP + 6, tick == 1 ? "#777" : "#e2e2e2")
        printf "%s", text(x_of(tick), TOP - 11, "middle", tick)
    }
    printf "%s", bars
    printf "%s", text(WIDTH / 2, bottom + 22, "middle",
        "Blue: ahead of every peer. Orange: behind one. * Grey: a ratio to the same calls with no cache.")
    print "</svg>"
}
