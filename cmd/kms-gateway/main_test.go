package main_test

import (
	"flag"
	"fmt"
	"log"
	"runtime"
	"strconv"
	"testing"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/kmsgateway/kms-gateway/internal/testing/fakeaws"
	"github.com/kmsgateway/kms-gateway/internal/testing/testbed"
)

// The tests of this folder run the real binary against a stand-in for AWS.
func TestMain(m *testing.M) {
	// Most of them wait for the binary's real clock, so more can run at once than a small machine has cores.
	// The flags are parsed later, so -parallel still has the last word.
	const leastAtOnce = 8
	if err := flag.Set("test.parallel", strconv.Itoa(max(leastAtOnce, runtime.GOMAXPROCS(0)))); err != nil {
		log.Fatal(err)
	}
	testbed.Main(m)
}

const seed = "thirty-two bytes that are secret"

// cloud is a stand-in for AWS with one key.
type cloud struct {
	*fakeaws.Server
	t   *testing.T
	key fakeaws.Key
}

func newCloud(t *testing.T) *cloud {
	t.Helper()
	fake, err := fakeaws.New(fakeaws.Options{})
	testbed.Must(t, err)
	t.Cleanup(fake.Close)
	return &cloud{Server: fake, t: t, key: fake.CreateKey(fakeaws.KeySpec{})}
}

// options start a gateway on the cloud's key.
func (c *cloud) options(args ...string) testbed.Options {
	return testbed.Options{Env: c.Env(), Args: append([]string{"--key=" + c.key.ARN}, args...)}
}

// serve starts a healthy gateway on the cloud's key.
func (c *cloud) serve(args ...string) (*testbed.Gateway, *testbed.Client) {
	c.t.Helper()
	g := testbed.StartHealthy(c.t, c.options(args...))
	return g, testbed.Dial(c.t, g.Socket)
}

func (c *cloud) calls(op fakeaws.Op) int { return c.Calls(op, fakeaws.AnyRegion) }

// awaitCalls waits until n more requests for op have arrived.
func (c *cloud) awaitCalls(op fakeaws.Op, n int) {
	c.t.Helper()
	want := c.calls(op) + n
	testbed.Eventually(c.t, "more requests for "+string(op), func() error {
		if got := c.calls(op); got < want {
			return fmt.Errorf("%d of %d", got, want)
		}
		return nil
	})
}

func wantCode(t *testing.T, what string, err error, want codes.Code) {
	t.Helper()
	if status.Code(err) != want {
		t.Fatalf("%s: got %v, want code %s", what, err, want)
	}
}
