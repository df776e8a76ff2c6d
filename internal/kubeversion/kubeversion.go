// Package kubeversion is the table of what each Kubernetes version does with a KMS plugin.
// docs/platforms.md#kubernetes-versions shows the same table.
package kubeversion

import (
	"regexp"
	"strconv"
)

// Minor is the 34 of Kubernetes 1.34.3.
type Minor int

// Unknown stands for a version that no file states.
const Unknown Minor = 0

// Feature is a behaviour. Its value is the first minor version that has it.
type Feature int

// The table.
const (
	// KubeadmV1beta3 is kubeadm's config format after v1beta2.
	KubeadmV1beta3 Feature = 22
	// AutomaticReload is the API server's flag --encryption-provider-config-automatic-reload.
	AutomaticReload Feature = 26
	// KMSv2 is that API in its lasting form, and on by default.
	KMSv2 Feature = 27
	// Wildcards are names such as *.* among an EncryptionConfiguration's resources.
	Wildcards Feature = 27
	// KMSv1Gate is that feature gate. An API server that lacks it exits when given it.
	KMSv1Gate Feature = 28
	// KMSv1Off means that a v1 provider needs the gate.
	KMSv1Off Feature = 29
	// LivezWithoutKMS means that the API server's /livez passes while a KMS plugin fails.
	LivezWithoutKMS Feature = 29
	// KubeadmV1beta4 is kubeadm's config format in which extraArgs is a list.
	KubeadmV1beta4 Feature = 31
	// KopsProbesLivez means that kOps probes the API server at /livez, and not at /healthz.
	KopsProbesLivez Feature = 31
)

// Parse finds the version in such text as v1.34.3, stable-1.30, or a release's URL.
func Parse(text string) Minor {
	match := regexp.MustCompile(`(?:^|/|stable-|latest-)v?1\.(\d{1,3})\b`).FindStringSubmatch(text)
	if match == nil {
		return Unknown
	}
	minor, _ := strconv.Atoi(match[1])
	return Minor(minor)
}

// Has reports whether the version has a feature. An unknown version is taken for a current one.
func (m Minor) Has(f Feature) bool { return m == Unknown || int(m) >= int(f) }

func (m Minor) String() string { return "1." + strconv.Itoa(int(m)) }

// String names the first version that has the feature.
func (f Feature) String() string { return Minor(f).String() }
