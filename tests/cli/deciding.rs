//! Tests the reports that help to choose a quantization: a dry run's estimates, and the mark that `validate` puts on a
//! file when a smaller one is as good.

use serde_json::json;

use crate::support::*;

#[test]
fn a_dry_run_without_a_type_lists_the_size_and_memory_of_each() {
    let sandbox = Sandbox::with("llama", wide());
    let listing = sandbox.ok("quantize toy.gguf --dry-run -c 64 --json").json();
    let types = listing["types"].as_array().unwrap();
    assert!(types.is_sorted_by_key(|entry| entry["memory"]["weights_bytes"].as_u64()));
    assert!(types.iter().all(|entry| entry["type"] != "TQ2_0"));
    for name in ["Q4_K_M", "Q8_0"] {
        let entry = types.iter().find(|entry| entry["type"] == name).unwrap();
        let written = sandbox
            .ok(&format!("quantize -y toy.gguf out.gguf {name} --json"))
            .json();
        assert_eq!(entry["bytes"], sandbox.read("out.gguf").len());
        assert_eq!(
            written["outputs"][0]["files"],
            json!([{"path": "out.gguf", "bytes": entry["bytes"]}])
        );
        let planned = sandbox
            .ok(&format!("quantize toy.gguf {name} --dry-run -c 64 --json"))
            .json();
        assert_eq!(planned["outputs"][0]["memory"], entry["memory"]);

        // The KV cache holds keys and values, in two bytes each.
        let size = |key: &str| sandbox.key("out.gguf", key).unwrap().parse::<u64>().unwrap();
        let heads = size("llama.block_count") * size("llama.attention.head_count_kv");
        assert_eq!(entry["memory"]["kv_cache_bytes"], heads * 64 * 64 * 2 * 2);
    }
    assert_mentions(
        &sandbox.ok("quantize toy.gguf --dry-run").out,
        &["Memory to run", "needs --imatrix or --calibrate", "-c sets another"],
    );
}

#[test]
fn a_cache_in_q8_0_counts_for_less_memory() {
    let sandbox = Sandbox::with("llama", wide());
    let memory = |flags: &str| {
        let planned = sandbox.ok(&format!("quantize toy.gguf --dry-run --json -c 512 {flags}"));
        planned.json()["outputs"][0]["memory"].clone()
    };
    let bytes = |memory: &serde_json::Value, part: &str| memory[part].as_u64().unwrap();
    let plain = memory("Q4_0");
    let small = memory("Q4_0 -ctk q8_0 -ctv q8_0");
    // In Q8_0, 32 numbers take 34 bytes, where F16 takes 64.
    assert_eq!(
        64 * bytes(&small, "kv_cache_bytes"),
        34 * bytes(&plain, "kv_cache_bytes")
    );

    let limit = bytes(&small, "total_bytes");
    let fitted = memory(&format!("--target-memory {limit} -ctk q8_0 -ctv q8_0"));
    assert!(bytes(&fitted, "total_bytes") <= limit);
    assert!(bytes(&fitted, "weights_bytes") > bytes(&small, "weights_bytes") * 95 / 100);
    sandbox.refuses(2, "quantize toy.gguf Q4_0 -ctk q8_0", &["--dry-run"]);
}

#[test]
fn a_dry_run_gives_the_estimate_that_calibration_would() {
    let sandbox = Sandbox::llama();
    let command = "quantize toy.gguf out.gguf Q4_0 --calibrate --calibration-tokens 256 --rescale-channels";
    let planned = sandbox.ok(&format!("{command} --dry-run")).out;
    assert!(!sandbox.path("out.gguf").exists());
    assert_mentions(&planned, &["Runs in", "Calibrating on 256 tokens would take roughly"]);
    let memory = planned.rsplit(" and ").next().unwrap().strip_suffix(" here\n").unwrap();
    assert_mentions(&sandbox.ok(command).err, &[memory]);
    assert_mentions(
        &sandbox.ok("diff toy.gguf out.gguf").err,
        &["rescaled", "out.gguf", "validate"],
    );
    let report = sandbox
        .ok("validate out.gguf --base toy.gguf --chunks 1 --markdown")
        .out;
    assert_mentions(&report, &["| Type | Verdict |", "| Q4_0, calibrated |"]);
}

#[test]
fn a_file_is_marked_when_a_smaller_one_beats_it_or_ties() {
    let sandbox = Sandbox::llama();
    sandbox.ok("quantize toy.gguf good.gguf Q8_0");
    sandbox.ok("quantize toy.gguf small.gguf Q4_0");
    sandbox.ok("quantize small.gguf bloated.gguf F16 --allow-requantize");
    let text = include_str!("../../src/evaluate/built_in.txt");
    sandbox.write("a.txt", &text[..1000]);
    sandbox.write("b.txt", &text[1000..3000]);
    sandbox.ok(&format!(
        "edit good.gguf twin.gguf --set general.description={}",
        "x".repeat(99)
    ));
    let command = "validate good.gguf small.gguf bloated.gguf twin.gguf --base toy.gguf -c 128";

    let both = sandbox
        .ok(&format!("{command} -f a.txt -f b.txt --json --plot p.svg"))
        .json();
    let marks =
        [0, 1, 2, 3].map(|index| json!([both["models"][index]["beaten_by"], both["models"][index]["tied_with"]]));
    assert_eq!(
        json!(marks),
        json!([
            [null, "twin.gguf"],
            [null, null],
            ["good.gguf", null],
            [null, "good.gguf"]
        ])
    );
    assert_mentions(
        &String::from_utf8(sandbox.read("p.svg")).unwrap(),
        &["Q8_0: ", "; beaten", "; tied"],
    );

    let mut total = 0.0;
    for (index, name) in ["a.txt", "b.txt"].into_iter().enumerate() {
        let alone = sandbox.ok(&format!("{command} -f {name} --json")).json();
        let divergence = &alone["models"][1]["kld_mean"];
        assert_eq!(&both["models"][1]["texts"][index]["kld_mean"], divergence);
        total += divergence.as_f64().unwrap() * alone["tokens"].as_f64().unwrap();
    }
    let mean = total / both["tokens"].as_f64().unwrap();
    assert!((both["models"][1]["kld_mean"].as_f64().unwrap() / mean - 1.0).abs() < 1e-9);

    let output = sandbox.run(&format!("{command} -f a.txt -f b.txt --max-kld 0"));
    assert_eq!(output.status, 3);
    assert_mentions(
        &output.out,
        &[
            "KLD on a.txt",
            "KLD on b.txt",
            "beaten by good.gguf",
            "ties with good.gguf",
            "--max-kld 0 on b.txt",
        ],
    );
}
