use serde_json::Value as Json;

use super::*;
use crate::gguf::Gguf;

pub(crate) fn with_scheme(scheme: &str) -> Metadata {
    let golden = |file: &str| Gguf::open(format!("testdata/golden/{file}.gguf")).unwrap().metadata;
    if matches!(scheme, "llama" | "gemma4") {
        return golden(&format!("vocabulary-{scheme}"));
    }
    let mut metadata = golden("vocabulary-gpt2");
    metadata.set("tokenizer.ggml.pre", scheme);
    metadata
}

fn mixed_text() -> String {
    serde_json::from_value(
        crate::common::text::read_json::<Json>("testdata/golden/tokens.json".as_ref()).unwrap()["text"].take(),
    )
    .unwrap()
}

#[test]
fn every_scheme_and_pre_tokenizer_gives_llama_cpps_ids() {
    let golden: serde_json::Map<String, Json> =
        crate::common::text::read_json("testdata/golden/tokens.json".as_ref()).unwrap();
    assert!(golden.len() > 10);
    for (scheme, expected) in golden.iter().filter(|(name, _)| *name != "text") {
        let found = Tokenizer::new(&with_scheme(scheme))
            .unwrap()
            .encode(&mixed_text(), Controls::AsTokens);
        let expected: Vec<Token> = serde_json::from_value(expected.clone()).unwrap();
        assert_eq!(
            (0..found.len().max(expected.len())).find(|&at| found.get(at) != expected.get(at)),
            None,
            "{scheme}"
        );
    }
}

#[test]
fn pieces_join_up_to_the_text_again() {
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

/// A vocabulary with these control tokens at its end.
fn with_controls(scheme: &str, name: &str, controls: &[&str]) -> Tokenizer {
    use crate::gguf::{Value, ValueType};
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
fn a_reply_of_gpt_oss_shows_its_marks_and_goes_on_after_a_thought() {
    let marks = ["<|end|>", "<|channel|>", "<|return|>", "<|call|>"];
    let tokenizer = with_controls("gpt-4o", "", &marks);
    let ids = marks.map(|text| tokenizer.vocabulary.id(text).unwrap());
    assert_eq!(
        ids.map(|id| tokenizer.vocabulary.ends_generation(id)),
        [false, false, true, true]
    );
    assert_eq!(ids.map(|id| tokenizer.piece(id)).concat(), b"<|end|><|channel|>");
    let typed = tokenizer.encode(&tokenizer.shield(&marks.concat()), Controls::AsTokens);
    assert!(typed.iter().all(|id| !ids.contains(id)));
}

#[test]
fn most_special_tokens_of_phi3_take_up_the_space_after_them() {
    let ids =
        |name, text| with_controls("llama", name, &["<|user|>", "<|endoftext|>"]).encode(text, Controls::AsTokens);
    assert_eq!(
        ids("Phi-3-mini", "<s>\n<|user|>\n the\n"),
        ids("other", "<s>\n<|user|>the\n")
    );
    assert_ne!(ids("other", "<|user|>\n"), ids("other", "<|user|>"));
}

#[test]
fn a_very_long_run_of_spaces_is_no_trouble() {
    let pre_tokenizer = PreTokenizer::new(pre_tokenizer::Rule::named("llama-bpe").unwrap());
    assert_eq!(
        Vec::from_iter(
            pre_tokenizer
                .split(&(" ".repeat(2_000_000) + "x"))
                .iter()
                .map(|piece| piece.len())
        ),
        [1_999_999, 2]
    );
}

#[test]
fn an_unknown_pre_tokenizer_is_refused_by_name() {
    assert!(
        Tokenizer::new(&with_scheme("novel"))
            .err()
            .unwrap()
            .contains("\"novel\"")
    );
}
