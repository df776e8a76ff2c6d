package fakeaws_test

import (
	"bytes"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/credentials"
	"github.com/aws/aws-sdk-go-v2/service/kms"

	"github.com/kmsgateway/kms-gateway/internal/testing/fakeaws"
)

// The tests of backends/awskms cover the rest of this package.

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func start(t *testing.T, opts fakeaws.Options) (*fakeaws.Server, *kms.Client, *kms.EncryptInput) {
	t.Helper()
	fake, err := fakeaws.New(opts)
	must(t, err)
	t.Cleanup(fake.Close)
	c := fake.IssueCredentials("kms")
	return fake, kms.New(kms.Options{
		Region: fakeaws.Region, BaseEndpoint: new(fake.URL(fakeaws.KMS)), Retryer: aws.NopRetryer{},
		Credentials: credentials.NewStaticCredentialsProvider(c.AccessKeyID, c.SecretAccessKey, c.SessionToken),
	}), &kms.EncryptInput{KeyId: new(fake.CreateKey(fakeaws.KeySpec{}).ID), Plaintext: []byte("plaintext")}
}

func TestLatencyAndWrongPlaintext(t *testing.T) {
	t.Parallel()
	const latency = 50 * time.Millisecond
	fake, client, input := start(t, fakeaws.Options{Latency: latency})
	begin := time.Now()
	sealed, err := client.Encrypt(t.Context(), input)
	must(t, err)
	took := time.Since(begin)
	if took < latency || sealed.CiphertextBlob[0] != 1 {
		t.Errorf("got blob %x after %v", sealed.CiphertextBlob, took)
	}
	fake.SetFault(fakeaws.KMS, fakeaws.Region, fakeaws.WrongPlaintext())
	for _, want := range []bool{false, true} {
		out, err := client.Decrypt(t.Context(), &kms.DecryptInput{CiphertextBlob: sealed.CiphertextBlob})
		must(t, err)
		if bytes.Equal(out.Plaintext, input.Plaintext) != want {
			t.Errorf("plaintext %q, want equal: %v", out.Plaintext, want)
		}
		fake.ClearFaults()
	}
}

func TestClearingAHangReleasesTheRequest(t *testing.T) {
	t.Parallel()
	fake, client, input := start(t, fakeaws.Options{})
	fake.SetFault(fakeaws.KMS, fakeaws.AnyRegion, fakeaws.Hang())
	done := make(chan error, 1)
	go func() {
		_, err := client.Encrypt(t.Context(), input)
		done <- err
	}()
	for arrived := false; !arrived; {
		arrived = fake.Calls(fakeaws.Encrypt, fakeaws.Region) > 0
		select {
		case err := <-done:
			t.Fatalf("the request did not hang: %v", err)
		case <-time.After(20 * time.Millisecond):
		}
	}
	fake.ClearFaults()
	must(t, <-done)
}

func TestAShareOfDecryptsIsDeniedAlikeForOneSeed(t *testing.T) {
	t.Parallel()
	fake, client, input := start(t, fakeaws.Options{})
	denied := func(seed uint64) (places []int) {
		fake.SetFault(fakeaws.KMS, fakeaws.AnyRegion, fakeaws.Denial().Only(fakeaws.Decrypt).ForShare(0.25, seed))
		for i := range 400 {
			sealed, err := client.Encrypt(t.Context(), input)
			must(t, err)
			_, err = client.Decrypt(t.Context(), &kms.DecryptInput{CiphertextBlob: sealed.CiphertextBlob})
			if err == nil {
				continue
			}
			if !strings.Contains(err.Error(), "not authorized to perform: kms:Decrypt") {
				t.Fatal(err)
			}
			places = append(places, i)
		}
		return places
	}
	first, again, other := denied(1), denied(1), denied(2)
	if len(first) < 70 || len(first) > 130 || !slices.Equal(first, again) || slices.Equal(first, other) {
		t.Errorf("seed 1 denied %v and then %v; seed 2 denied %v", first, again, other)
	}
}

func TestRegionalLatencyAndASlowDenial(t *testing.T) {
	t.Parallel()
	const delay = 50 * time.Millisecond
	fake, client, input := start(t, fakeaws.Options{Latency: time.Hour})
	fake.SetLatencyIn(fakeaws.Region, delay)
	fake.SetLatencyIn("us-west-2", time.Hour)
	fake.SetFault(fakeaws.KMS, fakeaws.Region, fakeaws.Denial().After(delay))
	begin := time.Now()
	_, err := client.Encrypt(t.Context(), input)
	took := time.Since(begin)
	if err == nil || !strings.Contains(err.Error(), "AccessDeniedException") || took < 2*delay {
		t.Errorf("got %v after %v", err, took)
	}
}
