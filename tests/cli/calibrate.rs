//! `quantize --calibrate` and `imatrix`.

use serde_json::json;

use crate::support::*;

const QUICK: &str = "quantize --calibrate --calibration-tokens 1024";

/// The divergence of the calibrated file over that of the plain one, on text that neither has seen.
fn damage_ratio(sandbox: &Sandbox, flags: &str) -> f64 {
    sandbox.ok(&format!("quantize toy.gguf plain.gguf {flags}"));
    sandbox.ok(&format!("{QUICK} toy.gguf calibrated.gguf {flags}"));
    let layout = |file| {
        Vec::from_iter(
            sandbox
                .gguf(file)
                .tensors()
                .iter()
                .map(|info| (info.name().to_owned(), info.tensor_type(), info.byte_len())),
        )
    };
    assert_eq!(layout("calibrated.gguf"), layout("plain.gguf"));
    let report = sandbox
        .ok("validate calibrated.gguf plain.gguf --base toy.gguf -c 128 --chunks 8 --json")
        .json();
    report["models"][0]["kld_mean"].as_f64().unwrap() / report["models"][1]["kld_mean"].as_f64().unwrap()
}

#[test]
fn every_type_comes_closer_than_plain_rounding() {
    let sandbox = Sandbox::with(
        "llama",
        json!({"hidden_size": 256, "intermediate_size": 256, "head_dim": 64, "num_hidden_layers": 1}),
    );
    for ty in ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "IQ4_NL", "Q4_K", "Q5_K", "Q6_K"] {
        let ratio = damage_ratio(&sandbox, &format!("{ty} --token-embedding-type f16"));
        assert!(ratio < 0.8, "{ty}: {ratio}");
    }
}

#[test]
fn every_family_comes_closer_than_plain_rounding() {
    let golden = golden("logits.json");
    let families = Vec::from_iter(
        golden
            .as_object()
            .unwrap()
            .keys()
            .filter(|key| !["tokens", "positions"].contains(&key.as_str())),
    );
    assert!(families.len() >= 9);
    for family in families {
        let ratio = damage_ratio(&Sandbox::with(family, json!({})), "Q4_0 --token-embedding-type f16");
        // Random weights leave far less to gain than real ones, for which `real_model` has the higher bar.
        assert!(ratio < 0.9, "{family}: {ratio}");
    }
}

#[test]
fn the_same_seed_gives_the_same_bytes_and_is_recorded() {
    let sandbox = Sandbox::llama();
    sandbox.write("own.txt", "0".repeat(300));
    let calibrate = |flags| {
        assert_mentions(
            &sandbox
                .ok(&format!("{QUICK} --calibration-text own.txt toy out.gguf Q4_0 {flags}"))
                .out,
            &["with plain rounding"],
        );
        sandbox.tensors("out.gguf")
    };
    let first = calibrate("--seed 5 -t 1");
    assert!(first == calibrate("--seed 5 -t 2"));
    assert_eq!(
        ["seed", "tokens"].map(|key| sandbox.key("out.gguf", &format!("quantize.calibration.{key}")).unwrap()),
        ["5", "1324"]
    );
    assert!(first != calibrate("--seed 6"));
}

#[test]
fn keep_channels_leaves_the_norms_alone() {
    let sandbox = Sandbox::llama();
    let norms = |file| {
        Vec::from_iter(
            sandbox
                .tensors(file)
                .into_iter()
                .filter(|(name, _)| name.contains("norm")),
        )
    };
    sandbox.ok(&format!("{QUICK} toy.gguf rescaled.gguf Q4_0"));
    sandbox.ok(&format!("{QUICK} --keep-channels toy.gguf kept.gguf Q4_0"));
    assert!(norms("kept.gguf") == norms("toy.gguf") && norms("rescaled.gguf") != norms("toy.gguf"));
    assert_eq!(
        sandbox.key("kept.gguf", "quantize.calibration.rescaled").unwrap(),
        "false"
    );
}

#[test]
fn experts_that_saw_few_tokens_fall_back_and_the_summary_says_so() {
    let sandbox = Sandbox::with("qwen3moe", json!({"num_experts": 64}));
    let output = sandbox.ok("quantize --calibrate --calibration-tokens 128 toy.gguf out.gguf Q4_0");
    assert_mentions(&output.out, &["only weighted rounding, because too few tokens"]);
    assert_mentions(&output.err, &["will take roughly", "of memory"]);
}

#[test]
fn a_file_that_calibration_did_not_improve_is_not_handed_over() {
    // These weights lie exactly on Q4_0's grid, so plain rounding cannot be beaten.
    let sandbox = Sandbox::with("llama", json!({"tie_word_embeddings": true}));
    sandbox.ok("quantize --pure toy.gguf rounded.gguf Q4_0");
    sandbox.ok("quantize --allow-requantize rounded.gguf exact.gguf F32");
    sandbox.ok("quantize --pure exact.gguf plain.gguf Q4_0");
    assert_mentions(
        &sandbox.ok(&format!("{QUICK} --pure exact.gguf out.gguf Q4_0")).out,
        &["did not help"],
    );
    assert!(sandbox.read("out.gguf") == sandbox.read("plain.gguf"));
    sandbox.refuses(1, "quantize --calibrate toy.gguf F16", &["nothing to do"]);
}

#[test]
fn an_imatrix_has_llama_imatrixs_sums() {
    for name in ["wide", "experts"] {
        let toy = &golden("quantize.json")["toys"][name];
        let file = format!("{name}.imatrix.gguf");
        let sandbox = Sandbox::with(toy["config"].as_str().unwrap(), toy["settings"].clone());
        sandbox.copy_golden(&file);
        sandbox.write("text.txt", include_str!("../../src/evaluate/built_in.txt"));
        sandbox.ok("imatrix -m toy.gguf -f text.txt --chunks 2 -o ours.gguf");
        let theirs = Vec::from_iter(
            sandbox
                .tensors(&file)
                .into_iter()
                .filter(|(name, _)| !name.contains("ffn_gate_inp")),
        );
        assert_eq!(sandbox.tensors("ours.gguf").len(), theirs.len());
        for ((name, found), (their_name, expected)) in sandbox.tensors("ours.gguf").iter().zip(&theirs) {
            let numbers =
                |bytes: &[u8]| Vec::from_iter(bytes.as_chunks().0.iter().map(|&number| f32::from_le_bytes(number)));
            let gap: f32 = numbers(found)
                .iter()
                .zip(numbers(expected))
                .map(|(found, expected)| (found - expected).abs())
                .sum();
            assert!(
                name == their_name && gap < 0.02 * numbers(expected).iter().sum::<f32>(),
                "{name}"
            );
        }
    }
}
