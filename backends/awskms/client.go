package awskms

import (
	"bytes"
	"io"
	"net/http"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/aws/arn"
	awshttp "github.com/aws/aws-sdk-go-v2/aws/transport/http"
	"github.com/aws/aws-sdk-go-v2/service/kms"
	smithyhttp "github.com/aws/smithy-go/transport/http"

	"github.com/kmsgateway/kms-gateway/backends/internal/transport"
)

// maxConnections is both the most connections to one KMS endpoint and the
// most that stay open. The SDK keeps 10, and so spends a burst on handshakes.
// Its idle timeout still closes each one that goes unused for 90 s.
const maxConnections = 256

// client is the KMS client of one location. It outlives any one identity, to
// keep its connections and the clock skew that it has learnt.
type client struct {
	kms       *kms.Client
	transport *http.Transport
	// warning is of an endpoint without TLS, which the environment may have chosen.
	warning string
}

func newClient(sdk aws.Config, to route, sourceARN string) *client {
	// The config's transport carries the proxy settings and AWS_CA_BUNDLE.
	base, ok := sdk.HTTPClient.(*awshttp.BuildableClient)
	if !ok {
		base = awshttp.NewBuildableClient()
	}
	through := base.GetTransport()
	through.DisableKeepAlives = false
	through.MaxConnsPerHost = maxConnections
	through.MaxIdleConnsPerHost = maxConnections
	through.MaxIdleConns = maxConnections
	// A dead HTTP/2 connection would take every retry with it.
	through.Protocols = new(http.Protocols)
	through.Protocols.SetHTTP1(true)
	through.ForceAttemptHTTP2, through.TLSNextProto = false, nil
	if through.TLSClientConfig != nil {
		through.TLSClientConfig.NextProtos = nil
	}

	sdk.APIOptions, sdk.RetryMaxAttempts = nil, 0
	c := &client{transport: through}
	c.kms = kms.NewFromConfig(sdk, func(o *kms.Options) {
		o.Retryer = aws.NopRetryer{}
		o.HTTPClient = bufferedClient{&http.Client{Transport: through, CheckRedirect: transport.NoRedirect}}
		to.apply(o)
		c.warning = transport.CleartextWarning(aws.ToString(o.BaseEndpoint))
		if source, err := arn.Parse(sourceARN); err == nil {
			o.APIOptions = append(o.APIOptions,
				smithyhttp.SetHeaderValue("x-amz-source-arn", sourceARN),
				smithyhttp.SetHeaderValue("x-amz-source-account", source.AccountID))
		}
	})
	return c
}

// bufferedClient sends a copy of the request's body. The SDK closes its own as
// soon as the reply begins; if the transport is not yet done with it, that reads
// as a failed write and costs the connection.
type bufferedClient struct{ client *http.Client }

func (c bufferedClient) Do(req *http.Request) (*http.Response, error) {
	if req.ContentLength > 0 {
		body := make([]byte, req.ContentLength)
		if _, err := io.ReadFull(req.Body, body); err != nil {
			return nil, err
		}
		req = req.WithContext(req.Context())
		req.Body = io.NopCloser(bytes.NewReader(body))
	}
	return c.client.Do(req) //nolint:gosec // The SDK built the URL from the configuration.
}

// noKeepAlive suits the throwaway clients that acquire credentials. An open
// connection would also keep bypassing a kube2iam rule that was added later.
func noKeepAlive(t *http.Transport) { t.DisableKeepAlives = true }
