package audit

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/kmsgateway/kms-gateway/internal/operator/data/stored"
	"github.com/kmsgateway/kms-gateway/internal/operator/verdict"
)

const dataCheck = "stored-data"

func warning(subject, detail, cure string) verdict.Finding {
	return verdict.Finding{Check: dataCheck, Subject: subject, Result: verdict.Warn, Detail: detail, Cure: cure}
}

// NoData is the finding of a doctor that was given no source.
func NoData() verdict.Finding {
	return warning("", "not checked: nothing here shows that these files read what etcd holds",
		"give --snapshot FILE or --endpoints URL, unless the cluster is new")
}

// Findings answers "will this read my data?" for each source, provider and key.
func (r *Report) Findings() (all []verdict.Finding) {
	for _, s := range r.Sources {
		kinds := byProviderAndKey(s.Groups)
		for _, kind := range slices.Sorted(maps.Keys(kinds)) {
			all = append(all, kinds[kind].finding(s.Name, kind, r.EncryptionConfigHash != ""))
		}
		if s.InTheClear > 0 && r.EncryptionConfigHash != "" {
			all = append(all, warning(s.Name,
				fmt.Sprintf("%d objects that this file encrypts are still in the clear", s.InTheClear),
				"run rewrap once every API server has the file"))
		}
		for _, d := range s.DeadSlots {
			all = append(all, warning(s.Name,
				fmt.Sprintf("the slot of %s does not open in %d objects: %s", d.Key, d.Objects, d.Reason),
				"mend that backend, or run rewrap"))
		}
		for _, prefix := range s.OtherPrefixes {
			all = append(all, warning(s.Name,
				fmt.Sprintf("the objects under %s were not checked against the EncryptionConfiguration", prefix),
				"leave out --etcd-prefix, unless they are another API server's"))
		}
	}
	if r.EncryptionConfigHash == "" {
		all = append(all, warning("", "not checked: whether the API server lists each object's provider",
			"give --encryption-config"))
	}
	return all
}

// byProviderAndKey adds up groups across resources, under words for what protects them.
func byProviderAndKey(groups []Group) map[string]Group {
	kinds := map[string]Group{}
	for _, g := range groups {
		if g.Objects == 0 || g.tenant {
			continue
		}
		kind := strings.TrimSpace(string(g.Provider) + " " + g.Name)
		var labels []string
		for _, key := range g.Keys {
			labels = append(labels, key.Label)
		}
		if keys := cmp.Or(strings.Join(labels, ", "), g.KeyID); g.Provider.KMS() && keys != "" {
			kind += " (" + keys + ")"
		}
		sum := kinds[kind]
		sum.Provider = g.Provider
		sum.Objects += g.Objects
		sum.readable += g.readable
		sum.lost += g.lost
		sum.firstLost = cmp.Or(sum.firstLost, g.firstLost)
		kinds[kind] = sum
	}
	return kinds
}

func (g Group) finding(source, kind string, encryptionGiven bool) verdict.Finding {
	f := verdict.Finding{Check: dataCheck, Subject: source, Result: verdict.OK}
	switch {
	case g.lost > 0:
		f.Result = verdict.Fail
		f.Detail = fmt.Sprintf("%s: %d of the %d objects tried would not open, such as %s: %s",
			kind, g.lost, g.Objects-g.untried(), g.firstLost.Object, g.firstLost.Reason)
		f.Cure = `do not roll these files out; "kms-gatewayctl audit" with the same files names each object`
	case g.Provider == stored.Plaintext && encryptionGiven:
		f.Detail = fmt.Sprintf("%s: %d objects may be read in the clear", kind, g.Objects)
	case g.Provider == stored.Plaintext:
		f.Detail = fmt.Sprintf("%s: %d objects need no key", kind, g.Objects)
	case g.untried() == 0:
		f.Detail = fmt.Sprintf("%s: %d objects open", kind, g.Objects)
	case g.readable > 0:
		return warning(source, fmt.Sprintf("%s: %d objects open; %d more were not tried, and do not name their key",
			kind, g.readable, g.untried()), `run "kms-gatewayctl audit --config", which opens them all`)
	case g.Provider.KMS():
		return warning(source, fmt.Sprintf("%s: %d objects were not tried", kind, g.Objects),
			"give --config or the daemon's flags")
	default:
		return warning(source, fmt.Sprintf("%s: %d objects were not tried", kind, g.Objects),
			"give --encryption-config")
	}
	return f
}
