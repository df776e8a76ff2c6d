package kmsclient

import (
	"encoding/json"
	"io"
	"os"
	"strings"
	"time"

	"github.com/kmsgateway/kms-gateway/internal/atomicfile"
	"github.com/kmsgateway/kms-gateway/internal/text"
)

// exitNote is why a gateway ended. It lies beside the socket, where a tool that knows
// only the socket finds it, with or without a config file.
type exitNote struct {
	Version int       `json:"version"`
	At      time.Time `json:"at"`
	Status  int       `json:"status"`
	Reason  string    `json:"reason"`
}

// exitFile returns false for an abstract socket, which has no place.
func exitFile(socket string) (string, bool) {
	path := Address(socket)
	return path + ".exit", !strings.HasPrefix(path, "@")
}

// NoteExit does its best to record why the gateway on socket ends. Its log says the same.
func NoteExit(socket string, status int, reason error) {
	if path, ok := exitFile(socket); ok {
		_ = atomicfile.Write(path, 0o600, func(w io.Writer) error {
			return json.NewEncoder(w).Encode(exitNote{1, time.Now(), status, reason.Error()})
		})
	}
}

// ForgetExit is for a gateway that listens again.
func ForgetExit(socket string) {
	if _, ok := readExit(socket); ok {
		path, _ := exitFile(socket)
		_ = os.Remove(path) // It is read only while nothing listens.
	}
}

func readExit(socket string) (note exitNote, ok bool) {
	path, ok := exitFile(socket)
	if !ok {
		return note, false
	}
	data, err := text.ReadRaw(path, 64*text.KiB)
	return note, err == nil && json.Unmarshal(data, &note) == nil && note.Version == 1
}
