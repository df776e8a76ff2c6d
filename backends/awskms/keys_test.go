package awskms_test

import (
	"strings"
	"testing"

	"github.com/kmsgateway/kms-gateway/backends"
	"github.com/kmsgateway/kms-gateway/backends/awskms"
	"github.com/kmsgateway/kms-gateway/internal/testing/fakeaws"
)

func TestKeyFormsInEveryPartition(t *testing.T) {
	for _, region := range []string{
		"eu-west-1", "cn-north-1", "us-gov-west-1", "eusc-de-east-1", "us-iso-east-1", "us-isob-east-1",
	} {
		t.Run(region, func(t *testing.T) {
			fake, _ := start(t)
			fake.SetInstanceRegion(region)
			key := fake.CreateKey(fakeaws.KeySpec{Region: region})
			for _, name := range []string{key.ID, key.ARN, "alias/team/k8s", fake.SetAlias("alias/team/k8s", key)} {
				wrapped := roundTrip(t, open(t, awskms.Config{Key: name}))
				equal(t, "identity of "+name, wrapped.Key, backends.Key{Name: key.ARN})
				unwrap(t, open(t, awskms.Config{Key: name}), wrapped)
			}
		})
	}
}

func TestRegionOrder(t *testing.T) {
	const region = "eu-west-1"
	for name, configure := range map[string]func(*testing.T, *fakeaws.Server, fakeaws.Key) awskms.Config{
		"setting before variable": func(t *testing.T, _ *fakeaws.Server, key fakeaws.Key) awskms.Config {
			setenv(t, "AWS_REGION=us-west-2")
			return awskms.Config{Key: key.ID, Region: region}
		},
		"ARN before variable": func(t *testing.T, _ *fakeaws.Server, key fakeaws.Key) awskms.Config {
			setenv(t, "AWS_REGION=us-west-2")
			return awskms.Config{Key: key.ARN}
		},
		"variable before metadata": func(t *testing.T, _ *fakeaws.Server, key fakeaws.Key) awskms.Config {
			setenv(t, "AWS_REGION="+region)
			return awskms.Config{Key: key.ID}
		},
		"profile before metadata": func(t *testing.T, _ *fakeaws.Server, key fakeaws.Key) awskms.Config {
			setenv(t, "AWS_CONFIG_FILE="+writeFile(t, "[default]\nregion="+region))
			return awskms.Config{Key: key.ID}
		},
		"metadata, for STS too": func(t *testing.T, fake *fakeaws.Server, key fakeaws.Key) awskms.Config {
			fake.SetInstanceRegion(region)
			useWebIdentity(t, fake.IssueToken("kms"))
			return awskms.Config{Key: key.ID}
		},
	} {
		t.Run(name, func(t *testing.T) {
			fake, _ := start(t)
			roundTrip(t, open(t, configure(t, fake, fake.CreateKey(fakeaws.KeySpec{Region: region}))))
			equal(t, "calls in "+region, fake.Calls(fakeaws.Encrypt, region), 1)
		})
	}
}

func TestRegionIsSoughtUntilFound(t *testing.T) {
	fake, key := start(t)
	b := open(t, awskms.Config{Key: key.ID})
	fake.SetMetadataMode(fakeaws.Kiam)
	wantError(t, tryWrap(t, b), backends.Outage, "set the region")
	fake.SetMetadataMode(fakeaws.IMDSv2)
	fake.SetFault(fakeaws.Metadata, fakeaws.AnyRegion, fakeaws.Hang())
	wantError(t, tryWrap(t, b), backends.Outage, "metadata service")
	fake.ClearFaults()
	roundTrip(t, b)
}

func TestEndpointOverTLS(t *testing.T) {
	fake, key := startWith(t, fakeaws.Options{TLS: true})
	setenv(t, "AWS_ENDPOINT_URL_KMS="+fake.URL(fakeaws.STS))
	roundTrip(t, open(t, awskms.Config{
		Key:          key.ARN,
		Endpoint:     fake.URL(fakeaws.KMS),
		AllowedRoles: []string{fakeaws.NodeRole},
	}))
	setenv(t, "AWS_CA_BUNDLE=")
	wantError(t, tryWrap(t, open(t, awskms.Config{Key: key.ARN, Endpoint: fake.URL(fakeaws.KMS)})), backends.Outage,
		"certificate")
}

func TestSourceARN(t *testing.T) {
	fake, key := start(t)
	for source, account := range map[string]string{
		"arn:aws:eks:us-east-1:444455556666:cluster/prod": "444455556666",
		"": "",
	} {
		roundTrip(t, open(t, awskms.Config{Key: key.ARN, SourceARN: source}))
		for _, op := range []fakeaws.Op{fakeaws.Encrypt, fakeaws.Decrypt} {
			equal(t, "source ARN", fake.LastHeader(op).Get("X-Amz-Source-Arn"), source)
			equal(t, "source account", fake.LastHeader(op).Get("X-Amz-Source-Account"), account)
		}
	}
}

func TestRotationShowsInTheVersion(t *testing.T) {
	fake, key := start(t)
	b := open(t, awskms.Config{Key: key.ARN})
	old := roundTrip(t, b)
	before := unwrap(t, b, old).Version
	fake.Rotate(key)
	if after := unwrap(t, b, roundTrip(t, b)).Version; before == "" || after == before {
		t.Errorf("version went from %q to %q", before, after)
	}
	equal(t, "version of the old slot", unwrap(t, b, old).Version, before)
}

func TestRepointedAliasReadsItsFormerKey(t *testing.T) {
	fake, key := start(t)
	next := fake.CreateKey(fakeaws.KeySpec{})
	for _, name := range []string{"alias/k8s", fake.SetAlias("alias/k8s", key)} {
		fake.SetAlias("alias/k8s", key)
		b := open(t, awskms.Config{Key: name})
		old := roundTrip(t, b)
		fake.SetAlias("alias/k8s", next)
		equal(t, "new key", roundTrip(t, b).Key.Name, next.ARN)
		unwrap(t, b, old)
	}
}

func TestSlotNeverChoosesAccountOrRegion(t *testing.T) {
	fake, key := start(t)
	alias := fake.SetAlias("alias/k8s", key)
	for _, spec := range []fakeaws.KeySpec{{Account: "999999999999"}, {Region: "eu-west-1"}, {Region: "cn-north-1"}} {
		foreign := roundTrip(t, open(t, awskms.Config{Key: fake.CreateKey(spec).ARN}))
		for _, name := range []string{key.ARN, key.ID, alias, "alias/k8s"} {
			b := open(t, awskms.Config{Key: name})
			if tryUnwrap(t, b, foreign) == nil {
				t.Errorf("%s opened a slot of %s before its first Wrap", name, foreign.Key.Name)
			}
			roundTrip(t, b)
			calls := fake.Calls(fakeaws.Decrypt, fakeaws.AnyRegion)
			equal(t, name+" holds "+foreign.Key.Name, b.Holds(foreign.Key), false)
			wantError(t, tryUnwrap(t, b, foreign), backends.BadRequest, "decryptOnly")
			equal(t, "calls", fake.Calls(fakeaws.Decrypt, fakeaws.AnyRegion), calls)
		}
	}
}

func TestSlotCannotLieAboutItsKey(t *testing.T) {
	fake, key := start(t)
	b := open(t, awskms.Config{Key: key.ARN})
	slot := roundTrip(t, open(t, awskms.Config{Key: fake.CreateKey(fakeaws.KeySpec{}).ARN}))
	wantError(t, tryUnwrap(t, b, slot), backends.BadRequest, "another key")
	slot.Key.Name = key.ARN
	wantError(t, tryUnwrap(t, b, slot), backends.BadRequest, "IncorrectKeyException")

	aliased := open(t, awskms.Config{Key: fake.SetAlias("alias/k8s", key)})
	for _, name := range []string{
		"", "alias/other", fake.SetAlias("alias/other", key), key.ARN + "/x", key.ARN + "\n",
	} {
		equal(t, "holds "+name, aliased.Holds(backends.Key{Name: name}), false)
	}
}

func TestEncryptionContext(t *testing.T) {
	_, key := start(t)
	in := func(cluster string) backends.Backend {
		return open(t, awskms.Config{Key: key.ARN, EncryptionContext: map[string]string{"cluster": cluster, "a": "b"}})
	}
	slot, other := roundTrip(t, in("prod")), in("test")
	unwrap(t, in("prod"), slot)
	wantError(t, tryUnwrap(t, other, slot), backends.BadRequest, "former context")
	slot.Key = roundTrip(t, other).Key
	wantError(t, tryUnwrap(t, other, slot), backends.BadRequest, "InvalidCiphertextException")
}

func TestReplicasShareSlotsButNotFates(t *testing.T) {
	const west = "us-west-2"
	fake, _ := start(t)
	key := fake.CreateKey(fakeaws.KeySpec{Replicas: []string{west}})
	for _, name := range []string{key.ARN, key.ID} {
		home := open(t, awskms.Config{Key: name, ReplicaRegions: []string{west}})
		replica := home.(backends.Replicated).Replicas()[0]
		equal(t, "location", replica.Info().Location, west)
		slot := roundTrip(t, home)
		equal(t, "identity", roundTrip(t, replica).Key, slot.Key)

		fake.SetFault(fakeaws.KMS, fakeaws.Region, fakeaws.ServerError())
		wantError(t, tryUnwrap(t, home, slot), backends.Outage)
		unwrap(t, replica, slot)
		fake.ClearFaults()

		fake.SetKeyState(key.In(west), fakeaws.Disabled)
		wantError(t, tryUnwrap(t, replica, slot), backends.KeyUnusable, west)
		unwrap(t, home, slot)
		fake.SetKeyState(key.In(west), fakeaws.Enabled)
	}
}

func TestLegacyReads(t *testing.T) {
	fake, former := start(t)
	blob := roundTrip(t, open(t, awskms.Config{Key: former.ARN})).Ciphertext
	prefixed := append([]byte("1"), blob...)
	reader := open(t, awskms.Config{Key: fake.CreateKey(fakeaws.KeySpec{}).ARN}).(backends.LegacyReader)
	for _, stored := range []backends.Stored{
		{Ciphertext: prefixed},
		{V1: true, Ciphertext: prefixed},
		{V1: true, Ciphertext: blob},
	} {
		got, err := reader.UnwrapLegacy(t.Context(), stored)
		must(t, err)
		equal(t, "plaintext", string(got), plaintext)
	}
	for _, bad := range [][]byte{
		blob, nil, []byte("1"), prefixed[:len(prefixed)-1], []byte(strings.Repeat("1", 7000)),
	} {
		_, err := reader.UnwrapLegacy(t.Context(), backends.Stored{Ciphertext: bad})
		wantError(t, err, backends.BadRequest)
	}
	fake.SetKeyState(former, fakeaws.Deleted)
	_, err := reader.UnwrapLegacy(t.Context(), backends.Stored{Ciphertext: prefixed})
	wantError(t, err, backends.Denied, "the ciphertext's key")
	fake.SetFault(fakeaws.KMS, fakeaws.AnyRegion, fakeaws.ErrorCode(400, "KMSInvalidStateException", "is unavailable"))
	_, err = reader.UnwrapLegacy(t.Context(), backends.Stored{Ciphertext: prefixed})
	wantError(t, err, backends.KeyUnusable)
}

func TestBadConfig(t *testing.T) {
	t.Parallel()
	const mrk = "arn:aws:kms:us-east-1:111122223333:key/mrk-1"
	for want, cfg := range map[string]awskms.Config{
		"no AWS key":           {},
		"holds a space":        {Key: "alias/a b"},
		"longer than":          {Key: strings.Repeat("k", 1025)},
		"is not a key id":      {Key: "arn:aws:s3:::bucket"},
		"no valid region":      {Key: "arn:aws:kms::111122223333:key/1"},
		"not a region name":    {Key: mrk, Region: "us.example/"},
		"must be a URL":        {Key: mrk, Endpoint: "127.0.0.1:1"},
		"no user name":         {Key: mrk, Endpoint: "https://u:p@127.0.0.1:1"},
		"role to assume":       {Key: mrk, AssumeRole: "kms"},
		"source ARN":           {Key: mrk, SourceARN: "arn:aws:eks:r:1:c\r\nX: y"},
		"multi-Region key":     {Key: "alias/a", ReplicaRegions: []string{"us-west-2"}},
		"listed twice":         {Key: mrk, ReplicaRegions: []string{"us-east-1"}},
		"add it to replica":    {Key: mrk, ReplicaEndpoints: map[string]string{"us-west-2": "https://127.0.0.1:1"}},
		"instance profile":     {Key: mrk, AllowedRoles: []string{"arn:aws:iam::111122223333:instance-profile/a"}},
		"would allow every":    {Key: mrk, AllowedRoles: []string{"arn:aws:iam::111122223333:role/team/*"}},
		`role "" is not valid`: {Key: mrk, AllowedRoles: []string{""}},
	} {
		if _, err := awskms.New(cfg); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("New(%+v) = %v, want %q", cfg, err, want)
		}
	}
}
