//! etcd's rules one by one, which also keep the model honest, and the bounds on work and memory.

use std::cell::Cell;

use bytes::Bytes;
use itertools::Itertools;

use crate::api::{
    Add, AddResult, Compare, CompareOperator, CompareTarget, Error, KeyValue, LeaseId, Op, OpResult, Put, Range,
    RangeResult, Revision, SortOrder, SortTarget, Span, Stamp, Txn,
};
use crate::engine::mvcc::{
    Budget, Dump, Evaluation, Loader, Partition, Partitions, TXN_VISITS_MAX, needs_steps, validate,
};
use crate::engine::types::{ShardId, Undecodable};
use crate::testing::fixture::{Store, delete, put, txn};

fn over(span: Span) -> Range {
    Range { span, ..Range::default() }
}

fn ranged(store: &mut Store, range: Range) -> Result<RangeResult, Error> {
    store.read(&Op::Range(range), store.newest).map(|result| match result {
        OpResult::Range(result) => result,
        other => panic!("a range was answered with {other:?}"),
    })
}

fn keys(result: &RangeResult) -> String {
    result.kvs.iter().map(|kv| kv.key().escape_ascii()).join(" ")
}

fn numbered(number: usize) -> String {
    format!("/registry/pods/default/pod-{number:06}")
}

#[test]
fn a_key_starts_anew_after_a_delete_and_its_past_stays_readable() {
    let mut store = Store::new(2);
    for op in [put("k", "1"), put("k", "2"), delete(Span::key("k")), delete(Span::key("k")), put("k", "3")] {
        store.run(op);
    }
    let version = |value: &[u8], create, modified, version| {
        let (create_revision, mod_revision) = (Revision(create), Revision(modified));
        vec![KeyValue::new(b"k", value, Stamp { create_revision, mod_revision, version, lease: LeaseId::NONE })]
    };
    let at = |store: &mut Store, revision| {
        ranged(store, Range { revision: Revision(revision), ..over(Span::key("k")) }).map(|result| result.kvs)
    };
    assert_eq!(at(&mut store, 0), Ok(version(b"3", 5, 5, 1)));
    assert_eq!(at(&mut store, 4), Ok(vec![]));
    assert_eq!(at(&mut store, 6), Err(Error::FutureRevision));
    store.compact(Revision(3));
    assert_eq!(at(&mut store, 3), Ok(version(b"2", 2, 3, 2)));
    assert_eq!(at(&mut store, 2), Err(Error::Compacted));
    assert_eq!(store.read(&Op::Range(over(Span::key("k"))), Revision(2)), Err(Error::Compacted));
}

#[test]
fn count_ignores_limit_and_filters_and_a_bare_sort_target_sees_only_the_first_keys() {
    let mut store = Store::new(3);
    for key in ["d", "c", "b", "a"] {
        store.run(put(key, ""));
    }
    let by_mod = Range { limit: 1, sort_target: SortTarget::Mod, ..over(Span::all()) };
    assert_eq!(keys(&ranged(&mut store, by_mod.clone()).unwrap()), "b");
    assert_eq!(keys(&ranged(&mut store, Range { sort_order: SortOrder::Ascend, ..by_mod }).unwrap()), "d");
    let filtered = ranged(&mut store, Range { limit: 2, max_mod_revision: Revision(3), ..over(Span::all()) }).unwrap();
    assert_eq!((&*keys(&filtered), filtered.count, filtered.more), ("c d", 4, false));
}

#[test]
fn nested_compares_see_the_state_before_and_ranges_see_earlier_steps() {
    let mut store = Store::new(2);
    let absent = Compare { span: Span::key("k"), operator: CompareOperator::Equal, target: CompareTarget::Version(0) };
    let get = Op::Range(over(Span::key("k")));
    let inner = Op::Txn(Txn { compare: vec![absent], success: vec![get.clone()], failure: vec![] });
    let Ok(OpResult::Txn(outer)) = store.execute(&txn([get, put("k", "v"), inner])) else { panic!() };
    assert_eq!(outer.steps.iter().map(|step| step.after_change).collect_vec(), [false, true, true]);
    let OpResult::Txn(inner) = &outer.steps[2].result else { panic!() };
    assert!(inner.succeeded && matches!(&inner.steps[0].result, OpResult::Range(seen) if seen.count == 1));
}

#[test]
fn duplicate_keys_are_refused_but_for_the_cases_that_etcd_lets_through() {
    let (set, unset) = (|| put("k", ""), || delete(Span::key("k")));
    let both_arms = Op::Txn(Txn { compare: vec![], success: vec![set()], failure: vec![set()] });
    let overlapping = || [("c", "e"), ("a", "z"), ("b", "d")].map(|(key, end)| delete(Span::between(key, end)));
    let passing = [
        txn([both_arms.clone()]),
        txn(overlapping()),
        txn([delete(Span::between("a", "k")), set()]),
        txn([delete(Span::from_key("a")), set()]),
        txn([txn([set()]), txn([unset()])]),
    ];
    let refused = [
        txn([set(), set()]),
        txn([set(), Op::Add(Add { key: "k".into(), delta: 1 })]),
        txn([set(), unset()]),
        txn([both_arms, set()]),
        txn(overlapping().into_iter().chain([set()])),
        txn([txn([unset()]), txn([set()])]),
        Op::Txn(Txn { failure: vec![txn([set(), set()])], ..Txn::default() }),
    ];
    passing.iter().for_each(|op| assert_eq!(validate(op, 128), Ok(()), "{op:?}"));
    refused.iter().for_each(|op| assert_eq!(validate(op, 128), Err(Error::DuplicateKey), "{op:?}"));
}

#[test]
fn fields_are_checked_and_a_nested_transaction_gets_the_operations_its_parent_left() {
    let puts = |count| (0..count).map(|number| put(numbered(number), ""));
    assert_eq!(validate(&txn([put("a", ""), txn(puts(126))]), 128), Ok(()));
    assert_eq!(validate(&txn([put("a", ""), txn(puts(127))]), 128), Err(Error::TooManyOps));
    assert_eq!(validate(&txn([put("", "")]), 128), Err(Error::EmptyKey));
    let both = Put { key: "k".into(), value: "v".into(), lease: LeaseId(1), ignore_lease: true, ..Put::default() };
    assert_eq!(validate(&Op::Put(Put { ignore_value: true, ..both.clone() }), 128), Err(Error::ValueProvided));
    assert_eq!(validate(&Op::Put(both), 128), Err(Error::LeaseProvided));
}

#[test]
fn add_keeps_the_lease_and_a_failed_one_changes_nothing() {
    let mut store = Store::new(2);
    let add = |key: &'static str, delta| Op::Add(Add { key: key.into(), delta });
    store.run(Op::Put(Put { key: "n".into(), value: "40".into(), lease: LeaseId(1), ..Put::default() }));
    store.run(put("text", "4x"));
    assert_eq!(store.execute(&add("new", -3)), Ok(OpResult::Add(AddResult { value: -3 })));
    let revision = store.run(add("n", 2));
    assert_eq!(store.execute(&txn([put("a", ""), add("text", 1)])), Err(Error::NotAnInteger));
    assert_eq!(store.execute(&txn([put("a", ""), add("n", i64::MAX)])), Err(Error::IntegerOverflow));
    let left = ranged(&mut store, over(Span::between("a", "na"))).unwrap();
    assert_eq!((left.count, left.kvs[0].value(), left.kvs[0].lease()), (1, &b"42"[..], LeaseId(1)));
    assert_eq!(store.newest, revision);
}

#[test]
fn a_result_past_its_limit_is_refused_before_anything_is_written() {
    let mut store = Store::new(2);
    for number in 0..9 {
        store.run(put(numbered(number), Bytes::from(vec![0; 1 << 20])));
    }
    let reads = |count| vec![Op::Range(over(Span::all())); count];
    let revision = store.newest;
    assert_eq!(store.execute(&txn([put("a", "")].into_iter().chain(reads(60)))), Err(Error::ResponseTooLarge));
    assert_eq!((store.newest, store.effects.len()), (revision, 0));
    assert!(store.read(&txn(reads(60)), revision).is_ok());
    assert_eq!(store.read(&txn(reads(120)), revision), Err(Error::ResponseTooLarge));
}

#[test]
fn the_limit_on_a_result_covers_what_the_transaction_itself_stores_or_uncovers() {
    let mut store = Store::new(2);
    let large = || Bytes::from(vec![0; 8 << 20]);
    let firsts = || vec![Op::Range(Range { limit: 1, ..over(Span::all()) }); 100];
    assert_eq!(store.execute(&txn([put("b", large())].into_iter().chain(firsts()))), Err(Error::ResponseTooLarge));
    store.run(txn([put("a", ""), put("b", large())]));
    assert_eq!(store.execute(&txn([delete(Span::key("a"))].into_iter().chain(firsts()))), Err(Error::ResponseTooLarge));
    assert!(store.execute(&txn([delete(Span::key("c"))].into_iter().chain(firsts()))).is_ok());
}

#[test]
fn a_transaction_that_would_look_at_too_many_keys_is_refused() {
    let mut store = Store::new(2);
    for number in 0..TXN_VISITS_MAX / 100 {
        store.run(put(numbered(number), ""));
    }
    let exist = Compare { span: Span::all(), operator: CompareOperator::Greater, target: CompareTarget::Version(0) };
    let oldest = Range { limit: 1, sort_order: SortOrder::Ascend, sort_target: SortTarget::Mod, ..over(Span::all()) };
    let reading = |compares, ranges| {
        Op::Txn(Txn {
            compare: vec![exist.clone(); compares],
            success: vec![Op::Range(oldest.clone()); ranges],
            failure: vec![],
        })
    };
    assert!(store.execute(&reading(50, 50)).is_ok());
    assert_eq!(store.execute(&reading(50, 51)), Err(Error::TooManyKeysRead));
    assert_eq!(store.execute(&reading(101, 0)), Err(Error::TooManyKeysRead));
}

#[test]
fn a_page_and_its_count_cost_the_page_and_the_later_changes_not_the_span() {
    let mut store = Store::new(4);
    for number in 0..5000 {
        store.run(put(numbered(number), ""));
    }
    let listed = store.run(delete(Span::between(numbered(0), numbered(2000))));
    store.run(delete(Span::key(numbered(3000))));
    store.run(put(numbered(9000), ""));
    let op = Op::Range(Range { limit: 10, ..over(Span::all()) });
    let stepped = Evaluation::of_read(listed, Revision(0)).step(&op, &store, &|_| false, &mut Budget::of_keys(100));
    let Ok(Some(OpResult::Range(page))) = stepped else { panic!("one small step is enough") };
    assert_eq!((page.kvs[0].key(), page.count, page.more), (numbered(2000).as_bytes(), 3000, true));
}

#[test]
fn a_step_is_charged_for_the_bytes_that_it_compares_and_copies() {
    let (mut store, value) = (Store::new(2), Bytes::from(vec![0; 1 << 20]));
    for number in 0..16 {
        store.run(put(numbered(number), value.clone()));
    }
    let sorted = Range { limit: 1, sort_order: SortOrder::Ascend, sort_target: SortTarget::Value, ..over(Span::all()) };
    let same = Compare { span: Span::all(), operator: CompareOperator::Equal, target: CompareTarget::Value(value) };
    let keep = |number| Op::Put(Put { key: numbered(number).into(), ignore_value: true, ..Put::default() });
    for op in [Op::Range(sorted), Op::Txn(Txn { compare: vec![same], ..Txn::default() }), txn((0..16).map(keep))] {
        assert!(needs_steps(&op));
        let mut evaluation = Evaluation::of_write(&store.context(), Default::default());
        let steps = std::iter::repeat_with(|| evaluation.step(&op, &store, &|_| false, &mut Budget::of_keys(2048)));
        assert!(steps.take_while(|stepped| *stepped == Ok(None)).count() >= 7);
    }
}

#[test]
fn a_range_borrows_one_shard_at_a_time() {
    struct Counted(Store, Cell<bool>);
    impl Partitions for Counted {
        fn count(&self) -> usize {
            self.0.count()
        }

        fn with<T>(&self, shard: ShardId, visit: impl FnOnce(&Partition) -> T) -> T {
            assert!(!self.1.replace(true), "another shard is borrowed");
            let visited = self.0.with(shard, visit);
            self.1.set(false);
            visited
        }
    }
    let mut store = Store::new(4);
    let present = store.run(txn((0..100).map(|number| put(numbered(number), ""))));
    let (op, counted) = (Op::Range(over(Span::all())), Counted(store, Cell::new(false)));
    let read = Evaluation::of_read(present, Revision(0)).step(&op, &counted, &|_| false, &mut Budget::endless());
    assert!(matches!(read, Ok(Some(OpResult::Range(all))) if all.kvs.len() == 100));
}

#[test]
fn every_version_of_a_hot_key_is_found_before_and_after_discarding() {
    let mut store = Store::new(1);
    for number in 2..20_000 {
        store.run(if number % 7 == 0 { delete(Span::key("hot")) } else { put("hot", number.to_string()) });
    }
    for mark in [2, 12_345] {
        store.compact(Revision(mark));
        store.reload(1 << 16);
        for number in mark..20_000 {
            let value = store.partitions[0].get(b"hot", Revision(number)).map(|kv| kv.value().to_vec());
            assert_eq!(value, (number % 7 != 0).then(|| number.to_string().into_bytes()));
        }
    }
}

#[test]
fn compacting_at_a_delete_frees_the_values_at_once() {
    let mut store = Store::new(2);
    for number in 0..100 {
        store.run(put(numbered(number), Bytes::from(vec![0; 10_000])));
    }
    let deleted = store.run(delete(Span::all()));
    assert!(store.size_bytes() > 1_000_000);
    store.compact(deleted);
    assert!(store.size_bytes() < 20_000);
}

#[test]
fn the_hash_tells_apart_a_value_a_lease_and_a_past_version() {
    let hash = |ops: [Op; 2], mark| {
        let mut store = Store::new(2);
        let [_, newest] = ops.map(|op| store.run(op));
        store.compact(Revision(mark));
        store.hash(newest, 10)
    };
    let leased = Op::Put(Put { key: "k".into(), value: "2".into(), lease: LeaseId(1), ..Put::default() });
    let histories = [
        [put("k", "1"), put("k", "2")],
        [put("k", "1"), put("k", "3")],
        [put("k", "1"), leased],
        [put("k", "0"), put("k", "2")],
    ];
    assert!(histories.iter().map(|ops| hash(ops.clone(), 0)).all_unique());
    assert_eq!(histories.iter().map(|ops| hash(ops.clone(), 3)).unique().count(), 3);
}

#[test]
fn damaged_or_misplaced_chunks_are_errors_and_never_panics() {
    let mut store = Store::new(1);
    for number in [1, 2, 3, 1, 2, 4] {
        store.run(put(numbered(number), "value"));
    }
    store.compact(Revision(5));
    let partition = &store.partitions[0];
    let chunk = Dump::new(partition, store.newest).next_chunk(partition, usize::MAX, Vec::new()).unwrap();
    let mut loader = Loader::default();
    assert_eq!([loader.load(&chunk), loader.load(&chunk)], [Ok(()), Err(Undecodable)]);
    let refused = (0..chunk.len()).filter(|&at| {
        let mut damaged = chunk.clone();
        damaged[at] ^= 0x81;
        Loader::default().load(&damaged).is_err()
    });
    assert!(refused.count() > 0);
}
