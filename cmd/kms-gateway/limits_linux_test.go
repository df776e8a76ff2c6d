//go:build limits

package main_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"net"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/encoding"
	"google.golang.org/grpc/mem"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	kmsv2 "k8s.io/kms/apis/v2"

	"github.com/kmsgateway/kms-gateway/internal/adminpb"
	"github.com/kmsgateway/kms-gateway/internal/kmsclient"
	"github.com/kmsgateway/kms-gateway/internal/testing/fakeaws"
	"github.com/kmsgateway/kms-gateway/internal/testing/otherwriter"
	"github.com/kmsgateway/kms-gateway/internal/testing/testbed"
)

// "make limits" runs these under a memory cap. They load the machine, so they
// do not run beside other tests.

func (c *cloud) ring(backends int) testbed.Keyring {
	k := testbed.Ring(testbed.Backend{Name: "primary", AWS: testbed.AWSBackend{Key: c.key.ARN}})
	for i := 1; i < backends; i++ {
		key := c.CreateKey(fakeaws.KeySpec{})
		k.Backends = append(k.Backends, testbed.Backend{Name: strconv.Itoa(i), AWS: testbed.AWSBackend{Key: key.ARN}})
	}
	return k
}

func (c *cloud) capped(k testbed.Keyring) *testbed.Node {
	n := testbed.StartNode(c.t, c.Env(), k)
	n.CapMemory()
	n.AwaitSlots(len(k.Backends))
	return n
}

func wantRefusal(t *testing.T, err error, code codes.Code, limit string) {
	t.Helper()
	wantCode(t, "past "+limit, err, code)
	testbed.Must(t, testbed.Mentions(err.Error(), limit))
}

func TestLimitsOnCalls(t *testing.T) {
	c := newCloud(t)
	n := c.capped(c.ring(1))
	largest := bytes.Repeat([]byte{7}, 4096)
	sealed, err := n.EncryptV1(t.Context(), largest)
	testbed.Must(t, err)
	for range 20 {
		for _, size := range []int{4097, 127 << 10} {
			_, err = n.EncryptV1(t.Context(), make([]byte, size))
			wantRefusal(t, err, codes.InvalidArgument, "4096")
		}
		for _, size := range []int{128 << 10, 16 << 20} {
			_, err = n.DecryptV1(t.Context(), make([]byte, size))
			wantRefusal(t, err, codes.ResourceExhausted, "131072")
		}
	}
	_, err = n.Decrypt(t.Context(), &kmsv2.EncryptResponse{Ciphertext: bytes.Repeat([]byte("1"), 1025)})
	wantRefusal(t, err, codes.InvalidArgument, "1024")
	got, err := n.DecryptV1(t.Context(), sealed)
	if err != nil || !bytes.Equal(got, largest) {
		t.Errorf("the largest plaintext does not come back: %v", err)
	}
}

func TestLimitsOnTheConfig(t *testing.T) {
	c := newCloud(t)
	eight := c.ring(8)
	n := c.capped(eight)
	written, text := n.Seal(), n.Config(eight)
	padded := func(size int) []byte {
		return append(bytes.Repeat([]byte("#"), size-len(text)-1), "\n"+string(text)...)
	}
	testbed.Must(t, n.Reload(padded(1<<20)))
	for limit, configs := range map[string][][]byte{
		"1 to 8 backends": {n.Config(c.ring(9)), n.Config(c.ring(5000))},
		"1 MiB":           {padded(1<<20 + 1), padded(64 << 20)},
	} {
		for _, config := range configs {
			testbed.Must(t, testbed.Mentions(fmt.Sprint(n.Reload(config)), limit))
		}
	}
	testbed.Must(t, n.Opens(written))
}

// afterRestart returns a node that writes envelopes, and data that it must ask KMS to open.
func (c *cloud) afterRestart() (n *testbed.Node, uncached, direct testbed.Sealed) {
	k := c.ring(1)
	k.Format, k.AttemptTimeout, k.ProbeInterval = "direct", "5m", "1h"
	n = testbed.StartNode(c.t, c.Env(), k)
	direct = n.Seal()
	k.Format = "envelope"
	n.Restart(k)
	n.AwaitSlots(1)
	uncached = n.Seal()
	n.Restart(k)
	n.CapMemory()
	n.AwaitSlots(1)
	return n, uncached, direct
}

// crowd is many calls at once, and how they ended.
type crowd struct {
	sync.WaitGroup
	served, refused atomic.Int32
	otherError      atomic.Pointer[error]
}

func (c *crowd) start(calls int, call func() error) {
	for range calls {
		c.Go(func() {
			err := call()
			switch {
			case err == nil:
				c.served.Add(1)
			case status.Code(err) == codes.ResourceExhausted && strings.Contains(err.Error(), "the limit is"):
				c.refused.Add(1)
			default:
				c.otherError.Store(&err)
			}
		})
	}
}

func (c *crowd) hasRefused(atLeast int) func() error {
	return func() error {
		refused := int(c.refused.Load())
		if refused < atLeast {
			return fmt.Errorf("%d are refused, want %d", refused, atLeast)
		}
		return nil
	}
}

// wantServed waits for the calls. Those that were not served must have been refused by name.
func (c *crowd) wantServed(t *testing.T, atLeast int) {
	t.Helper()
	c.Wait()
	t.Logf("%d served, %d refused", c.served.Load(), c.refused.Load())
	err := c.otherError.Load()
	if err != nil {
		t.Errorf("a call failed: %v", *err)
	}
	served := int(c.served.Load())
	if served < atLeast {
		t.Errorf("%d calls were served, want %d", served, atLeast)
	}
}

// sameRequest sends the same bytes for every call, which keeps a flood cheap for the test.
type sameRequest struct {
	encoding.CodecV2
	wire []byte
}

func (s sameRequest) Marshal(any) (mem.BufferSlice, error) {
	return mem.BufferSlice{mem.SliceBuffer(s.wire)}, nil
}

// decrypting returns a call whose request is longer by padding.
func decrypting(t *testing.T, client *testbed.Client, sealed testbed.Sealed, padding string) func() error {
	wire, err := proto.Marshal(&kmsv2.DecryptRequest{
		Ciphertext:  sealed.V2.GetCiphertext(),
		KeyId:       sealed.V2.GetKeyId(),
		Annotations: sealed.V2.GetAnnotations(),
		Uid:         padding,
	})
	testbed.Must(t, err)
	codec := grpc.ForceCodecV2(sameRequest{encoding.GetCodecV2("proto"), wire})
	return func() error {
		_, err := client.V2.Decrypt(t.Context(), nil, codec)
		return err
	}
}

func TestLimitsOnWorkInFlight(t *testing.T) {
	const least, limit, connections, each = 1024, 1280, 5, 1000
	c := newCloud(t)
	n, uncached, _ := c.afterRestart()
	c.SetFault(fakeaws.KMS, fakeaws.AnyRegion, fakeaws.Hang())
	var calls crowd
	for range connections {
		calls.start(each, decrypting(t, testbed.Dial(t, n.Socket), uncached, ""))
	}
	n.Await("refuses the rest while KMS hangs", calls.hasRefused(connections*each-limit))
	wantRefusal(t, n.Opens(uncached), codes.ResourceExhausted, "that wait for a backend")
	c.ClearFaults()
	calls.wantServed(t, least)
	const byOpens = 2
	testbed.Must(
		t,
		n.Gauge(float64(calls.refused.Load()+byOpens), "kms_gateway_request_duration_seconds", "result=busy"),
	)
	testbed.Must(t, n.Opens(uncached))
}

func TestLimitsSpareTheAPIServersBurst(t *testing.T) {
	const burst = 1600
	c := newCloud(t)
	n, uncached, _ := c.afterRestart()
	c.SetLatency(20 * time.Millisecond)
	var calls crowd
	calls.start(burst, decrypting(t, n.Client, uncached, ""))
	calls.wantServed(t, burst)
}

func TestLimitsUnderAFloodOfCalls(t *testing.T) {
	const connections, small = 127, 256
	for _, tc := range []struct {
		name          string
		direct        bool
		each, padding int
		// mayWait is how many calls the limits can hold.
		mayWait int
	}{
		{"large envelope", false, 16, 127 << 10, 80},
		{"large direct", true, 16, 127 << 10, 80},
		{"many small envelope", false, 1024, 0, 1280},
		{"small envelope", false, small, 0, 1280},
		{"small direct", true, small, 0, 1280},
	} {
		t.Run(tc.name, func(t *testing.T) {
			c := newCloud(t)
			n, sealed, direct := c.afterRestart()
			// A call under a KEK of its own cannot share another's opening.
			others, err := otherwriter.New(c.Server, c.key, kmsclient.Sealed{
				Ciphertext: sealed.V2.GetCiphertext(), Annotations: sealed.V2.GetAnnotations(),
			}, false)
			testbed.Must(t, err)
			if tc.direct {
				sealed = direct
			}
			values := slices.Repeat([]testbed.Sealed{sealed}, 16*connections)
			for i := 0; i < len(values) && !tc.direct; i++ {
				own, err := others.Encrypt(t.Context(), []byte(seed))
				testbed.Must(t, err)
				values[i].V2 = &kmsv2.EncryptResponse{
					Ciphertext:  own.Ciphertext,
					KeyId:       own.KeyID,
					Annotations: own.Annotations,
				}
			}
			cached := n.Seal()
			c.SetFault(fakeaws.KMS, fakeaws.AnyRegion, fakeaws.Hang())

			var flood, good crowd
			flooding, endFlood := context.WithCancel(t.Context())
			defer endFlood()
			good.start(200, func() error {
				for {
					last := flooding.Err() != nil
					_, statusErr := n.Status(t.Context())
					err := errors.Join(statusErr, n.RoundTrip(t.Context()), n.Opens(cached))
					if err != nil || last {
						return err
					}
					time.Sleep(100 * time.Millisecond)
				}
			})
			padding := strings.Repeat("x", tc.padding)
			for some := range slices.Chunk(values, 16) {
				client := testbed.Dial(t, n.Socket)
				for _, value := range some {
					flood.start(tc.each/16, decrypting(t, client, value, padding))
				}
			}
			n.Await("refuses the excess", flood.hasRefused(connections*tc.each-tc.mayWait))
			endFlood()
			good.wantServed(t, 200)
			wantAdminAnswer(t, n)

			c.ClearFaults()
			flood.wantServed(t, 1)
			good.start(200, func() error { return n.Opens(sealed) })
			good.wantServed(t, 400)
		})
	}
}

func wantAdminAnswer(t *testing.T, n *testbed.Node) {
	t.Helper()
	conn, err := kmsclient.Dial(n.Socket)
	testbed.Must(t, err)
	defer conn.Close()
	_, err = adminpb.NewAdminServiceClient(conn).GetStatus(t.Context(), &adminpb.GetStatusRequest{})
	testbed.Must(t, err)
}

func TestLimitsOnCallsThatSendNoRequest(t *testing.T) {
	const connections, each, mayWait = 16, 1000, 1024 + 16*8
	n, uncached, _ := newCloud(t).afterRestart()
	ctx, hangUp := context.WithCancel(t.Context())
	var silent crowd
	defer silent.Wait()
	defer hangUp()
	for range connections {
		conn, err := kmsclient.Dial(n.Socket)
		testbed.Must(t, err)
		t.Cleanup(func() { _ = conn.Close() })
		silent.start(each, func() error {
			stream, err := conn.NewStream(ctx, &grpc.StreamDesc{}, kmsv2.KeyManagementService_Decrypt_FullMethodName)
			if err != nil {
				return err
			}
			return stream.RecvMsg(new(kmsv2.DecryptResponse))
		})
	}
	n.Await("refuses the excess", silent.hasRefused(connections*each-mayWait))
	testbed.Must(t, n.Opens(uncached))
}

func TestLimitsUnderAFloodOfIdleConnections(t *testing.T) {
	const connections, kept = 2000, 128
	// The preface and an empty SETTINGS frame complete an HTTP/2 handshake.
	const handshake = "PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\x00\x00\x00\x04\x00\x00\x00\x00\x00"
	c := newCloud(t)
	n := c.capped(c.ring(1))
	written := n.Seal()
	for i := range connections {
		for network, address := range map[string]string{"unix": n.Socket, "tcp": n.Health} {
			conn, err := net.Dial(network, address)
			testbed.Must(t, err)
			t.Cleanup(func() { _ = conn.Close() })
			if network == "unix" && i%2 == 0 {
				_, err = conn.Write([]byte(handshake))
				testbed.Must(t, err)
			}
		}
		testbed.Must(t, n.Opens(written))
	}
	testbed.Must(t, testbed.Dial(t, n.Socket).RoundTrip(t.Context()))
	n.Await("keeps few descriptors", func() error {
		open := n.Metrics().Sum("process_open_fds")
		if open == 0 || open > 2*kept+32 {
			return fmt.Errorf("%v are open", open)
		}
		return nil
	})
}

// manyKeyrings starts a gateway whose keyrings each have a key of their own, the first one in otherRegion.
func (c *cloud) manyKeyrings(count int) (g *testbed.Gateway, sockets []string) {
	dir := filepath.Dir(testbed.SocketPath(c.t))
	config := []byte("version: 1\nstateDir: ''\nkeyrings:\n")
	for i := range count {
		region := map[bool]string{true: otherRegion, false: fakeaws.Region}[i == 0]
		sockets = append(sockets, filepath.Join(dir, strconv.Itoa(i)))
		config = fmt.Appendf(
			config,
			"  - {listen: %q, format: direct, attemptTimeout: 5m, backends: [{name: a, aws: {key: %q}}]}\n",
			sockets[i],
			c.CreateKey(fakeaws.KeySpec{Region: region}).ARN,
		)
	}
	args := []string{"--config=" + testbed.WriteFile(c.t, "config.yaml", config)}
	return testbed.StartGateway(c.t, testbed.Options{NoListen: true, Env: c.Env(), Args: args}), sockets
}

func TestLimitsKeepAHungKeyringFromTheOthers(t *testing.T) {
	c := newCloud(t)
	g, sockets := c.manyKeyrings(2)
	g.CapMemory()
	g.Await("is healthy", g.Healthy)
	c.SetFault(fakeaws.KMS, otherRegion, fakeaws.Hang())
	var flood, good crowd
	for range 8 {
		client := testbed.Dial(t, sockets[0])
		flood.start(1000, func() error { return client.RoundTrip(t.Context()) })
	}
	g.Await("refuses the excess", flood.hasRefused(8*1000-1280))
	other := testbed.Dial(t, sockets[1])
	good.start(180, func() error { return other.RoundTrip(t.Context()) })
	good.wantServed(t, 180)
	c.ClearFaults()
	flood.wantServed(t, 1)
}

func TestLimitsOnKeyrings(t *testing.T) {
	c := newCloud(t)
	tooMany, _ := c.manyKeyrings(257)
	tooMany.WantExit(78)
	testbed.Must(t, testbed.Mentions(tooMany.Output(), "at most 256 keyrings"))

	g, sockets := c.manyKeyrings(256)
	g.Await("is healthy", g.Healthy)
	for _, socket := range sockets {
		testbed.Must(t, testbed.Dial(t, socket).RoundTrip(t.Context()))
	}
	testbed.Must(t, g.Gauge(256, "kms_gateway_keyring_phase", "phase=serving"))
	if _, text, _ := testbed.Get(g.Health, "/metrics"); strings.Contains(text, "otel_metric_overflow") {
		t.Error("a metric has lost series")
	}
	const period = 30 * time.Second
	before := g.Metrics().Sum("process_cpu_seconds_total")
	time.Sleep(period)
	share := (g.Metrics().Sum("process_cpu_seconds_total") - before) / period.Seconds()
	t.Logf("idle, with one scrape: %.1f%% of a core, and %.0f MiB", 100*share, g.MemoryMiB("VmRSS"))
}
