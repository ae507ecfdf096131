use std::sync::atomic::{AtomicUsize, Ordering};

use half::f16;

use super::*;

fn noise(seed: u64, count: usize, width: usize) -> Rows {
    let mut random = fastrand::Rng::with_seed(seed);
    Rows::from_values(
        (0..count * width)
            .map(|_| f16::from_f32(random.f32() * 4.0 - 2.0).to_f32())
            .collect(),
        width,
    )
}

#[test]
fn a_pool_does_each_item_once_even_with_more_threads_than_cores() {
    let pool = Pool::start(8, &[]);
    for count in (0..40).cycle().take(2000) {
        let calls = AtomicUsize::new(0);
        let squares = pool.map(0..count, |item| (calls.fetch_add(1, Ordering::Relaxed), item * item).1);
        assert_eq!(
            (calls.into_inner(), squares),
            (count, Vec::from_iter((0..count).map(|item| item * item)))
        );
    }
}

#[test]
fn a_panic_in_a_task_reaches_the_caller_and_the_pool_lives_on() {
    let pool = Pool::start(3, &[]);
    assert!(
        std::panic::catch_unwind(std::panic::AssertUnwindSafe(
            || pool.for_each(0..9, |item| assert_ne!(item, 7))
        ))
        .is_err()
    );
    assert_eq!(pool.map(0..3, |item| item), [0, 1, 2]);
}

#[test]
fn attention_follows_its_definition_in_batches_and_token_by_token() {
    const LEN: usize = 1100;
    let pool = Pool::start(3, &[]);
    let some_sinks = [5.0, -1.0, 9.0, 0.0, 3.0, 7.0];
    use crate::arch::CacheType::{F16, Q8_0};
    for (head_dim, group, window, sinks, types) in [
        (8, 3, None, Some(&some_sinks[..]), [F16; 2]),
        (80, 1, Some(70), None, [F16; 2]),
        (64, 2, Some(600), None, [F16; 2]),
        (80, 2, None, None, [Q8_0; 2]),
        (64, 1, Some(70), None, [F16, Q8_0]),
    ] {
        // What Q8_0 has rounded once, it holds exactly.
        let [keys, values] = [0, 1].map(|part| {
            let mut rows = noise(1 + part as u64, LEN, 2 * head_dim);
            let heads = rows.chunks_exact_mut(head_dim).filter(|_| types[part] == Q8_0);
            for block in heads.flat_map(|head| head.chunks_mut(32)) {
                let peak = block.iter().fold(0.0f32, |most, x| most.max(x.abs()));
                let step = f16::from_f32(peak / 127.0).to_f32();
                block.iter_mut().for_each(|x| *x = (*x / step).round() * step);
            }
            rows
        });
        let queries = noise(3, LEN, 2 * group * head_dim);
        let mut cache = LayerCache::new(CacheShape {
            types,
            heads: 2,
            head_dim,
            slots: window.map_or(LEN, |window| window + 320),
        })
        .unwrap();
        for positions in [
            0..1,
            1..200,
            200..456,
            456..700,
            700..701,
            701..900,
            900..1099,
            1099..1100,
        ] {
            cache.store(&pool, positions.start, positions.clone(), &keys, &values);
            let found = attend(
                &pool,
                &queries.select(positions.clone()),
                &[Queries {
                    cache: &cache,
                    positions: positions.clone(),
                }],
                Scoring {
                    scale: 0.3,
                    window,
                    sinks,
                },
            );
            for (position, head) in positions
                .clone()
                .step_by(37)
                .flat_map(|position| (0..2 * group).map(move |head| (position, head)))
            {
                let own = head * head_dim..(head + 1) * head_dim;
                let shared = head / group * head_dim;
                let seen = (0..=position).filter(|&past| window.is_none_or(|window| position - past < window));
                let score = |past| {
                    queries.row(position)[own.clone()]
                        .iter()
                        .zip(&keys.row(past)[shared..])
                        .map(|(q, k)| q * k)
                        .sum::<f32>()
                };
                let odds = Vec::from_iter(seen.map(|past| (past, f64::from(0.3 * score(past)).exp())));
                for (dimension, &found) in found.row(position - positions.start)[own.clone()].iter().enumerate() {
                    let weighted: f64 = odds
                        .iter()
                        .map(|&(past, odds)| odds * f64::from(values.row(past)[shared + dimension]))
                        .sum();
                    let sink = sinks.map_or(0.0, |sinks| f64::from(sinks[head]).exp());
                    let total = sink + odds.iter().map(|(_, odds)| odds).sum::<f64>();
                    assert!((f64::from(found) - weighted / total).abs() < 1e-4);
                }
            }
        }
    }
}

/// Ends within a chunk, on its edge and beyond it; and has single tokens.
const PIECES: [std::ops::Range<usize>; 6] = [0..1, 1..3, 3..67, 67..68, 68..220, 220..230];

#[test]
fn a_convolution_in_pieces_follows_its_definition() {
    let pool = Pool::start(3, &[]);
    for taps in [1, 3, 4] {
        let (input, weights) = (noise(1, 230, 21), noise(2, taps, 21));
        let mut memory = vec![0.0; (taps - 1) * 21];
        for piece in PIECES {
            let sequence = Continuation {
                tokens: piece.len(),
                memory: &mut memory,
            };
            let found = convolve(&pool, &input.select(piece.clone()), &weights, vec![sequence]);
            for (at, found) in found.iter().enumerate() {
                let (token, channel) = (piece.start + at / 21, at % 21);
                let term = |back: usize| weights.row(taps - 1 - back)[channel] * input.row(token - back)[channel];
                assert!((found - (0..taps.min(token + 1)).map(term).sum::<f32>()).abs() < 1e-5);
            }
        }
    }
}

/// One value head's results, token by token.
fn delta_rule_by_definition(inputs: &DeltaInputs, head: usize) -> Vec<Vec<f64>> {
    let DeltaInputs { net, channels, .. } = *inputs;
    let dot = |a: &[f64], b: &[f64]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f64>();
    let unit = |vector: Vec<f64>| Vec::from_iter(vector.iter().map(|x| x / dot(&vector, &vector).sqrt()));
    let mut matrix = vec![vec![0.0; net.head_dim]; net.head_dim];
    let step = |token: usize| {
        let part = |index: usize| {
            Vec::from_iter(
                channels.row(token)[index * net.head_dim..][..net.head_dim]
                    .iter()
                    .map(|&x| f64::from(x)),
            )
        };
        let [query, key] = [0, net.key_heads].map(|first| unit(part(first + head % net.key_heads)));
        let [decay, strength] = [inputs.decays, inputs.strengths].map(|gates| f64::from(gates.row(token)[head]));
        for (row, value) in matrix.iter_mut().zip(part(2 * net.key_heads + head)) {
            let delta = strength * (value - decay * dot(row, &key));
            row.iter_mut()
                .zip(&key)
                .for_each(|(x, key)| *x = decay * *x + delta * key);
        }
        Vec::from_iter(matrix.iter().map(|row| dot(row, &query) / (net.head_dim as f64).sqrt()))
    };
    (0..channels.count()).map(step).collect()
}

#[test]
fn the_delta_rule_in_chunks_follows_its_definition() {
    let pool = Pool::start(3, &[]);
    // The decays are near 1, then everywhere, then mostly all but 0.
    for (key_heads, value_heads, head_dim, fading) in [(1, 1, 64, 0.01), (2, 6, 7, 1.0), (1, 2, 80, 30.0)] {
        let net = crate::arch::DeltaNet {
            key_heads,
            value_heads,
            head_dim,
            taps: 1,
        };
        let channels = noise(1, 230, net.channels());
        let [mut decays, mut strengths] = [2, 3].map(|seed| noise(seed, 230, value_heads));
        decays.iter_mut().for_each(|x| *x = (-fading * x.abs()).exp());
        strengths.iter_mut().for_each(|x| *x = sigmoid(3.0 * *x));
        let whole = DeltaInputs {
            net,
            channels: &channels,
            decays: &decays,
            strengths: &strengths,
            epsilon: 0.0,
        };
        let expected = Vec::from_iter((0..value_heads).map(|head| delta_rule_by_definition(&whole, head)));

        let mut memory = vec![0.0; delta_memory_len(net)];
        for piece in PIECES {
            let [channels, decays, strengths] =
                &[&channels, &decays, &strengths].map(|rows| rows.select(piece.clone()));
            let inputs = DeltaInputs {
                channels,
                decays,
                strengths,
                ..whole
            };
            let found = delta_rule(
                &pool,
                &inputs,
                vec![Continuation {
                    tokens: piece.len(),
                    memory: &mut memory,
                }],
            );
            for (token, found) in piece.zip(found.rows()) {
                let expected = expected.iter().flat_map(|head| &head[token]);
                assert!(
                    found
                        .iter()
                        .zip(expected)
                        .all(|(&found, expected)| (f64::from(found) - expected).abs() < 1e-5),
                    "{token}"
                );
            }
        }
    }
}

#[test]
fn a_team_does_only_its_own_items() {
    let pool = Pool::start(2, &[]);
    let caller = std::thread::current().id();
    let done = AtomicUsize::new(0);
    pool.for_each_in_teams(vec![vec![true; 3], vec![false; 500]], |first_team| {
        assert_eq!(std::thread::current().id() == caller, first_team);
        done.fetch_add(1, Ordering::Relaxed);
    });
    assert_eq!(done.into_inner(), 503);
}

#[test]
fn a_gate_follows_its_formula_with_and_without_a_clamp_and_an_offset() {
    // The values lie in [-2, 2), so a limit of 1 cuts some of them off at each end.
    let (gates, ups) = (noise(1, 1, 101), noise(2, 1, 101));
    for clamp in [None, Some(1.0)] {
        for offset in [0.0, 1.0] {
            let activation = Gate {
                curve: [1.702, 0.0],
                clamp,
                offset,
            };
            let mut found = gates.to_vec();
            activation.combine(&mut found, &mut ups.to_vec());

            let limit = clamp.unwrap_or(f32::INFINITY);
            for (index, found) in found.into_iter().enumerate() {
                let gate = gates[index].min(limit);
                let up = ups[index].clamp(-limit, limit);
                let expected = gate * sigmoid(1.702 * gate) * (up + offset);
                assert!(
                    (found - expected).abs() < 1e-4,
                    "clamp {clamp:?}, offset {offset}: value {index} is {found}, not {expected}"
                );
            }
        }
    }
}
