package awskms

import (
	"fmt"
	"path"
	"slices"
	"strings"

	"github.com/aws/aws-sdk-go-v2/aws/arn"

	"github.com/kmsgateway/kms-gateway/backends/internal/transport"
)

// rolePattern holds a glob for each part of a role that STS reports. STS drops
// the role's path, so there is none for that.
type rolePattern struct{ partition, account, name string }

func parseRoles(entries []string) ([]rolePattern, error) {
	patterns := make([]rolePattern, 0, len(entries))
	for _, entry := range entries {
		p, err := parseRole(strings.TrimSpace(entry))
		if err != nil {
			return nil, fmt.Errorf("allowed role %q %w", entry, err)
		}
		patterns = append(patterns, p)
	}
	return patterns, nil
}

func parseRole(entry string) (rolePattern, error) {
	const forms = "give a role's name, its ARN (arn:aws:iam::ACCOUNT:role/NAME), or either with * and ?"
	p := rolePattern{"*", "*", entry}
	if strings.HasPrefix(entry, "arn:") {
		a, err := arn.Parse(entry)
		parts := strings.Split(a.Resource, "/")
		switch {
		case err != nil || len(parts) < 2:
			return p, fmt.Errorf("is not a role's ARN; %s", forms)
		case parts[0] == "role":
			p = rolePattern{a.Partition, a.AccountID, parts[len(parts)-1]}
			if len(parts) > 2 && strings.Trim(p.name, "*") == "" {
				return p, fmt.Errorf("would allow every role of the account, because STS does not report paths; %s",
					forms)
			}
		case parts[0] == "assumed-role":
			p = rolePattern{a.Partition, a.AccountID, parts[1]}
		default:
			return p, fmt.Errorf("names no role (an instance profile's name may differ from its role's); %s", forms)
		}
	}
	if p.name == "" || p.account == "" || !transport.IsWord(entry) ||
		strings.ContainsAny(p.name+p.account+p.partition, `/:[]\`) {
		return p, fmt.Errorf("is not valid; %s", forms)
	}
	return p, nil
}

// roleAllowed reports whether the caller's ARN, as STS gives it, is a session
// of an allowed role. IAM ignores case in names, and so does this.
func roleAllowed(patterns []rolePattern, caller string) bool {
	a, err := arn.Parse(caller)
	parts := strings.Split(a.Resource, "/")
	if err != nil || len(parts) < 2 || parts[0] != "assumed-role" {
		return false
	}
	match := func(pattern, s string) bool {
		ok, _ := path.Match(strings.ToLower(pattern), strings.ToLower(s))
		return ok
	}
	return slices.ContainsFunc(patterns, func(p rolePattern) bool {
		return match(p.partition, a.Partition) && match(p.account, a.AccountID) && match(p.name, parts[1])
	})
}
