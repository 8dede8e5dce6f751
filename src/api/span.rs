//! A set of keys, spelled as etcd spells it.

use std::ops::Bound;

use bytes::Bytes;

wire_types! {
    /// One key if `end` is empty, every key from `key` on if `end` is `\0`, and otherwise `key..end` in unsigned
    /// byte order.
    #[derive(Default, Hash)]
    pub struct Span {
        pub key: Bytes,
        pub end: Bytes,
    }
}

const OPEN_END: &[u8] = b"\0";

impl Span {
    pub fn key(key: impl Into<Bytes>) -> Self {
        Self { key: key.into(), end: Bytes::new() }
    }

    pub fn between(key: impl Into<Bytes>, end: impl Into<Bytes>) -> Self {
        Self { key: key.into(), end: end.into() }
    }

    pub fn from_key(key: impl Into<Bytes>) -> Self {
        Self::between(key, OPEN_END)
    }

    pub fn all() -> Self {
        Self::from_key(OPEN_END)
    }

    /// Every key that starts with `prefix`.
    pub fn prefix(prefix: impl Into<Bytes>) -> Self {
        let key = prefix.into();
        match key.iter().rposition(|&byte| byte != u8::MAX) {
            Some(last) => {
                let mut end = key[..=last].to_vec();
                end[last] += 1;
                Self::between(key, end)
            }
            None if key.is_empty() => Self::all(),
            None => Self::from_key(key),
        }
    }

    pub fn is_single_key(&self) -> bool {
        self.end.is_empty()
    }

    /// Where the span stops. It always starts at `key`, inclusive.
    pub fn end_bound(&self) -> Bound<&[u8]> {
        match &*self.end {
            [] => Bound::Included(&self.key),
            OPEN_END => Bound::Unbounded,
            end => Bound::Excluded(end),
        }
    }

    pub fn contains(&self, key: &[u8]) -> bool {
        std::ops::RangeBounds::<[u8]>::contains(&(Bound::Included(&*self.key), self.end_bound()), key)
    }

    /// True if the span ends at or below its start.
    pub fn is_empty(&self) -> bool {
        !self.contains(&self.key)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_prefix_ends_after_its_last_byte_that_can_grow() {
        assert_eq!(Span::prefix(&b"a\xff"[..]), Span::between(&b"a\xff"[..], "b"));
        assert_eq!(Span::prefix(&b"\xff"[..]), Span::from_key(&b"\xff"[..]));
        assert_eq!(Span::prefix(""), Span::all());
    }

    #[test]
    fn each_spelling_holds_its_keys() {
        assert!(Span::key("a").contains(b"a") && !Span::key("a").contains(b"a\0"));
        assert!(Span::from_key("b").contains(b"\xff") && !Span::from_key("b").contains(b"a"));
        assert!(Span::between("a", "c").contains(b"b") && !Span::between("a", "c").contains(b"c"));
        assert!(Span::between("b", "b").is_empty() && Span::between("b", "a").is_empty());
    }
}
