//go:build e2e

package e2e_test

import (
	"net"
	"net/http"
	"testing"

	"github.com/aws/aws-sdk-go-v2/credentials"
	"github.com/aws/aws-sdk-go-v2/service/kms"

	"github.com/kmsgateway/kms-gateway/internal/testing/testbed"
)

const region = "us-west-2"

// moto is an AWS emulator that shares no code with our own stand-in.
type moto struct {
	*testbed.Process
	t   *testing.T
	url string
	kms *kms.Client
}

func startMoto(t *testing.T) *moto {
	t.Helper()
	address := testbed.FreeAddress(t)
	host, port, err := net.SplitHostPort(address)
	testbed.Must(t, err)
	m := &moto{t: t, url: "http://" + address}
	m.Process = testbed.Start(t, tool(t, "moto_server"), []string{"-H", host, "-p", port},
		[]string{"AWS_EC2_METADATA_DISABLED=true"})
	m.Await("listens", func() error { return testbed.Accepts("tcp", address) })
	m.kms = kms.New(kms.Options{
		Region: region, BaseEndpoint: &m.url,
		Credentials: credentials.NewStaticCredentialsProvider("testing", "testing", ""),
		HTTPClient:  &http.Client{Transport: &http.Transport{DisableKeepAlives: true}, Timeout: testbed.Patience},
	})
	return m
}

// createKey returns the ARN of a new key.
func (m *moto) createKey() string {
	m.t.Helper()
	out, err := m.kms.CreateKey(m.t.Context(), &kms.CreateKeyInput{})
	testbed.Must(m.t, err)
	return *out.KeyMetadata.Arn
}

// env points a plugin's SDK at moto.
func (m *moto) env() []string {
	const secret = "as-long-as-strict-FIPS-mode-needs"
	return []string{"AWS_ACCESS_KEY_ID=testing", "AWS_SECRET_ACCESS_KEY=" + secret, "AWS_ENDPOINT_URL=" + m.url}
}
