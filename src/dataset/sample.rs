//! Takes an even sample of a stream whose length is not known, in one pass and in bounded memory.
//!
//! This is stratified sampling. The stream is divided into runs of equal length, and one item is drawn at random from each.
//! Whenever too many have been drawn, neighbouring runs are joined. Taking every n-th item would be as even, but would see
//! only one kind of item in a file that alternates between two. The draws have a fixed seed, so a file always gives the
//! same sample.

/// Runs are joined once the kept items take this many bytes, whatever their number.
const MAX_KEPT_BYTES: usize = 128 << 20;

/// A sample that is being drawn.
pub(super) struct EvenSample<T> {
    /// The number of items that the caller wants in the end.
    wanted: usize,
    /// One item from each run so far, with its size in bytes. The last run may not be complete.
    kept: Vec<(T, usize)>,
    kept_bytes: usize,
    /// The number of consecutive items in a run. It is a power of two.
    run_len: usize,
    /// The number of items that have been offered.
    seen: usize,
    random: fastrand::Rng,
}

impl<T> EvenSample<T> {
    pub fn new(wanted: usize) -> Self {
        Self {
            wanted,
            kept: Vec::new(),
            kept_bytes: 0,
            run_len: 1,
            seen: 0,
            random: fastrand::Rng::with_seed(0),
        }
    }

    /// Offers the stream's next item, which takes about `bytes` of memory.
    pub fn offer(&mut self, item: T, bytes: usize) {
        let is_between_pairs_of_runs = self.seen > 0 && self.seen.is_multiple_of(2 * self.run_len);
        let is_full = self.kept.len() / 2 >= self.wanted || self.kept_bytes > MAX_KEPT_BYTES;
        if is_between_pairs_of_runs && is_full {
            self.join_runs();
        }
        // The n-th item of a run takes the place of the one before with probability 1/n, which gives all the same chance.
        let index_in_run = self.seen % self.run_len;
        self.seen += 1;
        if index_in_run > 0 {
            if self.random.usize(0..=index_in_run) > 0 {
                return;
            }
            let (_, replaced_bytes) = self.kept.pop().expect("the run's first item was kept");
            self.kept_bytes -= replaced_bytes;
        }
        self.kept.push((item, bytes));
        self.kept_bytes += bytes;
    }

    /// Doubles the length of a run, and keeps either of the two items from each new one.
    fn join_runs(&mut self) {
        let mut items = std::mem::take(&mut self.kept).into_iter();
        while let (Some(first), Some(second)) = (items.next(), items.next()) {
            self.kept.push(if self.random.bool() { first } else { second });
        }
        self.kept_bytes = self.kept.iter().map(|(_, bytes)| bytes).sum();
        self.run_len *= 2;
    }

    /// Returns the sample in the stream's order, and the number of items that it was drawn from.
    pub fn finish(self) -> (Vec<T>, usize) {
        let items = self.kept.into_iter().map(|(item, _)| item).collect();
        (evenly(items, self.wanted), self.seen)
    }
}

/// Divides `items` into `count` runs, and draws one item from each. If there are no more than `count`, it returns them all.
pub(super) fn evenly<T>(items: Vec<T>, count: usize) -> Vec<T> {
    let len = items.len();
    if len <= count {
        return items;
    }
    let mut random = fastrand::Rng::with_seed(0);
    let mut is_drawn = vec![false; len];
    for run in 0..count {
        is_drawn[random.usize(run * len / count..(run + 1) * len / count)] = true;
    }
    let drawn = items.into_iter().zip(is_drawn).filter(|(_, is_drawn)| *is_drawn);
    drawn.map(|(item, _)| item).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sample_covers_every_part_of_a_stream_and_both_of_two_alternating_kinds() {
        for len in [0, 7, 100, 101, 250, 4097, 100_000] {
            let mut sample = EvenSample::new(100);
            for index in 0..len {
                sample.offer(index, 1);
                assert!(sample.kept.len() <= 200);
            }
            let (drawn, seen) = sample.finish();
            assert_eq!((drawn.len(), seen), (len.min(100), len));
            assert!(drawn.is_sorted_by(|a, b| a < b));
            if len >= 100 {
                for tenth in 0..10 {
                    let count = drawn.iter().filter(|&&index| index * 10 / len == tenth).count();
                    assert!((8..=12).contains(&count), "{count} in tenth {tenth} of {len}");
                }
                assert!((30..=70).contains(&drawn.iter().filter(|&&index| index % 2 == 0).count()));
            }
        }
    }

    #[test]
    fn large_items_make_the_sample_smaller_instead_of_filling_memory() {
        let mut sample = EvenSample::new(1000);
        for index in 0..10_000 {
            sample.offer(index, MAX_KEPT_BYTES / 10);
            assert!(sample.kept.len() <= 12);
        }
        assert!(sample.finish().0.last().is_some_and(|&index| index > 8000));
    }
}
