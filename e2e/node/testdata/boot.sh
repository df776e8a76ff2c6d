# Process 1 of a node. It starts in the node's directory, with NAME, ADDRESS, ROUTER and AWS_PORTS set.
set -eu

mount_disks() {
	mount -t proc proc /proc
	mount --make-rshared / # The namespace is already cut off from the machine's.
	for dir in /etc /opt /srv /usr/libexec; do
		mkdir -p "upper$dir" "work$dir"
		mount -t overlay -o "lowerdir=$dir,upperdir=$PWD/upper$dir,workdir=$PWD/work$dir" overlay $dir
	done
	for dir in /var/lib /var/log; do
		mkdir -p "disk$dir"
		mount --bind "disk$dir" $dir
	done
	mount -t tmpfs -o mode=755 tmpfs /run
	mkdir -p home /etc/kubernetes/manifests
}

mount_cgroups() {
	local root=/sys/fs/cgroup hierarchy options
	hierarchies=$(cut -d: -f2 /proc/self/cgroup)
	mount -t sysfs -o ro sysfs /sys
	if [ -z "$hierarchies" ]; then
		mount -t cgroup2 cgroup2 $root
		mkdir $root/init
		echo $$ >$root/init/cgroup.procs
		sed -E 's/\w+/+&/g' $root/cgroup.controllers >$root/cgroup.subtree_control
		return
	fi
	mount -t tmpfs tmpfs $root
	for hierarchy in $hierarchies; do
		options=${hierarchy/name=/none,name=}
		mount --mkdir -t cgroup -o "$options" cgroup "$root/${hierarchy#name=}"
	done
}

# The kubelet would write these to the whole machine. It finds them set already, in plain files.
shield_sysctls() {
	for dir in vm kernel fs; do
		mount --bind -o ro /proc/sys/$dir /proc/sys/$dir
	done
	while read -r name value; do
		file=$(mktemp -p /run)
		echo "$value" >"$file"
		mount --bind "$file" "/proc/sys/$name"
	done <<-END
		vm/overcommit_memory 1
		vm/panic_on_oom 0
		kernel/panic 10
		kernel/panic_on_oops 1
		kernel/keys/root_maxkeys 1000000
		kernel/keys/root_maxbytes 25000000
	END
}

start_network() {
	hostname "$NAME"
	until ip link set eth0 up 2>/dev/null; do sleep 0.1; done
	ip link set lo up
	ip addr add "$ADDRESS/24" dev eth0
	ip route add default via "$ROUTER" # kubeadm finds its address by this. The router forwards nothing.
	echo 1 >/proc/sys/net/ipv4/ip_forward
	# The Service "kubernetes", in place of kube-proxy.
	ip addr add 10.96.0.1/32 dev lo
	busybox nc -ll -p 443 -e busybox nc 127.0.0.1 6443 &
	for port in $AWS_PORTS; do
		busybox nc -ll -p "$port" -e busybox nc "$ROUTER" "$port" &
	done
}

# Every container starts with the addresses of the AWS stand-in, so neither images nor pods need a change.
start_containerd() {
	ctr oci spec | jq --rawfile added /etc/containerd/environment \
		'del(.process.rlimits) | .process.env += ($added | split("\n"))' >/etc/containerd/base-spec.json
	containerd >>/var/log/containerd.log 2>&1 &
}

# As kubeadm's systemd unit does. bin/systemctl is the other half.
supervise_kubelet() {
	set +eu
	while sleep 0.5; do
		if [ ! -e /var/lib/kubelet/config.yaml ] || [ -e /run/kubelet.stopped ]; then
			continue
		fi
		cluster=
		if compgen -G '/etc/kubernetes/*kubelet.conf' >/dev/null; then
			cluster="--kubeconfig=/etc/kubernetes/kubelet.conf"
			cluster+=" --bootstrap-kubeconfig=/etc/kubernetes/bootstrap-kubelet.conf"
		fi
		. /var/lib/kubelet/kubeadm-flags.env
		kubelet --config=/var/lib/kubelet/config.yaml --config-dir=/etc/kubelet.d $cluster $KUBELET_KUBEADM_ARGS \
			>>/var/log/kubelet.log 2>&1 &
		echo $! >/run/kubelet.pid
		wait $!
		rm /run/kubelet.pid
	done
}

mount_disks
mount_cgroups
shield_sysctls
start_network
start_containerd
supervise_kubelet
