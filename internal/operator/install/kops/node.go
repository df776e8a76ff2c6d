package kops

import (
	"strconv"

	"go.yaml.in/yaml/v3"

	"github.com/kmsgateway/kms-gateway/internal/operator/install/plan"
)

// get follows keys through mappings. What is missing is an empty node.
func get(n *yaml.Node, keys ...string) *yaml.Node {
	for _, key := range keys {
		// Decoding resolves aliases and merge keys; an entry of n's own is returned in place.
		var merged map[string]yaml.Node
		if i := plan.Index(n, key); i >= 0 {
			n = n.Content[i]
		} else if n.Decode(&merged) == nil {
			n = new(merged[key])
		} else {
			return &yaml.Node{}
		}
		if n.Alias != nil {
			n = n.Alias
		}
	}
	return n
}

// set gives a key its value, and keeps the old value's comments.
func set(n *yaml.Node, key string, value *yaml.Node) {
	if i := plan.Index(n, key); i >= 0 {
		old := n.Content[i]
		value.HeadComment, value.LineComment, value.FootComment = old.HeadComment, old.LineComment, old.FootComment
		*old = *value
		return
	}
	n.Content = append(n.Content, text(key), value)
}

// ensure returns a key's mapping or sequence, which it creates if need be.
func ensure(n *yaml.Node, key string, kind yaml.Kind) *yaml.Node {
	if get(n, key).Kind != kind {
		set(n, key, &yaml.Node{Kind: kind})
	}
	child := get(n, key)
	if len(child.Content) == 0 {
		child.Style = 0
	}
	return child
}

func text(s string) *yaml.Node { return &yaml.Node{Kind: yaml.ScalarNode, Tag: "!!str", Value: s} }

func boolean(b bool) *yaml.Node {
	return &yaml.Node{Kind: yaml.ScalarNode, Tag: "!!bool", Value: strconv.FormatBool(b)}
}

func isTrue(n *yaml.Node) bool {
	var b bool
	return n.Decode(&b) == nil && b
}
