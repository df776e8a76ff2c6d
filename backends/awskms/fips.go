package awskms

import (
	"cmp"
	"context"
	"crypto/fips140"
	"fmt"
	"os"

	"github.com/aws/aws-sdk-go-v2/config"
)

// checkProfileForFIPS refuses single sign-on where SHA-1 panics: the SDK names its token cache with that.
func checkProfileForFIPS(ctx context.Context) error {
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
	}
	return nil
}
