//! Checks calibration's rounding to a codebook against a scalar search over every entry.

use super::*;
use crate::{CodebookFormat, CodebookGrid, Rounding, Trials};

/// Returns each codec that has a codebook, with its format.
fn with_codebooks() -> Vec<(&'static Codec, CodebookFormat)> {
    let all: Vec<_> = codecs()
        .filter_map(|codec| Some((codec, codec.encoder.as_ref()?.codebook?)))
        .collect();
    assert_eq!(all.len(), 5);
    all
}

/// The least `Σ cost·(|x| − scale·entry)²` that any entry of the codebook gives.
fn least_error(format: CodebookFormat, scale: f32, magnitudes: &[f32], costs: &[f32]) -> f32 {
    let error = |index: u16| -> f32 {
        let level = |i: usize| f32::from(format.codebook.level(index, i, false));
        (0..magnitudes.len())
            .map(|i| costs[i] * (magnitudes[i] - scale * level(i)).powi(2))
            .sum()
    };
    (0..format.codebook.entries.len() as u16)
        .map(error)
        .fold(f32::MAX, f32::min)
}

#[test]
fn every_instruction_set_finds_the_nearest_codebook_entries_and_the_block_stores_them() {
    for_seeds(2, |random| {
        for (codec, format) in with_codebooks() {
            let grid = CodebookGrid::new(format);
            let (len, entry_len) = (format.group_len, format.codebook.entry_len);
            let weights = noise(random, 256);
            let costs: Vec<f32> = (0..len).map(|_| 0.1 + random.f32()).collect();
            let rounding = Rounding {
                weights: &weights[..len],
                targets: &weights[..len],
                feedback: &vec![0.0; len * len],
                costs: &costs,
            };
            for isa in Isa::available() {
                let mut bytes = encoded(codec, &weights, None);
                let mut expected = decoded(codec, &bytes);
                let mut block = codec.unpack(&bytes);
                let mut trials = Trials::default();
                grid.try_all(isa, &block, block.d.to_f32() * block.scales[0], &rounding, &mut trials);

                let trial = random.usize(..trials.losses.iter().filter(|loss| loss.is_finite()).count());
                let scale = trials.scales[trial];
                // Each weight is taken with the sign that it was given, which the parity of its octet may have forced.
                let magnitudes: Vec<f32> = (0..len)
                    .map(|k| weights[k] * trials.levels[k][trial].signum())
                    .collect();
                let wrong_signs = magnitudes.iter().filter(|&&x| x < 0.0).count();
                assert!(wrong_signs <= if format.has_all_signs { 0 } else { len / 8 });
                let entries = magnitudes.chunks(entry_len).zip(costs.chunks(entry_len));
                let least: f32 = entries.map(|(x, costs)| least_error(format, scale, x, costs)).sum();
                // The search compares errors to only 13 bits.
                assert!((trials.losses[trial] / least - 1.0).abs() < 0.01, "{}", codec.name);

                grid.adopt(&mut block, 0, scale);
                for (k, expected) in expected[..len].iter_mut().enumerate() {
                    block.levels[k] = trials.levels[k][trial] as i8;
                    *expected = scale * trials.levels[k][trial];
                }
                grid.pack(&block, &mut bytes);
                assert_eq!(decoded(codec, &bytes), expected, "{}", codec.name);
            }
        }
    });
}

#[test]
fn a_codebook_block_of_zeros_stays_zero() {
    for (codec, format) in with_codebooks() {
        let (grid, len) = (CodebookGrid::new(format), format.group_len);
        let zeros = vec![0.0; len * len];
        let rounding = Rounding {
            weights: &zeros[..len],
            targets: &zeros[..len],
            feedback: &zeros,
            costs: &vec![1.0; len],
        };
        let mut bytes = encoded(codec, &[0.0; 256], None);
        let mut block = codec.unpack(&bytes);
        let mut trials = Trials::default();
        grid.try_all(Isa::best(), &block, 0.0, &rounding, &mut trials);
        assert_eq!(trials.losses[0], 0.0);
        grid.adopt(&mut block, 0, trials.scales[0]);
        grid.pack(&block, &mut bytes);
        assert_eq!(decoded(codec, &bytes), [0.0; 256]);
    }
}
