//! Asks the processor for memory ahead of its use. A batch that does so for all its items waits for memory once, and not
//! once for each. It is only a hint, so any address will do.

const CACHE_LINE_BYTES: usize = 64;

#[inline]
pub fn prefetch<T: ?Sized>(item: &T) {
    prefetch_bytes(std::ptr::from_ref(item).cast::<u8>(), size_of_val(item));
}

#[inline]
pub fn prefetch_bytes<T>(start: *const T, bytes: usize) {
    let line_at = |offset| branches::prefetch_read_data::<T, 0>(start.wrapping_byte_add(offset));
    (0..bytes.div_ceil(CACHE_LINE_BYTES)).for_each(|line| line_at(line * CACHE_LINE_BYTES));
    line_at(bytes.saturating_sub(1));
}
