package main

import (
	"os"
	"time"

	"github.com/schollz/progressbar/v3"
	"github.com/spf13/cobra"
	"golang.org/x/term"
	"golang.org/x/time/rate"
)

// progressLine is the time between lines of progress where there is no terminal.
const progressLine = 10 * time.Second

// progress draws a bar on standard error if that is a terminal. The total that
// update is given may change, and is 0 while unknown. Call finish before printing.
func progress(cmd *cobra.Command, label string) (update func(done, total int64), finish func()) {
	out, ok := cmd.ErrOrStderr().(*os.File)
	if !ok || !term.IsTerminal(int(out.Fd())) {
		return progressInLines(cmd, label), func() {}
	}
	var bar *progressbar.ProgressBar
	update = func(done, total int64) {
		total = max(total, done, 1)
		if bar == nil {
			bar = progressbar.NewOptions64(total,
				progressbar.OptionSetWriter(out), progressbar.OptionSetDescription(label),
				progressbar.OptionShowCount(), progressbar.OptionSetPredictTime(true),
				progressbar.OptionThrottle(100*time.Millisecond), progressbar.OptionClearOnFinish(),
				progressbar.OptionSetRenderBlankState(true))
		} else if total != bar.GetMax64() {
			bar.ChangeMax64(total)
		}
		// A full bar never draws again, and the total may yet grow.
		_ = bar.Set64(min(done, total-1))
	}
	return update, func() {
		if bar != nil {
			_ = bar.Finish()
		}
	}
}

func progressInLines(cmd *cobra.Command, label string) func(done, total int64) {
	began := time.Now()
	lines := rate.Sometimes{Interval: progressLine}
	lines.Do(func() {}) // A quick run prints none.
	return func(done, total int64) {
		lines.Do(func() {
			left := time.Duration(float64(time.Since(began)) * float64(max(total-done, 0)) / float64(max(done, 1)))
			cmd.PrintErrf("%s: %d of %d, with about %v left\n", label, done, max(total, done), left.Round(time.Second))
		})
	}
}
