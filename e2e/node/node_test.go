//go:build e2enode

package node_test

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"

	"github.com/kmsgateway/kms-gateway/internal/testing/testbed"
)

// node is a machine with containerd and a kubelet. Its /etc, /opt, /srv, /usr/libexec, /var/lib and /var/log are its
// own and outlast a reboot, and its /run does not. The rest is this machine's, so scripts write only there and in Dir.
type node struct {
	shell
	// Name is nodeN.
	Name    string
	Address string

	rig     *rig
	number  int
	process *exec.Cmd
	cgroups cgroups
}

// Boot makes the node of a number from 1 to maxNodes, with the images of Kubernetes, the gateway and busybox.
// Its kubelet starts once there is a /var/lib/kubelet/config.yaml, and stands alone until kubeadm gives it a cluster.
func (r *rig) Boot(number int) *node {
	r.t.Helper()
	n := &node{Name: "node" + strconv.Itoa(number), Address: r.nodeAddress(number), rig: r, number: number}
	n.shell = shell{t: r.t, dir: r.Dir, env: slices.Concat(r.env, []string{
		"HOME=" + n.path("home"), "KUBECONFIG=/etc/kubernetes/admin.conf",
	})}
	n.writeSettings()
	r.t.Cleanup(func() {
		if r.t.Failed() {
			n.logState()
		}
		n.Stop()
		testbed.Must(r.t, os.RemoveAll(n.path()))
	})
	n.Start()
	n.Import(workPath("pause.tar"), workPath("control-plane.tar"), os.Getenv(imageEnv))
	return n
}

func (n *node) path(names ...string) string { return n.rig.path(n.Name, filepath.Join(names...)) }

// writeSettings fills the node's /etc before its first boot.
func (n *node) writeSettings() {
	hosts := "127.0.0.1 localhost\n"
	for number := 1; number <= maxNodes; number++ {
		hosts += fmt.Sprintf("%s node%d\n", n.rig.nodeAddress(number), number)
	}
	etc := n.path("upper/etc")
	writeFile(n.t, etc+"/hosts", hosts)
	writeFile(n.t, etc+"/resolv.conf", "nameserver 127.0.0.1\n")
	writeFile(n.t, etc+"/machine-id", fmt.Sprintf("%016d%016d\n", n.rig.id, n.number))
	writeFile(n.t, etc+"/containerd/environment", strings.Join(n.rig.awsEnv, "\n"))
	values := strings.NewReplacer("@TOOLS@", os.Getenv(toolsEnv), "@PODS@", n.rig.podRange(n.number),
		"@PAUSE@", busyboxImage)
	for path, template := range map[string]string{
		"/containerd/config.toml": "containerd.toml",
		"/cni/net.d/rig.conflist": "cni.json",
		"/kubelet.d/rig.conf":     "kubelet.yaml",
		"/crictl.yaml":            "crictl.yaml",
	} {
		text, err := os.ReadFile("testdata/" + template)
		testbed.Must(n.t, err)
		writeFile(n.t, etc+path, values.Replace(string(text)))
	}
}

// Start boots a stopped node, and returns once containerd answers.
func (n *node) Start() {
	n.t.Helper()
	var err error
	parents := cgroups(strings.Fields(os.Getenv(cgroupsEnv)))
	n.cgroups, err = parents.makeChild(fmt.Sprintf("%d-%s", n.rig.id, n.Name))
	testbed.Must(n.t, err)
	boot, err := os.ReadFile("testdata/boot.sh")
	testbed.Must(n.t, err)
	log, err := os.Create(n.path("boot.log"))
	testbed.Must(n.t, err)
	defer log.Close()

	// The cgroup namespace comes last, so that its root is the node's cgroup.
	const enter = `for dir in $CGROUPS; do echo $$ >"$dir/cgroup.procs"; done; exec unshare --cgroup bash -c "$0"`
	process := exec.Command("sh", "-ec", enter, string(boot))
	process.Dir, process.Stdout, process.Stderr = n.path(), log, log
	process.Env = slices.Concat(n.env, []string{
		"CGROUPS=" + n.cgroups.String(), "NAME=" + n.Name, "ADDRESS=" + n.Address, "ROUTER=" + n.rig.Address(),
		"AWS_PORTS=" + strings.Join(n.rig.awsPorts, " "),
	})
	process.SysProcAttr = &syscall.SysProcAttr{
		Cloneflags:   syscall.CLONE_NEWPID | syscall.CLONE_NEWNET | syscall.CLONE_NEWUTS | syscall.CLONE_NEWIPC,
		Unshareflags: syscall.CLONE_NEWNS,
	}
	testbed.Must(n.t, process.Start())
	n.process = process
	pid := strconv.Itoa(process.Process.Pid)
	n.enter = []string{"nsenter", "--target", pid, "--all", "--wdns=" + n.rig.Dir}
	writeFile(n.t, n.path("pid"), pid)

	n.rig.Sh(fmt.Sprintf(`ip link add %[1]s type veth peer eth0 address 02:00:00:00:%02[2]x:1%[3]d netns %[4]s
		ip link set %[1]s master br%[2]d up`, n.link(), n.rig.id, n.number, pid))
	testbed.Eventually(n.t, n.Name+" boots", func() error {
		return testbed.Accepts("unix", "/proc/"+pid+"/root/run/containerd/containerd.sock")
	})
	n.Await("crictl version")
	for other := 1; other <= maxNodes; other++ {
		if other != n.number {
			n.Sh("ip route add " + n.rig.podRange(other) + " via " + n.rig.nodeAddress(other))
		}
	}
}

func (n *node) link() string { return fmt.Sprintf("r%dn%d", n.rig.id, n.number) }

// Stop cuts the power.
func (n *node) Stop() {
	n.t.Helper()
	if n.process == nil {
		return
	}
	// The kernel would remove the link too, but perhaps only after the next Start.
	_, unplugErr := n.rig.Try("ip link del " + n.link())
	testbed.Must(n.t, n.process.Process.Kill())
	_ = n.process.Wait() // It reports the kill.
	n.process = nil
	testbed.Must(n.t, n.cgroups.remove())
	testbed.Must(n.t, unplugErr)
}

// Reboot is Stop and Start. The pods come back after it returns.
func (n *node) Reboot() {
	n.t.Helper()
	n.Stop()
	n.Start()
}

// Import stands for a pull of the images in these archives.
func (n *node) Import(archives ...string) {
	n.t.Helper()
	for _, archive := range archives {
		n.Sh("ctr -n k8s.io images import '" + archive + "'")
	}
}

func (n *node) logState() {
	containers, _ := n.Try("crictl ps --all")
	logs, _ := n.rig.Try("cd " + n.path() + `
		tail -n 15 boot.log disk/var/log/*.log disk/var/log/pods/*/*/*.log 2>&1 | cut -c -400`)
	n.t.Logf("%s:\n%s\n%s", n.Name, containers, logs)
}
