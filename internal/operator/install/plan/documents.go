package plan

import (
	"bytes"
	"cmp"
	"errors"
	"io"

	"go.yaml.in/yaml/v3"
)

// SplitDocuments parses a stream into nodes, in which order, comments and unknown fields survive.
func SplitDocuments(data []byte) (documents []*yaml.Node, err error) {
	decoder := yaml.NewDecoder(bytes.NewReader(data))
	for {
		document := &yaml.Node{}
		err := decoder.Decode(document)
		if errors.Is(err, io.EOF) {
			return documents, nil
		} else if err != nil {
			return nil, err
		}
		root := document.Content[0]
		if root.Tag != "!!null" || document.HeadComment+document.FootComment+root.HeadComment+root.FootComment != "" {
			documents = append(documents, document)
		}
	}
}

// JoinDocuments is the reverse of SplitDocuments.
func JoinDocuments(documents []*yaml.Node) (_ []byte, err error) {
	var out bytes.Buffer
	encoder := yaml.NewEncoder(&out)
	encoder.SetIndent(2)
	encoder.CompactSeqIndent()
	for _, document := range documents {
		err = cmp.Or(err, encoder.Encode(document))
	}
	err = cmp.Or(err, encoder.Close())
	return out.Bytes(), err
}

// Index finds a key's value in a mapping's content.
func Index(n *yaml.Node, key string) int {
	for i := 0; n.Kind == yaml.MappingNode && i < len(n.Content); i += 2 {
		if n.Content[i].Value == key {
			return i + 1
		}
	}
	return -1
}
