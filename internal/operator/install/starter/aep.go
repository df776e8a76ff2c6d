package starter

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/kmsgateway/kms-gateway/backends/awskms"
	"github.com/kmsgateway/kms-gateway/internal/operator/install/aep"
)

// ReadAEP reads a command line of aws-encryption-provider. region is that of its environment, if known.
func ReadAEP(args []string, region string) ([]aep.Socket, error) {
	if i := slices.IndexFunc(args, func(arg string) bool { return strings.Contains(arg, "$(") }); i >= 0 {
		return nil, fmt.Errorf("%q refers to a variable; write its value out", args[i])
	}
	flags, err := aep.Parse(args, region)
	return flags.Sockets, err
}

// wordsOf returns a key and its settings, as in --key.
func wordsOf(c awskms.Config) []string {
	words := []string{c.Key}
	for _, setting := range [][2]string{{"endpoint", c.Endpoint}, {"region", c.Region}, {"sourceArn", c.SourceARN}} {
		if setting[1] != "" {
			words = append(words, setting[0]+"="+setting[1])
		}
	}
	for _, name := range slices.Sorted(maps.Keys(c.EncryptionContext)) {
		words = append(words, "encryptionContext."+name+"="+c.EncryptionContext[name])
	}
	return words
}
