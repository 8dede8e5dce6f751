package kubernetes

import (
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/dynamic"
)

type object = unstructured.Unstructured

var (
	configMaps  = schema.GroupVersionResource{Version: "v1", Resource: "configmaps"}
	events      = schema.GroupVersionResource{Version: "v1", Resource: "events"}
	ships       = schema.GroupVersionResource{Group: "example.com", Version: "v1", Resource: "ships"}
	definitions = schema.GroupVersionResource{Group: "apiextensions.k8s.io", Version: "v1", Resource: "customresourcedefinitions"}
)

func parse(t *testing.T, format string, arguments ...any) *object {
	parsed := &object{}
	require.NoError(t, parsed.UnmarshalJSON(fmt.Appendf(nil, format, arguments...)))
	return parsed
}

func configMap(t *testing.T, name string) *object {
	return parse(t, `{"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": %q}, "data": {"of": %[1]q}}`, name)
}

func (s *apiServer) in(resource schema.GroupVersionResource) dynamic.ResourceInterface {
	return s.Resource(resource).Namespace(metav1.NamespaceDefault)
}

// create tries until the object exists, as a controller would, and returns it as stored.
func create(t *testing.T, in dynamic.ResourceInterface, wanted *object) (stored *object) {
	eventually(t, "the creation of "+wanted.GetName(), func() (err error) {
		if stored, err = in.Create(t.Context(), wanted, metav1.CreateOptions{}); apierrors.IsAlreadyExists(err) {
			stored, err = in.Get(t.Context(), wanted.GetName(), metav1.GetOptions{})
		}
		return err
	})
	return stored
}

func list(t *testing.T, in dynamic.ResourceInterface, options metav1.ListOptions) (found *unstructured.UnstructuredList) {
	eventually(t, "a list", func() (err error) {
		found, err = in.List(t.Context(), options)
		return err
	})
	return found
}

func (s *apiServer) defineShips(t *testing.T) {
	create(t, s.Resource(definitions), parse(t, `{
		"apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition",
		"metadata": {"name": "ships.example.com"},
		"spec": {
			"group": "example.com", "scope": "Namespaced", "names": {"plural": "ships", "kind": "Ship"},
			"versions": [{"name": "v1", "served": true, "storage": true,
				"schema": {"openAPIV3Schema": {"type": "object", "properties": {"masts": {"type": "integer"}}}}}]
		}}`))
}

func ship(t *testing.T, name string) *object {
	return parse(t, `{"apiVersion": "example.com/v1", "kind": "Ship", "metadata": {"name": %q}, "masts": 3}`, name)
}

// An event is the one kind of object that is stored under a lease.
func event(t *testing.T, name string) *object {
	return parse(t, `{"apiVersion": "v1", "kind": "Event", "metadata": {"name": %q}, "involvedObject": {"namespace": "default"}}`, name)
}

func watchFromNow(t *testing.T, in dynamic.ResourceInterface) watch.Interface {
	now := list(t, in, metav1.ListOptions{}).GetResourceVersion()
	watcher, err := in.Watch(t.Context(), metav1.ListOptions{ResourceVersion: now})
	require.NoError(t, err)
	t.Cleanup(watcher.Stop)
	return watcher
}

func nextEvent(t *testing.T, watcher watch.Interface, kind watch.EventType) *object {
	select {
	case next := <-watcher.ResultChan():
		require.Equal(t, kind, next.Type, "%v", next.Object)
		return next.Object.(*object)
	case <-time.After(patience):
		t.Fatalf("no %s event came", kind)
		return nil
	}
}
