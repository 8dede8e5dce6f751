package kubernetes

import (
	"fmt"
	"path/filepath"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/client/v3/snapshot"
	"go.uber.org/zap"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/watch"
)

// everything lists the resources that a starting API server leaves as they are.
func (s *apiServer) everything(t *testing.T) map[string][]object {
	found := map[string][]object{}
	for _, resource := range []schema.GroupVersionResource{
		configMaps, events, ships, definitions,
		{Version: "v1", Resource: "namespaces"},
		{Group: "rbac.authorization.k8s.io", Version: "v1", Resource: "clusterroles"},
		{Group: "rbac.authorization.k8s.io", Version: "v1", Resource: "rolebindings"},
		{Group: "scheduling.k8s.io", Version: "v1", Resource: "priorityclasses"},
	} {
		found[resource.Resource] = list(t, s.Resource(resource), metav1.ListOptions{}).Items
		require.NotEmpty(t, found[resource.Resource], resource.Resource)
	}
	return found
}

// contents is the store's revision and every key, with its value, revisions and lease.
func contents(t *testing.T, config clientv3.Config) []string {
	client, err := clientv3.New(config)
	require.NoError(t, err)
	defer client.Close()
	response, err := client.Get(t.Context(), "", clientv3.WithPrefix())
	require.NoError(t, err)
	lines := []string{fmt.Sprint(response.Header.Revision)}
	for _, kv := range response.Kvs {
		lines = append(lines, kv.String())
	}
	return lines
}

func TestMoveFromEtcd(t *testing.T) {
	certificates, etcd := newPKI(t), planCluster(t, 1, "https")
	security := certificates.storeClientTLS(t)
	etcd.start(t, append([]string{program(t, "PEER_ETCD")}, certificates.kubeadmFlags()...)...)
	server := startAPIServer(t, certificates, etcd)
	server.defineShips(t)
	for i := range 20 {
		name := fmt.Sprint("object-", i)
		create(t, server.in(configMaps), configMap(t, name))
		create(t, server.in(ships), ship(t, name))
		create(t, server.in(events), event(t, name))
	}
	past := list(t, server.in(configMaps), metav1.ListOptions{})
	require.NoError(t, server.in(configMaps).Delete(t.Context(), "object-7", metav1.DeleteOptions{}))
	objects := server.everything(t)
	server.stop(syscall.SIGKILL)

	var keys []string
	file := filepath.Join(t.TempDir(), "etcd.db")
	// A write that the killed server had already sent may still land.
	eventually(t, "a snapshot of a store at rest", func() error {
		keys = contents(t, etcd.clientConfig(security))
		_, err := snapshot.SaveWithVersion(t.Context(), zap.NewNop(), etcd.clientConfig(security), file)
		require.NoError(t, err)
		if now := contents(t, etcd.clientConfig(security)); now[0] != keys[0] {
			return fmt.Errorf("the revision went from %s to %s", keys[0], now[0])
		}
		return nil
	})
	etcd[0].stop(syscall.SIGTERM)

	store := planCluster(t, 3, "https")
	for _, m := range store {
		runToEnd(t, append([]string{program(t, "FLOTILLA"), "snapshot", "restore", file, "--shards=4", "--keep-revisions"}, store.foundingFlags(m)...)...)
	}
	store.startAsEtcd(t, certificates)
	for i := range store {
		require.Equal(t, keys, contents(t, store[i:i+1].clientConfig(security)))
	}

	server = startAPIServer(t, certificates, store)
	require.Equal(t, objects, server.everything(t))
	maps := server.in(configMaps)
	atPast := metav1.ListOptions{ResourceVersion: past.GetResourceVersion(), ResourceVersionMatch: metav1.ResourceVersionMatchExact}
	require.Equal(t, past.Items, list(t, maps, atPast).Items, "the history came along")
	watcher := watchFromNow(t, maps)
	require.Equal(t, create(t, maps, configMap(t, "after-the-move")), nextEvent(t, watcher, watch.Added))
}
