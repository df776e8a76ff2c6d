package starter

import (
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"
	"strings"

	"github.com/spf13/pflag"

	"github.com/kmsgateway/kms-gateway/internal/config"
)

// AEPSocket is one socket of aws-encryption-provider, with its key.
type AEPSocket struct {
	Listen, Key string
	Context     map[string]string
	// words are the key and its settings, as in --key.
	words []string
}

// ReadAEP reads a command line of aws-encryption-provider. region is that of its environment, if known.
func ReadAEP(args []string, region string) (sockets []AEPSocket, err error) {
	if i := slices.IndexFunc(args, func(arg string) bool { return strings.Contains(arg, "$(") }); i >= 0 {
		return nil, fmt.Errorf("%q refers to a variable; write its value out", args[i])
	}
	f := pflag.NewFlagSet("", pflag.ContinueOnError)
	f.SetOutput(io.Discard)
	keys := f.StringSlice("key", nil, "")
	listen := f.StringSlice("listen", []string{"/var/run/kmsplugin/socket.sock"}, "")
	contexts := f.StringArray("encryption-context", nil, "")
	settings := map[string]*string{
		"region":    f.String("region", region, ""),
		"endpoint":  f.String("kms-endpoint", "", ""),
		"sourceArn": f.String("source-arn", "", ""),
	}
	// These have no bearing on the data.
	f.Bool("debug", false, "")
	for name := range strings.FieldsSeq("health-port healthz-path livez-path health-kms-version " +
		"retry-token-capacity qps-limit burst-limit") {
		f.String(name, "", "")
	}
	if err := f.Parse(config.Normalize(f, args)); err != nil {
		return nil, fmt.Errorf("%w; give the command line after --, with that plugin's own flags alone", err)
	}
	if f.NArg() > 1 || len(*keys) != len(*listen) {
		return nil, errors.New("give the program and its flags alone, with one --key for each --listen")
	}
	for i, key := range *keys {
		s := AEPSocket{Listen: (*listen)[i], Key: key, words: []string{key}}
		for _, name := range slices.Sorted(maps.Keys(settings)) {
			if value := *settings[name]; value != "" {
				s.words = append(s.words, name+"="+value)
			}
		}
		if i < len(*contexts) {
			s.Context, err = config.ParseContext((*contexts)[i])
			if err != nil {
				return nil, err
			}
		}
		for _, name := range slices.Sorted(maps.Keys(s.Context)) {
			s.words = append(s.words, "encryptionContext."+name+"="+s.Context[name])
		}
		sockets = append(sockets, s)
	}
	return sockets, nil
}
