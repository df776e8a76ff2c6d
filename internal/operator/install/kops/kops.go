// Package kops generates the files for a kOps cluster.
package kops

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"

	"sigs.k8s.io/yaml"

	"github.com/kmsgateway/kms-gateway/internal/operator/install/plan"
)

const podPath = "/etc/kubernetes/manifests/kms-gateway.yaml"

// Generate returns the files and notes of the kops target.
func Generate(o plan.Options) (plan.Output, error) {
	s, err := readSpec(o.ClusterFile)
	if err != nil {
		return plan.Output{}, fmt.Errorf("--cluster: %w", err)
	}
	old, err := s.takePlugin()
	if err != nil {
		return plan.Output{}, fmt.Errorf("--cluster: %w", err)
	}
	// A guessed EncryptionConfiguration must never replace one that is in use.
	unseen := o.EncryptionConfigFile == "" && (s.encrypts() || old.config != nil)
	if unseen && !old.ours {
		return plan.Output{}, errors.New("this cluster is set up to encrypt already; " +
			"give --encryption-config with its present file, since a changed provider name strands the data")
	}
	if unseen { // No step is made, so nothing is assumed.
		o.EncryptionUnknown = nil
	}
	p, err := newPlan(o, old)
	if err != nil {
		return plan.Output{}, err
	}
	if unseen {
		p.Steps = nil
		p.Notes = slices.DeleteFunc(p.Notes, func(note string) bool { return strings.Contains(note, "step 1") })
		p.Notef("The spec has the gateway already, so its EncryptionConfiguration is left alone. " +
			"Give --encryption-config to have it checked.")
	}
	edited, err := old.giveWayTo(p)
	if err != nil {
		return plan.Output{}, err
	}
	pod, err := p.StaticPod()
	if err != nil {
		return plan.Output{}, err
	}
	old.carryInto(pod)
	manifest, err := yaml.Marshal(pod)
	if err != nil {
		return plan.Output{}, err
	}
	s.putAsset("kms-gateway-config", plan.ConfigPath, "0644", p.ConfigFile.Data)
	s.putAsset("kms-gateway", podPath, "0600", manifest) // Its variables may hold credentials.
	set(s.cluster, "encryptionConfig", boolean(true))
	policy, iamErr := s.grant(p, old.config)
	gateErr := s.allowKMSVersions(p)
	file, fileErr := s.file()
	return plan.Output{
		Files: slices.Concat([]plan.File{file}, edited, policy, p.Steps, []plan.File{s.commands(p, file, policy)}),
		Notes: slices.Concat(old.Notes, p.Notes, s.proxyNotes(pod)),
	}, cmp.Or(iamErr, gateErr, fileErr)
}
