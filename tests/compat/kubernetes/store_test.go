package kubernetes

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"
	clientv3 "go.etcd.io/etcd/client/v3"
	etcdkubernetes "go.etcd.io/etcd/client/v3/kubernetes"
	"k8s.io/apimachinery/pkg/api/apitesting"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/runtime/serializer"
	"k8s.io/apiserver/pkg/apis/example"
	examplev1 "k8s.io/apiserver/pkg/apis/example/v1"
	"k8s.io/apiserver/pkg/storage"
	"k8s.io/apiserver/pkg/storage/etcd3"
	suite "k8s.io/apiserver/pkg/storage/testing"
	"k8s.io/apiserver/pkg/storage/value"
	"k8s.io/utils/clock"
)

// The suite expects stored values to start with this.
const valuePrefix = "test!"

// store is Kubernetes' etcd3 store on a node of its own, with the hooks that the suite asks for.
type store struct {
	storage.Interface
	client      *etcdkubernetes.Client
	codec       runtime.Codec
	reads       *suite.KVRecorder
	lists       *suite.KubernetesRecorder
	prefixer    *suite.PrefixTransformer
	transformer swappableTransformer
}

type connector func(clientv3.Config) (*clientv3.Client, error)

func newStore(t *testing.T, connect connector) *store {
	node := planCluster(t, 1, "http")
	node.start(t, program(t, "FLOTILLA"), "serve", "--shards=4", "--watch-progress-notify-interval=1s")
	connected, err := connect(node.clientConfig(nil))
	require.NoError(t, err)
	client := &etcdkubernetes.Client{Client: connected}
	client.Kubernetes = client
	t.Cleanup(func() { _ = client.Close() })

	scheme := runtime.NewScheme()
	metav1.AddToGroupVersion(scheme, metav1.SchemeGroupVersion)
	require.NoError(t, errors.Join(example.AddToScheme(scheme), examplev1.AddToScheme(scheme)))
	s := &store{
		client:   client,
		codec:    apitesting.TestCodec(serializer.NewCodecFactory(scheme), examplev1.SchemeGroupVersion),
		reads:    suite.NewKVRecorder(client.KV),
		lists:    suite.NewKubernetesRecorder(client.Kubernetes),
		prefixer: suite.NewPrefixTransformer([]byte(valuePrefix), false),
	}
	client.KV, client.Kubernetes = s.reads, s.lists
	s.transformer.swap(s.prefixer)

	compactor := etcd3.NewCompactor(client.Client, 0, clock.RealClock{}, nil)
	t.Cleanup(compactor.Stop)
	leases := etcd3.NewDefaultLeaseManagerConfig()
	leases.ReuseDurationSeconds = 1
	versioner := storage.APIObjectVersioner{}
	inner := etcd3.New(client, compactor, s.codec,
		func() runtime.Object { return &example.Pod{} }, func() runtime.Object { return &example.PodList{} },
		"", "/pods", schema.GroupResource{Resource: "pods"},
		&s.transformer, leases, etcd3.NewDefaultDecoder(s.codec, versioner), versioner)
	t.Cleanup(inner.Close)
	s.Interface = inner
	return s
}

// swappableTransformer lets the suite replace a transformer that the store keeps in a private field.
type swappableTransformer struct {
	current atomic.Pointer[value.Transformer]
}

func (s *swappableTransformer) swap(next value.Transformer) (undo func()) {
	previous := s.current.Swap(&next)
	return func() { s.current.Store(previous) }
}

func (s *swappableTransformer) TransformFromStorage(ctx context.Context, data []byte, about value.Context) ([]byte, bool, error) {
	return (*s.current.Load()).TransformFromStorage(ctx, data, about)
}

func (s *swappableTransformer) TransformToStorage(ctx context.Context, data []byte, about value.Context) ([]byte, error) {
	return (*s.current.Load()).TransformToStorage(ctx, data, about)
}

func (s *store) UpdatePrefixTransformer(modify suite.PrefixTransformerModifier) func() {
	copied := *s.prefixer
	return s.transformer.swap(modify(&copied))
}

type unreadable struct{ value.Transformer }

func (unreadable) TransformFromStorage(context.Context, []byte, value.Context) ([]byte, bool, error) {
	return nil, true, errors.New("bits flipped")
}

func (s *store) CorruptTransformer() func() {
	return s.transformer.swap(etcd3.WithCorruptObjErrorHandlingTransformer(unreadable{s.prefixer}))
}

func (s *store) checkStoredPod(ctx context.Context, t *testing.T, key string) {
	response, err := s.client.KV.Get(ctx, key)
	require.NoError(t, err)
	require.Len(t, response.Kvs, 1)
	pod, err := runtime.Decode(s.codec, response.Kvs[0].Value[len(valuePrefix):])
	require.NoError(t, err)
	require.Empty(t, pod.(*example.Pod).ResourceVersion)
}

// checkCalls holds a list to the objects it had to decode, in pages that double up to the store's limit.
func (s *store) checkCalls(t *testing.T, pageSize, objectCount uint64) {
	const pageSizeMax = 10000
	pageCount := uint64(1)
	for seen := uint64(1); pageSize > 0 && seen < objectCount; pageCount++ {
		pageSize = min(2*pageSize, pageSizeMax)
		seen += pageSize
	}
	require.Equal(t, objectCount, s.prefixer.GetReadsAndReset(), "objects decoded")
	require.Equal(t, pageCount, s.reads.GetReadsAndReset(), "range requests")
}

func (s *store) advanceRevision(ctx context.Context, t *testing.T) {
	_, err := s.client.KV.Put(ctx, "unrelated", "")
	require.NoError(t, err)
}

// compact does what kube-apiserver's compactor does, and waits until the store has seen that through its watch.
func (s *store) compact(ctx context.Context, t *testing.T, resourceVersion string) {
	revision, err := strconv.ParseInt(resourceVersion, 10, 64)
	require.NoError(t, err)
	marker, err := s.client.KV.Get(ctx, "compact_rev_key")
	require.NoError(t, err)
	var version int64
	for _, kv := range marker.Kvs {
		version = kv.Version
	}
	_, _, _, err = etcd3.Compact(ctx, s.client.Client, version, revision)
	require.NoError(t, err)
	eventually(t, "the compaction", func() error {
		if seen := s.CompactRevision(); seen != revision {
			return fmt.Errorf("the store has seen %d, not %d", seen, revision)
		}
		return nil
	})
}

func (s *store) listKeys(ctx context.Context) (keys []string, err error) {
	response, err := s.client.Kubernetes.List(ctx, "/", etcdkubernetes.ListOptions{})
	for _, kv := range response.Kvs {
		keys = append(keys, string(kv.Key))
	}
	return keys, err
}
