package kops

import (
	"fmt"
	"path"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"
	corev1 "k8s.io/api/core/v1"

	"github.com/kmsgateway/kms-gateway/internal/config"
	"github.com/kmsgateway/kms-gateway/internal/kubeversion"
	"github.com/kmsgateway/kms-gateway/internal/operator/install/plan"
	"github.com/kmsgateway/kms-gateway/internal/operator/node/encryptionfile"
	"github.com/kmsgateway/kms-gateway/internal/operator/verdict"
)

const merge = `; "kms-gatewayctl manifests kops --cluster" does that`

// Inspection is the faults that are particular to kOps, and what other checks need of a spec.
type Inspection struct {
	Findings []verdict.Finding
	// Pods run the plugin, which serves Sockets on the host.
	Pods    []corev1.Pod
	Sockets []string
	// Files are those that the gateway's config in the spec names.
	Files []config.NamedFile
	// Encryption is the given file, else the spec's own, else nil.
	Encryption *encryptionfile.File
	// HealthAddress is that of the gateway's config in the spec, if it sets one.
	HealthAddress *string
	// Minor is Kubernetes' minor version, or 0. KMSv1 is that feature gate's value, if set.
	Minor int
	KMSv1 string

	dir serverDir
}

// Inspect examines a spec. An error is a file that cannot be read.
func Inspect(clusterFile string, given *encryptionfile.File) (*Inspection, error) {
	s, err := readSpec(clusterFile)
	if err != nil {
		return nil, fmt.Errorf("--cluster: %w", err)
	}
	in := &Inspection{
		Minor: int(s.minorVersion()),
		KMSv1: get(s.cluster, "kubeAPIServer", "featureGates", "KMSv1").Value,
	}
	in.dir, err = s.serverDir()
	if err != nil {
		in.add(verdict.Fail, "socket-mounted", "", err.Error(), "use one kind of image")
	}
	if !s.minorVersion().Has(kubeversion.KopsProbesLivez) {
		in.add(verdict.Warn, "liveness", "kube-apiserver", healthzProbed(),
			"upgrade Kubernetes, or give the keyring a second backend")
	}
	in.Encryption = given
	byHand := get(s.cluster, "kubeAPIServer", "encryptionProviderConfig").Value
	found := false
	for i, list := range s.assetLists() {
		for _, asset := range list.Content {
			name, at := get(asset, "name").Value, get(asset, "path").Value
			ours := in.readPlugin(name, at, content(asset))
			found = found || ours
			encryption := byHand != "" && at == byHand
			if encryption && in.Encryption == nil {
				parsed, err := encryptionfile.Parse(content(asset), fmt.Sprintf("the file asset %q", name))
				if err != nil {
					return nil, fmt.Errorf("--cluster: %w", err)
				}
				in.Encryption = &encryptionfile.File{EncryptionConfiguration: parsed, Text: content(asset)}
			}
			if ours || encryption {
				in.checkRoles(name, get(asset, "roles"), i > 0)
			}
		}
	}
	if !found {
		in.add(verdict.Fail, "kops-plugin", "", "no file asset runs a KMS plugin as a static pod", "add one"+merge)
	}
	if !s.encrypts() {
		in.add(verdict.Fail, "kops-encryption", "", "kube-apiserver is given no EncryptionConfiguration",
			"set encryptionConfig: true"+merge)
	} else if !isTrue(get(s.cluster, "encryptionConfig")) {
		in.add(verdict.Warn, "kops-encryption", "",
			"with encryptionProviderConfig set by hand, current kOps grants the control plane no use of KMS keys",
			"set encryptionConfig: true instead, or grant kms:Encrypt and kms:Decrypt in additionalPolicies")
	}
	in.checkSockets()
	return in, nil
}

func (in *Inspection) add(result verdict.Result, check, subject, detail, cure string) {
	in.Findings = append(in.Findings, verdict.Finding{
		Check:   check,
		Subject: subject,
		Result:  result,
		Detail:  detail,
		Cure:    cure,
	})
}

// readPlugin reports whether an asset is a plugin's pod or config.
func (in *Inspection) readPlugin(name, at string, data []byte) bool {
	var p plugin
	if _, err := p.read(at, data); err != nil {
		in.add(verdict.Warn, "kops-plugin", name, "the asset was checked only in part: "+err.Error(),
			"mend that, and run doctor again")
		return true
	}
	in.Pods, in.Sockets = append(in.Pods, p.pods...), append(in.Sockets, p.sockets...)
	if p.ours {
		in.HealthAddress = p.config.HealthAddress
		in.Files = append(in.Files, p.config.NeededFiles()...)
		in.Sockets = append(in.Sockets, plan.Sockets(p.config)...)
	}
	for _, pod := range p.pods {
		if !pod.Spec.HostNetwork {
			in.add(verdict.Fail, "kops-network", name,
				"the pod needs a CNI before the API server is up, and is one hop too far from the metadata service",
				"set hostNetwork: true")
		}
		for _, v := range pod.Spec.Volumes {
			if v.HostPath != nil && exposesKeys(v.HostPath.Path) {
				in.add(verdict.Warn, "kops-mount", name,
					"the pod mounts "+v.HostPath.Path+", which holds the API server's signing and etcd keys",
					"mount only "+in.dir.String()+"/kmsplugin"+merge)
			}
		}
	}
	return p.config != nil || len(p.pods) > 0
}

func (in *Inspection) checkRoles(name string, list *yaml.Node, inGroup bool) {
	var roles []string
	for _, role := range list.Content {
		roles = append(roles, role.Value)
	}
	switch {
	case slices.Contains(roles, "ControlPlane"),
		slices.Contains(roles, "APIServer") && !slices.Contains(roles, "Master"),
		inGroup && len(roles) == 0:
		in.add(verdict.OK, "kops-roles", name, "goes to the control plane", "")
	case len(roles) == 0:
		in.add(verdict.Warn, "kops-roles", name, "with no roles it goes to every node",
			"write roles: [ControlPlane, APIServer]")
	default:
		in.add(verdict.Fail, "kops-roles", name,
			fmt.Sprintf("roles: [%s] matches no control-plane node, so kOps skips the file; "+
				"Master has matched none since kOps 1.26", strings.Join(roles, ", ")),
			"write roles: [ControlPlane, APIServer]"+merge)
	}
}

func (in *Inspection) checkSockets() {
	sockets := slices.Clone(in.Sockets)
	if in.Encryption != nil {
		sockets = append(sockets, encryptionfile.Sockets(in.Encryption.EncryptionConfiguration)...)
	}
	slices.Sort(sockets)
	for _, socket := range slices.Compact(sockets) {
		if !path.IsAbs(socket) {
			continue
		}
		if in.dir.holds(socket) {
			in.add(verdict.OK, "socket-mounted", socket, "kOps mounts it in kube-apiserver", "")
		} else {
			in.add(verdict.Fail, "socket-mounted", socket,
				"kube-apiserver cannot see it: kOps mounts only "+in.dir.String(),
				"move it to "+in.dir.reachable(socket)+", in the plugin and in the EncryptionConfiguration"+merge)
		}
	}
}
