// Command kms-gatewayctl is the operator's tool for kms-gateway.
package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/signal"
	"strings"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/kmsgateway/kms-gateway/internal/buildinfo"
	"github.com/kmsgateway/kms-gateway/internal/text"
)

const (
	exitFailed   = 1
	exitBadInput = 78
)

// failure marks a check or job that failed. Any other error is bad flags or input.
type failure struct{ error }

func (f failure) Unwrap() error { return f.error }

// failed marks err, which may be nil, as a failure.
func failed(err error) error {
	if err == nil {
		return nil
	}
	return failure{err}
}

func commands() []*cobra.Command {
	return []*cobra.Command{
		initCommand(),
		escrowCommand(),
		validateCommand(),
		doctorCommand(),
		manifestsCommand(),
		statusCommand(),
		reloadCommand(),
		checkCommand(),
		auditCommand(),
		recoverCommand(),
		rewrapCommand(),
		agentCommand(),
		clusterCommand(),
	}
}

func main() {
	releaseStartupPages()
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	context.AfterFunc(ctx, stop) // A second signal ends the process.
	os.Exit(run(ctx, os.Args[1:], os.Stdout, os.Stderr))
}

func run(ctx context.Context, args []string, stdout, stderr io.Writer) int {
	root := &cobra.Command{
		Use: "kms-gatewayctl",
		Long: "kms-gatewayctl installs and operates kms-gateway.\n\n" +
			"Exit status: 0 done, 1 a check or job failed, 78 bad flags or input.",
		SilenceUsage: true, SilenceErrors: true,
	}
	// Cobra words a version of its own by a template, and the Makefile says what those cost.
	version := root.Flags().BoolP("version", "v", false, "print the version")
	root.RunE = func(cmd *cobra.Command, _ []string) error {
		if !*version {
			return cmd.Help()
		}
		_, err := fmt.Fprintln(stdout, "kms-gatewayctl", buildinfo.Version())
		return err
	}
	root.SetFlagErrorFunc(func(cmd *cobra.Command, err error) error {
		return fmt.Errorf("%w; see %s --help", err, cmd.CommandPath())
	})
	root.AddCommand(commands()...)
	root.SetArgs(args)
	root.SetOut(stdout)
	root.SetErr(stderr)
	err := root.ExecuteContext(ctx)
	if err == nil {
		return 0
	}
	// An error may quote a key service or a file.
	prefix := "kms-gatewayctl: "
	for line := range strings.SplitSeq(err.Error(), "\n") {
		fmt.Fprintln(stderr, prefix+text.Printable(line))
		prefix = ""
	}
	if errors.As(err, new(failure)) {
		return exitFailed
	}
	return exitBadInput
}
