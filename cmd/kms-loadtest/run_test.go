package main

import (
	"encoding/json"
	"encoding/xml"
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/kmsgateway/kms-gateway/internal/testing/testbed"
	"github.com/kmsgateway/kms-gateway/loadtest/bench"
	"github.com/kmsgateway/kms-gateway/loadtest/drive"
	"github.com/kmsgateway/kms-gateway/loadtest/report"
	"github.com/kmsgateway/kms-gateway/loadtest/rig"
)

func TestMain(m *testing.M) { testbed.Main(m) }

func TestDriveReportsInEachForm(t *testing.T) {
	t.Parallel()
	socket, dir := testbed.SocketPath(t)+"<&", t.TempDir()
	load := drive.Load{Callers: 4, Pairs: 20, Size: 32, Timeout: testbed.Patience}
	var table strings.Builder
	out := report.Output{
		Table:    &table,
		Progress: io.Discard,
		JSON:     filepath.Join(dir, "json"),
		Chart:    filepath.Join(dir, "svg"),
	}
	err := runDrive(t.Context(), socket, "v2", load, out)
	if err == nil || !strings.Contains(err.Error(), socket) {
		t.Fatalf("with no plugin: got %v, want an error that names the socket", err)
	}
	go func() { _ = rig.ServeFloor(t.Context(), socket) }()
	for _, api := range []string{"v1", "v2"} {
		testbed.Eventually(t, "drives "+api, func() error {
			return runDrive(t.Context(), socket, api, load, out)
		})
		testbed.Must(t, testbed.Mentions(table.String(), "KMS "+api, "4 callers", "P99"))
		if row := readReport(t, out.JSON).Rows[0]; row.Pairs != 20 || row.P50 <= 0 {
			t.Errorf("got %+v, want 20 timed pairs", row)
		}
		svg, err := os.ReadFile(out.Chart)
		testbed.Must(t, err)
		var chart struct {
			Dots []struct{} `xml:"circle"`
		}
		if err := xml.Unmarshal(svg, &chart); err != nil || len(chart.Dots) != 1 {
			t.Errorf("the chart has %d dots, want 1: %v", len(chart.Dots), err)
		}
	}
}

func TestBenchBringsValidUnseenHeaders(t *testing.T) {
	t.Parallel()
	out := report.Output{Table: io.Discard, Progress: io.Discard, JSON: filepath.Join(t.TempDir(), "json")}
	opts := bench.Options{Scenarios: []string{"stedy"}, Rounds: 1, Round: time.Second, Calls: 20, Headers: 20}
	opts.Gateway, opts.API = testbed.Binary(t, "kms-gateway"), "v2"
	if err := runBench(t.Context(), opts, out); err == nil || !strings.Contains(err.Error(), "steady") {
		t.Errorf("got %v, want an error that lists the scenarios", err)
	}
	opts.Scenarios = []string{"memory-headers"}
	testbed.Must(t, runBench(t.Context(), opts, out))
	row := readReport(t, out.JSON).Rows[0]
	if row.Pairs != 20 || row.Failed != 0 || row.Connections == 0 || row.PeakMiB == 0 {
		t.Errorf("got %+v, want 20 good pairs, a connection and a peak", row)
	}
}

func TestBenchReadsGoodDataAmongDead(t *testing.T) {
	t.Parallel()
	out := report.Output{Table: io.Discard, Progress: io.Discard, JSON: filepath.Join(t.TempDir(), "json")}
	opts := bench.Options{Scenarios: []string{"dead-data"}, Rounds: 1, Round: time.Second, Calls: 20, Headers: 20}
	opts.Gateway, opts.API = testbed.Binary(t, "kms-gateway"), "v2"
	testbed.Must(t, runBench(t.Context(), opts, out))
	rows := readReport(t, out.JSON).Rows
	if len(rows) != 2 || rows[0].Pairs != 100 || rows[1].Pairs != 100 {
		t.Errorf("got %+v, want 100 good reads in each format", rows)
	}
}

func readReport(t *testing.T, path string) (r report.Report) {
	t.Helper()
	data, err := os.ReadFile(path)
	testbed.Must(t, err)
	testbed.Must(t, json.Unmarshal(data, &r))
	return r
}
