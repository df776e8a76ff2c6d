package doctor

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/kmsgateway/kms-gateway/internal/config"
	"github.com/kmsgateway/kms-gateway/internal/operator/install/plan"
	"github.com/kmsgateway/kms-gateway/internal/operator/node/encryptionfile"
	"github.com/kmsgateway/kms-gateway/internal/operator/node/encryptionfile/startup"
	"github.com/kmsgateway/kms-gateway/internal/operator/verdict"
)

// Review makes the checks that need no node and no key service on each step of a generated install.
// Its error has those that fail.
func Review(out plan.Output) error {
	files := slices.Concat(out.Files, out.Implied)
	var shared cluster
	for _, f := range files {
		if err := shared.take(f); err != nil {
			return err
		}
	}
	for _, step := range files {
		if !strings.HasPrefix(step.Name, "encryption-config") {
			continue
		}
		if err := reviewStep(shared, step); err != nil {
			return fmt.Errorf("nothing was written, since %s would fail doctor: %w", step.Name, err)
		}
	}
	return nil
}

// take reads a generated file, if it is one that all steps share.
func (c *cluster) take(f plan.File) error {
	switch f.Name {
	case "config.yaml":
		file, err := config.Parse(f.Data, "/")
		if err != nil {
			return err
		}
		if loaded, err := file.Open(); err == nil { // The files that it names may be only on the nodes.
			loaded.CloseExcept()
			c.gateway = &loaded.Config
		}
	case "kms-gateway.yaml":
		pods, err := parsePods(f.Name, f.Data)
		if found := plugins(pods); len(found) > 0 {
			c.plugin = found[0]
		}
		return err
	case "kube-apiserver.yaml":
		pods, err := parsePods(f.Name, f.Data)
		return cmp.Or(err, c.findServer(pods))
	}
	return nil
}

func reviewStep(c cluster, step plan.File) (err error) {
	c.readFirst = strings.HasSuffix(step.Name, "-read.yaml")
	c.encryption, err = encryptionfile.Parse(step.Data, step.Name)
	if err != nil {
		return err
	}
	c.refusals, err = startup.Refusals(step.Data, c.serverReloads())
	for _, f := range c.check() {
		if f.Result == verdict.Fail {
			err = errors.Join(err, fmt.Errorf("%s: %s; %s", strings.TrimSpace(f.Check+" "+f.Subject), f.Detail, f.Cure))
		}
	}
	return err
}
