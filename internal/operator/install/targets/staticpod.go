// Package targets generates the files of every target but kOps.
package targets

import "github.com/kmsgateway/kms-gateway/internal/operator/install/plan"

// StaticPod generates a pod for the kubelet of a control plane that is set up by hand.
func StaticPod(o plan.Options) (plan.Output, error) {
	p, err := staticPod(o)
	if err != nil {
		return plan.Output{}, err
	}
	p.Files = append(p.Files, p.Steps...)
	p.Notef("Give kube-apiserver --encryption-provider-config. "+
		"If it is a pod, mount that file and the directories %q in it.", p.SocketDirs())
	return p.Output, nil
}

// staticPod returns a plan whose files are the config and the pod.
func staticPod(o plan.Options) (*plan.Plan, error) {
	p, err := plan.New(o, plan.Layout{})
	if err != nil {
		return nil, err
	}
	pod, err := p.StaticPod()
	if err != nil {
		return nil, err
	}
	file, err := plan.YAMLFile("kms-gateway.yaml",
		"the static pod; install in /etc/kubernetes/manifests on each control-plane node", pod)
	p.Files = []plan.File{p.ConfigFile, file}
	return p, err
}
