//! Cuts long work into pieces.

use std::ops::Range;

/// `whole` in runs of `step`, of which the last may be shorter.
pub(crate) fn cut(whole: Range<usize>, step: usize) -> impl ExactSizeIterator<Item = Range<usize>> + Send + Clone {
    whole
        .clone()
        .step_by(step)
        .map(move |start| start..whole.end.min(start + step))
}

/// `whole`, cut wherever a multiple of `step` is.
pub(crate) fn cut_at_multiples(whole: Range<usize>, step: usize) -> impl ExactSizeIterator<Item = Range<usize>> {
    cut(whole.start / step * step..whole.end, step).map(move |run| run.start.max(whole.start)..run.end)
}
