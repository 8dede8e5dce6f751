package flotilla

import (
	"context"
	"errors"
	"reflect"
	"testing"

	"flotilla.example/flotilla/internal/testcluster"
)

func must[T any](value T, err error) T { return testcluster.Must(value, err) }

func equal[T any](t *testing.T, got, want T) {
	t.Helper()
	if !reflect.DeepEqual(got, want) {
		t.Fatalf("got %+v, want %+v", got, want)
	}
}

// refused also checks that the error says "not applied".
func refused(t *testing.T, err, want error) {
	t.Helper()
	if !errors.Is(err, want) || errors.Is(err, ErrOutcomeUnknown) {
		t.Fatalf("got %v, want %v", err, want)
	}
}

func errorOf[T any](_ T, err error) error { return err }

func patiently(t *testing.T) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), testcluster.Patience)
	t.Cleanup(cancel)
	return ctx
}

func connect(t *testing.T, config Config) *Client {
	client := must(Connect(patiently(t), config))
	t.Cleanup(client.Close)
	return client
}

func serve(t *testing.T, size int, flags ...string) (context.Context, *Client, *testcluster.Cluster) {
	t.Parallel()
	servers := testcluster.Start(t, "http", size, flags...)
	return patiently(t), connect(t, Config{Endpoints: servers.Endpoints, Timeout: testcluster.Patience}), servers
}

func keysOf(kvs []KeyValue) (keys []string) {
	for _, kv := range kvs {
		keys = append(keys, kv.Key)
	}
	return keys
}
