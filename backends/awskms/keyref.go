package awskms

import (
	"errors"
	"fmt"
	"strings"

	"github.com/aws/aws-sdk-go-v2/aws/arn"

	"github.com/kmsgateway/kms-gateway/backends/internal/transport"
)

// maxKeyLength is the API server's limit on key_id, which the direct format
// sets to the configured key.
const maxKeyLength = 1024

// keyRef is a parsed key id, alias or ARN. A bare id or alias has only a
// resource, and KMS resolves it in the caller's account and region.
type keyRef struct {
	partition, region, account string
	// resource is "key/ID" or "alias/NAME".
	resource string
}

func parseKey(s string) (keyRef, error) {
	switch {
	case s == "":
		return keyRef{}, errors.New("no AWS key is given; name a key id, key ARN, alias/NAME or alias ARN")
	case len(s) > maxKeyLength:
		return keyRef{}, fmt.Errorf("the AWS key's name is longer than %d bytes", maxKeyLength)
	case !transport.IsWord(s):
		return keyRef{}, fmt.Errorf("AWS key %q holds a space or a character outside ASCII; remove it", s)
	case strings.HasPrefix(s, "alias/"):
		return keyRef{resource: s}, nil
	case !strings.ContainsAny(s, ":/"):
		return keyRef{resource: "key/" + s}, nil
	}
	a, err := arn.Parse(s)
	kind, name, _ := strings.Cut(a.Resource, "/")
	if err != nil || a.Service != "kms" || a.Partition == "" || a.AccountID == "" || name == "" ||
		(kind != "alias" && (kind != "key" || strings.ContainsAny(name, ":/"))) {
		return keyRef{}, fmt.Errorf("AWS key %q is not a key id, alias/NAME, "+
			"or arn:PARTITION:kms:REGION:ACCOUNT:key/ID (or :alias/NAME)", s)
	}
	return keyRef{a.Partition, a.Region, a.AccountID, a.Resource}, nil
}

func (k keyRef) bare() bool        { return k.partition == "" }
func (k keyRef) alias() bool       { return strings.HasPrefix(k.resource, "alias/") }
func (k keyRef) multiRegion() bool { return strings.HasPrefix(k.resource, "key/mrk-") }

// String returns the reference as KMS takes it.
func (k keyRef) String() string {
	if k.bare() {
		return strings.TrimPrefix(k.resource, "key/")
	}
	return "arn:" + k.partition + ":kms:" + k.region + ":" + k.account + ":" + k.resource
}

func (k keyRef) in(region string) keyRef {
	if !k.bare() {
		k.region = region
	}
	return k
}

// name is what a slot records: all replicas of a multi-Region key share it.
func (k keyRef) name() string {
	if k.multiRegion() {
		return k.in("").String()
	}
	return k.String()
}

// pin returns the KeyId under which the configured key k may decrypt a slot
// that records name, or false if k does not cover it. Partition, account and
// region always come from k. An alias covers every key beside it, since it may
// once have pointed at any of them.
func (k keyRef) pin(name string) (string, bool) {
	slot, err := parseKey(name)
	if err != nil || (slot.resource != k.resource && (!k.alias() || slot.alias())) {
		return "", false
	}
	if !k.bare() && (slot.partition != k.partition || slot.account != k.account ||
		(slot.region != k.region && !slot.multiRegion())) {
		return "", false
	}
	k.resource = slot.resource
	return k.String(), true
}
