package transport

import "testing"

func TestOnlyPlainHTTPToAnotherHostIsWarnedOf(t *testing.T) {
	for endpoint, want := range map[string]bool{
		"": false, "https://vault.example": false, "http://127.0.0.2:8200": false, "http://[::1]:8200": false,
		"http://LocalHost": false, "http://0.0.0.0:8200": false,
		"http://vault.example:8200": true, "HTTP://192.0.2.1": true, "http://localhost.example": true,
		"http://127.0.0.1.example": true, "http://[2001:db8::1]": true,
	} {
		if got := CleartextWarning("https://first.example", endpoint); (got != "") != want {
			t.Errorf("%q: %q", endpoint, got)
		}
	}
}
