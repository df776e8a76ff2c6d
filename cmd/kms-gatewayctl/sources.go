package main

import (
	"errors"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/kmsgateway/kms-gateway/internal/operator/data/etcdread"
)

// sourceFlags say where a command finds the stored objects.
type sourceFlags struct {
	// namePrefix goes before the names of the TLS and login flags, as in --etcd-key. Set it before add.
	namePrefix string

	snapshots []string
	access    etcdread.Access
	// others holds the endpoints of further clusters, each a list with commas.
	others []string
	login  loginFlags
}

func (f *sourceFlags) add(cmd *cobra.Command) {
	flags := cmd.Flags()
	flags.StringArrayVar(&f.snapshots, "snapshot", nil,
		"an etcd snapshot, also as .gz or .zip, or state.db of k3s; repeat it for each backup")
	flags.StringSliceVar(&f.access.Endpoints, "endpoints", nil, "the members of one running etcd cluster, or kine")
	flags.StringArrayVar(&f.others, "other-endpoints", nil,
		"the members of a further etcd cluster, such as the one for Events; repeat it for each cluster")
	flags.StringVar(&f.access.CACert, f.namePrefix+"cacert", "", "the CA bundle that verifies etcd")
	flags.StringVar(&f.access.Cert, f.namePrefix+"cert", "", "the client certificate for etcd")
	flags.StringVar(&f.access.Key, f.namePrefix+"key", "", "the private key of --"+f.namePrefix+"cert")
	f.login.add(cmd, f.namePrefix)
	flags.DurationVar(&f.access.Timeout, "command-timeout", 30*time.Second, "how long to wait for each answer of etcd")
}

// given tells whether the flags name any source.
func (f *sourceFlags) given() bool { return len(f.snapshots)+len(f.access.Endpoints)+len(f.others) > 0 }

// open returns the running clusters and then the files. It refuses a file that is known to be damaged.
// The caller closes what it returns, also with an error.
func (f *sourceFlags) open(update etcdread.Progress) (opened []etcdread.Source, err error) {
	if f.access.Timeout <= 0 {
		return nil, errors.New("--command-timeout must be above 0")
	}
	clusters, err := f.clusters()
	if err != nil {
		return nil, err
	}
	for _, access := range clusters {
		live, err := etcdread.Dial(access, update)
		if err != nil {
			return opened, err
		}
		opened = append(opened, live)
	}
	for _, path := range f.snapshots {
		snapshot, err := etcdread.OpenSnapshot(path, update)
		if err != nil {
			return opened, err
		}
		opened = append(opened, snapshot)
		if err := snapshot.Damage(); err != nil {
			return opened, err
		}
	}
	return opened, nil
}

// clusters says how to reach each running cluster. They share their TLS files and login, as in the API server.
func (f *sourceFlags) clusters() ([]etcdread.Access, error) {
	if len(f.access.Endpoints)+len(f.others) == 0 {
		return nil, nil
	}
	access := f.access
	access.FlagPrefix = f.namePrefix
	var err error
	access.User, access.Password, err = f.login.read(f.namePrefix)
	if err != nil {
		return nil, err
	}
	var clusters []etcdread.Access
	if len(access.Endpoints) > 0 {
		clusters = append(clusters, access)
	}
	for _, list := range f.others {
		access.Endpoints = strings.Split(list, ",")
		if slices.Contains(access.Endpoints, "") {
			return nil, errors.New("--other-endpoints has an empty entry; give URLs with commas between them")
		}
		clusters = append(clusters, access)
	}
	return clusters, nil
}
