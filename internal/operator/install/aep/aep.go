// Package aep reads the command line of aws-encryption-provider, for those who take over from it.
package aep

import (
	"errors"
	"fmt"
	"io"
	"slices"

	"github.com/spf13/pflag"

	"github.com/kmsgateway/kms-gateway/backends/awskms"
	"github.com/kmsgateway/kms-gateway/internal/config"
	"github.com/kmsgateway/kms-gateway/policy"
)

// Socket is one that the plugin serves, with its key.
type Socket struct {
	Listen string
	AWS    awskms.Config
}

// Flags are what a command line says.
type Flags struct {
	Sockets []Socket
	// HealthPort is empty, and RetryTokens is 0, unless they are given.
	HealthPort  string
	RetryTokens int
	Debug       bool
	// Dropped names the given flags that a config file has no setting for.
	Dropped []string
}

// Parse takes the program and its flags. region is that of its environment, if known.
func Parse(args []string, region string) (f Flags, err error) {
	var shared awskms.Config
	set := pflag.NewFlagSet("", pflag.ContinueOnError)
	set.SetOutput(io.Discard)
	keys := set.StringSlice("key", nil, "")
	listen := set.StringSlice("listen", []string{config.DefaultSocket}, "")
	contexts := set.StringArray("encryption-context", nil, "")
	set.StringVar(&shared.Region, "region", region, "")
	set.StringVar(&shared.Endpoint, "kms-endpoint", "", "")
	set.StringVar(&shared.SourceARN, "source-arn", "", "")
	set.StringVar(&f.HealthPort, "health-port", "", "")
	set.BoolVar(&f.Debug, "debug", false, "")
	tokens := set.Int("retry-token-capacity", 0, "")
	qps, burst := set.Int("qps-limit", 0, ""), set.Int("burst-limit", 0, "")
	dropped := []string{"healthz-path", "livez-path", "health-kms-version"}
	for _, name := range dropped {
		set.String(name, "", "")
	}
	if err := set.Parse(config.Normalize(set, args)); err != nil {
		return f, fmt.Errorf("%w; only aws-encryption-provider's own flags can be carried over, so remove it", err)
	}
	if set.NArg() > 1 || len(*keys) != len(*listen) {
		return f, errors.New("the command must be the program alone, with one --key for each --listen; write it so")
	}
	f.Dropped = slices.DeleteFunc(dropped, func(name string) bool { return !set.Changed(name) })
	if *tokens <= 0 && *qps > 0 {
		*tokens = (*qps + *burst) * policy.Settings{}.WithDefaults().RetryCost
	}
	f.RetryTokens = max(*tokens, 0)
	for i, key := range *keys {
		s := Socket{(*listen)[i], shared}
		s.AWS.Key = key
		if i < len(*contexts) {
			s.AWS.EncryptionContext, err = config.ParseContext((*contexts)[i])
			if err != nil {
				return f, err
			}
		}
		f.Sockets = append(f.Sockets, s)
	}
	return f, nil
}
