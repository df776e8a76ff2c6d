package plan

import (
	"cmp"
	"fmt"
	"iter"
	"net/url"
	"slices"
	"strings"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	apiv1 "k8s.io/apiserver/pkg/apis/apiserver/v1"
	"sigs.k8s.io/yaml"

	"github.com/kmsgateway/kms-gateway/internal/kubeversion"
	"github.com/kmsgateway/kms-gateway/internal/operator/node/encryptionfile"
	"github.com/kmsgateway/kms-gateway/internal/operator/node/encryptionfile/startup"
	"github.com/kmsgateway/kms-gateway/internal/operator/node/resources"
)

// ReadEncryption reads a file that the API server accepts. With no name, it returns one with no entries.
func ReadEncryption(name string, l Layout) (c *apiv1.EncryptionConfiguration, err error) {
	c = &apiv1.EncryptionConfiguration{}
	if name != "" {
		c, err = readAccepted(name, l.Encryption)
		if err != nil {
			return nil, fmt.Errorf("--encryption-config: %w", err)
		}
	}
	for _, kms := range encryptionfile.KMSProviders(c) {
		kms.APIVersion = cmp.Or(kms.APIVersion, "v1")
		if l.Endpoint != nil {
			kms.Endpoint = l.Endpoint(kms.Name, kms.Endpoint)
		}
	}
	c.APIVersion, c.Kind = "apiserver.config.k8s.io/v1", "EncryptionConfiguration"
	return c, nil
}

// readAccepted refuses what the API server would, since the steps would inherit the fault.
func readAccepted(name string, text []byte) (_ *apiv1.EncryptionConfiguration, err error) {
	file := &encryptionfile.File{Text: text}
	if text == nil {
		file, err = encryptionfile.Read(name)
	} else {
		file.EncryptionConfiguration, err = encryptionfile.Parse(text, name)
	}
	if err != nil {
		return nil, err
	}
	refusals, err := startup.Refusals(file.Text, false)
	if len(refusals) > 0 {
		return nil, fmt.Errorf("kube-apiserver would not start with %s: %s; give the file that it runs with",
			name, refusals[0])
	}
	var faults []string
	for _, fault := range Misspelt(file.EncryptionConfiguration) {
		faults = append(faults, fault)
	}
	if len(faults) > 0 {
		return nil, fmt.Errorf("%s: %s; %s", name, strings.Join(faults, "; "), MendName)
	}
	return file.EncryptionConfiguration, err
}

// MendName is the cure for what Misspelt finds.
const MendName = "correct or remove the name, with identity among its entry's providers until a rewrap has " +
	"encrypted what is stored"

// Misspelt yields each name of a resource that has no effect, with what is wrong.
func Misspelt(c *apiv1.EncryptionConfiguration) iter.Seq2[string, string] {
	return func(yield func(name, fault string) bool) {
		for _, r := range c.Resources {
			for _, name := range r.Resources {
				right, wrong := resources.Misspelt(name)
				fault := fmt.Sprintf("%q is no built-in resource, so it covers nothing", name)
				if right != "" {
					fault += fmt.Sprintf(" (the right name is %q)", right)
				}
				if wrong && !yield(name, fault) {
					return
				}
			}
		}
	}
}

// planSteps only ever adds providers and changes their order, so that all
// stored data stays readable.
func (p *Plan) planSteps(read *apiv1.EncryptionConfiguration) error {
	if !slices.ContainsFunc(read.Resources, encryptionfile.CoversSecrets) {
		entry := apiv1.ResourceConfiguration{
			Resources: p.Encrypt,
			Providers: []apiv1.ProviderConfiguration{{Identity: &apiv1.IdentityConfiguration{}}},
		}
		if !encryptionfile.CoversSecrets(entry) {
			entry.Resources = append([]string{"secrets"}, p.Encrypt...)
		}
		read.Resources = append(read.Resources, entry)
	}
	write := read.DeepCopy()
	var secret, changed bool
	for i := range read.Resources {
		r := &read.Resources[i]
		secret = secret || holdsKeys(*r)
		if r.Providers[0].Identity != nil && !encryptionfile.CoversSecrets(*r) {
			continue // These resources are left in the clear on purpose.
		}
		at := p.writer(read, r)
		changed = changed || at > 0
		write.Resources[i].Providers = slices.Concat(r.Providers[at:at+1], r.Providers[:at], r.Providers[at+1:])
	}
	p.final = write
	if p.Uses("v1") {
		p.Notef("From Kubernetes %s, a KMS v1 provider needs --feature-gates=KMSv1=true on the API server.",
			kubeversion.KMSv1Off)
	}
	if !changed {
		step, err := YAMLFile("encryption-config.yaml",
			"the EncryptionConfiguration; its providers need no change", write)
		step.Secret = secret
		p.Steps = []File{step}
		return err
	}
	if p.EncryptionConfigFile == "" && len(p.Encrypt) == 0 {
		p.Notef("From step 1 on, these files cover Secrets alone. To encrypt every resource, add --encrypt '*.*'.")
	}
	p.Notef("Put step 1 on every API server before step 2 goes on any. A new cluster can start at step 2.")
	first, err1 := YAMLFile("encryption-config-1-read.yaml",
		"step 1: API servers learn to read through the gateway", read)
	second, err2 := YAMLFile("encryption-config-2-write.yaml", "step 2: API servers write through the gateway", write)
	first.Secret, second.Secret = secret, secret
	p.Steps = []File{first, second}
	return cmp.Or(err1, err2)
}

func holdsKeys(r apiv1.ResourceConfiguration) bool {
	return slices.ContainsFunc(r.Providers, func(c apiv1.ProviderConfiguration) bool {
		return c.KMS == nil && c.Identity == nil
	})
}

// writer returns the index of the provider that is to write r, which it appends if need be.
func (p *Plan) writer(all *apiv1.EncryptionConfiguration, r *apiv1.ResourceConfiguration) int {
	socket := p.Sockets()[0]
	if i := slices.IndexFunc(r.Providers, func(c apiv1.ProviderConfiguration) bool { return c.KMS != nil }); i >= 0 {
		socket = encryptionfile.Socket(r.Providers[i].KMS)
	}
	if i := slices.IndexFunc(r.Providers, func(c apiv1.ProviderConfiguration) bool {
		return c.KMS != nil && c.KMS.APIVersion == p.KMSVersion && encryptionfile.Socket(c.KMS) == socket
	}); i >= 0 {
		return i
	}
	// The API server wants v2 names to be unique in the whole file.
	name := UnusedName(encryptionfile.KMSProviders(all), func(kms *apiv1.KMSConfiguration) string { return kms.Name })
	kms := &apiv1.KMSConfiguration{
		APIVersion: p.KMSVersion, Name: name, Timeout: &metav1.Duration{Duration: 3 * time.Second},
		Endpoint: (&url.URL{Scheme: "unix", Path: "/" + strings.TrimPrefix(socket, "/")}).String(),
	}
	r.Providers = append(r.Providers, apiv1.ProviderConfiguration{KMS: kms})
	return len(r.Providers) - 1
}

// UnusedName returns Name, with a number if one of others has it already.
func UnusedName[T any](others []T, nameOf func(T) string) string {
	name := Name
	for n := 2; slices.ContainsFunc(others, func(other T) bool { return nameOf(other) == name }); n++ {
		name = fmt.Sprint(Name, "-", n)
	}
	return name
}

// Uses reports whether the steps hold a provider of a KMS API, "v1" or "v2", if only for reading.
func (p *Plan) Uses(api string) bool {
	return slices.ContainsFunc(encryptionfile.KMSProviders(p.final), func(kms *apiv1.KMSConfiguration) bool {
		return kms.APIVersion == api
	})
}

// CheckVersion refuses steps that an API server of this version would not start with.
func (p *Plan) CheckVersion(minor kubeversion.Minor) error {
	isWildcard := func(name string) bool { return strings.HasPrefix(name, "*") }
	if !minor.Has(kubeversion.Wildcards) && slices.ContainsFunc(p.Encrypt, isWildcard) {
		return fmt.Errorf("wildcards need Kubernetes %s, and this cluster runs %s; name each resource in --encrypt",
			kubeversion.Wildcards, minor)
	}
	if minor.Has(kubeversion.KMSv2) || !p.Uses("v2") {
		return nil
	}
	return fmt.Errorf("KMS v2 is on by default only from Kubernetes %s, and this cluster runs %s; "+
		"give --kms-version v1, and no --encryption-config that has a v2 provider", kubeversion.KMSv2, minor)
}

// Reloadable reports whether the steps meet the stricter rules of an API server that reloads them.
func (p *Plan) Reloadable() (bool, error) {
	text, err := yaml.Marshal(p.final)
	if err != nil {
		return false, err
	}
	refusals, err := startup.Refusals(text, true)
	return len(refusals) == 0, err
}
