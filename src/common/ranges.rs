//! Splits a range of indices, such as rows or token positions, into consecutive chunks that are processed one at a time
//! or by different threads.

use std::ops::Range;

/// Splits `range` into chunks of `chunk_len`, of which the last may be shorter. For example, `3..12` in chunks of 4
/// gives `3..7`, `7..11` and `11..12`.
pub(crate) fn split_range(
    range: Range<usize>,
    chunk_len: usize,
) -> impl ExactSizeIterator<Item = Range<usize>> + Send + Clone {
    let end = range.end;
    range
        .step_by(chunk_len)
        .map(move |start| start..end.min(start + chunk_len))
}

/// Splits `range` at every multiple of `chunk_len`, so both the first and the last chunk may be shorter. For example,
/// `3..10` at multiples of 4 gives `3..4`, `4..8` and `8..10`.
pub(crate) fn aligned_chunks(range: Range<usize>, chunk_len: usize) -> impl ExactSizeIterator<Item = Range<usize>> {
    let aligned_start = range.start / chunk_len * chunk_len;
    split_range(aligned_start..range.end, chunk_len).map(move |chunk| chunk.start.max(range.start)..chunk.end)
}
