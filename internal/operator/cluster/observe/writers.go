package observe

import (
	"slices"
	"strings"

	apiv1 "k8s.io/apiserver/pkg/apis/apiserver/v1"

	"github.com/kmsgateway/kms-gateway/internal/operator/cluster"
	"github.com/kmsgateway/kms-gateway/internal/operator/node/encryptionfile"
)

// writersOf says who writes each name of a file. isOurs tells the gateway's socket.
func writersOf(c *apiv1.EncryptionConfiguration, isOurs func(socket string) bool) cluster.Writers {
	callsUs := func(p apiv1.ProviderConfiguration) bool { return p.KMS != nil && isOurs(encryptionfile.Socket(p.KMS)) }
	writers := cluster.Writers{}
	for _, entry := range c.Resources {
		for _, name := range entry.Resources {
			providers := encryptionfile.Providers(c, name)
			if len(providers) > 0 {
				w := writerOf(providers[0])
				w.Ours, w.Reads = callsUs(providers[0]), slices.ContainsFunc(providers, callsUs)
				writers[encryptionfile.Name(name)] = w
			}
		}
	}
	return writers
}

func writerOf(p apiv1.ProviderConfiguration) cluster.Writer {
	switch {
	case p.KMS != nil && p.KMS.APIVersion == "v2":
		return cluster.Writer{Kind: cluster.KMSv2, Name: p.KMS.Name}
	case p.KMS != nil:
		return cluster.Writer{Kind: cluster.KMSv1, Name: p.KMS.Name}
	case p.AESCBC != nil:
		return cluster.Writer{Kind: "aescbc"}
	case p.AESGCM != nil:
		return cluster.Writer{Kind: "aesgcm"}
	case p.Secretbox != nil:
		return cluster.Writer{Kind: "secretbox"}
	}
	return cluster.Writer{Kind: cluster.Identity}
}

// prefixOf is what a KMS provider puts before each value.
func prefixOf(w cluster.Writer) string {
	return "k8s:enc:" + strings.ReplaceAll(w.Kind, " ", ":") + ":" + w.Name + ":"
}
