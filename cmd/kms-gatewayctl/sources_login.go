package main

import (
	"cmp"
	"fmt"
	"os"
	"strings"

	"github.com/spf13/cobra"

	"github.com/kmsgateway/kms-gateway/internal/text"
)

const maxPasswordFile = 4 * text.KiB

// loginFlags give etcd's user and password. No error repeats the user, which may end in the password.
type loginFlags struct{ user, passwordFile string }

func (f *loginFlags) add(cmd *cobra.Command, prefix string) {
	cmd.Flags().StringVar(&f.user, prefix+"user", "", "the user who logs in to etcd (default $ETCDCTL_USER)")
	cmd.Flags().StringVar(&f.passwordFile, prefix+"password-file", "",
		"the file with that user's password (default: the password in $ETCDCTL_PASSWORD)")
}

func (f *loginFlags) read(prefix string) (user, password string, err error) {
	user = cmp.Or(f.user, os.Getenv("ETCDCTL_USER"))
	password = os.Getenv("ETCDCTL_PASSWORD")
	if f.passwordFile != "" {
		password, err = readPassword(f.passwordFile)
		if err != nil {
			return "", "", fmt.Errorf("--%spassword-file: %w", prefix, err)
		}
	}
	if password == "" {
		user, password, _ = strings.Cut(user, ":") // As etcdctl does.
	}
	switch {
	case user == "" && f.passwordFile != "":
		return "", "", fmt.Errorf("--%spassword-file needs --%[1]suser or ETCDCTL_USER", prefix)
	case user != "" && password == "":
		return "", "", fmt.Errorf("etcd's user has no password; give --%spassword-file or ETCDCTL_PASSWORD", prefix)
	}
	return user, password, nil
}

func readPassword(path string) (string, error) {
	data, err := text.ReadFile(path, maxPasswordFile)
	if err != nil {
		return "", err
	}
	password := strings.TrimRight(string(data), "\r\n")
	if password == "" {
		return "", fmt.Errorf("%s is empty; it must hold only the password", path)
	}
	return password, nil
}
