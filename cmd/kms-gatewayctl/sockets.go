package main

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path"

	"github.com/spf13/cobra"

	"github.com/kmsgateway/kms-gateway/internal/config"
)

const kopsSocketDir = "srv/kubernetes/kube-apiserver/kmsplugin"

// socketFlag adds --socket. When it is not given, the socket is looked for before the command runs.
func socketFlag(cmd *cobra.Command) *string {
	socket := cmd.Flags().String("socket", config.DefaultSocket,
		"the plugin's socket: a path, @name, or a unix:// endpoint; kOps's is found if the default is absent")
	cmd.PreRunE = func(cmd *cobra.Command, _ []string) error {
		if cmd.Flags().Changed("socket") {
			return nil
		}
		found := findSockets(os.DirFS("/"))
		if len(found) > 1 {
			return fmt.Errorf("this machine has the sockets %q; choose one with --socket", found)
		}
		if len(found) == 1 {
			*socket = found[0]
			cmd.PrintErrf("Using the socket %q.\n", *socket)
		}
		return nil
	}
	return socket
}

// findSockets returns the default socket, unless it is known to be absent, or else those of kOps.
func findSockets(root fs.FS) []string {
	if _, err := fs.Stat(root, config.DefaultSocket[1:]); !errors.Is(err, fs.ErrNotExist) {
		return []string{config.DefaultSocket}
	}
	var found []string
	for _, dir := range []string{kopsSocketDir, path.Join("etc", kopsSocketDir)} {
		entries, _ := fs.ReadDir(root, dir) // Most machines have neither.
		for _, entry := range entries {
			if entry.Type() == fs.ModeSocket {
				found = append(found, path.Join("/", dir, entry.Name()))
			}
		}
	}
	return found
}
