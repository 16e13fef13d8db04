package main

import (
	"time"

	"github.com/schollz/progressbar/v3"

	"github.com/backstop/backstop/deadletter"
)

// withProgress returns q with a bar on the terminal, and a function to remove it.
func (a *app) withProgress(q deadletter.Queue, doing string) (deadletter.Queue, func()) {
	if !a.terminal.err {
		return q, func() {}
	}
	var bar *progressbar.ProgressBar
	q.Progress = func(r deadletter.Report) {
		if r.Total == 0 {
			return
		}
		if bar == nil {
			bar = progressbar.NewOptions(r.Total,
				progressbar.OptionSetWriter(a.err), progressbar.OptionSetDescription(doing), progressbar.OptionShowCount(),
				progressbar.OptionThrottle(100*time.Millisecond), progressbar.OptionClearOnFinish())
		}
		_ = bar.Set(r.Read) // A bar that cannot be drawn stops nothing.
	}
	return q, func() {
		if bar != nil {
			_ = bar.Clear()
		}
	}
}
