use serde_json::Value as Json;

use super::*;
use crate::ops::{Pool, Rows};
use crate::source::Source;
use crate::toy;

fn toy_model(name: &str) -> Model {
    let folder = tempfile::tempdir().unwrap();
    toy::checkpoint::write(&toy::config(name), folder.path()).unwrap();
    Model::load(&Source::open(folder.path(), &()).unwrap()).unwrap()
}

fn largest_gap<'a>(a: impl IntoIterator<Item = &'a f32>, b: impl IntoIterator<Item = &'a f32>) -> f32 {
    a.into_iter()
        .zip(b)
        .map(|(a, b)| (a - b).abs())
        .fold(0.0, |gap, next| if next > gap || next.is_nan() { next } else { gap })
}

#[test]
fn each_family_gives_the_logits_of_its_peers() {
    let mut golden: serde_json::Map<String, Json> =
        crate::text::read_json("testdata/golden/logits.json".as_ref()).unwrap();
    let tokens: Vec<u32> = serde_json::from_value(golden.remove("tokens").unwrap()).unwrap();
    let positions: Vec<usize> = serde_json::from_value(golden.remove("positions").unwrap()).unwrap();
    let pool = Pool::new(2);
    for (name, peers) in golden {
        let model = toy_model(&name);
        let mut cache = Cache::new(&model.blueprint, tokens.len()).unwrap();
        // Batches first, then single tokens, which take other kernels.
        let (batched, single) = tokens.split_at(405);
        let mut states = model.read(&pool, &mut cache, batched, batched.len()).to_vec();
        single.chunks(1).for_each(|token| states.extend_from_slice(&model.read(&pool, &mut cache, token, 1)));
        let logits = model.logits(&pool, &Rows::from_values(states, model.blueprint.width));
        for (peer, expected) in peers.as_object().unwrap() {
            let expected: Vec<Vec<f32>> = serde_json::from_value(expected.clone()).unwrap();
            let gap = positions
                .iter()
                .zip(&expected)
                .map(|(&position, expected)| largest_gap(logits.row(position), expected))
                .fold(0.0, f32::max);
            // The logits spread over about ±5. Keys and values in F16 account for gaps of this size.
            assert!(gap < 0.03, "{name} differs from {peer} by {gap}");
        }
    }
}

#[test]
fn a_shortened_cache_gives_what_a_fresh_one_does() {
    let (pool, tokens) = (Pool::new(2), Vec::from_iter((0..700).map(|index| index * 31 % 290)));
    for (name, kept) in [("llama", 100), ("gemma4", 100), ("gemma4", 650)] {
        let model = toy_model(name);
        let [mut reused, mut fresh] = [(); 2].map(|()| Cache::new(&model.blueprint, 700).unwrap());
        model.read(&pool, &mut reused, &tokens, 0);
        reused.truncate(kept);
        let rest = &tokens[reused.len()..kept + 5];
        let (found, expected) =
            (model.read(&pool, &mut reused, rest, 1), model.read(&pool, &mut fresh, &tokens[..kept + 5], 1));
        assert!(largest_gap(found.iter(), expected.iter()) < 5e-3, "{name} from {kept}");
    }
}

#[test]
fn sliding_and_sharing_layers_need_no_cache_for_the_whole_context() {
    // One head: a full layer of 32 + 64 padded numbers, and a sliding one of 16 + 64 for 24 + 256 + 64 positions.
    assert_eq!(Cache::bytes(&toy_model("gemma4").blueprint, 6400), 2 * (6400 * 96 + 384 * 80));
}
