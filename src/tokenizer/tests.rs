//! Tests the tokenizer against the ids that llama.cpp gives, which are stored in `testdata/golden/tokens.json`, and
//! tests the special cases for gpt-oss and Phi-3.

use serde_json::Value as Json;

use super::*;
use crate::common::text::read_json;
use crate::gguf::{Gguf, Value, ValueType};

/// Returns the metadata of a small test vocabulary. `scheme` is either the tokenizer model `llama` or `gemma4`, or the
/// name of a pre-tokenizer, which is then used with a byte-level BPE vocabulary.
pub(crate) fn with_scheme(scheme: &str) -> Metadata {
    let golden = |file: &str| Gguf::open(format!("testdata/golden/{file}.gguf")).unwrap().metadata;
    if matches!(scheme, "llama" | "gemma4") {
        return golden(&format!("vocabulary-{scheme}"));
    }
    let mut metadata = golden("vocabulary-gpt2");
    metadata.set("tokenizer.ggml.pre", scheme);
    metadata
}

/// Returns the reference file, which has a text under "text", and llama.cpp's ids for it under the name of each scheme.
fn golden_tokens() -> serde_json::Map<String, Json> {
    read_json("testdata/golden/tokens.json".as_ref()).unwrap()
}

/// Returns the reference text, which mixes many scripts.
fn mixed_text() -> String {
    golden_tokens()["text"].as_str().unwrap().to_owned()
}

#[test]
fn every_scheme_and_pre_tokenizer_gives_llama_cpps_ids() {
    let golden = golden_tokens();
    assert!(golden.len() > 10);
    for (scheme, expected) in golden.iter().filter(|(name, _)| *name != "text") {
        let tokenizer = Tokenizer::new(&with_scheme(scheme)).unwrap();
        let found = tokenizer.encode(&mixed_text(), Controls::AsTokens);
        let expected: Vec<Token> = serde_json::from_value(expected.clone()).unwrap();
        let first_difference =
            (0..found.len().max(expected.len())).find(|&index| found.get(index) != expected.get(index));
        assert_eq!(first_difference, None, "{scheme}");
    }
}

#[test]
fn decoding_gives_back_the_encoded_text() {
    for (scheme, prefix) in [("qwen2", ""), ("gemma4", ""), ("llama", " ")] {
        let tokenizer = Tokenizer::new(&with_scheme(scheme)).unwrap();
        let text = mixed_text().replace('▁', "").replace("<think>", "");
        let pieces = tokenizer
            .encode(&text, Controls::AsText)
            .into_iter()
            .flat_map(|id| tokenizer.piece(id));
        assert_eq!(String::from_utf8(pieces.collect()).unwrap(), format!("{prefix}{text}"));
    }
}

/// Builds a tokenizer for a model called `name`, with these control tokens added to the end of the test vocabulary.
fn with_controls(scheme: &str, name: &str, controls: &[&str]) -> Tokenizer {
    let mut metadata = with_scheme(scheme);
    let mut texts: Vec<String> = metadata.required("tokenizer.ggml.tokens").unwrap();
    let mut kinds: Vec<u32> = metadata.required("tokenizer.ggml.token_type").unwrap();
    texts.extend(controls.iter().map(|&text| text.into()));
    kinds.resize(texts.len(), Kind::Control as u32);
    metadata.set("tokenizer.ggml.tokens", Value::array(ValueType::String, texts));
    metadata.set("tokenizer.ggml.token_type", Value::array(ValueType::U32, kinds));
    metadata.set("general.name", name);
    Tokenizer::new(&metadata).unwrap()
}

#[test]
fn harmony_markers_are_decoded_and_escaped_and_do_not_end_generation() {
    let markers = ["<|end|>", "<|channel|>", "<|return|>", "<|call|>"];
    let tokenizer = with_controls("gpt-4o", "", &markers);
    let ids = markers.map(|text| tokenizer.vocabulary.id(text).unwrap());
    assert_eq!(
        ids.map(|id| tokenizer.vocabulary.ends_generation(id)),
        [false, false, true, true]
    );
    assert_eq!(ids.map(|id| tokenizer.piece(id)).concat(), b"<|end|><|channel|>");
    let from_user = tokenizer.encode(&tokenizer.escape_control_tokens(&markers.concat()), Controls::AsTokens);
    assert!(from_user.iter().all(|id| !ids.contains(id)));
}

#[test]
fn most_special_tokens_of_phi3_strip_the_whitespace_after_them() {
    let ids =
        |name, text| with_controls("llama", name, &["<|user|>", "<|endoftext|>"]).encode(text, Controls::AsTokens);
    assert_eq!(
        ids("Phi-3-mini", "<s>\n<|user|>\n the\n"),
        ids("other", "<s>\n<|user|>the\n")
    );
    assert_ne!(ids("other", "<|user|>\n"), ids("other", "<|user|>"));
}

#[test]
fn a_very_long_run_of_spaces_leaves_its_last_space_to_the_next_word() {
    let pre_tokenizer = PreTokenizer::new(pre_tokenizer::Rule::named("llama-bpe").unwrap());
    let text = " ".repeat(2_000_000) + "x";
    let lengths: Vec<usize> = pre_tokenizer.split(&text).iter().map(|piece| piece.len()).collect();
    assert_eq!(lengths, [1_999_999, 2]);
}

#[test]
fn an_unknown_pre_tokenizer_is_refused_by_name() {
    let error = Tokenizer::new(&with_scheme("novel")).err().unwrap();
    assert!(error.contains("\"novel\""));
}
