package etcdread

// Kind is a kind of source.
type Kind string

// The kinds of source.
const (
	KindSnapshot Kind = "snapshot"
	KindSQLite   Kind = "sqlite"
	KindLive     Kind = "live"
)

// Evidence says exactly what was read. Scripts read it as JSON.
type Evidence struct {
	Name string `json:"name"`
	Kind Kind   `json:"kind"`
	// SHA256 is that of the file as given, as sha256sum prints it.
	SHA256 string `json:"sha256,omitempty"`
	// WALSHA256 is that of the write-ahead log that was read with an SQLite file.
	WALSHA256 string `json:"walSha256,omitempty"`
	// Revision is the latest one that was read.
	Revision int64 `json:"revision"`
	// ClusterID is in hexadecimal. Only a running etcd has one.
	ClusterID string `json:"clusterId,omitempty"`
}
