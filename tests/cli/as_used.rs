//! Tests that `validate`, `check` and `hash` cover what matters in use besides the weights: a file's tokenizer, its BOS
//! and EOS tokens, its chat template, and all of its shards.

use serde_json::{Value as Json, json};

use crate::support::*;

/// Validates a copy of the toy that `edit` has changed. Returns the exit status and the model's report.
fn validate_edited(sandbox: &Sandbox, change: &[&str], flags: &str) -> (i32, Json) {
    let edit = Output::of(sandbox.command("edit toy.gguf edited.gguf --force").args(change));
    assert_eq!(edit.status, 0, "{}", edit.err);
    let output = sandbox.run(&format!(
        "validate edited.gguf --base toy -c 64 --chunks 1 --json {flags}"
    ));
    (output.status, output.json()["models"][0].take())
}

#[test]
fn each_difference_is_named_and_one_that_changes_the_ids_fails() {
    let sandbox = Sandbox::llama();
    let commented = format!(
        "{{# A comment #}}{}",
        sandbox.key("toy.gguf", "tokenizer.chat_template").unwrap()
    );
    let commented = format!("tokenizer.chat_template={commented}");
    for (change, part, changes_ids) in [
        (["--set", "tokenizer.ggml.merges=[\"Ġ t\"]"], "tokenizer", true),
        (["--set", "tokenizer.ggml.pre=unheard-of"], "tokenizer", true),
        (["--set", "tokenizer.ggml.add_bos_token=true"], "start token", true),
        (["--set", "tokenizer.ggml.bos_token_id=0"], "start token", false),
        (["--set", "tokenizer.ggml.eos_token_id=1"], "end token", false),
        (["--set", "tokenizer.ggml.eot_token_id=40"], "end token", false),
        (["--set", "tokenizer.ggml.add_eos_token=true"], "end token", true),
        (["--chat-template", "llama3"], "chat template", true),
        (["--remove", "tokenizer.chat_template"], "chat template", true),
        (["--set", &commented], "chat template", false),
        (
            ["--set", "tokenizer.ggml.suppress_tokens=[2]"],
            "suppressed tokens",
            false,
        ),
        (["--set", "llama.context_length=64"], "context length", false),
    ] {
        let (status, model) = validate_edited(&sandbox, &change, "");
        let verdict = model["verdict"].as_str().unwrap();
        assert!(
            verdict.contains(part) && !verdict.contains("identical"),
            "{change:?}: {verdict}"
        );
        assert_eq!(model["differences"][0]["changes_ids"], changes_ids, "{change:?}");
        assert_eq!(
            (status, &model["passed"]),
            (if changes_ids { 3 } else { 0 }, &json!(!changes_ids))
        );
        assert_eq!(model["kld_mean"], 0.0);

        let (status, model) = validate_edited(&sandbox, &change, "--allow-tokenizer-mismatch");
        assert_eq!(status, 0);
        assert_mentions(model["verdict"].as_str().unwrap(), &[part]);
    }
    let (status, model) = validate_edited(&sandbox, &["--set", "general.name=Other"], "");
    assert_eq!((status, &model["verdict"]), (0, &json!("identical")));
}

#[test]
fn a_file_with_other_ids_beats_no_other_and_replaces_no_older_output() {
    let sandbox = Sandbox::llama();
    let broken = "--override-kv tokenizer.ggml.add_bos_token=bool:true";
    sandbox.ok("quantize toy good.gguf Q4_0");
    let good = sandbox.read("good.gguf");
    let output = sandbox.run(&format!(
        "quantize toy good.gguf Q4_0 --validate -c 64 --chunks 1 {broken}"
    ));
    assert_eq!(output.status, 3);
    assert_mentions(&output.out, &["FAILED", "start token", "--allow-tokenizer-mismatch"]);
    assert!(sandbox.read("good.gguf") == good);
    let report = sandbox
        .run("validate good.gguf good.rejected.gguf --base toy -c 64 --chunks 1 --json")
        .json();
    assert_eq!(report["models"][0]["tied_with"], Json::Null);
}

#[test]
fn lost_merges_are_a_fault_even_without_the_original() {
    let sandbox = Sandbox::llama();
    let edit = "edit toy.gguf --set tokenizer.ggml.merges=[\"Ġ\\u0020t\"]";
    // The toy has 25 merges, each of which makes one token.
    sandbox.refuses(1, edit, &["cannot make 24 of the 25 tokens", "--force"]);
    sandbox.ok(&format!("{edit} --force"));
    let output = sandbox.run("check toy.gguf");
    assert_eq!(output.status, 3);
    assert_mentions(&output.out, &["tokenizer.ggml.merges"]);
}

#[test]
fn an_override_that_breaks_the_tokenizer_is_refused_as_an_edit_is() {
    let sandbox = Sandbox::llama();
    for (key, ty, value) in [
        ("tokenizer.ggml.eos_token_id", "int", "99999"),
        ("tokenizer.chat_template", "str", "hello"),
    ] {
        let command = format!("quantize toy q.gguf Q4_0 --override-kv {key}={ty}:{value}");
        sandbox.refuses(1, &command, &["after this change", "--force"]);
        sandbox.ok(&format!("{command} --force"));
        assert_eq!(sandbox.key("q.gguf", key).unwrap(), value);
    }
}

#[test]
fn an_end_token_that_cannot_end_a_reply_is_reported() {
    let sandbox = Sandbox::llama();
    sandbox.ok("edit toy.gguf --set tokenizer.ggml.suppress_tokens=[2]");
    assert_mentions(&sandbox.ok("check toy.gguf").out, &["<|im_end|>", "never sampled"]);

    // GGUF has keys for the first three.
    sandbox.write("toy/generation_config.json", r#"{"eos_token_id": [2, 40, 41, 42]}"#);
    assert_mentions(&sandbox.ok("convert toy -o a.gguf").out, &["does not end at token 42"]);
    assert_eq!(
        sandbox.ok("convert toy -o a.gguf --json").json()["lost_end_tokens"],
        json!([42])
    );
}

#[test]
fn a_first_shards_manifest_covers_the_set() {
    let sandbox = Sandbox::llama();
    sandbox.ok("split toy.gguf s --split-max-tensors 12");
    let [first, second] = ["s-00001-of-00002.gguf", "s-00002-of-00002.gguf"];
    let manifest = sandbox.ok(&format!("hash {first}")).out;
    let of_second = sandbox.ok(&format!("hash {second}")).out;
    sandbox.write("set.sha256", &manifest);
    sandbox.write("first.sha256", manifest.strip_suffix(&of_second).unwrap());
    sandbox.ok(&format!("hash {first} --check set.sha256"));
    let output = sandbox.run(&format!("hash {first} --check first.sha256"));
    assert_eq!(output.status, 3);
    assert_mentions(&output.err, &["does not cover", second]);

    let mut bytes = sandbox.read(second);
    let at = bytes.len() / 2;
    bytes[at] ^= 1;
    sandbox.write(second, bytes);
    let output = sandbox.run(&format!("hash {first} --check set.sha256 --json"));
    assert_eq!(output.status, 3);
    assert_eq!(output.json()["check"]["differing"][1], second);
    sandbox.remove(second);
    sandbox.refuses(1, &format!("hash {first} --check set.sha256"), &[second]);
}
