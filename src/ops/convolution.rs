//! A causal depthwise 1-D convolution along the tokens, which the gated delta net and short convolution layers use.
//!
//! In the shapes, T is the number of tokens in the batch, C the number of channels, and K the size of the kernel.

use super::{Pool, RecurrentSequence, Rows};

/// Convolves each channel of `input` with its own kernel, and updates the state of each sequence.
///
/// `input` and the result are `[T, C]`, with the tokens of `sequences` one sequence after another. `kernel` is
/// `[K, C]`, and its first row weighs the oldest token of the window. A sequence's state is its last K − 1 inputs, as
/// `[K − 1, C]`.
pub(crate) fn causal_conv1d(pool: &Pool, input: &Rows, kernel: &Rows, sequences: Vec<RecurrentSequence>) -> Rows {
    let channels = input.width();

    // Line up each sequence's saved inputs and then its new ones, so that every window is K consecutive entries.
    let mut padded_rows: Vec<&[f32]> = Vec::new();
    let mut window_starts = Vec::new();
    let mut input_rows = input.rows();
    for RecurrentSequence { tokens, state } in &sequences {
        window_starts.extend(padded_rows.len()..padded_rows.len() + tokens);
        padded_rows.extend(state.chunks_exact(channels));
        padded_rows.extend(input_rows.by_ref().take(*tokens));
    }

    let mut output = Rows::scratch(input.count(), channels);
    output.update(pool, |token, sums| {
        sums.fill(0.0);
        for (weights, row) in kernel.rows().zip(&padded_rows[window_starts[token]..]) {
            for ((sum, weight), x) in sums.iter_mut().zip(weights).zip(*row) {
                *sum += weight * x;
            }
        }
    });

    // Shift the newest inputs into each state. A sequence with fewer than K − 1 new tokens keeps some of the old ones.
    let mut input_end = 0;
    for RecurrentSequence { tokens, state } in sequences {
        input_end += tokens * channels;
        let new_len = state.len().min(tokens * channels);
        let kept_len = state.len() - new_len;
        state.copy_within(new_len.., 0);
        state[kept_len..].copy_from_slice(&input[input_end - new_len..input_end]);
    }
    output
}
