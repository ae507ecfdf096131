//! Tests of the formats' encoders and packers, and of the grids (candidate scales and minimums) that calibration tries.

use super::*;
use crate::rounding::iq4;
use crate::{Codes, Rounding, TRIALS, Trials};

/// Returns rows of 256 that mix ordinary values with zeros, subnormals, rounding ties and the largest values that are
/// allowed.
fn awkward_values(random: &mut Rng, rows: usize) -> Vec<f32> {
    let mut values = Vec::new();
    while values.len() < 256 * rows {
        let kind = random.u8(..9);
        let scale = 10f32.powi(random.i32(-44..=3));
        values.extend((0..16 << random.u8(..5)).map(|_| match kind {
            0 => [0.0, -0.0][random.usize(..2)],
            1 => f32::from_bits(random.u32(..1 << 23)) * [1.0, -1.0][random.usize(..2)],
            2 => random.i32(-16..=16) as f32 / 2.0,
            3 => random.i32(-254..=254) as f32 / 2.0,
            4 => (random.f32() - 0.5) * 131_000.0,
            5 => -scale,
            6 => (random.f32() - 0.5) * scale,
            _ => random.f32() + random.f32() - 1.0,
        }));
    }
    values.truncate(256 * rows);
    values
}

/// Returns the codecs that have an encoder.
fn writable() -> impl Iterator<Item = &'static Codec> {
    codecs().filter(|codec| codec.encoder.is_some())
}

/// Returns as many of `values` as `codec` can encode quickly. Searching a codebook is slow, and each block is searched
/// by itself, so those formats get only one block.
fn affordable<'a>(codec: &Codec, values: &'a [f32]) -> &'a [f32] {
    let has_codebook = ["IQ2", "IQ3"].iter().any(|start| codec.name.starts_with(start));
    if has_codebook { &values[..256] } else { values }
}

/// Returns the codecs that calibration can use.
fn calibrated() -> impl Iterator<Item = &'static Codec> {
    codecs().filter(|codec| codec.encoder.as_ref().is_some_and(|encoder| encoder.grid.is_some()))
}

#[test]
fn ternary_weights_pass_through_the_ternary_types_exactly() {
    let values: Vec<_> = (0..512).map(|i| (i * i % 7 % 3 - 1) as f32 * 0.375).collect();
    for codec in ["TQ1_0", "TQ2_0"].map(named) {
        assert_eq!(decoded(codec, &encoded(codec, &values, None)), values);
    }
}

#[test]
fn a_non_finite_scale_is_found_in_formats_with_no_plain_f16_scale() {
    for (name, broken) in [("MXFP4", &[(0, 255)][..]), ("IQ1_M", &[(53, 0xc0), (55, 0x70)])] {
        let layout = named(name).layout;
        let mut bytes = vec![0; 2 * layout.block_bytes];
        assert_eq!(layout.first_non_finite_scale(&bytes), None);
        for &(at, byte) in broken {
            bytes[layout.block_bytes + at] = byte;
        }
        assert_eq!(layout.first_non_finite_scale(&bytes), Some(layout.block_len));
    }
}

#[test]
fn finite_input_gives_finite_blocks() {
    // Zeros in an importance matrix are a known cause of NaN.
    let importance: Vec<_> = (0..256).map(|column| (column / 32 % 3) as f32).collect();
    for_seeds(32, |random| {
        let all = awkward_values(random, 8);
        for codec in writable() {
            let values = affordable(codec, &all);
            let halved: Vec<_> = values.iter().map(|x| x / 2.0).collect();
            for bytes in [encoded(codec, values, None), encoded(codec, &halved, Some(&importance))] {
                assert_eq!(codec.layout.first_non_finite_scale(&bytes), None, "{}", codec.name);
                assert!(decoded(codec, &bytes).iter().all(|x| x.is_finite()), "{}", codec.name);
            }
        }
    });
}

#[test]
fn packing_undoes_unpacking() {
    for_seeds(32, |random| {
        for codec in calibrated() {
            let block: Vec<_> = (0..codec.layout.block_bytes).map(|_| random.u8(..)).collect();
            let mut packed = vec![0; block.len()];
            codec.pack(&codec.unpack(&block), &mut packed);
            assert_eq!(packed, block, "{}", codec.name);
        }
    });
}

#[test]
fn encoders_give_the_scalar_bytes() {
    for_seeds(12, |random| {
        let rows = random.usize(1..20);
        let values = awkward_values(random, rows);
        let importance: Vec<_> = awkward_values(random, 1).iter().map(|x| x.abs().min(100.0)).collect();
        for (codec, importance) in writable().flat_map(|codec| [(codec, None), (codec, Some(&importance[..]))]) {
            let values = affordable(codec, &values);
            let expected = encoded(codec, values, importance);
            for isa in Isa::available() {
                let label = format!("{} on {}, importance {}", codec.name, isa.name(), importance.is_some());
                let mut bytes = vec![0xaa; expected.len()];
                codec.encode(isa, values, importance, &mut bytes);
                assert_eq!(bytes.iter().zip(&expected).position(|(a, b)| a != b), None, "{label}");
                let mut back = vec![0.0; values.len()];
                codec.decode(isa, &bytes, &mut back);
                let bits = |values: &[f32]| values.iter().map(|x| x.to_bits()).collect::<Vec<u32>>();
                assert!(bits(&back) == bits(&decoded(codec, &bytes)), "{label}");
            }
        }
    });
}

#[test]
fn only_the_encoders_that_say_so_use_importance() {
    let mut random = Rng::with_seed(0);
    let values = noise(&mut random, 1024);
    let importance: Vec<_> = noise(&mut random, 256).iter().map(|x| x * x).collect();
    for codec in writable() {
        let differs = encoded(codec, &values, None) != encoded(codec, &values, Some(&importance));
        assert_eq!(
            differs,
            codec.encoder.as_ref().unwrap().uses_importance,
            "{}",
            codec.name
        );
    }
}

/// Checks the levels and the loss of one trial against error feedback in scalar code. `levels` are all those that the
/// format has.
fn check_trial(rounding: &Rounding, trials: &Trials, trial: usize, levels: &[f32]) {
    let len = rounding.weights.len();
    let value = |level: f32| trials.scales[trial] * level + trials.minimums[trial];
    let error = |k: usize| rounding.weights[k] - value(trials.levels[k][trial]);
    let mut loss = 0.0;
    for k in 0..len {
        let target = rounding.targets[k] + (0..k).map(|j| rounding.feedback[k * len + j] * error(j)).sum::<f32>();
        let distance = (target - value(trials.levels[k][trial])).abs();
        assert!(levels.contains(&trials.levels[k][trial]));
        assert!(
            levels
                .iter()
                .all(|&other| distance <= (target - value(other)).abs() + 1e-5)
        );
        loss += rounding.costs[k] * distance * distance;
    }
    assert!((trials.losses[trial] - loss).abs() <= 1e-3 * loss);
}

#[test]
fn trials_round_as_a_scalar_loop_does_on_grids_that_the_format_stores() {
    let ranges = [
        ("Q2_K", 0..=3),
        ("Q3_K", -4..=3),
        ("Q4_0", -8..=7),
        ("Q5_0", -16..=15),
        ("Q6_K", -32..=31),
        ("Q8_0", -127..=127),
        ("Q4_1", 0..=15),
        ("Q4_K", 0..=15),
        ("Q5_1", 0..=31),
        ("Q5_K", 0..=31),
    ];
    let mut cases: Vec<(&str, Vec<f32>)> = Vec::new();
    for (name, range) in ranges {
        cases.push((name, range.map(|level| level as f32).collect()));
    }
    cases.extend(["IQ4_NL", "IQ4_XS"].map(|name| (name, iq4::LEVELS.map(f32::from).into())));
    assert_eq!(cases.len(), calibrated().count());
    for_seeds(3, |random| {
        for (name, levels) in &cases {
            let codec = named(name);
            let grid = codec.encoder.as_ref().unwrap().grid.unwrap();
            let len = codec.layout.group_len;
            let weights = noise(random, codec.layout.block_len);
            let mut bytes = encoded(codec, &weights, None);
            let targets: Vec<_> = weights[..len].iter().map(|x| x + (random.f32() - 0.5) / 16.0).collect();
            let costs: Vec<_> = (0..len).map(|_| random.f32()).collect();
            let below_diagonal = |at: usize| {
                if at % len < at / len {
                    (random.f32() - 0.5) / 4.0
                } else {
                    0.0
                }
            };
            let feedback: Vec<_> = (0..len * len).map(below_diagonal).collect();
            let rounding = Rounding {
                weights: &weights[..len],
                targets: &targets,
                feedback: &feedback,
                costs: &costs,
            };
            for isa in Isa::available() {
                let mut block: Codes = codec.unpack(&bytes);
                let mut trials = Trials::default();
                grid.try_all(isa, &block, &rounding, &mut trials);
                for trial in 0..TRIALS {
                    check_trial(&rounding, &trials, trial, levels);
                }

                // The format must be able to store any of the grids exactly.
                let trial = random.usize(..TRIALS);
                grid.adopt(&mut block, 0, trials.scales[trial], trials.minimums[trial]);
                for k in 0..len {
                    block.levels[k] = trials.levels[k][trial] as i8;
                }
                codec.pack(&block, &mut bytes);
                let expected =
                    (0..len).map(|k| trials.scales[trial] * trials.levels[k][trial] + trials.minimums[trial]);
                assert_eq!(decoded(codec, &bytes)[..len], expected.collect::<Vec<f32>>(), "{name}");
            }
        }
    });
}

#[test]
fn a_grid_is_found_whatever_levels_it_uses_and_never_in_noise() {
    let grid = named("Q4_0").encoder.as_ref().unwrap().grid.unwrap();
    for_seeds(300, |random| {
        let scale = half::f16::from_f32((random.f32() - 0.5) / 16.0).to_f32();
        let [low, high] = [random.i8(-8..0), random.i8(1..=7)];
        let exact: Vec<_> = (0..32).map(|_| scale * f32::from(random.i8(low..=high))).collect();
        let roundings: [fn(f32) -> f32; 3] = [
            |x| x,
            |x| half::f16::from_f32(x).to_f32(),
            |x| half::bf16::from_f32(x).to_f32(),
        ];
        for stored in roundings {
            let values: Vec<_> = exact.iter().copied().map(stored).collect();
            let mut dequantized = [0.0; 32];
            grid.find_exact(&values).unwrap().dequantize(32, &mut dequantized);
            assert_eq!(dequantized.map(stored)[..], values);
        }
        assert!(grid.find_exact(&noise(random, 32)).is_none());
    });
}
