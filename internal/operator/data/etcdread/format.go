package etcdread

import "bytes"

// format is what a file's first bytes say that it is. Its name says nothing.
type format string

const (
	formatUnknown format = ""
	formatBolt    format = "bbolt"
	formatSQLite  format = "SQLite"
	formatGzip    format = "gzip"
	formatZip     format = "zip"
	formatZstd    format = "zstd"
	formatXz      format = "xz"

	// boltMagic follows the first page's header.
	boltMagic, boltMagicAt = "\xed\xda\x0c\xed", 16
	// headSize is as much as formatOf needs.
	headSize = boltMagicAt + len(boltMagic)
)

func formatOf(head []byte) format {
	for magic, kind := range map[string]format{
		"SQLite format 3\x00": formatSQLite,
		"\x1f\x8b":            formatGzip,
		"PK\x03\x04":          formatZip,
		"\x28\xb5\x2f\xfd":    formatZstd,
		"\xfd7zXZ":            formatXz,
	} {
		if bytes.HasPrefix(head, []byte(magic)) {
			return kind
		}
	}
	if len(head) >= headSize && string(head[boltMagicAt:headSize]) == boltMagic {
		return formatBolt
	}
	return formatUnknown
}
