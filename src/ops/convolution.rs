//! A causal convolution along the tokens, channel by channel.

use super::{Pool, Rows};

/// Consecutive tokens of one sequence, and what an operation remembers of those before them.
pub(crate) struct Continuation<'a> {
    pub tokens: usize,
    pub memory: &'a mut [f32],
}

/// `taps` has a row of weights for each token of the window, the oldest first. A sequence's memory is its last inputs,
/// one fewer than the taps. `input` has the sequences' tokens one after another; so has the result.
pub(crate) fn convolve(pool: &Pool, input: &Rows, taps: &Rows, sequences: Vec<Continuation>) -> Rows {
    let width = input.width();
    let mut inputs = input.rows();
    let mut line: Vec<&[f32]> = Vec::new();
    let mut window_starts = Vec::new();
    for Continuation { tokens, memory } in &sequences {
        window_starts.extend(line.len()..line.len() + tokens);
        line.extend(memory.chunks_exact(width).chain(inputs.by_ref().take(*tokens)));
    }

    let mut result = Rows::scratch(input.count(), width);
    result.update(pool, |token, sums| {
        sums.fill(0.0);
        for (weights, row) in taps.rows().zip(&line[window_starts[token]..]) {
            for ((sum, weight), x) in sums.iter_mut().zip(weights).zip(*row) {
                *sum += weight * x;
            }
        }
    });

    let mut end = 0;
    for Continuation { tokens, memory } in sequences {
        end += tokens * width;
        let renewed = memory.len().min(tokens * width);
        let kept = memory.len() - renewed;
        memory.copy_within(renewed.., 0);
        memory[kept..].copy_from_slice(&input[end - renewed..end]);
    }
    result
}
