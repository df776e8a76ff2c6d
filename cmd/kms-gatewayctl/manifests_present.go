package main

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/kmsgateway/kms-gateway/internal/operator/install/plan"
	"github.com/kmsgateway/kms-gateway/internal/operator/node"
	"github.com/kmsgateway/kms-gateway/internal/operator/verdict"
)

const askForPresent = "the cluster's present EncryptionConfiguration as --encryption-config FILE, " +
	"or --encryption-config none if it encrypts nothing"

// findPresent settles what the cluster encrypts today. o holds the command's flags.
func findPresent(cmd *cobra.Command, target string, o *plan.Options) {
	forThisNode := slices.Contains([]string{"kubeadm", "static-pod", "systemd"}, target)
	switch {
	case o.EncryptionConfigFile == "none" && forThisNode:
		o.EncryptionConfigFile, o.EncryptionUnknown = "", checkNone()
	case o.EncryptionConfigFile == "none":
		o.EncryptionConfigFile = ""
	case o.EncryptionConfigFile != "", target == "iam":
	case forThisNode, target == "agent", target == "rewrap-job":
		o.EncryptionUnknown = fillPresent(cmd, target, o)
	default: // An API server on this machine may be that of a management cluster.
		o.EncryptionUnknown = errors.New("give " + askForPresent)
	}
}

// checkNone fails where the node contradicts --encryption-config none.
func checkNone() error {
	path := node.FindEncryptionConfig()
	if path == "" {
		return nil
	}
	return fmt.Errorf("this node has the EncryptionConfiguration %s, whose data would become unreadable; give that "+
		"as --encryption-config or, for another cluster, run this on another machine", path)
}

// fillPresent takes the file that this node's API server runs, and the config of a gateway that it calls.
func fillPresent(cmd *cobra.Command, target string, o *plan.Options) error {
	l, err := lookAtNode(cmd, askForPresent)
	if err != nil {
		return err
	}
	if l.file == nil {
		l.say("that it has no EncryptionConfiguration")
		return nil
	}
	if v := l.fileInForce(); v.Answer() != verdict.Yes {
		return fmt.Errorf("%v; or give %s", v, askForPresent)
	}
	o.EncryptionConfigFile = l.file.Path
	l.say("--encryption-config " + l.file.Path)
	onHost := !strings.Contains(l.file.Path, fmt.Sprintf("/%d/root/", l.server.PID))
	if onHost && (target == "kubeadm" || target == "agent") {
		l.fill("node-encryption-config", l.file.Path)
	}
	if target == "agent" || target == "rewrap-job" {
		return nil
	}
	_, o.RunningAEP, _ = runningAEP(cmd) // Without it, a note says what could not be checked.
	if o.Key == "" && len(l.gateways) > 0 {
		_, err = l.fillGateway()
	}
	return err
}
