package awskms

import (
	"cmp"
	"context"
	"crypto/fips140"
	"errors"
	"fmt"
	"os"

	"github.com/aws/aws-sdk-go-v2/config"
)

// leastSecret, after the signer's prefix "AWS4", makes the 112 bits below which HMAC panics in strict mode.
const leastSecret = 10

// checkSecretForFIPS refuses a secret access key that would make the signer panic.
func checkSecretForFIPS(secret string) error {
	if fips140.Enforced() && secret != "" && len(secret) < leastSecret {
		return errors.New("GODEBUG=fips140=only forbids an AWS secret access key that is so short; " +
			"give the whole key, which has 40 characters")
	}
	return nil
}

// checkSourcesForFIPS refuses what would panic inside the SDK's own search for credentials: a short
// secret, and single sign-on, whose token cache is named with SHA-1.
func checkSourcesForFIPS(ctx context.Context) error {
	if !fips140.Enforced() {
		return nil
	}
	name := cmp.Or(os.Getenv("AWS_PROFILE"), os.Getenv("AWS_DEFAULT_PROFILE"), config.DefaultSharedConfigProfile)
	// A profile that does not load is the SDK's to report, or to do without.
	chosen, _ := config.LoadSharedConfigProfile(ctx, name, func(o *config.LoadSharedConfigOptions) {
		o.ConfigFiles = []string{cmp.Or(os.Getenv("AWS_CONFIG_FILE"), config.DefaultSharedConfigFilename())}
		o.CredentialsFiles = []string{
			cmp.Or(os.Getenv("AWS_SHARED_CREDENTIALS_FILE"), config.DefaultSharedCredentialsFilename()),
		}
	})
	for profile := &chosen; profile != nil; profile = profile.Source {
		if profile.SSOSessionName != "" || profile.SSOStartURL != "" {
			return fmt.Errorf("the AWS profile %q has single sign-on, whose SHA-1 GODEBUG=fips140=only forbids; "+
				"use fips140=on, or a profile without it", profile.Profile)
		}
		if err := checkSecretForFIPS(profile.Credentials.SecretAccessKey); err != nil {
			return fmt.Errorf("the AWS profile %q: %w", profile.Profile, err)
		}
	}
	return checkSecretForFIPS(os.Getenv("AWS_SECRET_ACCESS_KEY"))
}
