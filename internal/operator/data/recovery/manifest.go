package recovery

import (
	"bytes"
	"errors"
	"fmt"
	"reflect"

	"k8s.io/apiextensions-apiserver/pkg/apis/apiextensions"
	"k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/install"
	crdv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/serializer"
	cbor "k8s.io/apimachinery/pkg/runtime/serializer/cbor/direct"
	"k8s.io/apimachinery/pkg/util/json"
	"k8s.io/client-go/kubernetes/scheme"
	"sigs.k8s.io/yaml"

	"github.com/kmsgateway/kms-gateway/internal/operator/data/stored"
)

// The decoders' own errors are dropped, since they may quote the object.
var (
	errUndecodable = errors.New("the object is damaged: it does not decode")
	errUnknownKind = errors.New("it decrypts, but this release does not know its protobuf type")
)

// decoder turns stored objects into what an API server creates anew.
type decoder struct {
	keepOwners bool
	crds       *runtime.Scheme
}

func newDecoder(keepOwners bool) decoder {
	d := decoder{keepOwners, runtime.NewScheme()}
	install.Install(d.crds)
	return d
}

func (d decoder) decode(raw []byte) (*unstructured.Unstructured, error) {
	object := &unstructured.Unstructured{}
	var err error
	switch {
	case bytes.HasPrefix(raw, []byte(stored.ProtobufMagic)):
		typed, kind, fault := scheme.Codecs.UniversalDeserializer().Decode(raw, nil, nil)
		if runtime.IsNotRegisteredError(fault) {
			return nil, fmt.Errorf("%w, %.100q", errUnknownKind, kind)
		}
		err = fault
		if err == nil {
			object.Object, err = runtime.DefaultUnstructuredConverter.ToUnstructured(typed)
			object.SetGroupVersionKind(*kind)
		}
	case bytes.HasPrefix(raw, []byte(stored.CBORMagic)):
		err = cbor.Unmarshal(raw, &object.Object)
	default:
		err = json.Unmarshal(raw, &object.Object)
	}
	if err == nil && object.GetAPIVersion() == apiextensions.GroupName+"/v1beta1" {
		object.Object, err = d.servedCRD(raw)
	}
	if err != nil || object.GetKind() == "" {
		return nil, errUndecodable
	}
	// The server sets these, and refuses some of them in a new object.
	for _, field := range []string{
		"resourceVersion", "uid", "selfLink", "generation", "creationTimestamp", "managedFields", "deletionTimestamp",
		"deletionGracePeriodSeconds",
	} {
		unstructured.RemoveNestedField(object.Object, "metadata", field)
	}
	// An owner that is created anew has another UID, and the garbage collector
	// deletes an object whose owner is gone.
	if !d.keepOwners {
		object.SetOwnerReferences(nil)
	}
	return object, nil
}

// servedCRD converts a CustomResourceDefinition, which is stored as v1beta1
// although no server takes that version any more.
func (d decoder) servedCRD(raw []byte) (map[string]any, error) {
	internal, err := runtime.Decode(serializer.NewCodecFactory(d.crds).UniversalDecoder(), raw)
	if err != nil {
		return nil, err
	}
	served, err := d.crds.ConvertToVersion(internal, crdv1.SchemeGroupVersion)
	if err != nil {
		return nil, err
	}
	return runtime.DefaultUnstructuredConverter.ToUnstructured(served)
}

// YAML returns the object as a manifest. For the odd text that the YAML library
// would refuse or change, it returns JSON, which kubectl reads as well.
func YAML(object *unstructured.Unstructured) ([]byte, error) {
	exact, err := object.MarshalJSON()
	if err != nil {
		return nil, errUndecodable
	}
	var want, got unstructured.Unstructured
	text, err := yaml.JSONToYAML(exact)
	if err == nil && yaml.Unmarshal(text, &got) == nil && want.UnmarshalJSON(exact) == nil &&
		reflect.DeepEqual(want, got) {
		return text, nil
	}
	return exact, nil
}
