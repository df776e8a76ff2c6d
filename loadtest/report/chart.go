package report

import (
	"bytes"
	"fmt"
	"html"
	"math"
	"slices"
	"time"
)

// chart draws each row's percentiles on one logarithmic axis, as SVG.
func (r *Report) chart() []byte {
	const width, left, right, top, step = 900, 150, 640, 84, 20
	rows := slices.DeleteFunc(slices.Clone(r.Rows), func(row Row) bool { return row.P50 <= 0 })
	low, high := 5.0, 6.0
	for _, row := range rows {
		low = min(low, math.Floor(math.Log10(float64(row.P50))))
		high = max(high, math.Ceil(math.Log10(float64(row.P99))))
	}
	x := func(d time.Duration) int { return left + int((math.Log10(float64(d))-low)/(high-low)*(right-left)) }
	var grid, body bytes.Buffer
	text := func(x, y int, attributes, s string) {
		fmt.Fprintf(&body, "<text x=\"%d\" y=\"%d\" %s>%s</text>\n", x, y, attributes, html.EscapeString(s))
	}
	const bold, end = `font-weight="bold"`, `text-anchor="end"`
	text(12, 24, bold, "Time of an encrypt and decrypt pair: dot at p50, bar to p99, notch at p90 (logarithmic)")
	text(12, 44, `fill="#555555"`, r.Title)
	columns := func(y int, attributes string, cells ...string) {
		for i, cell := range cells {
			text(right+85+80*i, y, attributes, cell)
		}
	}
	columns(top-10, end+" "+bold, "p50", "p99", "pairs/s")
	y, group := top-step/2, ""
	for _, row := range rows {
		if name := row.Scenario + ", " + row.Load; name != group {
			group, y = name, y+step+6
			text(12, y, bold, name)
		}
		y += step
		color := "#1f6fb2"
		if row.Target == "floor" || row.Target == "peer" {
			color = "#777777"
		}
		label := row.Target
		if row.Failed > 0 {
			color, label = "#b2361f", fmt.Sprintf("%s, %d failed", label, row.Failed)
		}
		text(24, y, `fill="`+color+`"`, label)
		fmt.Fprintf(&body,
			`<rect x="%d" y="%d" width="%d" height="4" fill="%s"/><rect x="%d" y="%[6]d" width="2" height="10" `+
				`fill="%[4]s"/><circle cx="%[1]d" cy="%[7]d" r="5" fill="%[4]s"/>`+"\n",
			x(row.P50), y-6, x(row.P99)-x(row.P50)+1, color, x(row.P90), y-9, y-4)
		columns(y, end, Short(row.P50), Short(row.P99), fmt.Sprintf("%.0f", row.PerSecond))
	}
	for power := low; power <= high; power++ {
		d := time.Duration(math.Pow(10, power))
		fmt.Fprintf(&grid, "<rect x=\"%d\" y=\"%d\" width=\"1\" height=\"%d\" fill=\"#dddddd\"/>\n",
			x(d), top-4, y+12-top)
		text(x(d), top-10, `text-anchor="middle"`, Short(d))
	}
	return fmt.Appendf(nil,
		`<svg xmlns="http://www.w3.org/2000/svg" width="%d" height="%d" viewBox="0 0 %[1]d %[2]d" `+
			`font-family="sans-serif" font-size="13">
<rect width="%[1]d" height="%[2]d" fill="white"/>
%s%s</svg>
`, width, y+step, grid.Bytes(), body.Bytes())
}
