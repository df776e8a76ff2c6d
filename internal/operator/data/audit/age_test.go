package audit_test

import (
	"testing"
	"time"

	"github.com/kmsgateway/kms-gateway/internal/operator/verdict"
	fake "github.com/kmsgateway/kms-gateway/internal/testing/fakesnapshot"
	"github.com/kmsgateway/kms-gateway/internal/text"
)

func TestKeyAgeIsProvenOnlyByAnOpenedDate(t *testing.T) {
	t.Parallel()
	a, now := newBackend("a"), time.Now()
	madeAt := func(created time.Time) fake.Provider {
		return fake.KMS(t, "gateway", fake.Seed, fake.DatedEnvelope(t, created, false, a))
	}
	young := madeAt(now.Add(-89 * text.Day))
	o := served(t, "secrets", kms("v2", "gateway", "a")+", {identity: {}}", a)
	o.MaxAge = 90 * text.Day
	for _, c := range []struct {
		other  fake.Provider
		want   verdict.Answer
		reason string
	}{
		{madeAt(now), verdict.Yes, ""},
		{madeAt(now.Add(-91 * text.Day)), verdict.No, "1 objects are under a KEK older than 90d"},
		{madeAt(time.Time{}), verdict.Unknown, "no date"},
		{fake.KMS(t, "gateway", fake.Seed, fake.Direct(t, false, a)), verdict.Unknown, "no date"},
		{madeAt(now.Add(time.Hour)), verdict.Unknown, "in the future"},
		{fake.Plaintext, verdict.No, "in the clear"},
	} {
		wantAnswer(t, run(t, fake.New(t).Secret("x", young).Secret("y", c.other), o), c.want, c.reason)
	}

	rewrapped := fake.New(t).Secret("x", madeAt(now.Add(-91*text.Day))).Secret("x", young).Secret("y", young)
	r := run(t, rewrapped, o)
	wantAnswer(t, r, verdict.Yes, "")
	if got := r.Sources[0].KEKAges; len(got) != 1 || got[0].Objects != 2 || now.Sub(got[0].Created)/text.Day != 89 {
		t.Errorf("counted %v", got)
	}

	keyless := options("")
	keyless.MaxAge = o.MaxAge
	wantAnswer(t, run(t, rewrapped, keyless), verdict.Unknown, "give --config")
	wantAnswer(t, run(t, fake.New(t).Secret("x", fake.Plaintext), keyless), verdict.Unknown, "no object is encrypted")
}
