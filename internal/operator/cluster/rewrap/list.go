package rewrap

import (
	"context"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"io"
	"maps"
	"slices"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// maxManagers is the most bytes of managedFields that a page keeps for each object.
const maxManagers = 8 << 10

// object is what a run needs of a stored object. It holds none of its content.
type object struct {
	name, namespace, version string
	size                     int
	// digests has the hash of each top-level field, without managedFields.
	digests  map[string][sha256.Size]byte
	managers json.RawMessage
	// abridged says that managers were too large to keep.
	abridged bool
}

func parseObject(fields map[string]json.RawMessage) (o object, err error) {
	var metadata map[string]json.RawMessage
	var names struct{ Name, Namespace, ResourceVersion string }
	if err := json.Unmarshal(fields["metadata"], &metadata); err != nil {
		return o, err
	}
	o.managers, o.digests = metadata["managedFields"], map[string][sha256.Size]byte{}
	delete(metadata, "managedFields")
	fields["metadata"], err = json.Marshal(metadata)
	if err != nil {
		return o, err
	}
	err = json.Unmarshal(fields["metadata"], &names)
	o.name, o.namespace, o.version, o.size = names.Name, names.Namespace, names.ResourceVersion, len(o.managers)
	// The items of a list may lack these two.
	delete(fields, "apiVersion")
	delete(fields, "kind")
	for name, value := range fields {
		o.digests[name] = sha256.Sum256(value)
		o.size += len(value)
	}
	return o, err
}

// differences names the top-level fields that differ, and never a value.
func differences(before, after object) []string {
	both := maps.Clone(before.digests)
	maps.Copy(both, after.digests)
	return slices.DeleteFunc(slices.Sorted(maps.Keys(both)), func(name string) bool {
		return before.digests[name] == after.digests[name]
	})
}

type page struct {
	metav1.ListMeta
	objects []object
}

func (j *Job) list(ctx context.Context, r resource, namespace string, options map[string]string) (page, error) {
	return persist(ctx, func() (page, error) {
		request := j.API.Get().AbsPath(r.path(namespace, ""))
		for name, value := range options {
			request.Param(name, value)
		}
		body, err := request.Stream(ctx)
		if err != nil {
			return page{}, err
		}
		defer body.Close()
		return readPage(body)
	})
}

// readPage holds one object's content at a time.
func readPage(body io.Reader) (p page, err error) {
	decoder := json.NewDecoder(body)
	_, err = decoder.Token()
	for err == nil && decoder.More() {
		key, _ := decoder.Token() // The next read repeats an error.
		switch key {
		case "items":
			p.objects, err = readObjects(decoder)
		case "metadata":
			err = decoder.Decode(&p.ListMeta)
		default:
			err = decoder.Decode(new(json.RawMessage))
		}
	}
	if err == nil {
		_, err = decoder.Token()
	}
	if err != nil {
		return p, fmt.Errorf("the list is cut short, or is not JSON (%T)", err)
	}
	return p, nil
}

func readObjects(decoder *json.Decoder) (objects []object, err error) {
	if start, err := decoder.Token(); start == nil {
		return nil, err
	}
	for decoder.More() {
		var fields map[string]json.RawMessage
		if err := decoder.Decode(&fields); err != nil {
			return nil, err
		}
		o, err := parseObject(fields)
		if err != nil {
			return nil, err
		}
		if len(o.managers) > maxManagers && len(objects) > 0 {
			o.managers, o.abridged = nil, true
		}
		objects = append(objects, o)
	}
	_, err = decoder.Token()
	return objects, err
}
