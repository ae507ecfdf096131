//! Tests that `quantize --calibrate` is reproducible and beats plain rounding, and that `imatrix` agrees with
//! llama-imatrix.

use serde_json::json;

use crate::support::*;

/// The start of a command that calibrates on few tokens, to keep the tests fast.
const QUICK: &str = "quantize --calibrate --calibration-tokens 1024";

/// Quantizes the toy with and without calibration, and returns the ratio of their KL divergences on held-out text. A
/// ratio below 1 means that calibration helped.
fn divergence_ratio(sandbox: &Sandbox, flags: &str) -> f64 {
    sandbox.ok(&format!("quantize -y toy.gguf plain.gguf {flags}"));
    sandbox.ok(&format!("{QUICK} -y toy.gguf calibrated.gguf {flags}"));
    let layout = |file| {
        sandbox
            .gguf(file)
            .tensors()
            .iter()
            .map(|info| (info.name().to_owned(), info.tensor_type(), info.byte_len()))
            .collect::<Vec<_>>()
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
    for ty in "Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 IQ4_NL IQ4_XS Q2_K Q3_K_S Q4_K Q5_K Q6_K".split(' ') {
        let ratio = divergence_ratio(&sandbox, &format!("{ty} --token-embedding-type f16"));
        assert!(ratio < 0.8, "{ty}: {ratio}");
    }
}

#[test]
fn codebook_types_come_closer_too_and_their_channels_are_rescaled_only_on_request() {
    let sandbox = Sandbox::with(
        "llama",
        json!({"hidden_size": 256, "intermediate_size": 512, "head_dim": 64, "num_hidden_layers": 1}),
    );
    for ty in ["iq2_s", "iq3_s"] {
        let flags = format!("Q8_0 --force --token-embedding-type f16 --tensor-type ffn={ty}");
        let ratio = divergence_ratio(&sandbox, &flags);
        assert!(ratio < 0.8, "{ty}: {ratio}");
        let norm = |file| {
            sandbox
                .tensors(file)
                .into_iter()
                .find(|(name, _)| name.contains("ffn_norm"))
        };
        assert!(norm("calibrated.gguf") == norm("plain.gguf"));
        sandbox.ok(&format!("{QUICK} --rescale-channels toy.gguf calibrated.gguf {flags}"));
        assert!(norm("calibrated.gguf") != norm("plain.gguf"));
    }
}

#[test]
fn every_family_comes_closer_than_plain_rounding() {
    let golden = golden("logits.json");
    let families: Vec<_> = golden
        .as_object()
        .unwrap()
        .keys()
        .filter(|key| !["tokens", "positions"].contains(&key.as_str()))
        .collect();
    assert!(families.len() >= 9);
    for family in families {
        let ratio = divergence_ratio(&Sandbox::with(family, json!({})), "Q4_0 --token-embedding-type f16");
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
fn channels_are_rescaled_only_on_request() {
    let sandbox = Sandbox::llama();
    let norms = |file| {
        sandbox
            .tensors(file)
            .into_iter()
            .filter(|(name, _)| name.contains("norm"))
            .collect::<Vec<_>>()
    };
    sandbox.ok(&format!("{QUICK} --rescale-channels toy.gguf rescaled.gguf Q4_0"));
    sandbox.ok(&format!("{QUICK} --keep-channels toy.gguf kept.gguf Q4_0"));
    sandbox.ok(&format!("{QUICK} toy.gguf default.gguf Q4_0"));
    assert!(sandbox.read("default.gguf") == sandbox.read("kept.gguf"));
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
fn weights_on_a_grid_that_plain_rounding_misses_are_kept_exactly() {
    let sandbox = Sandbox::with("llama", json!({"torch_dtype": "float32"}));
    // These weights are like those after quantization-aware training with the levels -7 to 7.
    sandbox.edit_stored(|tensors| {
        for (_, _, _, bytes) in tensors.iter_mut().filter(|tensor| tensor.2.len() == 2) {
            for block in bytes.as_chunks_mut::<4>().0.chunks_mut(32) {
                let peak = block.iter().map(|&x| f32::from_le_bytes(x).abs()).fold(0.0, f32::max);
                let scale = half::f16::from_f32(peak / 7.0).to_f32();
                for x in block {
                    // Adding 0.0 turns -0.0 into 0.0.
                    *x = ((f32::from_le_bytes(*x) / scale).round() * scale + 0.0).to_le_bytes();
                }
            }
        }
    });
    for ty in ["f32", "f16", "bf16"] {
        sandbox.ok(&format!("convert -y toy --outtype {ty} -o stored.gguf"));
        let is_unchanged = |flags: &str| {
            let output = sandbox.ok(&format!("quantize --pure stored.gguf out.gguf Q4_0 {flags}"));
            sandbox.ok(&format!("quantize --allow-requantize out.gguf back.gguf {ty}"));
            let differences = sandbox.ok("diff stored.gguf back.gguf --json").json();
            sandbox.remove("back.gguf");
            let is_same = |tensor: &serde_json::Value| tensor["error"]["max"] == 0.0;
            (
                differences["tensors"].as_object().unwrap().values().all(is_same),
                output,
            )
        };
        let (unchanged, plain) = is_unchanged("");
        assert!(!unchanged);
        assert_mentions(&plain.err, &["already lie on a grid", "--calibrate"]);
        let (unchanged, calibrated) = is_unchanged("--calibrate");
        assert!(unchanged, "{ty}");
        assert_mentions(&calibrated.out, &["Kept 16 tensors exactly"]);
    }
}

#[test]
fn the_effort_sets_the_tokens_and_the_search() {
    let sandbox = Sandbox::llama();
    sandbox.ok("quantize --calibrate --calibration-effort fast toy fast.gguf Q4_0");
    assert_eq!(sandbox.key("fast.gguf", "quantize.calibration.tokens").unwrap(), "2048");
    sandbox.ok("quantize --calibrate --calibration-effort best --calibration-tokens 2048 toy best.gguf Q4_0");
    assert!(sandbox.tensors("best.gguf") != sandbox.tensors("fast.gguf"));
    sandbox.refuses(2, "quantize --calibration-effort best toy Q4_0", &["--calibrate"]);
}

#[test]
fn an_embedding_alone_comes_closer_whether_or_not_it_is_tied() {
    for is_tied in [false, true] {
        let sandbox = Sandbox::with("llama", json!({"tie_word_embeddings": is_tied}));
        let ratio = divergence_ratio(&sandbox, "Q8_0 --token-embedding-type q4_0");
        assert!(ratio < 0.9, "{is_tied}: {ratio}");
    }
}

#[test]
fn a_template_that_prints_the_time_does_not_change_the_bytes() {
    let sandbox = Sandbox::llama();
    let turns = "{% for message in messages %}{{ message.content }}{% endfor %}";
    sandbox.write("clock.jinja", format!("{{{{ strftime_now('%S.%f') }}}} {turns}"));
    sandbox.ok("edit toy.gguf --chat-template-file clock.jinja");
    sandbox.write("other.jinja", format!("Hello {turns}"));
    sandbox.ok("edit toy.gguf other.gguf --chat-template-file other.jinja");
    let tensors = |source: &str| {
        sandbox.ok(&format!(
            "quantize -y --calibrate --calibration-effort fast --calibration-tokens 4096 {source} out.gguf Q4_0"
        ));
        sandbox.tensors("out.gguf")
    };
    let first = tensors("toy.gguf");
    assert!(tensors("toy.gguf") == first);
    assert!(tensors("other.gguf") != first);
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
        let theirs: Vec<_> = sandbox
            .tensors(&file)
            .into_iter()
            .filter(|(name, _)| !name.contains("ffn_gate_inp"))
            .collect();
        assert_eq!(sandbox.tensors("ours.gguf").len(), theirs.len());
        for ((name, found), (their_name, expected)) in sandbox.tensors("ours.gguf").iter().zip(&theirs) {
            let gap: f32 = floats(found)
                .iter()
                .zip(floats(expected))
                .map(|(found, expected)| (found - expected).abs())
                .sum();
            assert!(
                name == their_name && gap < 0.02 * floats(expected).iter().sum::<f32>(),
                "{name}"
            );
        }
    }
}
