// Command kms-loadtest measures Kubernetes KMS plugins.
package main

import (
	"context"
	"fmt"
	"os"
	"os/signal"
	"syscall"
	"time"

	"github.com/spf13/cobra"

	"github.com/kmsgateway/kms-gateway/internal/buildinfo"
	"github.com/kmsgateway/kms-gateway/loadtest/bench"
	"github.com/kmsgateway/kms-gateway/loadtest/drive"
	"github.com/kmsgateway/kms-gateway/loadtest/report"
	"github.com/kmsgateway/kms-gateway/loadtest/rig"
)

func main() {
	root := &cobra.Command{
		Use: "kms-loadtest", Version: buildinfo.Version(), SilenceUsage: true, SilenceErrors: true,
		Long: "kms-loadtest measures any Kubernetes KMS plugin. Its unit is a pair: encrypt, decrypt, compare.",
		Example: `  kms-loadtest run --socket /tmp/kms.sock --callers 64
  kms-loadtest bench --gateway bin/kms-gateway`,
		CompletionOptions: cobra.CompletionOptions{DisableDefaultCmd: true},
	}
	root.SetFlagErrorFunc(func(_ *cobra.Command, err error) error { return fmt.Errorf("%w; see --help", err) })
	root.AddCommand(runCommand(), benchCommand(), floorCommand())
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	err := root.ExecuteContext(ctx)
	stop()
	if err != nil {
		fmt.Fprintln(os.Stderr, "kms-loadtest:", err)
		os.Exit(1)
	}
}

func outputFlags(cmd *cobra.Command) *report.Output {
	out := &report.Output{Table: os.Stdout, Progress: os.Stderr}
	cmd.Flags().StringVar(&out.JSON, "json", "", "also write the results to this file, as JSON")
	cmd.Flags().StringVar(&out.Chart, "chart", "", "also draw the percentiles in this file, as SVG")
	cmd.Flags().SortFlags = false
	return out
}

func socketFlag(cmd *cobra.Command) *string {
	socket := cmd.Flags().String("socket", "", "path of the Unix socket (required)")
	cobra.CheckErr(cmd.MarkFlagRequired("socket"))
	return socket
}

func runCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use: "run", Short: "Drive a running plugin's socket", Args: cobra.NoArgs,
		Long: "Drive a running plugin's socket. The calls are real: they may reach its key service, " +
			"and use up its quota.\n" +
			"The exit status is 1 if any pair fails.",
		Example: `  # Closed loop: 64 callers, each as fast as it is answered
  kms-loadtest run --socket /tmp/kms.sock --callers 64

  # Open loop: 500 pairs a second, each timed from when it was due
  kms-loadtest run --socket /tmp/kms.sock --api v1 --rate 500 --json out.json --chart out.svg`,
	}
	var load drive.Load
	f, socket := cmd.Flags(), socketFlag(cmd)
	api := f.String("api", "v2", "KMS API: v1 or v2")
	f.IntVar(&load.Callers, "callers", 0, "most pairs in flight (default 1, or 256 with --rate)")
	f.Float64Var(&load.Rate, "rate", 0, "pairs a second, for an open loop")
	f.DurationVar(&load.Duration, "duration", 10*time.Second, "length of the run")
	f.IntVar(&load.Pairs, "pairs", 0, "run this many pairs, in place of --duration")
	f.IntVar(&load.Size, "size", 32, "bytes in a plaintext")
	f.DurationVar(&load.Timeout, "timeout", 3*time.Second, "deadline of each call")
	cmd.MarkFlagsMutuallyExclusive("duration", "pairs")
	out := outputFlags(cmd)
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		if !f.Changed("callers") {
			load.Callers = 1
			if load.Rate > 0 {
				load.Callers = 256
			}
		}
		return runDrive(cmd.Context(), *socket, *api, load, *out)
	}
	return cmd
}

func benchCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use: "bench [SCENARIO...]", Short: "Run scenarios on a stand-in for AWS, beside the references",
		Long: `Start the gateway, the floor and the peer on a loopback TLS stand-in for AWS, and run scenarios.
With none named, all but the last two run.

  steady            1 caller, 64 callers and 500 pairs a second, in alternating rounds
  tracing           the envelope format with none, 1% and all of its calls traced
  cold-start        a restart, then 200 reads
  hang              KMS accepts requests and never answers
  throttle          KMS refuses each request as past its quota
  throttle-half     KMS refuses a random half of all requests, during 800 reads
  slow              KMS answers after 2.5 s, and the caller waits 3 s
  dead-data         100 good reads among 1,500 under a deleted key, on one connection
  quota             three plugins are offered 90 reads a second, on a quota of 50 that a neighbour shares
  no-quota          the same, with every request throttled
  quota-restart     three idle gateways restart with 3,000 known KEKs, beside a busy neighbour
  credential-race   the plugin starts with the node's role, and the right one comes later
  memory-calls      peak memory over --calls
  memory-headers    peak memory over --headers, each valid and unseen`,
		Example: `  kms-loadtest bench --gateway bin/kms-gateway --peer /path/to/aws-encryption-provider
  kms-loadtest bench steady --gateway bin/kms-gateway --latency 20ms --chart steady.svg`,
	}
	var opts bench.Options
	f := cmd.Flags()
	f.StringVar(&opts.Gateway, "gateway", "kms-gateway", "the gateway's binary")
	f.StringVar(&opts.Peer, "peer", "", "a binary of aws-encryption-provider to compare with")
	f.StringVar(&opts.Last, "last-release", "", "a kms-gateway binary of the last release to compare with")
	f.StringVar(&opts.API, "api", "v2", "KMS API: v1 or v2")
	f.DurationVar(&opts.Latency, "latency", 5*time.Millisecond, "delay of each reply from KMS")
	f.IntVar(&opts.Runs, "runs", 1, "run each scenario this often, and report the median of each measure")
	f.IntVar(&opts.Rounds, "rounds", 9, "turns that each target gets in steady and tracing")
	f.DurationVar(&opts.Round, "round", 300*time.Millisecond, "length of a turn")
	f.IntVar(&opts.Calls, "calls", 10_000_000, "calls in memory-calls; a pair is two")
	f.IntVar(&opts.Headers, "headers", 100_000, "headers in memory-headers")
	out := outputFlags(cmd)
	cmd.RunE = func(cmd *cobra.Command, args []string) (err error) {
		opts.Scenarios = args
		if len(args) == 0 {
			opts.Scenarios = []string{
				"steady", "tracing", "cold-start", "hang", "throttle", "throttle-half", "slow", "dead-data",
				"quota", "no-quota", "quota-restart", "credential-race",
			}
		}
		opts.Self, err = os.Executable()
		if err != nil {
			return err
		}
		return runBench(cmd.Context(), opts, *out)
	}
	return cmd
}

func floorCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use: "floor", Short: "Serve a stock gRPC server that only echoes, with as many bytes as an envelope",
		Args:    cobra.NoArgs,
		Example: "  kms-loadtest floor --socket /tmp/floor.sock",
	}
	socket := socketFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, _ []string) error { return rig.ServeFloor(cmd.Context(), *socket) }
	return cmd
}
