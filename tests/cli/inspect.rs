//! Tests the summaries and listings that `inspect` prints, also for incomplete and split files.

use serde_json::json;

use crate::support::*;

#[test]
fn the_summary_counts_what_the_shapes_imply() {
    let sandbox = Sandbox::with("qwen3moe", json!({}));
    let summary = &sandbox.ok("inspect toy.gguf --json -c 640").json()["summary"];
    let attention = 2 * 64 * 64 + 2 * 64 * 32;
    let norms = 2 * 64 + 2 * 16;
    let router = 64 * 6;
    let expert = 3 * 64 * 32;
    // The total is the embedding and the output matrix, the final norm, and two layers.
    let with = |experts: u32| 2 * 64 * 320 + 64 + 2 * (attention + norms + router + experts * expert);
    assert_eq!(
        (&summary["parameters"], &summary["active_parameters"]),
        (&json!(with(6)), &json!(with(2)))
    );
    // Layers × heads × positions × (a key, and a value padded to 64) × 2 bytes.
    assert_eq!(summary["memory"]["kv_cache_bytes"], 2 * 2 * 640 * (16 + 64) * 2);
    assert_eq!(sandbox.ok("inspect toy --json -c 640").json()["summary"], *summary);
}

#[test]
fn the_text_folds_shortens_and_filters() {
    let sandbox = Sandbox::llama();
    assert_mentions(
        &sandbox.ok("inspect toy.gguf").out,
        &[
            "llama, 2 layers",
            "blk.*.attn_q.weight",
            "layers 0-1",
            "320 × STRING",
            "…]",
        ],
    );
    assert_mentions(
        &sandbox.ok("inspect toy.gguf --all").out,
        &["blk.1.attn_q.weight", "[PAD319]"],
    );
    assert_eq!(sandbox.ok("inspect toy.gguf --filter attn_q").out.lines().count(), 3);
    assert_eq!(sandbox.ok("inspect toy.gguf --key general.name").out, "toy");
    let statistics = sandbox.ok("inspect toy.gguf --stats token_embd.weight --json").json();
    assert!((statistics["standard_deviation"].as_f64().unwrap() - 1.5 / 8.0).abs() < 0.005);
    assert_mentions(
        &sandbox.ok("inspect toy.gguf --stats token_embd.weight").out,
        &["64 × 320", "20480"],
    );
}

#[test]
fn control_characters_from_a_file_are_escaped() {
    let sandbox = Sandbox::llama();
    sandbox.ok("quantize --override-kv general.name=str:\x1b[2J --override-kv \x07=int:1 toy.gguf out.gguf COPY");
    let text = sandbox.ok("inspect out.gguf").out;
    assert!(text.contains(r"\u{1b}[2J") && !text.contains(['\x1b', '\x07']));
}

#[test]
fn partial_downloads_and_split_files_are_shown() {
    let sandbox = Sandbox::llama();
    let parameters = |file: &str| sandbox.ok(&format!("inspect {file} --json")).json()["summary"]["parameters"].clone();
    sandbox.write("cut.gguf", &sandbox.read("toy.gguf")[..20_000]);
    sandbox.ok("quantize --split-max-size 90K toy.gguf p COPY");
    assert_eq!(
        [parameters("cut.gguf"), parameters("p-00001-of-00003.gguf")],
        [parameters("toy.gguf"), parameters("toy.gguf")]
    );
    assert_mentions(&sandbox.ok("inspect cut.gguf").out, &["INCOMPLETE", "cut short"]);
    sandbox.remove("p-00002-of-00003.gguf");
    assert_mentions(
        &sandbox.ok("inspect p-00001-of-00003.gguf").out,
        &["INCOMPLETE", "p-00002-of-00003.gguf"],
    );
}
