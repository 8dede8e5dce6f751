package kubernetes

import (
	"bytes"
	"fmt"
	"io"
	"os"
	"regexp"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/yaml"
	"k8s.io/apimachinery/pkg/watch"
)

func TestAPIServer(t *testing.T) {
	certificates, store := newPKI(t), planCluster(t, 3, "https")
	store.startAsEtcd(t, certificates)
	server := startAPIServer(t, certificates, store)
	maps := server.in(configMaps)

	t.Run("create, conflict and watch", func(t *testing.T) {
		watcher := watchFromNow(t, maps)
		first := create(t, maps, configMap(t, "contested"))
		_, err := maps.Create(t.Context(), configMap(t, "contested"), metav1.CreateOptions{})
		require.True(t, apierrors.IsAlreadyExists(err), "%v", err)

		edited := first.DeepCopy()
		edited.SetLabels(map[string]string{"writer": "quick"})
		second, err := maps.Update(t.Context(), edited, metav1.UpdateOptions{})
		require.NoError(t, err)
		edited.SetLabels(map[string]string{"writer": "late"})
		_, err = maps.Update(t.Context(), edited, metav1.UpdateOptions{})
		require.True(t, apierrors.IsConflict(err), "%v", err)
		require.NoError(t, maps.Delete(t.Context(), "contested", metav1.DeleteOptions{}))

		require.Equal(t, first, nextEvent(t, watcher, watch.Added))
		require.Equal(t, second, nextEvent(t, watcher, watch.Modified))
		require.Equal(t, second.GetLabels(), nextEvent(t, watcher, watch.Deleted).GetLabels())
	})

	t.Run("pages stay at the first page's revision", func(t *testing.T) {
		const count, pageSize = 45, 10
		var created, listed []object
		for i := range count {
			created = append(created, *create(t, maps, configMap(t, fmt.Sprintf("page-%02d", i))))
		}
		for options := (metav1.ListOptions{Limit: pageSize}); ; {
			page := list(t, maps, options)
			listed = append(listed, page.Items...)
			if options.Continue = page.GetContinue(); options.Continue == "" {
				break
			}
			require.EqualValues(t, count-len(listed), *page.GetRemainingItemCount())
			create(t, maps, configMap(t, fmt.Sprint("page-late-", len(listed))))
		}
		require.Equal(t, created, listed)
	})

	t.Run("a custom resource", func(t *testing.T) {
		server.defineShips(t)
		watcher := watchFromNow(t, server.in(ships))
		launched := create(t, server.in(ships), ship(t, "first"))
		require.Equal(t, launched, nextEvent(t, watcher, watch.Added))
	})

	t.Run("the manifests in tuning are valid", func(t *testing.T) {
		text, err := os.ReadFile("../../../tuning/container/statefulset.yaml")
		require.NoError(t, err)
		for document := range bytes.SplitSeq(text, []byte("\n---\n")) {
			manifest := &object{}
			require.NoError(t, yaml.Unmarshal(document, manifest))
			resource, _ := meta.UnsafeGuessKindToResource(manifest.GroupVersionKind())
			_, err := server.in(resource).Create(t.Context(), manifest, metav1.CreateOptions{FieldValidation: "Strict"})
			require.NoError(t, err)
		}
	})

	// The server does this only if it accepts the store's version, and only as fast as progress requests are answered.
	t.Run("consistent lists come from the cache", func(t *testing.T) {
		create(t, server.in(events), event(t, "elsewhere"))
		list(t, maps, metav1.ListOptions{})
		response, err := server.http.Get(server.url + "/metrics")
		require.NoError(t, err)
		defer response.Body.Close()
		metrics, err := io.ReadAll(response.Body)
		require.NoError(t, err)
		served := regexp.MustCompile(`watch_cache_consistent_read_total\{fallback="false".*resource="configmaps",success="true"\} [1-9]`)
		require.True(t, served.Match(metrics), "no list was served from the cache")
	})

	t.Run("a watch misses nothing when the primary is killed", func(t *testing.T) {
		watcher, primary := watchFromNow(t, maps), store.leader(t, certificates.storeClientTLS(t))
		var created []*object
		for i := range 30 {
			if i == 10 {
				go primary.stop(syscall.SIGKILL)
			}
			created = append(created, create(t, maps, configMap(t, fmt.Sprint("failover-", i))))
		}
		<-primary.exited
		for _, expected := range append(created, create(t, maps, configMap(t, "failed-over"))) {
			require.Equal(t, expected, nextEvent(t, watcher, watch.Added))
		}
		primary.start()
		store.awaitReady()
	})

	t.Run("everything is there after all processes are killed", func(t *testing.T) {
		before := server.everything(t)
		server.stop(syscall.SIGKILL)
		for _, m := range store {
			m.stop(syscall.SIGKILL)
		}
		for _, m := range store {
			m.start()
		}
		store.awaitReady()
		server.start()
		server.awaitReady()
		require.Equal(t, before, server.everything(t))
	})
}
