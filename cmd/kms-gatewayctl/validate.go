package main

import (
	"cmp"
	"errors"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/kmsgateway/kms-gateway/deploy"
	"github.com/kmsgateway/kms-gateway/internal/config"
)

// validation is the outcome of validate. Scripts read it as JSON.
type validation struct {
	OK         bool          `json:"ok"`
	Error      string        `json:"error,omitempty"`
	Hash       string        `json:"hash,omitempty"`
	Backends   []config.Part `json:"backends,omitempty"`
	Warnings   []string      `json:"warnings,omitempty"`
	NotChecked []string      `json:"notChecked,omitempty"`
}

func validateCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "validate FILE",
		Short: "Check a config with no network, credentials or key files, and print its hash",
		Long: "Check a config with no network, credentials or key files, and print its hash.\n\n" +
			"The exit status is 78, as the daemon's would be, if the config is faulty.",
		Example: `  kms-gatewayctl validate config.yaml
  kms-gatewayctl validate --print-schema > config.schema.json`,
	}
	printSchema := cmd.Flags().Bool("print-schema", false, "print the config's JSON Schema, and check no file")
	output := outputFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		if *printSchema && len(args) == 0 {
			_, err := fmt.Fprint(cmd.OutOrStdout(), deploy.ConfigSchema())
			return failed(err)
		}
		if *printSchema || len(args) != 1 {
			return errors.New("give one config file, or --print-schema alone")
		}
		result, err := validateFile(args[0])
		if err != nil {
			result.Error = err.Error()
		}
		return cmp.Or(err, show(cmd, output, result, describeValidation))
	}
	return cmd
}

func validateFile(name string) (validation, error) {
	file, err := config.ReadFile(name)
	if err != nil {
		return validation{}, err
	}
	warnings, parts, err := file.Review()
	if err != nil {
		return validation{}, fmt.Errorf("%s: %w", name, err)
	}
	for _, need := range file.Needs() {
		warnings = append(warnings, fmt.Sprintf("backend %s, on a node: %s; %s", need.Backend, need.Detail, need.Cure))
	}
	return validation{OK: true, Hash: file.Hash(), Backends: parts, Warnings: warnings, NotChecked: []string{
		"that the keys exist and the credentials work; run doctor --config on the node",
		"the node's files, directories, groups, sockets and ports, and its build's support for PKCS#11",
		"that this config opens the data already stored; run audit --config",
	}}, nil
}

func describeValidation(t *table, v validation) {
	if !v.OK {
		return
	}
	t.row("valid", v.Hash)
	for _, b := range v.Backends {
		part := b.Role
		if b.OnAccessDenied != "" {
			part += ", onAccessDenied: " + string(b.OnAccessDenied)
		}
		t.row("backend", fmt.Sprintf("%s on %s: %s", b.Name, b.Listen, part))
	}
	for _, warning := range v.Warnings {
		t.row("warning", warning)
	}
	for _, gap := range v.NotChecked {
		t.row("not checked", gap)
	}
}
