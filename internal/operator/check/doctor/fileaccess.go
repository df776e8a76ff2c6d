package doctor

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path"
	"strings"
	"syscall"

	"github.com/kmsgateway/kms-gateway/internal/mounts"
)

// maxLinks is how many symbolic links Linux follows in one path.
const maxLinks = 40

// checkFileAccess works out whether the container's user can open a file that comes from this host.
func (c *cluster) checkFileAccess(who *container, name string) {
	user := who.account()
	runs := fmt.Sprintf("the gateway runs as %d:%d", user.uid, user.groups[0])
	if user.uid == 0 && !user.readsAll {
		runs += " without CAP_DAC_OVERRIDE"
	}
	target, dirs := who.follow(name)
	for _, dir := range dirs {
		if info, err := stat(dir); err == nil && !user.readsAll && !user.may(maySearch, info) {
			c.fail(fileAccess, name, fmt.Sprintf("%s, and cannot enter %s, which has %v", runs, dir, info),
				fmt.Sprintf("give that directory the owner %d and a mode such as 0700", user.uid))
			return
		}
	}
	at, mounted := who.locate(target)
	switch info, err := stat(at.path); {
	case !mounted:
		c.fail(fileAccess, name, "a link leads to "+target+", which no volume of the gateway's container holds",
			"mount "+path.Dir(target)+" too, or replace the link with the file")
	case at.pod != nil:
		c.warn(fileAccess, name, "a link leads to "+at.String()+", which was not examined", "see that it is there")
	case errors.Is(err, fs.ErrPermission):
		c.warn(fileAccess, name, "this user cannot examine "+at.path, "run doctor as root")
	case err != nil:
		c.fail(fileAccess, name, "the pod takes it from this host: "+err.Error(), "put the file at that path")
	case !user.readsAll && !user.may(mayRead, info):
		c.fail(fileAccess, name, fmt.Sprintf("%s, and cannot read %s, which has %v", runs, at.path, info),
			fmt.Sprintf("give the file the owner %d and a mode such as 0600", user.uid))
	default:
		c.ok(fileAccess, name, runs+", and may read "+at.path)
	}
}

// follow resolves a path's links as the container sees them. It returns where they
// lead in the container, and the directories of this host that lie on the way.
func (c *container) follow(name string) (target string, dirs []string) {
	target = "/"
	parts := strings.Split(name, "/")
	for links := 0; len(parts) > 0; {
		if at, ok := c.locate(target); ok && at.pod == nil {
			dirs = append(dirs, at.path)
		}
		next := path.Join(target, parts[0])
		parts = parts[1:]
		link, err := c.readLink(next)
		if err != nil || links == maxLinks {
			target = next
			continue
		}
		links++
		parts = append(strings.Split(link, "/"), parts...)
		if path.IsAbs(link) {
			target = "/"
		}
	}
	return target, dirs
}

// readLink fails for a mount point, whose links the runtime follows on the host.
func (c *container) readLink(name string) (string, error) {
	mount, _ := mounts.Deepest(c.Container, name)
	at, mounted := c.locate(name)
	if !mounted || at.pod != nil || mount.MountPath == name {
		return "", syscall.EINVAL
	}
	return os.Readlink(at.path)
}
