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
    for (head_dim, group, window) in [(8, 3, None), (80, 1, Some(70)), (64, 2, Some(600))] {
        let keys = noise(1, LEN, 2 * head_dim);
        let values = noise(2, LEN, 2 * head_dim);
        let queries = noise(3, LEN, 2 * group * head_dim);
        let mut cache = LayerCache::new(CacheShape {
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
                0.3,
                window,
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
                    assert!(
                        (f64::from(found) - weighted / odds.iter().map(|(_, odds)| odds).sum::<f64>()).abs() < 1e-4
                    );
                }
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
