// Package report writes results as a table, JSON and a chart.
package report

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strconv"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/kmsgateway/kms-gateway/loadtest/drive"
)

// Row is one target under one load.
type Row struct {
	Scenario string `json:"scenario"`
	Load     string `json:"load"`
	Target   string `json:"target"`
	drive.Result
	// Connections counts those that the plugin opened to KMS since it started.
	Connections int     `json:"tlsConnections,omitempty"`
	PeakMiB     float64 `json:"peakMiB,omitempty"`
	Note        string  `json:"note,omitempty"`
}

// Check is a figure beside what is required of it.
type Check struct {
	Measure  string  `json:"measure"`
	Value    float64 `json:"value"`
	Required string  `json:"required,omitempty"`
	Missed   bool    `json:"missed"`
}

// Medians keeps, of the checks of each measure, the one with the middle value.
func Medians(checks []Check) []Check {
	var measures []string
	runs := map[string][]Check{}
	for _, c := range checks {
		if runs[c.Measure] == nil {
			measures = append(measures, c.Measure)
		}
		runs[c.Measure] = append(runs[c.Measure], c)
	}
	var medians []Check
	for _, measure := range measures {
		same := runs[measure]
		slices.SortFunc(same, func(a, b Check) int { return cmp.Compare(a.Value, b.Value) })
		medians = append(medians, same[len(same)/2])
	}
	return medians
}

// Report is the outcome of a run.
type Report struct {
	Title  string  `json:"title"`
	Rows   []Row   `json:"rows"`
	Checks []Check `json:"checks,omitempty"`
}

// Output says where a report goes. The two paths are optional.
type Output struct {
	Table, Progress io.Writer
	JSON, Chart     string
}

// Write writes the report in each form that out asks for.
func (r *Report) Write(out Output) error {
	_, err := io.WriteString(out.Table, r.table())
	if out.JSON != "" {
		data, jsonErr := json.MarshalIndent(r, "", "  ")
		//nolint:gosec // Figures are no secret.
		err = errors.Join(err, jsonErr, os.WriteFile(out.JSON, append(data, '\n'), 0o644))
	}
	if out.Chart != "" {
		err = errors.Join(err, os.WriteFile(out.Chart, r.chart(), 0o644)) //nolint:gosec // As above.
	}
	return err
}

func (r *Report) table() string {
	var text strings.Builder
	w := tabwriter.NewWriter(&text, 0, 0, 2, ' ', 0)
	fmt.Fprintf(w,
		"%s\n\nSCENARIO\tLOAD\tTARGET\tPAIRS\tFAILED\tWRONG\tPAIRS/S\tP50\tP90\tP99\tP99.9\tMAX\tTLS\tMiB\tNOTE\n",
		r.Title)
	for _, row := range r.Rows {
		fmt.Fprintf(w, "%s\t%s\t%s\t%d\t%d\t%d\t%.0f\t%s\t%s\t%s\t%s\t%s\t%s\t%s\t%s\n",
			row.Scenario, row.Load, row.Target, row.Pairs, row.Failed, row.Wrong, row.PerSecond,
			Short(row.P50), Short(row.P90), Short(row.P99), Short(row.P999), Short(row.Max),
			optional(float64(row.Connections)), optional(row.PeakMiB), row.Note)
	}
	if len(r.Checks) > 0 {
		fmt.Fprint(w, "\nMEASURE\tVALUE\tREQUIRED\tVERDICT\n")
	}
	for _, c := range r.Checks {
		verdict := ""
		if c.Missed {
			verdict = "MISSED"
		} else if c.Required != "" {
			verdict = "met"
		}
		fmt.Fprintf(w, "%s\t%.2f\t%s\t%s\n", c.Measure, c.Value, c.Required, verdict)
	}
	_ = w.Flush()
	return text.String()
}

func optional(v float64) string {
	if v == 0 {
		return "-"
	}
	return strconv.FormatFloat(v, 'f', 0, 64)
}

// Short writes a duration to three digits, and none as a dash.
func Short(d time.Duration) string {
	if d == 0 {
		return "-"
	}
	unit := time.Duration(1)
	for d/unit >= 1000 {
		unit *= 10
	}
	return d.Round(unit).String()
}
