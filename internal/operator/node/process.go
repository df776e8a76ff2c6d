package node

import (
	"cmp"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"time"

	securejoin "github.com/cyphar/filepath-securejoin"
	"github.com/prometheus/procfs"
)

// ProcVariable names the environment variable that holds the place of /proc, for a container
// that has the host's elsewhere. An empty folder turns the look at the node off.
const ProcVariable = "HOST_PROC"

// tick is the unit of a process's start time.
const tick = 10 * time.Millisecond

// Process is a running program, which may be in a container.
type Process struct {
	PID int
	// Args is its command line, without the program's name.
	Args []string
	// Started is less than a tick after its start.
	Started time.Time
	// dir is its folder in /proc.
	dir string
}

func procRoot() string { return cmp.Or(os.Getenv(ProcVariable), procfs.DefaultMountPoint) }

// findProcesses leaves out those with a network of their own, such as the pod of a hosted control
// plane: their addresses mean something else here.
func findProcesses(program string) (found []Process, err error) {
	root := procRoot()
	procs, err := procfs.NewFS(root)
	if err != nil {
		return nil, nil // Where there is no /proc, no process shows.
	}
	all, err := procs.AllProcs()
	if err != nil {
		return nil, err
	}
	for _, proc := range all {
		args, _ := proc.CmdLine() // It may have ended.
		if len(args) == 0 || filepath.Base(args[0]) != program {
			continue
		}
		p, err := inspect(root, proc.PID)
		if err != nil {
			return nil, fmt.Errorf("cannot look at %s, which needs root: %w", program, err)
		}
		if sameFile(filepath.Join(p.dir, "ns/net"), "/proc/self/ns/net") {
			found = append(found, p)
		}
	}
	return found, nil
}

func inspect(root string, pid int) (Process, error) {
	p := Process{PID: pid, dir: filepath.Join(root, strconv.Itoa(pid))}
	if _, err := os.Readlink(filepath.Join(p.dir, "root")); err != nil {
		return p, err
	}
	procs, err := procfs.NewFS(root)
	if err != nil {
		return p, err
	}
	proc, err := procs.Proc(pid)
	if err != nil {
		return p, err
	}
	stat, err := proc.Stat()
	if err != nil {
		return p, err
	}
	p.Started = bootTime().Add(time.Duration(stat.Starttime+1) * tick) //nolint:gosec // It counts ticks since boot.
	// That moves when the clock steps forward. The folder keeps the time at which someone first looked at it.
	if folder, err := os.Stat(p.dir); err == nil && p.Started.Sub(folder.ModTime()) > time.Second {
		p.Started = folder.ModTime().Add(tick)
	}
	args, err := proc.CmdLine()
	p.Args = args[min(1, len(args)):]
	return p, err
}

// Path returns a path that leads here to what the process sees at name. That is name itself where it can be.
func (p Process) Path(name string) string {
	if name == "" || name[0] == '@' || p.dir == "" {
		return name
	}
	if !filepath.IsAbs(name) {
		cwd, _ := os.Readlink(filepath.Join(p.dir, "cwd")) // If the process has ended, the path fails to open.
		name = filepath.Join(cwd, name)
	}
	root := filepath.Join(p.dir, "root")
	inside, err := securejoin.SecureJoin(root, name)
	switch {
	case err != nil:
		return filepath.Join(root, name)
	case sameFile(inside, name), sameFile(filepath.Dir(inside), filepath.Dir(name)) && !exists(inside):
		return name
	}
	return inside
}

func exists(path string) bool { return sameFile(path, path) }

func sameFile(a, b string) bool {
	first, errA := os.Stat(a)
	second, errB := os.Stat(b)
	return errA == nil && errB == nil && os.SameFile(first, second)
}
