package awskms

import (
	"cmp"
	"context"
	"fmt"
	"net/http"
	"os"
	"reflect"
	"regexp"
	"strings"
	"sync/atomic"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	awshttp "github.com/aws/aws-sdk-go-v2/aws/transport/http"
	"github.com/aws/aws-sdk-go-v2/config"
	"github.com/aws/aws-sdk-go-v2/credentials"
	"github.com/aws/aws-sdk-go-v2/credentials/ec2rolecreds"
	"github.com/aws/aws-sdk-go-v2/credentials/stscreds"
	"github.com/aws/aws-sdk-go-v2/feature/ec2/imds"
	"github.com/aws/aws-sdk-go-v2/service/sts"
	"github.com/aws/smithy-go/logging"
	"github.com/aws/smithy-go/middleware"

	"github.com/kmsgateway/kms-gateway/backends"
	"github.com/kmsgateway/kms-gateway/backends/internal/fail"
)

// sourceTimeout bounds one request to a credential source. The SDK sets no
// limit and detaches these requests from their context.
const sourceTimeout = 3 * time.Second

// identity is one set of credentials that passed the role check.
type identity struct {
	// sdk carries the region and the credentials.
	sdk       aws.Config
	creds     aws.Credentials
	principal string
	// source says where the credentials came from.
	source string
}

// identitySource builds each identity from a new SDK config. The SDK picks one
// credential source per config and caches a wrong role for up to an hour, so
// nothing less acquires credentials afresh.
type identitySource struct {
	key, region, assumeRole string
	allowed                 []rolePattern
	adjustTransport         func(*http.Transport)
}

func (s identitySource) acquire(ctx context.Context) (*identity, time.Time, error) {
	id, err := s.ambient(ctx)
	if err == nil && s.assumeRole != "" {
		err = s.assume(ctx, id)
	}
	if err == nil && len(s.allowed) > 0 {
		err = s.verify(ctx, id)
	}
	if err != nil {
		return nil, time.Time{}, err
	}
	if !id.creds.CanExpire {
		return id, time.Time{}, nil
	}
	return id, id.creds.Expires, nil
}

func (s identitySource) ambient(ctx context.Context) (*identity, error) {
	var role roleWitness
	sdk, err := s.load(ctx, s.region, &role)
	if err == nil && sdk.Region == "" {
		var out *imds.GetRegionOutput
		out, err = imds.NewFromConfig(sdk).GetRegion(ctx, nil)
		if err != nil {
			return nil, fail.During("ask the metadata service for the region", err,
				"set the region, or name the key by its ARN")
		}
		// Credential providers that call STS take their region while loading.
		sdk, err = s.load(ctx, out.Region, &role)
	}
	if err != nil {
		return nil, fail.During("load the AWS configuration", err,
			"check the AWS_* variables and the shared config files")
	}
	id := &identity{sdk: sdk}
	creds, err := sdk.Credentials.Retrieve(ctx)
	if err == nil && !creds.HasKeys() {
		err = errMalformed
	}
	if short := checkSecretForFIPS(creds.SecretAccessKey); short != nil {
		return nil, fail.During("acquire credentials", short, "check what "+sourceName(creds.Source)+" gives")
	}
	if err != nil {
		id.principal = os.Getenv("AWS_ROLE_ARN")
		e := sortAcquireError(err, "acquire credentials", s.key, id)
		e.Cure = cmp.Or(e.Cure,
			"attach a role to the instance or pod, and check that its source (metadata service, STS, "+
				"agent or program) answers")
		if e.Kind == backends.Denied {
			e.Cure = "check the role's trust policy and the token that is offered for it"
		}
		return nil, e
	}
	id.use(creds, describe(creds, &role))
	id.source = sourceName(creds.Source)
	return id, nil
}

func (s identitySource) load(ctx context.Context, region string, role *roleWitness) (aws.Config, error) {
	// The profile may have changed since the start.
	if err := checkSourcesForFIPS(ctx); err != nil {
		return aws.Config{}, err
	}
	client := awshttp.NewBuildableClient().WithTimeout(sourceTimeout).
		WithTransportOptions(noKeepAlive, s.adjustTransport)
	return loadWithEndpoints(ctx,
		config.WithRegion(region),
		config.WithHTTPClient(client),
		// The second attempt lets the SDK correct for clock skew.
		config.WithRetryMaxAttempts(2),
		config.WithLogger(logging.Nop{}),
		config.WithAPIOptions([]func(*middleware.Stack) error{role.install, refuseNullReply}),
	)
}

func (s identitySource) assume(ctx context.Context, id *identity) error {
	out, err := sts.NewFromConfig(id.sdk).AssumeRole(ctx, &sts.AssumeRoleInput{
		RoleArn: &s.assumeRole, RoleSessionName: aws.String(sessionName()),
	})
	if err == nil &&
		(out.Credentials == nil || aws.ToString(out.Credentials.AccessKeyId) == "" || out.AssumedRoleUser == nil) {
		err = errMalformed
	}
	if err != nil {
		e := sortAcquireError(err, "sts:AssumeRole", s.assumeRole, id)
		e.Err = fmt.Errorf("%w (needed for key %s)", e.Err, s.key)
		if e.Kind == backends.Denied {
			e.Cure = "name this principal in the role's trust policy and allow it sts:AssumeRole"
			if strings.Contains(e.Err.Error(), "sts:TagSession") {
				e.Cure = "allow this principal sts:TagSession in its IAM policy and in the role's trust policy; " +
					"Pod Identity passes its session tags on"
			}
		}
		return e
	}
	c := out.Credentials
	id.use(aws.Credentials{
		AccessKeyID: aws.ToString(c.AccessKeyId), SecretAccessKey: aws.ToString(c.SecretAccessKey),
		SessionToken: aws.ToString(c.SessionToken), Source: stscreds.ProviderName,
		CanExpire: c.Expiration != nil, Expires: aws.ToTime(c.Expiration),
	}, aws.ToString(out.AssumedRoleUser.Arn))
	id.source = "sts:AssumeRole, by way of " + id.source
	return nil
}

func (s identitySource) verify(ctx context.Context, id *identity) error {
	principal, err := id.caller(ctx, s.key)
	if err != nil {
		return err
	}
	id.principal = principal
	if !roleAllowed(s.allowed, id.principal) {
		return &backends.Error{
			Kind: backends.Denied, Action: "kms:Encrypt", Key: s.key, Principal: id.principal,
			Code: "RoleNotAllowed", Err: errRoleNotAllowed,
			Cure: "give the gateway an allowed role, or add this one to the list",
		}
	}
	return nil
}

func (id *identity) use(creds aws.Credentials, principal string) {
	id.creds, id.principal = creds, principal
	id.sdk.Credentials = credentials.StaticCredentialsProvider{Value: creds}
}

// describe names the principal as well as can be done without STS.
func describe(creds aws.Credentials, role *roleWitness) string {
	if name := role.name.Load(); name != nil && creds.Source == ec2rolecreds.ProviderName {
		return "role " + *name
	}
	if name := os.Getenv("AWS_ROLE_ARN"); name != "" && creds.Source == stscreds.WebIdentityProviderName {
		return name
	}
	return "the identity from " + creds.Source
}

// roleWitness notes whose credentials the SDK asks the metadata service for.
// That serves messages only; the role check trusts STS alone.
type roleWitness struct{ name atomic.Pointer[string] }

func (w *roleWitness) install(stack *middleware.Stack) error {
	return stack.Initialize.Add(middleware.InitializeMiddlewareFunc("RoleWitness",
		func(
			ctx context.Context, in middleware.InitializeInput, next middleware.InitializeHandler,
		) (middleware.InitializeOutput, middleware.Metadata, error) {
			if input, ok := in.Parameters.(*imds.GetMetadataInput); ok {
				if _, name, _ := strings.Cut(input.Path, "security-credentials/"); name != "" {
					w.name.Store(&name)
				}
			}
			return next.HandleInitialize(ctx, in)
		}), middleware.After)
}

// refuseNullReply turns a reply of JSON null into an error. The SDK's container
// provider would dereference it in a goroutine of its own and end the process.
func refuseNullReply(stack *middleware.Stack) error {
	return stack.Initialize.Add(middleware.InitializeMiddlewareFunc("RefuseNullReply",
		func(
			ctx context.Context, in middleware.InitializeInput, next middleware.InitializeHandler,
		) (middleware.InitializeOutput, middleware.Metadata, error) {
			out, metadata, err := next.HandleInitialize(ctx, in)
			if result := reflect.ValueOf(out.Result); err == nil && result.Kind() == reflect.Pointer && result.IsNil() {
				err = errMalformed
			}
			return out, metadata, err
		}), middleware.After)
}

// sessionName shows the node in CloudTrail, within the alphabet and the 64
// characters that STS allows.
func sessionName() string {
	host, _ := os.Hostname()
	name := "kms-gateway@" + cmp.Or(os.Getenv("NODE_NAME"), host)
	name = regexp.MustCompile(`[^\w+=,.@-]`).ReplaceAllString(name, "-")
	return name[:min(len(name), 64)]
}
