//! Damaged files must give errors, never panics.

use super::*;
use crate::model::{Cache, Model};
use crate::ops::{Pool, Rows};
use crate::quantize::{FileType, Imatrix, Options, Recipe, quantize};
use crate::tokenizer::{Controls, Tokenizer};
use crate::toy;

fn toy_file(family: &str) -> Vec<u8> {
    let folder = tempfile::tempdir().unwrap();
    toy::checkpoint::write(&toy::config(family), folder.path()).unwrap();
    quantize(&Source::open(folder.path(), &()).unwrap(), folder.path().join("toy"), &Options::new(FileType::Q4_0), &())
        .unwrap();
    std::fs::read(folder.path().join("toy")).unwrap()
}

/// Changes a few bytes at `places`, mostly to the values that break sizes.
fn mutated(bytes: &[u8], places: &[usize], random: &mut fastrand::Rng) -> Vec<u8> {
    let mut bytes = bytes.to_vec();
    for _ in 0..random.u8(1..3) {
        let at = places[random.usize(..places.len())];
        bytes[at] = [0, 1, 0x7f, 0xff, bytes[at].wrapping_add(1), bytes[at] ^ 0x20, random.u8(..)][random.usize(..7)];
    }
    bytes
}

/// Does all that the commands do with a file. Returns its logits, if it could be run.
fn exercise(bytes: Vec<u8>, pool: &Pool, runs: bool) -> Option<Rows> {
    let mut contents = Contents { path: "toy".into(), shards: vec![Gguf::parse(bytes.into()).ok()?], gaps: Vec::new() };
    Summary::new(&contents, None);
    let source =
        shards::assemble(contents.shards.pop().filter(|gguf| gguf.check_whole().is_ok())?, vec![contents.path]).ok()?;
    let _any_result = Recipe::new(&source, &Options { allow_requantize: true, ..Options::new(FileType::Q4_K_M) }, &());
    let model = Model::load(&source).ok().filter(|_| runs)?;
    let tokens = Tokenizer::new(&source.metadata).ok()?.encode_from_start("the <|im_end|>é", Controls::AsTokens);
    let states = model.read(pool, &mut Cache::unchecked(&model.blueprint, 64).ok()?, &tokens, tokens.len().min(1));
    Some(model.logits(pool, &states))
}

#[test]
fn a_hundred_thousand_mutations_and_every_cut_cause_no_panic() {
    let (pool, mut random) = (Pool::new(1), fastrand::Rng::with_seed(1));
    for family in ["llama3", "gemma4", "ernie4_5-moe", "maple"] {
        let bytes = toy_file(family);
        let gguf = Gguf::parse(bytes.clone().into()).unwrap();
        let header_len = gguf.tensors[0].offset as usize;
        assert!((0..header_len).all(|len| exercise(bytes[..len].into(), &pool, true).is_none()));

        // The start of each record, rather than the long lists of tokens.
        let starts = gguf.key_offsets.iter().copied().chain(gguf.tensors.iter().map(|tensor| tensor.record_offset));
        let places = Vec::from_iter((0..24).chain(starts.flat_map(|start| start..header_len.min(start + 64))));
        let ran = (0..25_000)
            .filter_map(|case| exercise(mutated(&bytes, &places, &mut random), &pool, case % 8 == 0))
            .count();
        assert!(ran > 10, "only {ran} mutants of {family} got as far as running");
    }
}

#[test]
fn a_damaged_imatrix_causes_no_panic() {
    let mut random = fastrand::Rng::with_seed(2);
    for form in ["gguf", "dat"] {
        let bytes = std::fs::read(format!("testdata/golden/wide.imatrix.{form}")).unwrap();
        let places = Vec::from_iter((0..60).chain(0..1500));
        let refused =
            (0..2000).filter(|_| Imatrix::parse(mutated(&bytes, &places, &mut random).into()).is_err()).count();
        assert!((1..2000).contains(&refused));
    }
}
