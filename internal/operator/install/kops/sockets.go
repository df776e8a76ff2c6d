package kops

import (
	"cmp"
	"errors"
	"path"
	"slices"
	"strings"

	"github.com/kmsgateway/kms-gateway/internal/mounts"
)

// apiServerDir is the one directory that kube-apiserver always mounts. It holds
// that server's keys, so sockets go below it.
const apiServerDir = "/srv/kubernetes/kube-apiserver"

// apiServerDirs includes Container-Optimized OS's.
func apiServerDirs() []string { return []string{apiServerDir, "/etc" + apiServerDir} }

// serverDir is where the control plane's image has apiServerDir, or empty if the spec names no image.
type serverDir string

func (s *spec) serverDir() (dir serverDir, err error) {
	for _, group := range s.groups {
		image, role := get(group, "spec", "image").Value, get(group, "spec", "role").Value
		if image == "" || !slices.Contains([]string{"Master", "ControlPlane", "APIServer"}, role) {
			continue
		}
		own := serverDir(apiServerDir)
		if strings.HasPrefix(path.Base(image), "cos-") || strings.Contains(image, "cos-cloud/") {
			own = "/etc" + own
		}
		if dir != "" && dir != own {
			return "", errors.New("only part of the control plane runs Container-Optimized OS, " +
				"so no one socket path suits all of it; give its InstanceGroups one kind of image")
		}
		dir = own
	}
	return dir, nil
}

func (d serverDir) String() string { return cmp.Or(string(d), apiServerDir) }

// holds reports whether a path lies below the directory.
func (d serverDir) holds(name string) bool {
	if d != "" {
		return mounts.Within(name, string(d))
	}
	return slices.ContainsFunc(apiServerDirs(), func(dir string) bool { return mounts.Within(name, dir) })
}

// reachable returns a socket's address, moved if kube-apiserver cannot see it
// or its directory holds keys.
func (d serverDir) reachable(address string) string {
	socket := strings.TrimPrefix(address, "unix://")
	if !path.IsAbs(socket) || strings.HasPrefix(socket, "/@") || d.holds(path.Dir(socket)) {
		return address
	}
	dir := d.String()
	if d == "" && mounts.Within(socket, "/etc/srv/kubernetes") {
		dir = "/etc" + dir
	}
	return strings.TrimSuffix(address, socket) + path.Join(dir, "kmsplugin", path.Base(socket))
}

func exposesKeys(host string) bool {
	return slices.ContainsFunc(apiServerDirs(), func(dir string) bool {
		return path.Clean(host) == dir || mounts.Within(dir, host)
	})
}
