package console

import (
	"slices"
	"time"
)

// The size of a chart, in the units of its SVG.
const (
	chartBars   = 32
	barPitch    = 5
	chartHeight = 32
)

type bar struct {
	X, Y, Height int
	Empty        bool
}

// chart counts times in equal spans between from and to.
func chart(times []time.Time, from, to time.Time) []bar {
	counts := make([]int, chartBars)
	for _, t := range times {
		i := chartBars - 1
		if t.Before(to) {
			i = min(int(chartBars*float64(t.Sub(from))/float64(to.Sub(from))), i)
		}
		counts[i]++
	}
	most := slices.Max(counts)
	bars := make([]bar, chartBars)
	for i, n := range counts {
		height := 2 + (chartHeight-2)*n/most
		bars[i] = bar{X: i * barPitch, Y: chartHeight - height, Height: height, Empty: n == 0}
	}
	return bars
}
