package main

import (
	"io/fs"
	"slices"
	"testing"
	"testing/fstest"

	"github.com/kmsgateway/kms-gateway/internal/config"
)

func TestFindSockets(t *testing.T) {
	t.Parallel()
	const kops = "/srv/kubernetes/kube-apiserver/kmsplugin/"
	for _, c := range []struct{ present, want []string }{
		{nil, nil},
		{[]string{config.DefaultSocket, kops + "a"}, []string{config.DefaultSocket}},
		{[]string{kops + "a", kops + "b"}, []string{kops + "a", kops + "b"}},
		{[]string{"/etc" + kops + "a"}, []string{"/etc" + kops + "a"}},
	} {
		root := fstest.MapFS{kops[1:] + "a.lock": {}}
		for _, name := range c.present {
			root[name[1:]] = &fstest.MapFile{Mode: fs.ModeSocket}
		}
		if got := findSockets(root); !slices.Equal(got, c.want) {
			t.Errorf("among %q, found %q", c.present, got)
		}
	}
}
