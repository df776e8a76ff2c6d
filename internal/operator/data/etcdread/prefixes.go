package etcdread

import (
	"context"

	"github.com/kmsgateway/kms-gateway/internal/operator/data/stored"
)

// FindPrefixes reads source once, and returns each --etcd-prefix under which it holds Kubernetes objects.
func FindPrefixes(ctx context.Context, source Source) (stored.Prefixes, error) {
	var finder stored.PrefixFinder
	err := source.Each(ctx, func(record Record) error {
		finder.Add(record.Key, record.Value)
		return nil
	})
	if err != nil {
		return nil, err
	}
	return finder.Prefixes(), nil
}
