//! The answers to calls that came in batches, in columns.

use super::batch::{CALL_BYTES_MAX, ensure, total};
use super::codec::put_built_before;
use super::schema::{self, BatchResult};
use super::{Frame, Kind};
use crate::api::*;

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
            Response::Kv(OpResult::Txn(TxnResult { steps, .. })) if steps.len() == 1 => &steps[0].result,
            Response::Kv(result) => result,
            _ => return false,
        };
        let result = match result {
            OpResult::Put(PutResult { prev_kv: None }) => BatchResult::Put,
            OpResult::Range(RangeResult { kvs, .. }) => match kvs.as_slice() {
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
        put_built_before(out, Kind::RESULTS, &self.values, |builder, values| {
            let header = self.header.into();
            let args = schema::ResultsArgs {
                header: Some(&header),
                values,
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
        let result = match request {
            Request::Kv(Op::Txn(txn)) => {
                let succeeded = self == Self::Put;
                let result = self.to_result(if succeeded { &txn.success } else { &txn.failure }.first()?)?;
                OpResult::Txn(TxnResult { succeeded, steps: vec![TxnStep { after_change: succeeded, result }] })
            }
            Request::Kv(op) => self.to_result(op)?,
            _ => return None,
        };
        Some(Response::Kv(result))
    }

    #[inline]
    fn to_result(self, op: &Op) -> Option<OpResult> {
        Some(match (self, op) {
            (Self::Put, Op::Put(_)) => OpResult::Put(PutResult::default()),
            (Self::Missing, Op::Range(_)) => OpResult::Range(RangeResult::default()),
            (Self::Found(stamp, value), Op::Range(range)) => OpResult::Range(RangeResult {
                kvs: vec![KeyValue::new(&range.span.key, value, stamp)],
                more: false,
                count: 1,
            }),
            _ => return None,
        })
    }
}

impl<'a> Frame<'a> {
    /// The answers of a [`Kind::RESULTS`], each with its id and header. It is checked whole first.
    pub fn results(&self) -> Result<impl Iterator<Item = (u64, Header, BatchedResult<'a>)> + Clone + use<'a>, Error> {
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
    use crate::wire::batch::tests::{get, swap, with_frame};

    #[test]
    fn results_mean_what_a_frame_for_each_reply_would() {
        let stamp = Stamp { create_revision: Revision(2), mod_revision: Revision(4), version: 2, lease: LeaseId(8) };
        let found = RangeResult { kvs: vec![KeyValue::new(b"a", b"value", stamp)], more: false, count: 1 };
        let requests = [Request::Kv(Put::new("a", "").into()), get("a", false), get("b", false)];
        let results =
            [OpResult::Put(PutResult::default()), OpResult::Range(found), OpResult::Range(RangeResult::default())];
        let requests = [&requests[..], &[1, 2, 3].map(|revision| Request::Kv(swap(revision).into()))].concat();
        let of_swaps = results.clone().map(|result| {
            let succeeded = matches!(result, OpResult::Put(_));
            OpResult::Txn(TxnResult { succeeded, steps: vec![TxnStep { after_change: succeeded, result }] })
        });
        let header = |revision| Header { revision: Revision(revision), term: Term(3), ..Header::default() };
        let reply = |(result, revision)| Reply { header: header(revision), response: Response::Kv(result) };
        let replies: Vec<_> = results.into_iter().chain(of_swaps).zip(4..).map(reply).collect();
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
