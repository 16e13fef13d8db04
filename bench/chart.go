package main

import (
	"fmt"
	"html"
	"strings"
)

// chart draws the median rates as bars on one scale, with their spreads as lines.
// It has a background of its own, to be legible on a dark page too.
func chart(results []result) string {
	const width, margin, left, longest, line = 760, 20, 160, 520, 20
	var top float64
	var charted []result
	for _, r := range results {
		if !r.charted {
			continue
		}
		charted = append(charted, r)
		for _, c := range r.contenders {
			s, _ := r.spread(c.name, rate)
			top = max(top, s.high)
		}
	}
	x := func(rate float64) float64 { return left + max(longest*rate/top, 1) }

	const heading = "Messages a second: the median, with a line from the slowest run to the fastest"
	var b strings.Builder
	y := margin + 10
	text := func(x float64, attributes, s string) {
		fmt.Fprintf(&b, `<text x="%.1f" y="%d"%s>%s</text>`+"\n", x, y, attributes, html.EscapeString(s))
	}
	text(margin, ` fill="#59636e"`, heading)
	for _, r := range charted {
		y += line + 14
		text(margin, ` font-weight="bold"`, r.title)
		for _, c := range r.contenders {
			y += line
			s, _ := r.spread(c.name, rate)
			colour := "#b6bfc9"
			if c.ours() {
				colour = "#2f81f7"
			}
			text(left-8, ` text-anchor="end"`, c.name)
			fmt.Fprintf(&b, `<rect x="%d" y="%d" width="%.1f" height="15" fill="%s"/>`+"\n", left, y-12, x(s.median)-left, colour)
			fmt.Fprintf(&b, `<path d="M%.1f %.1fH%.1f" stroke="#1f2328"/>`+"\n", x(s.low), float64(y)-4.5, x(s.high))
			text(x(s.high)+6, "", number(s.median))
		}
	}
	return fmt.Sprintf(`<svg xmlns="http://www.w3.org/2000/svg" width="%d" height="%d" viewBox="0 0 %[1]d %[2]d" role="img" font-family="system-ui, sans-serif" font-size="13" fill="#1f2328">
<title>%s</title>
<rect width="100%%" height="100%%" rx="6" fill="#fff"/>
%s</svg>
`, width, y+margin, heading, b.String())
}
