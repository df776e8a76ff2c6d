package etcdread

import (
	"archive/zip"
	"bytes"
	"compress/gzip"
	"errors"
	"io"
	"testing"

	"github.com/kmsgateway/kms-gateway/internal/testing/testbed"
)

func TestUnpackingStopsAtItsLimit(t *testing.T) {
	t.Parallel()
	content := make([]byte, 1000)
	copy(content[boltMagicAt:], boltMagic)
	var gzipped, zipped bytes.Buffer
	stream, archive := gzip.NewWriter(&gzipped), zip.NewWriter(&zipped)
	entry, err := archive.Create("db")
	testbed.Must(t, err)
	_, err = io.MultiWriter(stream, entry).Write(content)
	testbed.Must(t, errors.Join(err, stream.Close(), archive.Close()))
	for kind, data := range map[format][]byte{formatGzip: gzipped.Bytes(), formatZip: zipped.Bytes()} {
		packed := func() *io.SectionReader { return io.NewSectionReader(bytes.NewReader(data), 0, int64(len(data))) }
		file, err := unpack(packed(), kind, 1000)
		testbed.Must(t, err)
		testbed.Must(t, file.Close())
		if _, err := unpack(packed(), kind, 999); !errors.Is(err, errTooLarge) {
			t.Errorf("%s gave %v", kind, err)
		}
	}
}
