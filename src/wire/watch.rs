//! Watch requests, and responses assembled from events that were encoded once.

use std::borrow::Cow;
use std::cell::RefCell;
use std::ops::Deref;

use flatbuffers::WIPOffset;

use super::codec::{Builder, Source, encode_each, encode_span, put_built, translate, with_built};
use super::schema::{self, WatchAction};
use super::{Decode, Encode, Kind};
use crate::api::*;

translate!(WatchRequest as WatchRequest(WatchRequestArgs) {
    encode(request, builder) {
        match request {
            Self::Cancel(id) => Args { action: WatchAction::Cancel, watch_id: id.0, ..Args::default() },
            Self::Progress => Args { action: WatchAction::Progress, ..Args::default() },
            Self::Create(create) => {
                let (key, end) = encode_span(builder, &create.span);
                Args {
                    action: WatchAction::Create,
                    watch_id: create.id.0,
                    key,
                    end,
                    start_revision: create.start_revision.0,
                    prev_kv: create.prev_kv,
                    no_puts: create.no_puts,
                    no_deletes: create.no_deletes,
                    progress_notify: create.progress_notify,
                }
            }
        }
    }
    decode(table, source) {
        match table.action() {
            WatchAction::Cancel => Self::Cancel(WatchId(table.watch_id())),
            WatchAction::Progress => Self::Progress,
            WatchAction::Create => Self::Create(WatchCreate {
                id: WatchId(table.watch_id()),
                span: source.copy_span(table.key(), table.end())?,
                start_revision: Revision(table.start_revision()),
                prev_kv: table.prev_kv(),
                no_puts: table.no_puts(),
                no_deletes: table.no_deletes(),
                progress_notify: table.progress_notify(),
                // A revision may be of any size, and a frame may not.
                fragment: true,
            }),
            _ => return Err(Error::Unsupported),
        }
    }
});

translate!(Event as Event(EventArgs) {
    encode(event, builder) {
        Args { kv: Some(event.kv.encode(builder)), prev_kv: event.prev_kv.as_ref().map(|kv| kv.encode(builder)) }
    }
    decode(table, source) {
        Self { kv: KeyValue::decode(table.kv(), source)?, prev_kv: source.optional(table.prev_kv())? }
    }
});

/// The form of an event that [`put_watch_response`] takes: a FlatBuffer of its own.
pub fn encode_event(event: &Event) -> Vec<u8> {
    // Not the builder of frames, which is in use if the event is first asked for while its response is built.
    thread_local!(static BUILDER: RefCell<Builder> = RefCell::default());
    with_built(&BUILDER, |builder| event.encode(builder), <[u8]>::to_vec)
}

/// Copies an encoded event into the buffer being built. Offsets are relative, so it stays valid wherever it lies,
/// as long as it stays aligned: its length is a multiple of 8, and only other events precede it in the builder.
/// The vector's length takes the place of the event's root offset.
fn splice_event(builder: &mut Builder, encoded: &[u8]) -> WIPOffset<schema::Event<'static>> {
    let (root, tables) = encoded.split_first_chunk().expect("a FlatBuffer starts with its root offset");
    let start = builder.create_vector(tables).value();
    assert!(start.is_multiple_of(8), "an event lost its alignment");
    WIPOffset::new(start - u32::from_le_bytes(*root))
}

/// Appends a [`Kind::WATCH_RESPONSE`]. `encoded` gives what [`encode_event`] made of an event.
pub fn put_watch_response<E>(
    out: &mut Vec<u8>,
    id: u64,
    response: &WatchResponse<impl Deref<Target = [E]>>,
    encoded: impl Fn(&E) -> Cow<'_, [u8]>,
) {
    use schema::{WatchNotice as Notice, WatchResponseArgs as Args};
    put_built(out, Kind::WATCH_RESPONSE, id, |builder| {
        let of = |notice| Args { notice, watch_id: response.id.0, revision: response.revision.0, ..Args::default() };
        let args = match &response.notice {
            WatchNotice::Created => of(Notice::Created),
            WatchNotice::Refused(error) if response.id != WatchId::NONE => {
                Args { error: error.code(), ..of(Notice::Canceled) }
            }
            WatchNotice::Refused(error) => Args { error: error.code(), ..of(Notice::Refused) },
            WatchNotice::Progress => of(Notice::Progress),
            WatchNotice::Canceled => of(Notice::Canceled),
            WatchNotice::Compacted(revision) => Args { compact_revision: revision.0, ..of(Notice::Compacted) },
            WatchNotice::Events { events, fragment } => {
                // The builder aligns the whole to 8, as the events need, because their revision is a long above 0.
                let events = encode_each(builder, events, |event, builder| splice_event(builder, &encoded(event)));
                Args { events, fragment: *fragment, ..of(Notice::Events) }
            }
        };
        schema::WatchResponse::create(builder, &args)
    });
}

impl Decode for WatchResponse {
    type Table<'a> = schema::WatchResponse<'a>;

    fn decode(table: Self::Table<'_>, source: &Source<'_>) -> Result<Self, Error> {
        use schema::WatchNotice as Notice;
        let notice = match table.notice() {
            Notice::Events => WatchNotice::Events { events: source.list(table.events())?, fragment: table.fragment() },
            Notice::Created => WatchNotice::Created,
            Notice::Canceled if table.error() == 0 => WatchNotice::Canceled,
            Notice::Refused | Notice::Canceled => {
                WatchNotice::Refused(Error::from_code(table.error()).unwrap_or(Error::Unsupported))
            }
            Notice::Progress => WatchNotice::Progress,
            Notice::Compacted => WatchNotice::Compacted(Revision(table.compact_revision())),
            _ => return Err(Error::Unsupported),
        };
        Ok(Self { id: WatchId(table.watch_id()), revision: Revision(table.revision()), notice })
    }
}
