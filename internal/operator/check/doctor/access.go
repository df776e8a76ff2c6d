package doctor

import (
	"cmp"
	"fmt"
	"io/fs"
	"os"
	"os/user"
	"path"
	"slices"
	"strconv"
	"strings"
	"syscall"

	corev1 "k8s.io/api/core/v1"

	"github.com/kmsgateway/kms-gateway/gateway"
	"github.com/kmsgateway/kms-gateway/internal/mounts"
)

// The permission bits that reading a file, connecting to a socket, and passing a directory take.
const (
	mayRead   fs.FileMode = 4
	mayWrite  fs.FileMode = 2
	maySearch fs.FileMode = 1
)

// account is who a container runs as. Its first group is the primary one.
type account struct {
	uid    int64
	groups []int64
	// overrides is set for a root that has kept CAP_DAC_OVERRIDE.
	overrides bool
	// readsAll is also set for a root that was given CAP_DAC_READ_SEARCH.
	readsAll bool
}

// account takes the image's user to be root, as it is in both programs' own images.
func (c *container) account() account {
	pod := cmp.Or(c.pod.SecurityContext, &corev1.PodSecurityContext{})
	own := cmp.Or(c.SecurityContext, &corev1.SecurityContext{})
	a := account{uid: *cmp.Or(own.RunAsUser, pod.RunAsUser, new(int64))}
	a.groups = append([]int64{*cmp.Or(own.RunAsGroup, pod.RunAsGroup, new(int64))}, pod.SupplementalGroups...)
	if pod.FSGroup != nil {
		a.groups = append(a.groups, *pod.FSGroup)
	}
	names := func(c corev1.Capability) bool {
		return strings.EqualFold(string(c), "ALL") || strings.HasSuffix(strings.ToUpper(string(c)), "DAC_OVERRIDE")
	}
	caps := cmp.Or(own.Capabilities, &corev1.Capabilities{})
	privileged := *cmp.Or(own.Privileged, new(bool))
	capable := !slices.ContainsFunc(caps.Drop, names) || slices.ContainsFunc(caps.Add, names)
	a.overrides = a.uid == 0 && (privileged || capable)
	reads := func(c corev1.Capability) bool {
		return strings.HasSuffix(strings.ToUpper(string(c)), "DAC_READ_SEARCH")
	}
	a.readsAll = a.overrides || a.uid == 0 && slices.ContainsFunc(caps.Add, reads)
	return a
}

// inode is a file's owner and permissions.
type inode struct {
	uid, gid int64
	mode     fs.FileMode
}

func stat(name string) (inode, error) {
	info, err := os.Stat(name)
	if err != nil {
		return inode{}, err
	}
	owner := info.Sys().(*syscall.Stat_t)
	return inode{int64(owner.Uid), int64(owner.Gid), info.Mode().Perm()}, nil
}

func (i inode) String() string {
	return fmt.Sprintf("owner %d:%d and mode %04o", i.uid, i.gid, uint32(i.mode))
}

func (a account) may(bit fs.FileMode, i inode) bool {
	if a.uid == i.uid {
		bit <<= 6
	} else if slices.Contains(a.groups, i.gid) {
		bit <<= 3
	}
	return a.overrides || i.mode&bit != 0
}

// checkAccess works out whether the API server's user can connect. ring is nil if unknown.
func (c *cluster) checkAccess(socket string, at place, ring *gateway.Keyring) {
	const check = "socket-access"
	who := c.server.account()
	name := fmt.Sprintf("kube-apiserver runs as %d:%d", who.uid, who.groups[0])
	file, known := c.socketFile(at, ring)
	var allowed []uint32
	if ring != nil {
		allowed = ring.Socket.AllowedUIDs
		if isAbstract(socket) && len(allowed) == 0 {
			allowed = []uint32{0, uint32(file.uid)} //nolint:gosec // A uid fits.
		}
	}
	switch dir, info, closed := c.closedDirectory(who, socket); {
	case len(allowed) > 0 && !slices.ContainsFunc(allowed, func(uid uint32) bool { return int64(uid) == who.uid }):
		c.fail(check, socket, fmt.Sprintf("%s, and the gateway admits only the uids %v", name, slices.Compact(allowed)),
			fmt.Sprintf("add %d to allowedUids", who.uid))
	case closed:
		c.fail(check, socket, fmt.Sprintf("%s, and cannot enter %s, which has %v", name, dir, info),
			"chmod 755 it; the socket's own mode guards the socket")
	case !known:
		c.warn(check, socket, name+", and the socket's permissions are unknown",
			"give the --config of the gateway that serves it")
	case !isAbstract(socket) && !who.may(mayWrite, file):
		c.fail(check, socket, fmt.Sprintf("%s, and cannot open a socket with %v", name, file),
			fmt.Sprintf(`set socketGroup: "%d" and socketMode: "0660"`, who.groups[0]))
	default:
		c.ok(check, socket, name+", and may connect")
	}
}

// socketFile returns the socket as the gateway will make it or, failing that, as it is now.
func (c *cluster) socketFile(at place, ring *gateway.Keyring) (file inode, known bool) {
	if at.pod == nil && !isAbstract(at.path) {
		present, err := stat(at.path)
		file, known = present, err == nil
	}
	if ring == nil {
		return file, known
	}
	if c.plugin != nil {
		owner := c.plugin.account()
		file.uid, file.gid = owner.uid, owner.groups[0]
		// The kubelet makes a pod's own volumes setgid.
		if pod := c.plugin.pod.SecurityContext; at.pod != nil && pod != nil && pod.FSGroup != nil {
			file.gid = *pod.FSGroup
		}
	}
	file.mode = cmp.Or(ring.Socket.Mode, 0o600)
	group := ring.Socket.Group
	if named, err := user.LookupGroup(group); err == nil {
		group = named.Gid
	}
	if gid, err := strconv.ParseInt(group, 10, 64); err == nil {
		file.gid = gid
	}
	return file, true
}

// closedDirectory finds a directory of this host, from the mount down to the
// socket, that the API server cannot enter.
func (c *cluster) closedDirectory(who account, socket string) (dir string, info inode, found bool) {
	mount, ok := mounts.Deepest(c.server.Container, socket)
	for name := socket; ok && mounts.Within(name, mount.MountPath); name = path.Dir(name) {
		if at, _ := c.server.locate(path.Dir(name)); at.pod == nil {
			if info, err := stat(at.path); err == nil && !who.may(maySearch, info) {
				return at.path, info, true
			}
		}
	}
	return "", inode{}, false
}
