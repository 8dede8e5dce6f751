//! What every translation between a table and the API shares: building, verifying, and the limits on both.

use std::cell::{Cell, RefCell};
use std::thread::LocalKey;

use bytes::Bytes;
use flatbuffers::{
    FlatBufferBuilder, Follow, ForwardsUOffset, InvalidFlatbuffer, Vector, Verifiable, VerifierOptions, WIPOffset,
};
use smallvec::SmallVec;

use super::frame::put_frame_of_parts;
use super::{Frame, Kind, put_frame};
use crate::api::{Error, Span, TXN_DEPTH_MAX};

pub(super) type Builder = FlatBufferBuilder<'static>;
pub(super) type List<'a, T> = Vector<'a, ForwardsUOffset<T>>;
type BytesField = Option<WIPOffset<Vector<'static, u8>>>;

/// A builder that has held more than this is let go.
const BUILDER_KEPT_BYTES_MAX: usize = 4 << 20;
/// Tables that share a vtable make the verifier read more bytes than the body has, but never this many times more.
const VERIFIED_BYTES_PER_BYTE_MAX: usize = 8;
/// A table takes its offset to its vtable, and an offset to it.
const TABLE_BYTES_MIN: usize = 8;
/// Two tables for each transaction, and at most three inside the innermost: a step, its result and a key.
const TABLE_DEPTH_MAX: usize = 2 * TXN_DEPTH_MAX + 3;

thread_local!(static FRAME_BUILDER: RefCell<Builder> = RefCell::default());

/// A value that is sent as a table.
pub trait Encode {
    type Table: 'static;

    fn encode(&self, builder: &mut Builder) -> WIPOffset<Self::Table>;
}

/// A value that is received as a table.
pub trait Decode: Sized {
    type Table<'a>: Follow<'a, Inner = Self::Table<'a>> + Verifiable + 'a;

    fn decode(table: Self::Table<'_>, source: &Source<'_>) -> Result<Self, Error>;
}

/// Builds one FlatBuffer with a builder that the thread keeps.
#[inline]
pub(super) fn with_built<Table, T>(
    kept: &'static LocalKey<RefCell<Builder>>,
    build: impl FnOnce(&mut Builder) -> WIPOffset<Table>,
    take: impl FnOnce(&[u8]) -> T,
) -> T {
    kept.with_borrow_mut(|builder| {
        let root = build(builder);
        builder.finish_minimal(root);
        let taken = take(builder.finished_data());
        if builder.finished_data().len() > BUILDER_KEPT_BYTES_MAX {
            *builder = Builder::new();
        } else {
            builder.reset();
        }
        taken
    })
}

#[inline]
pub(super) fn put_built<Table>(
    out: &mut Vec<u8>,
    kind: Kind,
    id: u64,
    build: impl FnOnce(&mut Builder) -> WIPOffset<Table>,
) {
    with_built(&FRAME_BUILDER, build, |body| put_frame(out, kind, id, body));
}

/// As [`put_built`], for a table that is mostly one field of `bytes`. A FlatBuffer is built from its end, so the builder
/// is given only their length, and they are copied once, to follow what it has built.
pub(super) fn put_built_before<Table>(
    out: &mut Vec<u8>,
    kind: Kind,
    bytes: &[u8],
    build: impl FnOnce(&mut Builder, BytesField) -> WIPOffset<Table>,
) {
    let length = u32::try_from(bytes.len()).expect("a body is under 2 GiB");
    let build = |builder: &mut Builder| {
        let field = (length > 0).then(|| WIPOffset::new(builder.push(length).value()));
        build(builder, field)
    };
    with_built(&FRAME_BUILDER, build, |table| put_frame_of_parts(out, kind, 0, [table, bytes]));
}

/// Appends a frame whose body is `message`'s table.
pub fn put_message(out: &mut Vec<u8>, kind: Kind, id: u64, message: &impl Encode) {
    put_built(out, kind, id, |builder| message.encode(builder));
}

#[inline]
pub(super) fn encode_bytes(builder: &mut Builder, bytes: &[u8]) -> BytesField {
    // A byte string is a vector of bytes with a zero after it, and unlike `create_vector` it is one memcpy.
    (!bytes.is_empty()).then(|| WIPOffset::new(builder.create_byte_string(bytes).value()))
}

#[inline]
pub(super) fn encode_span(builder: &mut Builder, span: &Span) -> (BytesField, BytesField) {
    (encode_bytes(builder, &span.key), encode_bytes(builder, &span.end))
}

pub(super) fn encode_text(builder: &mut Builder, text: &str) -> Option<WIPOffset<&'static str>> {
    (!text.is_empty()).then(|| builder.create_string(text))
}

pub(super) fn encode_each<Item, Table: 'static>(
    builder: &mut Builder,
    items: &[Item],
    mut encode: impl FnMut(&Item, &mut Builder) -> WIPOffset<Table>,
) -> Option<WIPOffset<List<'static, Table>>> {
    (!items.is_empty()).then(|| {
        let offsets: SmallVec<[_; 8]> = items.iter().map(|item| encode(item, builder)).collect();
        builder.create_vector(&offsets)
    })
}

pub(super) fn encode_list<T: Encode>(builder: &mut Builder, items: &[T]) -> Option<WIPOffset<List<'static, T::Table>>> {
    encode_each(builder, items, T::encode)
}

pub(super) fn encode_texts(builder: &mut Builder, texts: &[String]) -> Option<WIPOffset<List<'static, &'static str>>> {
    encode_each(builder, texts, |text, builder| builder.create_string(text))
}

/// The verified body that is being decoded.
pub struct Source<'a> {
    backing: &'a Bytes,
    /// Many offsets may point at one vector. Its bytes count each time, so a message is never larger than its frame.
    unclaimed_bytes: Cell<usize>,
    txn_depth: Cell<usize>,
}

impl Source<'_> {
    #[inline]
    fn claim(&self, bytes: usize) -> Result<(), Error> {
        self.unclaimed_bytes.set(self.unclaimed_bytes.get().checked_sub(bytes).ok_or(Error::Malformed)?);
        Ok(())
    }

    #[inline]
    pub(super) fn borrow<'a>(&self, field: Option<Vector<'a, u8>>) -> Result<&'a [u8], Error> {
        let bytes = field.map_or(&[][..], |vector| vector.bytes());
        self.claim(bytes.len()).map(|()| bytes)
    }

    /// Uncopied, and so only for what is dropped with its request.
    #[inline]
    pub(super) fn share(&self, field: Option<Vector<'_, u8>>) -> Result<Bytes, Error> {
        self.borrow(field).map(|bytes| self.backing.slice_ref(bytes))
    }

    #[inline]
    pub(super) fn share_span(&self, key: Option<Vector<'_, u8>>, end: Option<Vector<'_, u8>>) -> Result<Span, Error> {
        Ok(Span { key: self.share(key)?, end: self.share(end)? })
    }

    /// For a span that outlives its request, and must not keep the read buffer alive.
    pub(super) fn copy_span(&self, key: Option<Vector<'_, u8>>, end: Option<Vector<'_, u8>>) -> Result<Span, Error> {
        Ok(Span::between(self.borrow(key)?.to_vec(), self.borrow(end)?.to_vec()))
    }

    pub(super) fn text(&self, field: Option<&str>) -> Result<String, Error> {
        let text = field.unwrap_or_default();
        self.claim(text.len()).map(|()| text.to_owned())
    }

    pub(super) fn texts(&self, field: Option<List<'_, &str>>) -> Result<Vec<String>, Error> {
        field.iter().flatten().map(|text| self.text(Some(text))).collect()
    }

    #[inline]
    pub(super) fn optional<T: Decode>(&self, field: Option<T::Table<'_>>) -> Result<Option<T>, Error> {
        field.map(|table| T::decode(table, self)).transpose()
    }

    #[inline]
    pub(super) fn required<T: Decode>(&self, field: Option<T::Table<'_>>) -> Result<T, Error> {
        T::decode(field.ok_or(Error::Malformed)?, self)
    }

    pub(super) fn list<'a, T: Decode>(&self, field: Option<List<'a, T::Table<'a>>>) -> Result<Vec<T>, Error> {
        let mut items = Vec::with_capacity(field.as_ref().map_or(0, Vector::len));
        for table in field.iter().flatten() {
            items.push(T::decode(table, self)?);
        }
        Ok(items)
    }

    pub(super) fn within_txn<T>(&self, decode: impl FnOnce() -> Result<T, Error>) -> Result<T, Error> {
        let depth = self.txn_depth.get();
        if depth == TXN_DEPTH_MAX {
            return Err(Error::TooManyOps);
        }
        self.txn_depth.set(depth + 1);
        let decoded = decode();
        self.txn_depth.set(depth);
        decoded
    }
}

impl<'a> Frame<'a> {
    #[inline]
    pub(super) fn verify<T: Follow<'a> + Verifiable + 'a>(&self) -> Result<T::Inner, Error> {
        let options = VerifierOptions {
            max_depth: TABLE_DEPTH_MAX,
            max_tables: self.body.len() / TABLE_BYTES_MIN,
            max_apparent_size: self.body.len().saturating_mul(VERIFIED_BYTES_PER_BYTE_MAX),
            ignore_missing_null_terminator: false,
        };
        flatbuffers::root_with_opts::<T>(&options, self.body).map_err(|error| match error {
            InvalidFlatbuffer::DepthLimitReached => Error::TooManyOps,
            _ => Error::Malformed,
        })
    }

    /// Verifies the body and translates it. The time and memory taken are linear in its length.
    #[inline]
    pub fn decode<T: Decode>(&self) -> Result<T, Error> {
        let table = self.verify::<T::Table<'_>>()?;
        let unclaimed_bytes = Cell::new(self.body.len());
        T::decode(table, &Source { backing: self.backing, unclaimed_bytes, txn_depth: Cell::new(0) })
    }
}

/// Translates both ways between an enum of the API and its twin in the schema.
macro_rules! twin_enums {
    ($($name:ident { $($ours:ident = $theirs:ident),* } else $unknown:ident;)*) => {$(
        impl From<crate::api::$name> for super::schema::$name {
            fn from(value: crate::api::$name) -> Self {
                match value {
                    $(crate::api::$name::$ours => Self::$theirs,)*
                }
            }
        }

        impl TryFrom<super::schema::$name> for crate::api::$name {
            type Error = crate::api::Error;

            fn try_from(value: super::schema::$name) -> Result<Self, Self::Error> {
                match value {
                    $(super::schema::$name::$theirs => Ok(Self::$ours),)*
                    _ => Err(crate::api::Error::$unknown),
                }
            }
        }
    )*};
}
pub(super) use twin_enums;

/// Declares how a type of the API is written as a table of the schema, and how it is read back.
macro_rules! translate {
    ($ours:ty as $table:ident($args:ident) {
        encode($value:pat, $builder:ident) $encode:block
        decode($read:ident, $source:pat) $decode:block
    }) => {
        impl super::Encode for $ours {
            type Table = super::schema::$table<'static>;

            #[inline]
            fn encode(&self, $builder: &mut super::codec::Builder) -> flatbuffers::WIPOffset<Self::Table> {
                use super::schema::$args as Args;
                let $value = self;
                let args = $encode;
                super::schema::$table::create($builder, &args)
            }
        }

        impl super::Decode for $ours {
            type Table<'a> = super::schema::$table<'a>;

            #[inline]
            fn decode($read: Self::Table<'_>, $source: &super::codec::Source<'_>) -> Result<Self, crate::api::Error> {
                Ok($decode)
            }
        }
    };
}
pub(super) use translate;
