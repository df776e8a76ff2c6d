package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"strings"
	"text/tabwriter"

	"github.com/spf13/cobra"

	"github.com/kmsgateway/kms-gateway/internal/operator/verdict"
	"github.com/kmsgateway/kms-gateway/internal/text"
)

// format is the value of --output.
type format string

const (
	formatTable format = "table"
	formatJSON  format = "json"
)

func outputFlag(cmd *cobra.Command) *format {
	f := formatTable
	cmd.Flags().VarP(&f, "output", "o", "table or json")
	completeWith(cmd, "output", string(formatTable), string(formatJSON))
	return &f
}

// completeWith offers a flag's values to the shell.
func completeWith(cmd *cobra.Command, flag string, values ...string) {
	cobra.CheckErr(cmd.RegisterFlagCompletionFunc(flag,
		cobra.FixedCompletions(values, cobra.ShellCompDirectiveNoFileComp)))
}

func (f *format) String() string { return string(*f) }
func (*format) Type() string     { return "format" }

func (f *format) Set(value string) error {
	*f = format(value)
	if *f != formatTable && *f != formatJSON {
		return errors.New("give table or json")
	}
	return nil
}

// show prints result as JSON, or has describe lay it out.
func show[T any](cmd *cobra.Command, f *format, result T, describe func(*table, T)) error {
	if *f == formatJSON {
		encoder := json.NewEncoder(cmd.OutOrStdout())
		encoder.SetIndent("", "  ")
		encoder.SetEscapeHTML(false)
		return failed(encoder.Encode(result))
	}
	t := newTable(cmd.OutOrStdout())
	describe(t, result)
	return failed(t.w.Flush())
}

// table aligns consecutive rows. A row of one cell, or none, ends the alignment.
type table struct{ w *tabwriter.Writer }

func newTable(w io.Writer) *table { return &table{tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)} }

func (t *table) row(cells ...string) {
	clean := make([]string, len(cells))
	for i, cell := range cells {
		clean[i] = text.Printable(cell)
	}
	fmt.Fprintln(t.w, strings.TrimRight(strings.Join(clean, "\t"), "\t"))
}

// rowIf leaves out a row that says nothing.
func (t *table) rowIf(label, value string) {
	if value != "" {
		t.row(label, value)
	}
}

// showFindings prints the outcome of checks, and fails if one of them did.
func showFindings(cmd *cobra.Command, f *format, all []verdict.Finding) error {
	type report struct {
		OK       bool              `json:"ok"`
		Findings []verdict.Finding `json:"findings"`
	}
	err := show(cmd, f, report{!verdict.Failed(all), all}, func(t *table, r report) {
		t.row("RESULT", "CHECK", "DETAIL")
		for _, one := range r.Findings {
			t.row(string(one.Result), strings.TrimSpace(one.Check+" "+one.Subject), one.Detail)
			if one.Cure != "" {
				t.row("", "", "cure: "+one.Cure)
			}
		}
	})
	if err == nil && verdict.Failed(all) {
		return failure{errors.New("a check failed")}
	}
	return err
}
