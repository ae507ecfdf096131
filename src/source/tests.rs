//! Tests that opening a checkpoint reports the kinds of text whose token ids change in the conversion to GGUF.

use serde_json::{Value as Json, json};

use super::{Source, SourceOptions};
use crate::common::text;
use crate::toy;

/// Opens a toy checkpoint whose tokenizer.json has this normalizer, and returns the differences that are reported.
fn differences(normalizer: Json) -> Vec<String> {
    let folder = tempfile::tempdir().unwrap();
    toy::checkpoint::write(&toy::config("qwen3"), folder.path()).unwrap();
    let path = folder.path().join("tokenizer.json");
    let mut tokenizer: Json = text::read_json(&path).unwrap();
    tokenizer["normalizer"] = normalizer;
    std::fs::write(path, tokenizer.to_string()).unwrap();
    let options = SourceOptions {
        allow_tokenizer_mismatch: true,
        ..SourceOptions::default()
    };
    let source = Source::open_with(folder.path(), &options, &()).unwrap();
    source.tokenizer_losses.differing_texts
}

#[test]
fn each_normalizer_that_gguf_drops_names_the_text_that_it_changes() {
    let composed = |form| format!("text with combining accents, which the original composes ({form})");
    let of_type = |name: &str| differences(json!({"type": name}));
    assert!(differences(Json::Null).is_empty());
    assert_eq!(of_type("NFC"), [composed("NFC")]);
    assert_eq!(
        of_type("NFKC"),
        [
            composed("NFKC"),
            "text with ligatures or full-width letters, which the original simplifies (NFKC)".into()
        ]
    );
    assert_eq!(of_type("NFD")[0], "accented, Greek or Cyrillic text");
    assert_eq!(of_type("StripAccents"), ["text with combining accents"]);
    assert_eq!(of_type("Lowercase")[0], "plain English");
    assert!(of_type("Nmt").contains(&"text with control or zero-width characters".into()));
    assert_eq!(
        differences(json!({"type": "Strip", "strip_left": true, "strip_right": false}))[0],
        "runs of white space, as in code"
    );
    assert_eq!(
        differences(json!({"type": "Replace", "pattern": {"String": "’"}, "content": "'"})),
        ["text that matches \"’\", which the original replaces"]
    );
}
