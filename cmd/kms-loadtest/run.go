package main

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/kmsgateway/kms-gateway/loadtest/bench"
	"github.com/kmsgateway/kms-gateway/loadtest/drive"
	"github.com/kmsgateway/kms-gateway/loadtest/report"
)

// runDrive loads the plugin at socket through API "v1" or "v2". It reports, and
// then fails if any pair did.
func runDrive(ctx context.Context, socket, api string, load drive.Load, out report.Output) error {
	if err := load.Check(); err != nil {
		return err
	}
	client, err := drive.Dial(socket, api)
	if err != nil {
		return err
	}
	defer client.Close()
	if err := load.Pair(ctx, client); err != nil {
		return fmt.Errorf("the first pair failed; check that a healthy plugin serves KMS %s at %s: %w",
			api, socket, err)
	}
	load.Progress = func(elapsed time.Duration, done, failed int64) {
		fmt.Fprintf(out.Progress, "%v: %d pairs, %d failed\n", elapsed.Round(time.Second), done, failed)
	}
	result := drive.Run(ctx, client, load)
	r := report.Report{
		Title: fmt.Sprintf("KMS %s at %s, %d-byte plaintexts", api, socket, load.Size),
		Rows:  []report.Row{{Scenario: "run", Load: load.String(), Target: "plugin", Result: result}},
	}
	if result.Failed > 0 {
		err = fmt.Errorf("%d of %d pairs failed, %d with a wrong plaintext; one error: %s",
			result.Failed, result.Pairs, result.Wrong, result.FirstError)
	}
	return errors.Join(r.Write(out), err)
}

// runBench runs scenarios and reports. A missed figure is marked, and is no error.
func runBench(ctx context.Context, opts bench.Options, out report.Output) error {
	r, err := bench.Run(ctx, opts, out.Progress)
	if len(r.Rows) == 0 {
		return err
	}
	return errors.Join(r.Write(out), err)
}
