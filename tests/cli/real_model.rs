//! Tests a real model, SmolLM2-135M-Instruct, against llama.cpp's figures. Run these with `make test-real`, which needs
//! the network once.

use crate::support::*;

/// Creates a sandbox with the model as `F16.gguf`, using the user's own Hub cache.
fn with_smollm2() -> Sandbox {
    let sandbox = Sandbox::new();
    let mut fetch = sandbox.command("convert HuggingFaceTB/SmolLM2-135M-Instruct --outtype f16 -o F16.gguf");
    let output = Output::of(fetch.env_remove("HF_HUB_OFFLINE").env_remove("HF_HUB_CACHE"));
    assert_eq!(output.status, 0, "{}", output.err);
    sandbox
}

#[test]
#[ignore = "downloads a model"]
fn calibration_halves_the_divergence_of_llama_quantizes_q4_0() {
    let sandbox = with_smollm2();
    sandbox.ok("quantize --calibrate --calibration-tokens 4096 F16.gguf calibrated.gguf Q4_0");
    let report = sandbox.ok("validate calibrated.gguf --base F16.gguf --json").json();
    let plain = golden("smollm2.json")["q4_0_kld"].as_f64().unwrap();
    assert!(
        report["models"][0]["kld_mean"].as_f64().unwrap() < 0.5 * plain,
        "{report}"
    );
}

#[test]
#[ignore = "downloads a model"]
fn smollm2_converts_quantizes_and_scores_as_in_llama_cpp() {
    let sandbox = with_smollm2();
    let expected = golden("smollm2.json");
    for (ty, digest) in expected["tensor_digests"].as_object().unwrap() {
        let file = format!("{ty}.gguf");
        if ty != "F16" {
            sandbox.ok(&format!("quantize F16.gguf {file} {ty}"));
        }
        assert_eq!(
            sha256(
                &sandbox
                    .tensors(&file)
                    .into_iter()
                    .flat_map(|(_, bytes)| bytes)
                    .collect::<Vec<_>>()
            ),
            *digest,
            "{ty}"
        );
    }

    let report = sandbox.ok("validate Q4_0.gguf --base F16.gguf --json").json();
    let off_by = |found: &serde_json::Value, name: &str| {
        (found.as_f64().unwrap() / expected[name].as_f64().unwrap() - 1.0).abs()
    };
    assert!(
        off_by(&report["base"]["perplexity"], "f16_perplexity") < 0.002,
        "{report}"
    );
    assert!(off_by(&report["models"][0]["kld_mean"], "q4_0_kld") < 0.05, "{report}");
}
