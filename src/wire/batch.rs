//! Plain puts and gets, and their answers, in columns: one FlatBuffer is built and verified for many calls.

use bytes::Bytes;
use flatbuffers::Vector;

use super::codec::{encode_bytes, put_built};
use super::schema::{self, BatchOp, BatchResult};
use super::{Frame, Invocation, Kind};
use crate::api::*;

/// A call with more bytes than this gains nothing from a batch, and would be copied once more.
const CALL_BYTES_MAX: usize = 4 << 10;
/// What a call takes in the columns, besides its key and value.
const COLUMN_BYTES: usize = 25;
/// More than a table, its vtable, and the lengths and padding of its vectors take.
const TABLE_BYTES: usize = 256;

#[inline]
fn batched(request: &Request) -> Option<(BatchOp, &[u8], &[u8])> {
    let (op, key, value) = match request {
        Request::Kv(Op::Put(Put {
            key,
            value,
            lease: LeaseId::NONE,
            prev_kv: false,
            ignore_value: false,
            ignore_lease: false,
        })) => (BatchOp::Put, key, &value[..]),
        Request::Kv(Op::Range(Range {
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
        })) if end.is_empty() => (if *serializable { BatchOp::SerializableGet } else { BatchOp::Get }, key, &[][..]),
        _ => return None,
    };
    (key.len() + value.len() <= CALL_BYTES_MAX).then_some((op, key, value))
}

/// The calls of one session that will leave in one [`Kind::BATCH`].
#[derive(Default)]
pub struct BatchWriter {
    ids: Vec<u64>,
    ops: Vec<BatchOp>,
    key_lengths: Vec<u32>,
    value_lengths: Vec<u32>,
    calls: Vec<u64>,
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
        let Some((op, key, value)) = batched(request) else { return false };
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
        self.data.extend_from_slice(key);
        self.data.extend_from_slice(value);
        true
    }

    /// Appends the frame, if it has a call, and starts afresh.
    pub fn finish(&mut self, out: &mut Vec<u8>) {
        if self.ids.is_empty() {
            return;
        }
        put_built(out, Kind::BATCH, 0, |builder| {
            let args = schema::BatchArgs {
                data: encode_bytes(builder, &self.data),
                ids: Some(builder.create_vector(&self.ids)),
                ops: Some(builder.create_vector(&self.ops)),
                key_lengths: Some(builder.create_vector(&self.key_lengths)),
                value_lengths: Some(builder.create_vector(&self.value_lengths)),
                calls: Some(builder.create_vector(&self.calls)),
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
        self.data.clear();
    }
}

/// The answers that will leave in one [`Kind::RESULTS`].
#[derive(Default)]
pub struct ResultsWriter {
    header: Header,
    ids: Vec<u64>,
    results: Vec<BatchResult>,
    revisions: Vec<i64>,
    stamps: Vec<schema::Stamp>,
    value_lengths: Vec<u32>,
    values: Vec<u8>,
}

impl ResultsWriter {
    pub fn value_bytes(&self) -> usize {
        self.values.len()
    }

    /// Takes the reply to a call that came in a batch. False if it needs a frame of its own.
    #[inline]
    pub fn push(&mut self, id: u64, Reply { header, response }: &Reply) -> bool {
        if self.ids.is_empty() {
            self.header = *header;
        } else if self.header.term != header.term {
            return false;
        }
        let result = match response {
            Response::Kv(OpResult::Put(PutResult { prev_kv: None })) => BatchResult::Put,
            Response::Kv(OpResult::Range(RangeResult { kvs, .. })) => match kvs.as_slice() {
                [] => BatchResult::Missing,
                [kv] if kv.value().len() <= CALL_BYTES_MAX => {
                    self.stamps.push(kv.stamp().into());
                    self.value_lengths.push(kv.value().len() as u32);
                    self.values.extend_from_slice(kv.value());
                    BatchResult::Found
                }
                _ => return false,
            },
            _ => return false,
        };
        self.ids.push(id);
        self.results.push(result);
        self.revisions.push(header.revision.0);
        true
    }

    /// Appends the frame, if it has an answer, and starts afresh.
    pub fn finish(&mut self, out: &mut Vec<u8>) {
        if self.ids.is_empty() {
            return;
        }
        put_built(out, Kind::RESULTS, 0, |builder| {
            let header = self.header.into();
            let args = schema::ResultsArgs {
                header: Some(&header),
                values: encode_bytes(builder, &self.values),
                ids: Some(builder.create_vector(&self.ids)),
                results: Some(builder.create_vector(&self.results)),
                revisions: Some(builder.create_vector(&self.revisions)),
                stamps: Some(builder.create_vector(&self.stamps)),
                value_lengths: Some(builder.create_vector(&self.value_lengths)),
            };
            schema::Results::create(builder, &args)
        });
        self.ids.clear();
        self.results.clear();
        self.revisions.clear();
        self.stamps.clear();
        self.value_lengths.clear();
        self.values.clear();
    }
}

/// One answer of a [`Kind::RESULTS`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BatchedResult<'a> {
    Put,
    Missing,
    Found(Stamp, &'a [u8]),
}

impl BatchedResult<'_> {
    /// What a frame of its own would have said to `request`. `None` if it is no answer to that.
    #[inline]
    pub fn to_response(self, request: &Request) -> Option<Response> {
        let result = match (self, request) {
            (Self::Put, Request::Kv(Op::Put(_))) => OpResult::Put(PutResult::default()),
            (Self::Missing, Request::Kv(Op::Range(_))) => OpResult::Range(RangeResult::default()),
            (Self::Found(stamp, value), Request::Kv(Op::Range(range))) => OpResult::Range(RangeResult {
                kvs: vec![KeyValue::new(&range.span.key, value, stamp)],
                more: false,
                count: 1,
            }),
            _ => return None,
        };
        Some(Response::Kv(result))
    }
}

fn total(lengths: Vector<'_, u32>) -> u64 {
    lengths.iter().map(u64::from).sum()
}

fn ensure(is_sound: bool) -> Result<(), Error> {
    if is_sound { Ok(()) } else { Err(Error::Malformed) }
}

/// A [`Kind::BATCH`] whose columns agree.
pub struct BatchReader<'a> {
    ids: Vector<'a, u64>,
    ops: Vector<'a, BatchOp>,
    key_lengths: Vector<'a, u32>,
    value_lengths: Vector<'a, u32>,
    calls: Vector<'a, u64>,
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
        let Self { ids, ops, key_lengths, value_lengths, calls, mut data, session, done_below } = self;
        (0..ids.len()).map(move |at| {
            let key = data.split_to(key_lengths.get(at) as usize);
            let op = match ops.get(at) {
                BatchOp::Put => {
                    Op::Put(Put { key, value: data.split_to(value_lengths.get(at) as usize), ..Put::default() })
                }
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
            data: self.backing.slice_ref(batch.data().map_or(&[], |data| data.bytes())),
            session: batch.session(),
            done_below: batch.done_below(),
        };
        let BatchReader { ids, ops, key_lengths, value_lengths, calls, .. } = reader;
        ensure([ops.len(), calls.len(), key_lengths.len(), value_lengths.len()] == [ids.len(); 4])?;
        ensure(ids.len() <= calls_max && total(key_lengths) + total(value_lengths) == reader.data.len() as u64)?;
        ensure(ops.iter().zip(value_lengths).all(|(op, length)| match op {
            BatchOp::Put => true,
            BatchOp::Get | BatchOp::SerializableGet => length == 0,
            _ => false,
        }))?;
        Ok(reader)
    }

    /// The answers of a [`Kind::RESULTS`], each with its id and header. It is checked whole first.
    pub fn results(&self) -> Result<impl Iterator<Item = (u64, Header, BatchedResult<'a>)> + use<'a>, Error> {
        let table = self.verify::<schema::Results<'_>>()?;
        let (ids, results, revisions) = (
            table.ids().unwrap_or_default(),
            table.results().unwrap_or_default(),
            table.revisions().unwrap_or_default(),
        );
        let (stamps, lengths) = (table.stamps().unwrap_or_default(), table.value_lengths().unwrap_or_default());
        let mut values = table.values().map_or(&[][..], |values| values.bytes());
        let found = results.iter().filter(|result| *result == BatchResult::Found).count();
        ensure([results.len(), revisions.len()] == [ids.len(); 2] && [stamps.len(), lengths.len()] == [found; 2])?;
        ensure(
            total(lengths) == values.len() as u64 && results.iter().all(|result| result.0 <= BatchResult::ENUM_MAX),
        )?;
        let (header, mut found) = (Header::from(table.header()), stamps.iter().zip(lengths));
        Ok((0..ids.len()).map(move |at| {
            let result = match results.get(at) {
                BatchResult::Put => BatchedResult::Put,
                BatchResult::Missing => BatchedResult::Missing,
                _ => {
                    let (stamp, length) = found.next().expect("each that was found has a stamp");
                    BatchedResult::Found(stamp.into(), values.split_off(..length as usize).expect("the lengths add up"))
                }
            };
            (ids.get(at), Header { revision: Revision(revisions.get(at)), ..header }, result)
        }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wire::{Deframer, HEADER_BYTES};

    fn with_frame<T>(bytes: &[u8], read: impl FnOnce(&Frame<'_>) -> T) -> T {
        let mut deframer = Deframer::new(1 << 20);
        deframer.push(bytes);
        read(&deframer.next_frame().unwrap().unwrap())
    }

    fn get(key: &'static str, serializable: bool) -> Request {
        Request::Kv(Op::Range(Range { span: Span::key(key), serializable, ..Range::default() }))
    }

    #[test]
    fn a_batch_means_what_a_frame_for_each_call_would() {
        let once = Once { session: 5, call: 9, done_below: 3, retry_since: None };
        let put = |value| Request::Kv(Put::new("key", value).into());
        let calls = [(put("value"), Some(once)), (get("a", false), None), (put(""), None), (get("b", true), None)];
        let calls: Vec<_> = (1..).zip(calls.map(|(request, once)| Invocation { request, once })).collect();
        let (mut writer, mut bytes) = (BatchWriter::default(), Vec::new());
        assert!(calls.iter().all(|(id, call)| writer.push(*id, &call.request, call.once)));
        assert!(!writer.push(7, &put("retried"), Some(Once { retry_since: Some(Revision(1)), ..once })));
        assert!(!writer.push(7, &Request::Kv(Put { prev_kv: true, ..Put::new("key", "") }.into()), None));
        let bytes_max = writer.next_body_bytes_max() - CALL_BYTES_MAX;
        writer.finish(&mut bytes);
        assert!(bytes.len() - HEADER_BYTES <= bytes_max);
        assert_eq!(with_frame(&bytes, |frame| frame.batch(4).unwrap().calls().collect::<Vec<_>>()), calls);
        assert_eq!(with_frame(&bytes, |frame| frame.batch(4).unwrap().as_puts()), None);
        assert_eq!(with_frame(&bytes, |frame| frame.batch(3).err()), Some(Error::Malformed));
    }

    #[test]
    fn results_mean_what_a_frame_for_each_reply_would() {
        let stamp = Stamp { create_revision: Revision(2), mod_revision: Revision(4), version: 2, lease: LeaseId(8) };
        let found = RangeResult { kvs: vec![KeyValue::new(b"a", b"value", stamp)], more: false, count: 1 };
        let requests = [Request::Kv(Put::new("a", "").into()), get("a", false), get("b", false)];
        let results =
            [OpResult::Put(PutResult::default()), OpResult::Range(found), OpResult::Range(RangeResult::default())];
        let header = |revision| Header { revision: Revision(revision), term: Term(3), ..Header::default() };
        let reply = |(result, revision)| Reply { header: header(revision), response: Response::Kv(result) };
        let replies: Vec<_> = results.into_iter().zip(4..).map(reply).collect();
        let (mut writer, mut bytes) = (ResultsWriter::default(), Vec::new());
        assert!((0..).zip(&replies).all(|(id, reply)| writer.push(id, reply)));
        assert!(!writer.push(3, &Reply { header: Header::default(), ..replies[0].clone() }), "another term");
        writer.finish(&mut bytes);
        let read: Vec<_> = with_frame(&bytes, |frame| {
            let reply = |(id, header, result): (u64, _, BatchedResult<'_>)| Reply {
                header,
                response: result.to_response(&requests[id as usize]).unwrap(),
            };
            frame.results().unwrap().map(reply).collect()
        });
        assert_eq!(read, replies);
    }
}
