// Package config turns the daemon's flags or config file into a gateway.Config.
package config

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"slices"
	"strings"
	"time"

	"github.com/spf13/pflag"

	"github.com/kmsgateway/kms-gateway/backends/awskms"
	"github.com/kmsgateway/kms-gateway/backends/local"
	"github.com/kmsgateway/kms-gateway/gateway"
	"github.com/kmsgateway/kms-gateway/policy"
)

const defaultGrace = 15 * time.Second

// DefaultSocket is also aws-encryption-provider's.
const DefaultSocket = "/var/run/kmsplugin/socket.sock"

// Flags are aws-encryption-provider's flags and ours for the same purpose:
// saying what to serve.
type Flags struct {
	// set holds these flags alone, without the program's others.
	set  *pflag.FlagSet
	file string

	keys, listen, contexts             []string
	aws                                awskms.Config
	healthPort, healthzPath, livezPath string
	healthKMSVersion                   string
	qps, burst, retryTokens            int

	localKeyFile, onDenied  string
	grace                   time.Duration
	policy                  policy.Settings
	socketMode, socketGroup string
	allowedUIDs             []uint
}

// AddFlags defines the flags in all.
func AddFlags(all *pflag.FlagSet) *Flags {
	set := pflag.NewFlagSet("", pflag.ContinueOnError)
	set.SortFlags = false
	defer all.AddFlagSet(set)
	f, defaults := &Flags{set: set}, policy.Settings{}.WithDefaults()
	set.StringVar(&f.file, "config", "", "config file, in place of the flags that describe keyrings")
	set.StringSliceVar(&f.keys, "key", nil,
		"AWS KMS key id, ARN or alias; repeat or comma-separate, one for each --listen")
	set.StringSliceVar(&f.listen, "listen", []string{DefaultSocket},
		"Unix socket, or @name for an abstract one; repeat or comma-separate")
	set.StringArrayVar(&f.contexts, "encryption-context", nil,
		"encryption context as k=v,k=v; the first is for the first --key, and so on")
	set.StringVar(&f.aws.Region, "region", "",
		"AWS region (default: the key's ARN, the SDK's chain, the metadata service)")
	set.StringVar(&f.aws.Endpoint, "kms-endpoint", "", "URL to use instead of the SDK's KMS endpoint")
	set.StringVar(&f.aws.SourceARN, "source-arn", "", "ARN to send to KMS for confused-deputy conditions")
	set.StringVar(&f.aws.AssumeRole, "assume-role", "", "ARN of a role to assume with the ambient credentials")
	set.StringSliceVar(&f.aws.AllowedRoles, "allowed-roles", nil,
		"roles that the gateway may run as, by name, ARN or pattern; checked through STS")
	set.StringVar(&f.localKeyFile, "local-key-file", "",
		"serve envelopes under the key in this file instead of AWS, for trying out")
	set.StringVar(&f.onDenied, "on-access-denied", string(policy.Exit),
		"what a confirmed denial does: exit, wait or failover")
	set.DurationVar(&f.grace, "access-denied-grace", defaultGrace,
		"how long a denial must last before exit status 77; 0 means at once")
	set.DurationVar(&f.policy.AttemptTimeout, "attempt-timeout", defaults.AttemptTimeout,
		"when an attempt to reach a backend is overdue, and another may start")
	set.DurationVar(&f.policy.HedgeAfter, "hedge-after", defaults.HedgeAfter,
		"how long to wait before also asking the next backend")
	set.DurationVar(&f.policy.ProbeInterval, "probe-interval", defaults.ProbeInterval,
		"time between probes of a healthy backend")
	set.IntVar(&f.retryTokens, "retry-token-capacity", 0,
		"retry budget in tokens, of which a retry takes 5 (0 means 500)")
	set.IntVar(&f.qps, "qps-limit", 0, "deprecated: with --burst-limit, sets the retry budget to their sum, in retries")
	set.IntVar(&f.burst, "burst-limit", 0, "deprecated: see --qps-limit")
	set.StringVar(&f.socketMode, "socket-mode", "0600", "the socket's permissions, in octal")
	set.StringVar(&f.socketGroup, "socket-group", "", "the socket's group, by name or number")
	set.UintSliceVar(&f.allowedUIDs, "allowed-uids", nil,
		"the only users that may connect (default: any; on an abstract socket, ours and root)")
	set.StringVar(&f.healthPort, "health-port", ":8080", "address for the health paths and /metrics")
	set.StringVar(&f.healthzPath, "healthz-path", "/healthz", "path that says whether every keyring can serve")
	set.StringVar(&f.livezPath, "livez-path", "/livez", "path that says that the process serves")
	set.StringVar(&f.healthKMSVersion, "health-kms-version", "v1",
		"version label, v1 or v2, under which aws_encryption_provider_* metrics count probes")
	return f
}

// Normalize gives a second dash to long flags that were written with one, as
// aws-encryption-provider's guide does.
func Normalize(set *pflag.FlagSet, args []string) []string {
	out := append([]string{}, args...)
	for i := 0; i < len(out) && out[i] != "--"; i++ {
		name, _, hasValue := strings.Cut(strings.TrimLeft(out[i], "-"), "=")
		flag := set.Lookup(name)
		if flag == nil || !strings.HasPrefix(out[i], "-") {
			continue
		}
		if !strings.HasPrefix(out[i], "--") {
			out[i] = "-" + out[i]
		}
		if !hasValue && flag.NoOptDefVal == "" {
			i++ // The next word is this flag's value.
		}
	}
	return out
}

// Given reports whether any of the flags was set.
func (f *Flags) Given() bool { return f.firstGiven() != "" }

// firstGiven names a flag that was set, other than those in except.
func (f *Flags) firstGiven(except ...string) (name string) {
	f.set.VisitAll(func(flag *pflag.Flag) {
		if flag.Changed && !slices.Contains(except, flag.Name) {
			name = cmp.Or(name, flag.Name)
		}
	})
	return name
}

// ProbeAPIVersion returns the value of --health-kms-version if it is valid.
func (f *Flags) ProbeAPIVersion() string {
	if f.healthKMSVersion == "v2" {
		return "v2"
	}
	return "v1"
}

// Warnings lists flags that are accepted but probably do not do what was meant.
func (f *Flags) Warnings() (warnings []string) {
	if len(f.contexts) > len(f.keys) {
		warnings = append(warnings, fmt.Sprintf("there are %d --encryption-context flags and %d keys: "+
			"they pair by position, the first context with the first key, "+
			"and the rest are ignored. One key's pairs go in one flag (a=b,c=d), "+
			"but data already stored opens only under the context that wrote it",
			len(f.contexts), len(f.keys)))
	}
	if f.qps > 0 {
		warnings = append(warnings,
			"--qps-limit and --burst-limit are deprecated and limit only retries; use --retry-token-capacity")
	}
	if f.set.Changed("hedge-after") {
		warnings = append(warnings, "--hedge-after has no effect: flags give a keyring one backend, "+
			"so there is no next one to ask; a config file can list several")
	}
	if f.healthKMSVersion != f.ProbeAPIVersion() {
		warnings = append(warnings, fmt.Sprintf("--health-kms-version is v1 or v2, not %q; using v1",
			f.healthKMSVersion))
	}
	return warnings
}

// config builds one keyring for each --listen.
func (f *Flags) config() (gateway.Config, error) {
	cfg := gateway.Config{
		HealthAddress:     healthAddress(f.healthPort),
		HealthzPath:       f.healthzPath,
		LivezPath:         f.livezPath,
		AccessDeniedGrace: f.grace,
	}
	switch {
	case f.localKeyFile != "" && len(f.keys) > 0:
		return cfg, errors.New("--local-key-file and --key exclude each other; " +
			"a config file can put both in one keyring")
	case f.localKeyFile == "" && len(f.keys) == 0:
		return cfg, errors.New("there is no key: give --key for AWS KMS, --local-key-file to try the gateway out, " +
			"or --config")
	case f.localKeyFile == "" && len(f.keys) != len(f.listen):
		return cfg, fmt.Errorf("--key and --listen pair by position, but there are %d keys and %d sockets; "+
			"give as many of each", len(f.keys), len(f.listen))
	}
	socket, socketErr := f.socket()
	settings, settingsErr := f.settings()
	contexts, contextsErr := parseContexts(f.contexts)
	if err := cmp.Or(socketErr, settingsErr, contextsErr); err != nil {
		return cfg, err
	}
	for i, listen := range f.listen {
		ring := gateway.Keyring{Listen: listen, Socket: socket, Terms: policy.Terms{Settings: settings}}
		b := policy.Member{OnAccessDenied: policy.OnDenied(f.onDenied)}
		var err error
		if f.localKeyFile != "" {
			b.Name = "local"
			b.Backend, err = local.New(local.Config{KeyFile: f.localKeyFile})
		} else {
			aws := f.aws
			aws.Key = f.keys[i]
			if i < len(contexts) {
				aws.EncryptionContext = contexts[i]
			}
			ring.Format, b.Name, b.Legacy = policy.Direct, "aws", true
			b.Backend, err = awskms.New(aws)
		}
		if err != nil {
			return cfg, err
		}
		ring.Backends = []policy.Member{b}
		cfg.Keyrings = append(cfg.Keyrings, ring)
	}
	return cfg, cfg.Validate()
}

func (f *Flags) socket() (gateway.Socket, error) {
	mode, err := parseMode(f.socketMode)
	if err != nil {
		return gateway.Socket{}, fmt.Errorf("--socket-mode %w", err)
	}
	socket := gateway.Socket{Mode: mode, Group: f.socketGroup}
	for _, uid := range f.allowedUIDs {
		if uid > math.MaxUint32 {
			return socket, fmt.Errorf("--allowed-uids: %d is too large for a uid", uid)
		}
		socket.AllowedUIDs = append(socket.AllowedUIDs, uint32(uid))
	}
	return socket, nil
}

func (f *Flags) settings() (policy.Settings, error) {
	s := f.policy
	switch {
	case f.retryTokens > 0:
		s.RetryTokens = f.retryTokens
	case f.qps > 0 && f.burst <= 0:
		return s, errors.New("--qps-limit needs a --burst-limit above 0; or use --retry-token-capacity")
	case f.qps > 0:
		s.RetryTokens, s.RetryCost = f.qps+f.burst, 1
	}
	return s, nil
}
