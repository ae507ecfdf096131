//! `perplexity` and `validate`.

use serde_json::json;

use crate::support::*;

#[test]
fn perplexity_is_llama_perplexitys() {
    for (family, expected) in golden("perplexity.json").as_object().unwrap() {
        let sandbox = Sandbox::with(family, json!({}));
        sandbox.write(
            "téxt.txt",
            format!("\u{feff}{}", include_str!("../../src/evaluate/built_in.txt").replace('\n', "\r\n")),
        );
        let found = sandbox.ok("perplexity -m toy.gguf -f téxt.txt -c 128 --chunks 6 --json").json();
        assert_eq!((&found["tokens"], &found["chunks"]), (&json!(6 * 63), &json!(6)));
        for figure in ["perplexity", "standard_error"] {
            assert!(
                (found[figure].as_f64().unwrap() / expected[figure].as_f64().unwrap() - 1.0).abs() < 0.002,
                "{family}: {found}"
            );
        }
    }
}

#[test]
fn a_model_against_itself_scores_exactly_zero() {
    let sandbox = Sandbox::llama();
    sandbox.ok("quantize toy.gguf q.gguf Q4_0");
    for pair in ["q.gguf --base q.gguf", "toy.gguf --base toy"] {
        let model = &sandbox.ok(&format!("validate {pair} --chunks 2 --max-kld 0 --json")).json()["models"][0];
        let figures =
            ["kld_mean", "kld_p99", "perplexity_ratio", "top1_agreement"].map(|name| model[name].as_f64().unwrap());
        assert_eq!(figures, [0.0, 0.0, 1.0, 1.0]);
    }
}

#[test]
fn every_type_runs_and_more_bits_come_closer() {
    let (sandbox, types) = (Sandbox::with("llama", wide()), ["F32", "Q8_0", "Q6_K", "Q5_K_S", "Q4_K_S", "TQ2_0"]);
    for ty in types {
        sandbox.ok(&format!("quantize --force --pure toy.gguf {ty} {ty}"));
    }
    let report = sandbox.ok(&format!("validate {} --base toy -c 128 --chunks 2 --json", types.join(" "))).json();
    let divergences =
        Vec::from_iter(report["models"].as_array().unwrap().iter().map(|model| model["kld_mean"].as_f64().unwrap()));
    assert!(divergences.is_sorted() && divergences[0].abs() < 1e-5 && divergences[4] < 0.3, "{divergences:?}");
}

#[test]
fn a_failed_gate_gives_status_3_and_keeps_the_file() {
    let sandbox = Sandbox::llama();
    let output = sandbox.run("quantize --validate --chunks 1 --max-kld 1e-6 toy q.gguf Q4_0");
    assert_eq!(output.status, 3);
    assert_mentions(&output.out, &["Wrote q.gguf", "Mean KLD", "FAILED", "--max-kld"]);
    let output = sandbox.run("validate q.gguf toy.gguf --base toy --chunks 1 --max-kld 1e-6 --json");
    assert_eq!(
        (output.status, &output.json()["models"][0]["passed"], &output.json()["models"][1]["passed"]),
        (3, &json!(false), &json!(true))
    );
    assert_eq!(sandbox.run("validate q.gguf --base toy --chunks 1 --max-ppl-ratio 0.5").status, 3);
    sandbox.ok("validate q.gguf --base toy --chunks 1 --max-kld 9 --max-ppl-ratio 9");
}

#[test]
fn unusable_texts_and_pairs_are_explained() {
    let sandbox = Sandbox::llama();
    sandbox.refuses(1, "perplexity -m toy.gguf -p 0123456789", &["has 10 tokens", "at least 1024"]);
    sandbox.refuses(1, "quantize --validate -p 0123456789 toy.gguf Q4_0", &["has 10 tokens"]);
    sandbox.write("latin1.txt", b"caf\xe9");
    sandbox.refuses(1, "perplexity -m toy.gguf -f latin1.txt", &["latin1.txt", "UTF-8"]);
    sandbox.checkpoint("other", "ernie4_5", json!({}));
    sandbox.refuses(1, "validate other --base toy.gguf", &["other", "vocabulary differs", "token 0"]);
}
