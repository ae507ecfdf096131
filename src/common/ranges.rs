//! Cuts long work into pieces.

use std::ops::Range;

/// `whole` in runs of `step`, of which the last may be shorter.
pub(crate) fn cut(whole: Range<usize>, step: usize) -> impl ExactSizeIterator<Item = Range<usize>> + Send + Clone {
    whole
        .clone()
        .step_by(step)
        .map(move |start| start..whole.end.min(start + step))
}
