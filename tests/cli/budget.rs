//! Tests quantizing to a size budget, with `--target-size`, `--target-bpw` and `--target-memory`.

use serde_json::json;

use crate::support::*;

/// Returns the mean KL divergence from `toy.gguf` of each of the space-separated `files`.
fn divergences(sandbox: &Sandbox, files: &str) -> Vec<f64> {
    let report = sandbox
        .ok(&format!("validate {files} --base toy.gguf -c 128 --chunks 8 --json"))
        .json();
    let models = report["models"].as_array().unwrap();
    models.iter().map(|model| model["kld_mean"].as_f64().unwrap()).collect()
}

/// Parses the N of the last "(N bytes)" in a message.
fn bytes_in(message: &str) -> usize {
    let (before, _) = message.rsplit_once(" bytes)").unwrap();
    before.rsplit_once('(').unwrap().1.parse().unwrap()
}

#[test]
fn a_measured_mix_is_no_larger_than_a_preset_and_closer_to_the_original() {
    let sandbox = Sandbox::with("llama", wide());
    sandbox.ok("imatrix -m toy.gguf -c 128 --chunks 4 -o imatrix");
    for preset in ["Q3_K_M", "IQ4_XS"] {
        sandbox.ok(&format!("quantize -y --imatrix imatrix toy.gguf preset.gguf {preset}"));
        let size = sandbox.read("preset.gguf").len();
        sandbox.ok(&format!("quantize -y --target-size {size} toy.gguf mixed.gguf"));
        assert!((size * 97 / 100..=size).contains(&sandbox.read("mixed.gguf").len()));
        let found = divergences(&sandbox, "mixed.gguf preset.gguf");
        assert!(found[0] < found[1], "{preset}: {found:?}");
    }
}

#[test]
fn a_tensor_that_changes_nothing_gets_the_smallest_type() {
    let sandbox = Sandbox::with("llama", wide());
    sandbox.edit_stored(|tensors| {
        let down = tensors
            .iter_mut()
            .find(|stored| stored.0 == "model.layers.0.mlp.down_proj.weight");
        down.unwrap().3.fill(0);
    });
    sandbox.ok("quantize --target-bpw 5 toy out.gguf");
    assert_eq!(sandbox.type_of("out.gguf", "blk.0.ffn_up.weight"), "IQ2_XXS");
    assert_ne!(sandbox.type_of("out.gguf", "blk.1.ffn_up.weight"), "IQ2_XXS");
    let weights = sandbox.ok("inspect out.gguf --json").json()["summary"]["parameters"]
        .as_u64()
        .unwrap();
    assert!(8 * sandbox.read("out.gguf").len() as u64 <= 5 * weights);
}

#[test]
fn a_preset_names_the_size_of_its_file() {
    let sandbox = Sandbox::with("llama", wide());
    sandbox.ok("quantize --target-size q4_k_m,Q5_0 toy.gguf mixes");
    for preset in ["Q4_K_M", "Q5_0"] {
        sandbox.ok(&format!("quantize -y toy.gguf preset.gguf {preset}"));
        let size = sandbox.read("preset.gguf").len();
        let mix = format!("mixes/toy-{preset}-size.gguf");
        assert!((size * 97 / 100..=size).contains(&sandbox.read(&mix).len()), "{preset}");
        assert_eq!(sandbox.key(&mix, "quantize.target.size_of").unwrap(), preset);
    }
}

/// Sums the divergences that a dry run gives for its tensors.
fn predicted_divergence(dry_run: &str) -> f64 {
    let prices = dry_run.split("adds a KLD of ").skip(1);
    prices
        .map(|rest| rest.split([';', '\n']).next().unwrap().parse::<f64>().unwrap())
        .sum()
}

#[test]
fn a_calibrated_mix_has_about_the_divergence_that_its_prices_predict() {
    let sandbox = Sandbox::with("llama", wide());
    let command =
        "quantize --calibrate --calibration-effort fast toy.gguf --token-embedding-type f16 --output-tensor-type f16";
    sandbox.ok(&format!("{command} preset.gguf Q3_K_M"));
    let mix = format!(
        "{command} mixed.gguf --target-size {}",
        sandbox.read("preset.gguf").len()
    );
    let dry_run = sandbox.ok(&format!("{mix} --dry-run"));
    assert!(dry_run.err.find("would take roughly").unwrap() < dry_run.err.find("went back through").unwrap());
    let predicted = predicted_divergence(&dry_run.out);

    sandbox.ok(&mix);
    let found = divergences(&sandbox, "mixed.gguf preset.gguf");
    assert!(found[0] < found[1], "{found:?}");
    assert!(
        (0.6..1.6).contains(&(found[0] / predicted)),
        "{found:?}, for {predicted}"
    );
}

#[test]
fn the_prices_of_the_embedding_and_the_output_matrix_are_about_what_they_cause() {
    for is_tied in [false, true] {
        let mut settings = wide();
        settings["tie_word_embeddings"] = is_tied.into();
        let sandbox = Sandbox::with("llama", settings);
        // The layers stay exact, and the limit leaves the others about four bits.
        let command = "quantize --calibrate --calibration-effort fast --tensor-type blk=f16 toy.gguf";
        sandbox.ok("quantize --tensor-type blk=f16 --pure toy.gguf preset.gguf Q4_0");
        let mix = format!(
            "{command} mixed.gguf --target-size {}",
            sandbox.read("preset.gguf").len()
        );
        let predicted = predicted_divergence(&sandbox.ok(&format!("{mix} --dry-run")).out);
        sandbox.ok(&mix);
        let found = divergences(&sandbox, "mixed.gguf")[0];
        assert!(
            (0.6..1.6).contains(&(found / predicted)),
            "{is_tied}: {found}, for {predicted}"
        );
    }
}

#[test]
fn the_smallest_size_that_an_error_names_is_exact() {
    let sandbox = Sandbox::llama();
    for flags in ["", "--calibrate --calibration-tokens 256"] {
        let command = |size: usize| format!("quantize -y {flags} --target-size {size} toy.gguf out.gguf");
        let least = bytes_in(&sandbox.run(&command(1)).err);
        sandbox.refuses(1, &command(least - 1), &["toy.gguf", "smallest possible"]);
        sandbox.ok(&command(least));
        assert!((least - 512..=least).contains(&sandbox.read("out.gguf").len()));
    }
    sandbox.refuses(1, "quantize --target-bpw 1 toy.gguf", &["bits for each weight"]);
}

#[test]
fn a_longer_context_leaves_less_for_the_file() {
    let sandbox = Sandbox::llama();
    let least = |context: usize| {
        bytes_in(
            &sandbox
                .run(&format!("quantize --target-memory 1M -c {context} toy.gguf"))
                .err,
        )
    };
    let cache = |context: usize| {
        let report = sandbox.ok(&format!("inspect toy.gguf --json -c {context}")).json();
        report["summary"]["memory"]["kv_cache_bytes"].as_u64().unwrap() as usize
    };
    assert_eq!(least(512) - least(256), cache(512) - cache(256));
    let sizes = [256, 512].map(|context| {
        sandbox.ok(&format!(
            "quantize --target-memory {} -c {context} toy.gguf out.gguf",
            least(512)
        ));
        sandbox.read("out.gguf").len()
    });
    assert!(sizes[0] > sizes[1] && sizes[0] - sizes[1] <= least(512) - least(256));
}

#[test]
fn overrides_and_runtimes_are_heeded_and_a_dry_run_says_why() {
    let sandbox = Sandbox::with("llama", wide());
    let command = "quantize --target-bpw 6 --runtime arclight --tensor-type attn_k=f16 toy.gguf out.gguf";
    let plan = sandbox.ok(&format!("{command} --dry-run")).out;
    assert!(!sandbox.path("out.gguf").exists());
    assert_mentions(
        &plan,
        &["measured: adds a KLD of", "would add", "--tensor-type attn_k=f16"],
    );
    sandbox.ok(&format!("{command} -t 1"));
    assert_eq!(bytes_in(&plan), sandbox.read("out.gguf").len());
    assert_eq!(sandbox.type_of("out.gguf", "blk.1.attn_k.weight"), "F16");
    sandbox.ok("check out.gguf --runtime arclight");
}

#[test]
fn several_targets_share_one_measurement() {
    let sandbox = Sandbox::llama();
    let output = sandbox.ok("quantize --target-bpw 6.5,9 toy files --validate -c 64 --chunks 2");
    assert_eq!(output.err.matches("layer 1 of").count(), 1);
    sandbox.ok("quantize --target-bpw 9 toy one.gguf -t 1");
    assert!(sandbox.read("files/toy-9bpw.gguf") == sandbox.read("one.gguf"));
    assert!(sandbox.read("files/toy-6.5bpw.gguf").len() < sandbox.read("one.gguf").len());
}

#[test]
fn experts_shared_caches_and_recurrent_layers_are_measured_too() {
    for family in ["qwen3moe", "gemma4", "spark2_5", "qwen35", "lfm2"] {
        let sandbox = Sandbox::with(family, json!({}));
        sandbox.ok("quantize toy.gguf preset.gguf Q5_0");
        let size = sandbox.read("preset.gguf").len();
        sandbox.ok(&format!("quantize -y --target-size {size} toy.gguf mixed.gguf"));
        let found = divergences(&sandbox, "mixed.gguf preset.gguf");
        assert!(found[0] < found[1], "{family}: {found:?}");
    }
}

#[test]
fn wrong_usage_is_named() {
    let sandbox = Sandbox::llama();
    for (arguments, problem) in [
        ("--target-size 1M toy.gguf Q4_0", "takes the place of TYPE"),
        ("--target-size 1M toy.gguf out.gguf Q4_0", "takes the place of TYPE"),
        ("--target-size 1M,2M toy.gguf out.gguf", "must be a folder"),
        ("--target-size 1M,1M toy.gguf", "given twice"),
        ("--target-size big toy.gguf", "such as 900M"),
        ("--target-bpw nan toy.gguf", "such as 3.5"),
        ("--target-size 1M --target-bpw 4 toy.gguf", "cannot be used with"),
        ("--target-size 1M -c 512 toy.gguf", "--target-memory"),
        ("toy.gguf", "TYPE is missing"),
    ] {
        sandbox.refuses(2, &format!("quantize {arguments}"), &[problem]);
    }
    sandbox.refuses(1, "quantize --target-size 1M toy.gguf toy.gguf", &["toy.gguf"]);
}
