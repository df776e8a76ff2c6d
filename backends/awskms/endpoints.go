package awskms

import (
	"cmp"
	"context"
	"regexp"
	"strings"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/config"
	"github.com/aws/aws-sdk-go-v2/service/kms"
)

// regionalHost finds the region in a public or VPC endpoint of KMS.
const regionalHost = `[/.]kms(?:-fips)?\.([a-z]+(?:-[a-z]+)+-\d+)\.`

// route says where the KMS calls of one region go.
type route struct {
	// own is the endpoint that the config gives this region, if any.
	own string
	// The rest is set for a replica, which without an endpoint follows its home.
	replica                  bool
	homeRegion, homeEndpoint string
}

// apply changes options that hold the region, and the endpoint from the SDK's chain.
func (r route) apply(o *kms.Options) {
	if r.own != "" {
		o.BaseEndpoint = &r.own
		return
	}
	if !r.replica {
		return
	}
	fips, dualStack := strings.Contains(r.homeRegion, "fips"), false
	for _, endpoint := range []string{r.homeEndpoint, aws.ToString(o.BaseEndpoint)} {
		if endpoint != "" && !r.namesAnotherRegion(endpoint, o.Region) {
			o.BaseEndpoint = &endpoint
			return
		}
		fips = fips || strings.Contains(endpoint, "kms-fips.")
		dualStack = dualStack || regexp.MustCompile(regionalHost+`api\.`).MatchString(endpoint)
	}
	o.BaseEndpoint = nil
	if fips {
		o.EndpointOptions.UseFIPSEndpoint = aws.FIPSEndpointStateEnabled
	}
	if dualStack {
		o.EndpointOptions.UseDualStackEndpoint = aws.DualStackEndpointStateEnabled
	}
}

func (r route) namesAnotherRegion(endpoint, region string) bool {
	if match := regexp.MustCompile(regionalHost).FindStringSubmatch(endpoint); match != nil {
		return match[1] != region
	}
	return r.homeRegion != "" && strings.Contains(endpoint, r.homeRegion)
}

// loadWithEndpoints loads a config whose credential providers obey
// AWS_ENDPOINT_URL and a profile's endpoint_url. The SDK builds their clients
// before it reads those settings, so they would go to the public hosts. Only
// its deprecated resolver is in place early enough to reach them all.
//
//nolint:staticcheck // See above.
func loadWithEndpoints(ctx context.Context, options ...func(*config.LoadOptions) error) (aws.Config, error) {
	// Providers make no call before they are asked for credentials.
	var loaded aws.Config
	resolve := func(service, region string, _ ...any) (aws.Endpoint, error) {
		endpoint := configuredEndpoint(ctx, loaded, service)
		if endpoint == "" {
			return aws.Endpoint{}, &aws.EndpointNotFoundError{}
		}
		return aws.Endpoint{URL: endpoint, SigningRegion: region, Source: aws.EndpointSourceCustom}, nil
	}
	resolver := config.WithEndpointResolverWithOptions(aws.EndpointResolverWithOptionsFunc(resolve))
	loaded, err := config.LoadDefaultConfig(ctx, append(options, resolver)...)
	// Clients that are built from here on need no help.
	loaded.EndpointResolverWithOptions = nil
	return loaded, err
}

// configuredEndpoint follows the SDK's order: variables before the profile, and
// in each a service's own endpoint first. It is empty if the SDK needs no help,
// because no endpoint is set for all services or such settings are ignored.
func configuredEndpoint(ctx context.Context, sdk aws.Config, service string) string {
	if sdk.BaseEndpoint == nil {
		return ""
	}
	for _, source := range sdk.ConfigSources {
		var endpoint string
		switch source := source.(type) {
		case config.EnvConfig:
			endpoint, _, _ = source.GetServiceBaseEndpoint(ctx, service)
			endpoint = cmp.Or(endpoint, source.BaseEndpoint)
		case config.SharedConfig:
			endpoint, _, _ = source.GetServiceBaseEndpoint(ctx, service)
		}
		if endpoint != "" {
			return endpoint
		}
	}
	return *sdk.BaseEndpoint
}
