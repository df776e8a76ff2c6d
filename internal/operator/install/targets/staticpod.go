// Package targets generates the files of every target but kOps.
package targets

import (
	"fmt"
	"slices"

	"github.com/kmsgateway/kms-gateway/internal/operator/install/plan"
)

// StaticPod generates a pod for the kubelet of a control plane that is set up by hand.
func StaticPod(o plan.Options) (plan.Output, error) {
	p, files, err := staticPod(o)
	if err != nil {
		return plan.Output{}, err
	}
	note := fmt.Sprintf("Give kube-apiserver --encryption-provider-config. "+
		"If it is a pod, mount that file and the directories %q in it.", p.SocketDirs())
	return plan.Output{Files: slices.Concat(files, p.Steps), Notes: append(p.Notes, note)}, nil
}

func staticPod(o plan.Options) (*plan.Plan, []plan.File, error) {
	p, err := plan.New(o, plan.Layout{})
	if err != nil {
		return nil, nil, err
	}
	pod, err := p.StaticPod()
	if err != nil {
		return nil, nil, err
	}
	file, err := plan.YAMLFile("kms-gateway.yaml",
		"the static pod; install in /etc/kubernetes/manifests on each control-plane node", pod)
	return p, []plan.File{p.ConfigFile, file}, err
}
