package check

import (
	"bytes"
	"cmp"
	"context"
	"crypto/rand"
	"fmt"
	"math"
	"sync"
	"time"

	"k8s.io/apiserver/pkg/storage/value/encrypt/envelope/kmsv2"
	stored "k8s.io/apiserver/pkg/storage/value/encrypt/envelope/kmsv2/v2"

	"github.com/kmsgateway/kms-gateway/internal/kmsclient"
	"github.com/kmsgateway/kms-gateway/internal/operator/verdict"
)

const (
	seedSize = 32
	// parallel is how many objects one watch decodes at once.
	parallel = 10
	// The Kubernetes documentation's aims.
	encryptAim = 100 * time.Millisecond
	decryptAim = 10 * time.Millisecond
)

// data checks Encrypt and Decrypt. keyID is Status's.
func (r *run) data(ctx context.Context, keyID string) {
	seed := make([]byte, seedSize)
	rand.Read(seed)
	started := time.Now()
	sealed, err := r.plugin.Encrypt(ctx, seed)
	encrypting := time.Since(started)
	if !r.demand("encrypt", "answers", err, cureOfCall(err)) {
		return
	}
	if !r.demand("reply-limits",
		fmt.Sprintf("%d bytes of ciphertext, %d annotations", len(sealed.Ciphertext), len(sealed.Annotations)),
		r.storable(sealed), reportIt) {
		return
	}
	r.demand("conceals", "the reply does not contain the plaintext",
		unless(!reveals(sealed, seed), "the reply contains the plaintext"), reportIt)
	if !r.v1 {
		r.demand("key-id-agrees", "Encrypt and Status name one key", unless(sealed.KeyID == keyID, fmt.Sprintf(
			"Encrypt says %q and Status %q, so the API server would drop the reply", sealed.KeyID, keyID)),
			"run this again in case the key was just rotated; otherwise "+reportIt)
	}

	started = time.Now()
	err = r.opens(ctx, sealed, seed)
	decrypting := time.Since(started)
	if !r.demand("round-trip", "Decrypt returns what Encrypt was given", err, cureOfCall(err)) {
		return
	}
	if r.v1 {
		err := r.roundTrip(ctx, []byte("ping"))
		r.demand("health-probe", "the API server's 4-byte probe passes", err, cureOfCall(err))
	}
	err = r.concurrently(ctx)
	r.demand("concurrency", fmt.Sprintf("%d round trips at once each get their own answer", parallel), err,
		cureOfCall(err))
	r.refusals(ctx, sealed, seed)
	took := fmt.Sprintf("Encrypt took %v and Decrypt %v",
		encrypting.Round(10*time.Microsecond), decrypting.Round(10*time.Microsecond))
	r.record(verdict.Warn, "latency", took, unless(encrypting <= encryptAim && decrypting <= decryptAim,
		fmt.Sprintf("%s; Kubernetes advises under %v and %v", took, encryptAim, decryptAim)),
		"expect slow API server starts, or keep the key service out of the request path")
}

// storable applies the API server's own limits.
func (r *run) storable(s kmsclient.Sealed) error {
	if r.v1 {
		return unless(len(s.Ciphertext) > 0 && len(s.Ciphertext) <= math.MaxUint16,
			fmt.Sprintf("a ciphertext has 1 to %d bytes, not %d", math.MaxUint16, len(s.Ciphertext)))
	}
	return kmsv2.ValidateEncryptedObject(&stored.EncryptedObject{
		EncryptedData: []byte{0}, KeyID: s.KeyID, EncryptedDEKSource: s.Ciphertext, Annotations: s.Annotations,
	})
}

func reveals(s kmsclient.Sealed, plaintext []byte) bool {
	for _, value := range s.Annotations {
		if bytes.Contains(value, plaintext) {
			return true
		}
	}
	return bytes.Contains(s.Ciphertext, plaintext)
}

// refusals checks what the plugin makes of requests that it never issued.
func (r *run) refusals(ctx context.Context, sealed kmsclient.Sealed, seed []byte) {
	damaged := sealed
	damaged.Ciphertext = bytes.Clone(sealed.Ciphertext)
	damaged.Ciphertext[len(damaged.Ciphertext)*3/4] ^= 1
	got, err := r.plugin.Decrypt(ctx, damaged)
	r.record(verdict.Warn, "damage", "a damaged ciphertext yields no other plaintext",
		unless(err != nil || bytes.Equal(got, seed),
			"a damaged ciphertext decrypts to something else, which the API server would cache"),
		"use a plugin whose encryption is authenticated")
	if !r.v1 {
		sealed.KeyID = "no-such-key-id"
		_, err := r.plugin.Decrypt(ctx, sealed)
		r.record(verdict.Warn, "unknown-key-id", "is refused",
			unless(err != nil, "Decrypt ignores key_id, which Kubernetes advises against"),
			"none is needed if the ciphertext names its own key, as in the direct format")
	}
}

func (r *run) concurrently(ctx context.Context) error {
	errs := make([]error, parallel)
	var wg sync.WaitGroup
	for i := range errs {
		wg.Go(func() {
			seed := make([]byte, seedSize)
			rand.Read(seed)
			errs[i] = r.roundTrip(ctx, seed)
		})
	}
	wg.Wait()
	return cmp.Or(errs...)
}

func (r *run) roundTrip(ctx context.Context, plaintext []byte) error {
	sealed, err := r.plugin.Encrypt(ctx, plaintext)
	if err != nil {
		return err
	}
	return r.opens(ctx, sealed, plaintext)
}

func (r *run) opens(ctx context.Context, sealed kmsclient.Sealed, want []byte) error {
	got, err := r.plugin.Decrypt(ctx, sealed)
	if err != nil {
		return err
	}
	return unless(bytes.Equal(got, want), "Decrypt returned something other than what Encrypt was given")
}
