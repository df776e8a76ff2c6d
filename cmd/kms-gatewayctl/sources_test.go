package main

import (
	"strings"
	"testing"

	"github.com/kmsgateway/kms-gateway/internal/testing/testbed"
)

func TestTheLoginComesFromFlagsOrTheEnvironment(t *testing.T) {
	file := func(text string) string { return testbed.WriteFile(t, "password", []byte(text)) }
	for _, test := range []struct {
		flags                      loginFlags
		envUser, envPassword, want string
	}{
		{loginFlags{"u", file("p w\n")}, "other", "other", "u/p w"},
		{loginFlags{"u", file("\xef\xbb\xbfpw\r\n")}, "", "", "u/pw"},
		{loginFlags{"u", file("\xff\xfep\x00w\x00\r\x00\n\x00")}, "", "", "u/pw"},
		{loginFlags{}, "u", "pw", "u/pw"},
		{loginFlags{}, "u:p:w", "", "u/p:w"},
		{loginFlags{"u", ""}, "", "", "give --etcd-password-file"},
		{loginFlags{"", file("pw")}, "", "", "needs --etcd-user"},
		{loginFlags{"u", file("\n")}, "", "", "must hold only the password"},
		{loginFlags{"u", file(strings.Repeat("x", 5000))}, "", "", "larger than 4 KiB"},
	} {
		t.Setenv("ETCDCTL_USER", test.envUser)
		t.Setenv("ETCDCTL_PASSWORD", test.envPassword)
		user, password, err := test.flags.read("etcd-")
		if err != nil {
			wantText(t, err.Error(), test.want)
		} else if user+"/"+password != test.want {
			t.Errorf("got %q and %q, want %q", user, password, test.want)
		}
	}
}
