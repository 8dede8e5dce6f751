package kubernetes

import (
	"context"
	"testing"

	clientv3 "go.etcd.io/etcd/client/v3"
	"k8s.io/apiserver/pkg/features"
	"k8s.io/apiserver/pkg/storage"
	suite "k8s.io/apiserver/pkg/storage/testing"
	"k8s.io/apiserver/pkg/util/feature"
	gates "k8s.io/component-base/featuregate/testing"

	"flotilla.example/flotilla/etcdadapter"
)

type storageTest func(*testing.T, *store)

func plain(run func(context.Context, *testing.T, storage.Interface)) storageTest {
	return func(t *testing.T, s *store) { run(t.Context(), t, s) }
}

func transforming(run func(context.Context, *testing.T, suite.InterfaceWithPrefixTransformer)) storageTest {
	return func(t *testing.T, s *store) { run(t.Context(), t, s) }
}

var storageTests = map[string]storageTest{
	"CreateWithTTL":                              plain(suite.RunTestCreateWithTTL),
	"CreateWithKeyExist":                         plain(suite.RunTestCreateWithKeyExist),
	"UnconditionalDelete":                        plain(suite.RunTestUnconditionalDelete),
	"ConditionalDelete":                          plain(suite.RunTestConditionalDelete),
	"DeleteWithSuggestion":                       plain(suite.RunTestDeleteWithSuggestion),
	"DeleteWithSuggestionAndConflict":            plain(suite.RunTestDeleteWithSuggestionAndConflict),
	"DeleteWithConflict":                         plain(suite.RunTestDeleteWithConflict),
	"DeleteWithSuggestionOfDeletedObject":        plain(suite.RunTestDeleteWithSuggestionOfDeletedObject),
	"ValidateDeletionWithSuggestion":             plain(suite.RunTestValidateDeletionWithSuggestion),
	"ValidateDeletionWithOnlySuggestionValid":    plain(suite.RunTestValidateDeletionWithOnlySuggestionValid),
	"PreconditionalDeleteWithSuggestion":         plain(suite.RunTestPreconditionalDeleteWithSuggestion),
	"PreconditionalDeleteWithOnlySuggestionPass": plain(suite.RunTestPreconditionalDeleteWithOnlySuggestionPass),
	"GetListRecursivePrefix":                     plain(suite.RunTestGetListRecursivePrefix),
	"ListPaging":                                 plain(suite.RunTestListPaging),
	"NamespaceScopedList":                        plain(suite.RunTestNamespaceScopedList),
	"GuaranteedUpdateWithTTL":                    plain(suite.RunTestGuaranteedUpdateWithTTL),
	"GuaranteedUpdateWithConflict":               plain(suite.RunTestGuaranteedUpdateWithConflict),
	"GuaranteedUpdateWithSuggestionAndConflict":  plain(suite.RunTestGuaranteedUpdateWithSuggestionAndConflict),
	"Watch":                                  plain(suite.RunTestWatch),
	"DeleteTriggerWatch":                     plain(suite.RunTestDeleteTriggerWatch),
	"WatchFromNonZero":                       plain(suite.RunTestWatchFromNonZero),
	"DelayedWatchDelivery":                   plain(suite.RunTestDelayedWatchDelivery),
	"WatchContextCancel":                     plain(suite.RunTestWatchContextCancel),
	"WatcherTimeout":                         plain(suite.RunTestWatcherTimeout),
	"WatchDeleteEventObjectHaveLatestRV":     plain(suite.RunTestWatchDeleteEventObjectHaveLatestRV),
	"WatchInitializationSignal":              plain(suite.RunTestWatchInitializationSignal),
	"ClusterScopedWatch":                     plain(suite.RunTestClusterScopedWatch),
	"NamespaceScopedWatch":                   plain(suite.RunTestNamespaceScopedWatch),
	"SendInitialEventsBackwardCompatibility": plain(suite.RunSendInitialEventsBackwardCompatibility),

	"ListResourceVersionMatch":          transforming(suite.RunTestListResourceVersionMatch),
	"GuaranteedUpdateChecksStoredData":  transforming(suite.RunTestGuaranteedUpdateChecksStoredData),
	"TransformationFailure":             transforming(suite.RunTestTransformationFailure),
	"WatchError":                        transforming(suite.RunTestWatchError),
	"WatchErrorIsBlockingFurtherEvents": transforming(suite.RunWatchErrorIsBlockingFurtherEvents),

	"Create": func(t *testing.T, s *store) {
		suite.RunTestCreate(t.Context(), t, s, s.checkStoredPod)
	},
	"ListContinuation": func(t *testing.T, s *store) {
		suite.RunTestListContinuation(t.Context(), t, s, s.checkCalls)
	},
	"ListContinuationWithFilter": func(t *testing.T, s *store) {
		suite.RunTestListContinuationWithFilter(t.Context(), t, s, s.checkCalls)
	},
	"ListInconsistentContinuation": func(t *testing.T, s *store) {
		suite.RunTestListInconsistentContinuation(t.Context(), t, s, s.compact)
	},
	"WatchFromZero": func(t *testing.T, s *store) {
		suite.RunTestWatchFromZero(t.Context(), t, s, s.compact)
	},
	"GuaranteedUpdate": func(t *testing.T, s *store) {
		suite.RunTestGuaranteedUpdate(t.Context(), t, s, s.checkStoredPod)
	},
	"List": func(t *testing.T, s *store) {
		suite.RunTestList(t.Context(), t, s, s.compact, false, s.lists)
	},
	"ConsistentList": func(t *testing.T, s *store) {
		suite.RunTestConsistentList(t.Context(), t, s, s.advanceRevision, false, true, false)
	},
	"GetListNonRecursive": func(t *testing.T, s *store) {
		suite.RunTestGetListNonRecursive(t.Context(), t, s.advanceRevision, s)
	},
	"CompactRevision": func(t *testing.T, s *store) {
		suite.RunTestCompactRevision(t.Context(), t, s, s.advanceRevision, s.compact)
	},
	"ProgressNotify": func(t *testing.T, s *store) {
		suite.RunOptionalTestProgressNotify(t.Context(), t, s, s.advanceRevision)
	},
	"WatchDispatchBookmarkEvents": func(t *testing.T, s *store) {
		suite.RunTestWatchDispatchBookmarkEvents(t.Context(), t, s, false)
	},
	"Stats": func(t *testing.T, s *store) {
		s.SetKeysFunc(s.listKeys)
		suite.RunTestStats(t.Context(), t, s, s.codec, s.prefixer, true)
	},
}

// Feature gates are global, so the tests that set one run alone.
var soloStorageTests = map[string]storageTest{
	"WatchSemantics":                     plain(suite.RunWatchSemantics),
	"WatchSemanticInitialEventsExtended": plain(suite.RunWatchSemanticInitialEventsExtended),
	"WatchListMatchSingle":               plain(suite.RunWatchListMatchSingle),
	"WatchWithUnsafeDelete": func(t *testing.T, s *store) {
		gates.SetFeatureGateDuringTest(t, feature.DefaultFeatureGate, features.AllowUnsafeMalformedObjectDeletion, true)
		suite.RunTestWatchWithUnsafeDelete(t.Context(), t, s)
	},
	// Its object is under a short lease, so its cases must not queue behind other tests.
	"Get": plain(suite.RunTestGet),
}

func TestStorage(t *testing.T) { testStorage(t, clientv3.New) }

func TestStorageThroughTheAdapter(t *testing.T) { testStorage(t, etcdadapter.New) }

func testStorage(t *testing.T, connect connector) {
	for name, run := range soloStorageTests {
		t.Run(name, func(t *testing.T) { run(t, newStore(t, connect)) })
	}
	t.Run("ListPaginationRareObject", func(t *testing.T) {
		// With this on, the compactor's own reads would be counted.
		gates.SetFeatureGateDuringTest(t, feature.DefaultFeatureGate, features.ListFromCacheSnapshot, false)
		s := newStore(t, connect)
		suite.RunTestListPaginationRareObject(t.Context(), t, s, s.checkCalls)
	})
	for name, run := range storageTests {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			run(t, newStore(t, connect))
		})
	}
}
