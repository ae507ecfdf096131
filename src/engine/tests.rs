use serde_json::Value as Json;

use super::forward::Pass;
use super::*;
use crate::ops::{Pool, Rows};
use crate::source::Source;
use crate::toy;

fn with_toy<T>(name: &str, load: impl Fn(&Source) -> T) -> T {
    let folder = tempfile::tempdir().unwrap();
    toy::checkpoint::write(&toy::config(name), folder.path()).unwrap();
    load(&Source::open(folder.path(), &()).unwrap())
}

fn toy_model(name: &str) -> Model {
    with_toy(name, |source| Model::load(source).unwrap())
}

fn some_tokens(count: usize, seed: u32) -> Vec<u32> {
    (0..count as u32).map(|index| (index * 31 + seed * 7) % 290).collect()
}

/// NaN is close to nothing.
#[track_caller]
fn assert_close(found: &[f32], expected: &[f32], tolerance: f32, label: &str) {
    assert!(
        !found.is_empty() && found.len() == expected.len(),
        "{label}: {} values for {}",
        found.len(),
        expected.len()
    );
    for (index, (found, expected)) in found.iter().zip(expected).enumerate() {
        assert!(
            (found - expected).abs() < tolerance,
            "{label}: value {index} is {found}, not {expected}"
        );
    }
}

#[test]
#[should_panic = "value 1 is NaN"]
fn the_comparison_notices_nan() {
    assert_close(&[0.0, f32::NAN, 0.0], &[0.0; 3], 1.0, "");
}

#[test]
fn each_family_gives_the_logits_of_its_peers() {
    let mut golden: serde_json::Map<String, Json> =
        crate::common::text::read_json("testdata/golden/logits.json".as_ref()).unwrap();
    let tokens: Vec<u32> = serde_json::from_value(golden.remove("tokens").unwrap()).unwrap();
    let positions: Vec<usize> = serde_json::from_value(golden.remove("positions").unwrap()).unwrap();
    assert_eq!(golden.len(), std::fs::read_dir("testdata/configs").unwrap().count());
    let pool = Pool::new(2);
    for (name, peers) in golden {
        let model = toy_model(&name);
        let mut session = Session::new(&model.hyperparameters, tokens.len()).unwrap();
        // Batches first, then single tokens, which take other kernels.
        let (batched, single) = tokens.split_at(405);
        let mut states = model.forward(&pool, &mut session, batched, batched.len()).to_vec();
        single
            .chunks(1)
            .for_each(|token| states.extend_from_slice(&model.forward(&pool, &mut session, token, 1)));
        let logits = model.logits(&pool, &Rows::from_values(states, model.hyperparameters.width));
        assert!(!peers.as_object().unwrap().is_empty(), "{name}");
        for (peer, expected) in peers.as_object().unwrap() {
            let expected: Vec<Vec<f32>> = serde_json::from_value(expected.clone()).unwrap();
            assert_eq!(expected.len(), positions.len());
            for (&position, expected) in positions.iter().zip(&expected) {
                // The logits spread over about ±5. Keys and values in F16 account for gaps of this size.
                assert_close(
                    &logits.row(position)[..expected.len()],
                    expected,
                    0.03,
                    &format!("{name} against {peer}"),
                );
            }
        }
    }
}

#[test]
fn a_prompt_gives_the_same_logits_whole_in_pieces_and_token_by_token() {
    let pool = Pool::new(2);
    let tokens = some_tokens(150, 1);
    for entry in std::fs::read_dir("testdata/configs").unwrap() {
        let path = entry.unwrap().path();
        let name = path.file_stem().unwrap().to_str().unwrap();
        let model = toy_model(name);
        let [whole, in_pieces, one_by_one] = [150, 37, 1].map(|piece| {
            let mut session = Session::new(&model.hyperparameters, 150).unwrap();
            let states = tokens
                .chunks(piece)
                .map(|piece| model.forward(&pool, &mut session, piece, piece.len()));
            Vec::from_iter(states.flat_map(|states| model.logits(&pool, &states).to_vec()))
        });
        assert_close(&in_pieces, &whole, 0.01, name);
        assert_close(&one_by_one, &whole, 0.01, name);
    }
}

#[test]
fn a_recurrent_conversation_reads_only_what_is_new() {
    for name in ["qwen35", "lfm2"] {
        let fresh = || {
            let greedy = Sampling {
                temperature: 0.0,
                ..Sampling::recommended(&Default::default())
            };
            let engine = with_toy(name, |source| Engine::new(source).unwrap());
            Conversation::new(engine, Some(400), Sampler::new(greedy, None)).unwrap()
        };
        let reply = |conversation: &mut Conversation, prompt: &[u32]| {
            let rules = decoder::DecodeOptions {
                limit: Some(12),
                ..Default::default()
            };
            conversation.reply(prompt, rules, |_| Ok(true)).unwrap()
        };
        let mut conversation = fresh();
        reply(&mut conversation, &some_tokens(100, 0));
        let held = conversation.session.len();
        // First the whole past stays. Then the end of the last prompt is written otherwise, and then its start.
        for (kept, most_read) in [(held, 30), (held + 25, 46), (10, 40)] {
            let prompt = [&conversation.session.tokens()[..kept], &some_tokens(30, kept as u32)].concat();
            let found = reply(&mut conversation, &prompt);
            assert!(found.prefill.tokens <= most_read, "{name}: {}", found.prefill.tokens);
            assert_eq!(found.text, reply(&mut fresh(), &prompt).text);
        }
    }
}

#[test]
fn sessions_in_one_pass_give_what_each_gives_alone() {
    let pool = Pool::new(2);
    // Each session's past, its new tokens, and how many of their results it wants.
    let cases = [(0, 40, 40), (300, 1, 1), (17, 200, 3), (5, 9, 0), (64, 1, 1)];
    for name in [
        "llama",
        "qwen3moe",
        "ernie4_5-moe",
        "gemma4",
        "spark2_5",
        "qwen35moe",
        "lfm2",
        "mistral3",
        "gpt-oss",
    ] {
        let model = toy_model(name);
        let texts = Vec::from_iter(
            cases
                .iter()
                .zip(0..)
                .map(|((past, new, _), seed)| some_tokens(past + new, seed)),
        );
        let started = |index: usize| {
            let mut session = Session::new(&model.hyperparameters, 400).unwrap();
            model.forward(&pool, &mut session, &texts[index][..cases[index].0], 0);
            session
        };
        let mut together = Vec::from_iter((0..cases.len()).map(started));
        let sequences = together.iter_mut().zip(&texts).zip(cases);
        let sequences = sequences.map(|((session, text), (past, _, wanted))| SequenceInput {
            session,
            tokens: &text[past..],
            wanted,
        });
        let mut found = model.forward_batch(&pool, sequences.collect()).to_vec();

        let mut alone = Vec::from_iter((0..cases.len()).map(started));
        let mut expected = Vec::new();
        for ((session, text), (past, _, wanted)) in alone.iter_mut().zip(&texts).zip(cases) {
            expected.extend_from_slice(&model.forward(&pool, session, &text[past..], wanted));
        }
        // One more token shows that the pass left the same states behind.
        for (sessions, states) in [(&mut together, &mut found), (&mut alone, &mut expected)] {
            sessions
                .iter_mut()
                .for_each(|session| states.extend_from_slice(&model.forward(&pool, session, &[7], 1)));
        }
        assert_close(&found, &expected, 5e-3, name);
    }
}

#[test]
fn a_shortened_session_gives_what_a_fresh_one_does() {
    let pool = Pool::new(2);
    let tokens = some_tokens(700, 0);
    for (name, kept, survives) in [
        ("llama", 100, true),
        ("gemma4", 100, false),
        ("gemma4", 650, true),
        ("qwen35", 650, false),
    ] {
        let model = toy_model(name);
        let [mut reused, mut fresh] = [(); 2].map(|()| Session::new(&model.hyperparameters, 700).unwrap());
        model.forward(&pool, &mut reused, &tokens, 0);
        reused.truncate(kept);
        assert_eq!(reused.len(), if survives { kept } else { 0 });
        let rest = &tokens[reused.len()..kept + 5];
        let found = model.forward(&pool, &mut reused, rest, 1);
        let expected = model.forward(&pool, &mut fresh, &tokens[..kept + 5], 1);
        assert_close(&found, &expected, 5e-3, &format!("{name} from {kept}"));
    }
}

#[test]
fn an_observer_that_zeroes_what_joins_the_residual_leaves_only_the_embedding() {
    struct Silencer;
    impl Observer for Silencer {
        fn see(&mut self, site: &Site, input: &mut Rows) {
            if !matches!(site.role, Role::ReadsResidual) {
                input.fill(0.0);
            }
        }
    }
    let pool = Pool::new(2);
    let model = toy_model("ernie4_5-moe");
    let tokens = some_tokens(20, 0);
    let mut session = Session::for_text(&model.hyperparameters, 20).unwrap();
    let mut pass = Pass::begin(
        &model,
        &pool,
        vec![SequenceInput {
            session: &mut session,
            tokens: &tokens,
            wanted: 20,
        }],
    );
    model.layers.iter().for_each(|layer| pass.layer(layer, &mut Silencer));
    assert_close(pass.residual(), &model.embed(&pool, &tokens), 1e-9, "the residual");
}

#[test]
fn sliding_and_sharing_layers_need_no_cache_for_the_whole_context() {
    // One head: a full layer of 32 + 64 padded numbers, and a sliding one of 16 + 64 for 24 + 256 + 64 positions.
    assert_eq!(
        Session::bytes(&toy_model("gemma4").hyperparameters, 6400),
        2 * (6400 * 96 + 384 * 80)
    );
}
