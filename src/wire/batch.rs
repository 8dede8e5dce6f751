//! Plain puts, gets and swaps in columns: one FlatBuffer is built and verified for many calls.

use bytes::Bytes;
use flatbuffers::Vector;

use super::codec::put_built_before;
use super::schema::{self, BatchOp};
use super::{Frame, Invocation, Kind};
use crate::api::*;

/// A call with more bytes than this gains nothing from a batch, and would be copied once more.
pub(super) const CALL_BYTES_MAX: usize = 4 << 10;
/// What a call takes in the columns, besides its key and value.
const COLUMN_BYTES: usize = 33;
/// More than a table, its vtable, and the lengths and padding of its vectors take.
const TABLE_BYTES: usize = 256;

/// The key of a get with no option but this one, and whether it is serializable.
#[inline]
fn as_plain_get(op: &Op) -> Option<(&[u8], bool)> {
    match op {
        Op::Range(Range {
            span: Span { key, end },
            limit: 0,
            revision: Revision(0),
            sort_order: SortOrder::None,
            sort_target: SortTarget::Key,
            serializable,
            min_revision: Revision(0),
            keys_only: false,
            count_only: false,
            min_mod_revision: Revision(0),
            max_mod_revision: Revision(0),
            min_create_revision: Revision(0),
            max_create_revision: Revision(0),
        }) if end.is_empty() => Some((key, *serializable)),
        _ => None,
    }
}

/// The key, the value and the revision of a [`BatchOp::Swap`].
fn as_swap(Txn { compare, success, failure }: &Txn) -> Option<(&[u8], &[u8], Revision)> {
    let ([compare], [put], [get]) = (&compare[..], &success[..], &failure[..]) else { return None };
    let Compare { span, operator: CompareOperator::Equal, target: CompareTarget::Mod(revision) } = compare else {
        return None;
    };
    let (key, value) = put.as_plain_put()?;
    (span.key == key && span.end.is_empty() && as_plain_get(get)? == (key, false)).then_some((key, value, *revision))
}

pub(super) fn swap(key: Bytes, value: Bytes, revision: Revision) -> Txn {
    Txn {
        compare: vec![Compare::equal(key.clone(), CompareTarget::Mod(revision))],
        success: vec![Put::new(key.clone(), value).into()],
        failure: vec![Range::new(Span::key(key)).into()],
    }
}

/// A call's operation, key and value, and the revision of a swap.
type Row<'a> = (BatchOp, &'a [u8], &'a [u8], Option<Revision>);

#[inline]
fn batched(request: &Request) -> Option<Row<'_>> {
    let Request::Kv(op) = request else { return None };
    let (op, key, value, revision) = match op {
        Op::Txn(txn) => as_swap(txn).map(|(key, value, revision)| (BatchOp::Swap, key, value, Some(revision)))?,
        Op::Range(_) => as_plain_get(op).map(|(key, serializable)| {
            (if serializable { BatchOp::SerializableGet } else { BatchOp::Get }, key, &[][..], None)
        })?,
        _ => op.as_plain_put().map(|(key, value)| (BatchOp::Put, key, value, None))?,
    };
    (key.len() + value.len() <= CALL_BYTES_MAX).then_some((op, key, value, revision))
}

/// The calls of one session that will leave in one [`Kind::BATCH`].
#[derive(Default)]
pub struct BatchWriter {
    ids: Vec<u64>,
    ops: Vec<BatchOp>,
    key_lengths: Vec<u32>,
    value_lengths: Vec<u32>,
    calls: Vec<u64>,
    mod_revisions: Vec<i64>,
    data: Vec<u8>,
    session: u64,
    done_below: u64,
}

impl BatchWriter {
    pub fn call_count(&self) -> usize {
        self.ids.len()
    }

    /// At least the length of the body, after one more call has been added.
    #[inline]
    pub fn next_body_bytes_max(&self) -> usize {
        TABLE_BYTES + self.data.len() + CALL_BYTES_MAX + (self.ids.len() + 1) * COLUMN_BYTES
    }

    /// False if the call needs a frame of its own.
    #[inline]
    pub fn push(&mut self, id: u64, request: &Request, once: Option<Once>) -> bool {
        let Some((op, key, value, revision)) = batched(request) else { return false };
        if let Some(once) = once {
            if once.retry_since.is_some() || once.call == 0 {
                return false;
            }
            (self.session, self.done_below) = (once.session, once.done_below);
        }
        self.ids.push(id);
        self.ops.push(op);
        self.key_lengths.push(key.len() as u32);
        self.value_lengths.push(value.len() as u32);
        self.calls.push(once.map_or(0, |once| once.call));
        self.mod_revisions.extend(revision.map(|revision| revision.0));
        self.data.extend_from_slice(key);
        self.data.extend_from_slice(value);
        true
    }

    /// Appends the frame, if it has a call, and starts afresh.
    pub fn finish(&mut self, out: &mut Vec<u8>) {
        if self.ids.is_empty() {
            return;
        }
        put_built_before(out, Kind::BATCH, &self.data, |builder, data| {
            let args = schema::BatchArgs {
                data,
                ids: Some(builder.create_vector(&self.ids)),
                ops: Some(builder.create_vector(&self.ops)),
                key_lengths: Some(builder.create_vector(&self.key_lengths)),
                value_lengths: Some(builder.create_vector(&self.value_lengths)),
                calls: Some(builder.create_vector(&self.calls)),
                mod_revisions: (!self.mod_revisions.is_empty()).then(|| builder.create_vector(&self.mod_revisions)),
                session: self.session,
                done_below: self.done_below,
            };
            schema::Batch::create(builder, &args)
        });
        self.ids.clear();
        self.ops.clear();
        self.key_lengths.clear();
        self.value_lengths.clear();
        self.calls.clear();
        self.mod_revisions.clear();
        self.data.clear();
    }
}

pub(super) fn total(lengths: Vector<'_, u32>) -> u64 {
    lengths.iter().map(u64::from).sum()
}

pub(super) fn ensure(is_sound: bool) -> Result<(), Error> {
    if is_sound { Ok(()) } else { Err(Error::Malformed) }
}

/// A [`Kind::BATCH`] whose columns agree.
pub struct BatchReader<'a> {
    ids: Vector<'a, u64>,
    ops: Vector<'a, BatchOp>,
    key_lengths: Vector<'a, u32>,
    value_lengths: Vector<'a, u32>,
    calls: Vector<'a, u64>,
    mod_revisions: Vector<'a, i64>,
    data: Bytes,
    session: u64,
    done_below: u64,
}

impl BatchReader<'_> {
    pub fn ids(&self) -> impl ExactSizeIterator<Item = u64> {
        self.ids.iter()
    }

    /// The batch as it stands, if it holds only puts, and either none has a call number or those ascend.
    pub fn as_puts(&self) -> Option<(Puts, Option<FirstAttempts>)> {
        if self.ops.iter().any(|op| op != BatchOp::Put) {
            return None;
        }
        let calls: Vec<_> = self.calls.iter().collect();
        let attempts = match calls.first()? {
            0 if calls.iter().all(|call| *call == 0) => None,
            1.. if calls.is_sorted_by(|left, right| left < right) => {
                Some(FirstAttempts { session: self.session, done_below: self.done_below, calls })
            }
            _ => return None,
        };
        let lengths = self.key_lengths.iter().zip(self.value_lengths).map(Into::into).collect();
        Some((Puts { lengths, data: self.data.clone() }, attempts))
    }

    /// Each call, with its id. Keys and values are uncopied.
    pub fn calls(self) -> impl Iterator<Item = (u64, Invocation)> {
        let Self { ids, ops, key_lengths, value_lengths, calls, mod_revisions, mut data, session, done_below } = self;
        let mut mod_revisions = mod_revisions.iter().map(Revision);
        (0..ids.len()).map(move |at| {
            let key = data.split_to(key_lengths.get(at) as usize);
            let mut value = || data.split_to(value_lengths.get(at) as usize);
            let op = match ops.get(at) {
                BatchOp::Put => Op::Put(Put::new(key, value())),
                BatchOp::Swap => Op::Txn(swap(key, value(), mod_revisions.next().expect("each swap has a revision"))),
                op => {
                    let serializable = op == BatchOp::SerializableGet;
                    Op::Range(Range { span: Span::key(key), serializable, ..Range::default() })
                }
            };
            let once =
                (calls.get(at) != 0).then(|| Once { session, call: calls.get(at), done_below, retry_since: None });
            (ids.get(at), Invocation { request: Request::Kv(op), once })
        })
    }
}

impl<'a> Frame<'a> {
    /// The calls of a [`Kind::BATCH`]. It is checked whole first.
    pub fn batch(&self, calls_max: usize) -> Result<BatchReader<'a>, Error> {
        let batch = self.verify::<schema::Batch<'_>>()?;
        let reader = BatchReader {
            ids: batch.ids().unwrap_or_default(),
            ops: batch.ops().unwrap_or_default(),
            key_lengths: batch.key_lengths().unwrap_or_default(),
            value_lengths: batch.value_lengths().unwrap_or_default(),
            calls: batch.calls().unwrap_or_default(),
            mod_revisions: batch.mod_revisions().unwrap_or_default(),
            data: self.backing.slice_ref(batch.data().map_or(&[], |data| data.bytes())),
            session: batch.session(),
            done_below: batch.done_below(),
        };
        let BatchReader { ids, ops, key_lengths, value_lengths, calls, .. } = reader;
        ensure([ops.len(), calls.len(), key_lengths.len(), value_lengths.len()] == [ids.len(); 4])?;
        ensure(ids.len() <= calls_max && total(key_lengths) + total(value_lengths) == reader.data.len() as u64)?;
        ensure(ops.iter().zip(value_lengths).all(|(op, length)| match op {
            BatchOp::Put | BatchOp::Swap => true,
            BatchOp::Get | BatchOp::SerializableGet => length == 0,
            _ => false,
        }))?;
        ensure(ops.iter().filter(|op| *op == BatchOp::Swap).count() == reader.mod_revisions.len())?;
        Ok(reader)
    }
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;
    use crate::wire::{Deframer, HEADER_BYTES};

    pub fn with_frame<T>(bytes: &[u8], read: impl FnOnce(&Frame<'_>) -> T) -> T {
        let mut deframer = Deframer::new(1 << 20);
        deframer.push(bytes);
        read(&deframer.next_frame().unwrap().unwrap())
    }

    pub fn swap(revision: i64) -> Txn {
        super::swap("a".into(), "value".into(), Revision(revision))
    }

    pub fn get(key: &'static str, serializable: bool) -> Request {
        Request::Kv(Op::Range(Range { span: Span::key(key), serializable, ..Range::default() }))
    }

    #[test]
    fn a_batch_means_what_a_frame_for_each_call_would() {
        let once = Once { session: 5, call: 9, done_below: 3, retry_since: None };
        let put = |value| Request::Kv(Put::new("key", value).into());
        let calls = [(put("value"), Some(once)), (get("a", false), None), (put(""), None), (get("b", true), None)];
        let swaps = [(Request::Kv(swap(7).into()), Some(once)), (Request::Kv(swap(0).into()), None)];
        let calls: Vec<_> =
            (1..).zip(swaps.into_iter().chain(calls).map(|(request, once)| Invocation { request, once })).collect();
        let (mut writer, mut bytes) = (BatchWriter::default(), Vec::new());
        assert!(calls.iter().all(|(id, call)| writer.push(*id, &call.request, call.once)));
        assert!(!writer.push(7, &put("retried"), Some(Once { retry_since: Some(Revision(1)), ..once })));
        assert!(!writer.push(7, &Request::Kv(Put { prev_kv: true, ..Put::new("key", "") }.into()), None));
        for near_miss in [
            Txn { compare: vec![Compare::equal("b", CompareTarget::Mod(Revision(7)))], ..swap(7) },
            Txn { compare: vec![Compare::missing("a")], ..swap(7) },
            Txn { success: vec![Put { lease: LeaseId(1), ..Put::new("a", "") }.into()], ..swap(7) },
            Txn { failure: vec![Range::new(Span::key("b")).into()], ..swap(7) },
            Txn { failure: Vec::new(), ..swap(7) },
        ] {
            assert!(!writer.push(7, &Request::Kv(near_miss.into()), None));
        }
        let bytes_max = writer.next_body_bytes_max() - CALL_BYTES_MAX;
        writer.finish(&mut bytes);
        assert!(bytes.len() - HEADER_BYTES <= bytes_max);
        assert_eq!(with_frame(&bytes, |frame| frame.batch(6).unwrap().calls().collect::<Vec<_>>()), calls);
        assert_eq!(with_frame(&bytes, |frame| frame.batch(6).unwrap().as_puts()), None);
        assert_eq!(with_frame(&bytes, |frame| frame.batch(5).err()), Some(Error::Malformed));
    }
}
