//! Every kernel, on every instruction set that this CPU runs, against scalar code.

use half::f16;
use proptest::prelude::*;

use super::*;
use crate::quant::tests::{awkward_values, decoded, encoded, seeded};
use crate::quant::{self, TensorType as T};

fn noise(random: &mut fastrand::Rng, len: usize) -> Vec<f32> {
    (0..len).map(|_| random.f32() * 2.0 - 1.0).collect()
}

/// Checks `out[token][row] = weights[row] · x[token]` in f64, to within rounding of the terms' magnitudes.
fn assert_product(label: &str, out: &[f32], weights: &[f32], x: &[f32], columns: usize) {
    let pairs = x.chunks(columns).flat_map(|x| weights.chunks(columns).map(move |w| (w, x)));
    assert_eq!(pairs.clone().count(), out.len());
    for (&found, (w, x)) in out.iter().zip(pairs) {
        let largest = w.iter().fold(0.0f32, |largest, w| largest.max(w.abs()));
        let magnitude: f64 = x.iter().map(|x| f64::from(x.abs() * largest)).sum();
        let expected: f64 = w.iter().zip(x).map(|(&w, &x)| f64::from(w) * f64::from(x)).sum();
        assert!((f64::from(found) - expected).abs() <= 2e-6 * magnitude, "{label}: {found} for {expected}");
    }
}

/// Activations as Q8_0 or Q8_K hold them.
fn rounded_to_8_bits(x: &[f32], block_len: usize) -> Vec<f32> {
    let round = |block: &[f32]| {
        let largest = block.iter().fold(1e-30f32, |largest, x| largest.max(x.abs()));
        Vec::from_iter(block.iter().map(|x| (x * (127.0 / largest)).round_ties_even() * largest / 127.0))
    };
    x.chunks(block_len).flat_map(round).collect()
}

/// `plain` holds the weights in the plain form of `ty`.
fn check_quantized_product(ty: T, plain: &[u8], x: &[f32], columns: usize) {
    let (values, tokens, weights) = (decoded(ty.plain(), plain), x.len() / columns, &mut plain.to_vec());
    quant::interleave(ty, columns, plain, weights);
    for isa in Isa::available() {
        let mut groups = vec![bytemuck::Zeroable::zeroed(); x.len() / 32];
        isa.quantize_activations(ActivationFormat::for_weights(ty).unwrap(), View::new(x, columns), &mut groups);
        let mut out = vec![f32::NAN; tokens * values.len() / columns];
        isa.multiply_quantized(ty, weights, &groups, ViewMut::new(&mut out, values.len() / columns));
        assert_product(
            &format!("{ty} on {}", isa.name()),
            &out,
            &values,
            &rounded_to_8_bits(x, ty.block_len()),
            columns,
        );
    }
}

fn runnable_block_types() -> impl Iterator<Item = T> {
    T::KNOWN.iter().copied().filter(|&ty| ty.is_quantized() && quant::is_readable(ty.plain()))
}

/// Blocks of arbitrary bytes, but with finite scales.
fn blocks(ty: T, count: usize, mut byte: impl FnMut() -> u8) -> Vec<u8> {
    let mut bytes = Vec::from_iter((0..count * ty.block_bytes()).map(|_| byte()));
    for block in bytes.chunks_mut(ty.block_bytes()) {
        quant::scale_offsets(ty.plain()).iter().for_each(|at| block[at + 1] &= 0xbf);
    }
    bytes
}

#[test]
fn the_best_instruction_set_is_the_one_chosen() {
    #[cfg(target_arch = "x86_64")]
    let expected = match (is_x86_feature_detected!("avx512bw"), is_x86_feature_detected!("avx2")) {
        (true, _) if is_x86_feature_detected!("avx512vnni") => "vnni",
        (true, _) => "avx512",
        (_, true) => "avx2",
        _ => "portable",
    };
    // `make test-arm` says what each emulated CPU must get.
    #[cfg(not(target_arch = "x86_64"))]
    let expected =
        &std::env::var("GGMILL_EXPECTED_ISA").unwrap_or_else(|_| Isa::available().last().unwrap().name().into());
    assert_eq!(Isa::best().name(), expected);
}

#[test]
fn the_largest_codes_times_the_largest_activations_do_not_overflow() {
    for ty in runnable_block_types() {
        for (byte, sign, tokens) in
            [(0xff, 1.0, 1), (0xff, -1.0, 3), (0x80, 1.0, 2), (0x80, -1.0, 1), (0x7f, 1.0, 2), (0x10, -1.0, 1)]
        {
            let weights = blocks(ty, 40 * 256 / ty.block_len(), || byte);
            // One format's extreme is another's zero, which has no magnitude to hold rounding errors against.
            if decoded(ty.plain(), &weights).iter().any(|&weight| weight != 0.0) {
                check_quantized_product(ty, &weights, &vec![sign * 1e6; tokens * 256], 256);
            }
        }
    }
}

proptest! {
    #![proptest_config(seeded(12))]

    #[test]
    fn encoders_give_the_scalar_bytes(seed: u64, rows in 1usize..20) {
        let values = awkward_values(seed, rows);
        let importance = Vec::from_iter(awkward_values(!seed, 1).iter().map(|x| x.abs().min(100.0)));
        for (&ty, importance) in quant::WRITABLE.iter().flat_map(|ty| [(ty, None), (ty, Some(&importance[..]))]) {
            let expected = encoded(ty, &values, importance);
            for isa in Isa::available() {
                let (mut bytes, mut back) = (vec![0xaa; expected.len()], vec![0.0; values.len()]);
                isa.encode(ty, &values, importance, &mut bytes);
                let first_difference = bytes.iter().zip(&expected).position(|(a, b)| a != b);
                prop_assert_eq!(first_difference, None, "{} on {}, importance {}", ty, isa.name(), importance.is_some());
                isa.decode(ty, &bytes, &mut back);
                prop_assert!(back.iter().map(|x| x.to_bits()).eq(decoded(ty, &bytes).iter().map(|x| x.to_bits())));
            }
        }
    }

    #[test]
    fn quantized_products_match(seed: u64, rows in 1usize..70, blocks_in_row in 1usize..4, tokens in prop_oneof![Just(1usize), 2usize..8]) {
        let mut random = fastrand::Rng::with_seed(seed);
        for ty in runnable_block_types() {
            let (weights, columns) = (blocks(ty, rows.next_multiple_of(ty.interleaved_rows()) * blocks_in_row, || random.u8(..)), blocks_in_row * ty.block_len());
            let mut x = noise(&mut random, tokens * columns);
            x[..32].fill(if seed % 2 == 0 { 0.0 } else { 1e4 });
            check_quantized_product(ty, &weights, &x, columns);
        }
    }

    #[test]
    fn float_products_match(seed: u64, rows in 1usize..140, columns in 1usize..210, tokens in 1usize..14) {
        let mut random = fastrand::Rng::with_seed(seed);
        let x = noise(&mut random, tokens * columns);
        for (ty, isa) in [T::F32, T::F16, T::BF16].into_iter().flat_map(|ty| Isa::available().into_iter().map(move |isa| (ty, isa))) {
            let (weights, mut out) = (encoded(ty, &noise(&mut random, rows * columns), None), vec![f32::NAN; tokens * rows]);
            isa.multiply_floats(ty, &weights, View::new(&x, columns), ViewMut::new(&mut out, rows));
            assert_product(&format!("{ty} on {}", isa.name()), &out, &decoded(ty, &weights), &x, columns);
        }
    }

    #[test]
    fn products_with_f16_columns_match(seed: u64, rows in 1usize..14, depth in 1usize..40) {
        let mut random = fastrand::Rng::with_seed(seed);
        let (a, b) = (noise(&mut random, rows * depth), Vec::from_iter(noise(&mut random, depth * STRIP).into_iter().map(f16::from_f32)));
        let transposed = Vec::from_iter((0..STRIP * depth).map(|i| b[i % depth * STRIP + i / depth].to_f32()));
        for isa in Isa::available() {
            let mut c = vec![0.0; rows * STRIP];
            isa.multiply_add(View::new(&a, depth), View::new(&b, STRIP), ViewMut::new(&mut c, STRIP));
            assert_product(isa.name(), &c, &transposed, &a, depth);
        }
    }

    #[test]
    fn row_operations_match(seed: u64, len in 1usize..80, range in prop_oneof![Just(3.0f32), Just(200.0)]) {
        let mut random = fastrand::Rng::with_seed(seed);
        let (x, y) = (Vec::from_iter(noise(&mut random, len).iter().map(|x| x * range)), noise(&mut random, len));
        let max = x.iter().copied().fold(f32::MIN, f32::max);
        let rms = (x.iter().map(|x| x * x).sum::<f32>() / len as f32 + 0.5).sqrt();
        let close = |found: &[f32], expected: &dyn Fn(f32, f32) -> f32| {
            found.iter().zip(x.iter().zip(&y)).all(|(found, (&x, &y))| (found - expected(x, y)).abs() <= 2e-5 * expected(x, y).abs() + 1e-6)
        };
        for isa in Isa::available() {
            let (mut normed, mut silu, mut gelu, mut powers) = (x.clone(), x.clone(), x.clone(), x.clone());
            isa.rms_norm(&mut normed, &y, 0.5);
            isa.gate([1.0, 0.0], &mut silu, &y);
            isa.gate([1.6, 0.08], &mut gelu, &y);
            let total = isa.exponentiate(&mut powers, max);
            prop_assert_eq!(isa.max(&x, f32::MIN), max);
            prop_assert!(close(&normed, &|x, y| x / rms * y));
            prop_assert!(close(&silu, &|x, y| x / (1.0 + (-x).exp()) * y));
            prop_assert!(close(&gelu, &|x, y| 0.5 * x * (1.0 + (0.8 * x + 0.04 * x * x * x).tanh()) * y));
            prop_assert!(close(&powers, &|x, _| (x - max).exp()) && (total / powers.iter().sum::<f32>() - 1.0).abs() < 1e-5);
        }
    }

    #[test]
    fn trials_round_as_a_scalar_loop_does(seed: u64, even: bool) {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut draw = || std::array::from_fn::<f32, 32, _>(|_| random.f32() * 2.0 - 1.0);
        let (weights, targets, costs, origins) = (draw(), draw(), draw().map(f32::abs), draw());
        let (levels, steps) = if even { (Levels::Even(-8.0, 7.0), draw().map(|x| x / 4.0)) } else { (Levels::Iq4, draw().map(|x| x / 64.0)) };
        let grid = Vec::from_iter(if even { std::array::from_fn(|i| i as i8 - 8) } else { quant::IQ4_LEVELS }.map(f32::from));
        let feedback: [[f32; 32]; 32] = std::array::from_fn(|k| { let row = draw(); std::array::from_fn(|j| if j < k { row[j] / 8.0 } else { 0.0 }) });
        for isa in Isa::available() {
            let mut trials = Trials { steps, origins, ..Trials::default() };
            isa.try_grids(&Rounding { levels, weights: &weights, targets: &targets, feedback: &feedback, costs: &costs }, &mut trials);
            for trial in 0..TRIALS {
                let (value, mut loss) = (|level: f32| steps[trial] * level + origins[trial], 0.0);
                for k in 0..32 {
                    let target = targets[k] + (0..k).map(|j| feedback[k][j] * (weights[j] - value(trials.levels[j][trial]))).sum::<f32>();
                    let miss = (target - value(trials.levels[k][trial])).abs();
                    prop_assert!(grid.contains(&trials.levels[k][trial]) && grid.iter().all(|&other| miss <= (target - value(other)).abs() + 1e-5));
                    loss += costs[k] * miss * miss;
                }
                prop_assert!((trials.losses[trial] - loss).abs() <= 1e-3 * loss);
            }
        }
    }
}
