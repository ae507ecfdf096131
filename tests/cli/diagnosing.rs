//! Tests that `check` finds wrong chat templates and end tokens, and that the `edit` commands it suggests repair them.

use serde_json::json;

use crate::support::*;

/// Checks `file`, runs the repair command of each warning, and returns the warnings' descriptions.
fn repair(sandbox: &Sandbox, file: &str) -> Vec<String> {
    let report = sandbox.ok(&format!("check {file} --json")).json();
    let mut problems = Vec::new();
    for warning in report["warnings"].as_array().unwrap() {
        sandbox.ok(warning["repair"].as_str().unwrap().strip_prefix("ggmill ").unwrap());
        problems.push(warning["problem"].as_str().unwrap().into());
    }
    problems
}

#[test]
fn another_models_template_and_a_plain_end_token_are_found_and_mended() {
    let sandbox = Sandbox::llama();
    let reply = |file: &str| sandbox.ok(&format!("run {file} -p hi -n 20 --temp 0 --verbose-prompt"));
    let good = reply("toy.gguf");
    assert_mentions(&good.err, &["1 -> '<|im_start|>'", "; ended by "]);

    let notes = sandbox.ok("edit toy.gguf bad.gguf --chat-template llama3 --set tokenizer.ggml.eos_token_id=13");
    assert_mentions(&notes.err, &["not tokens", "plain text"]);
    assert_mentions(
        &sandbox.ok("check bad.gguf").out,
        &["no faults, 2 warnings", "  ggmill edit bad.gguf --"],
    );
    assert_mentions(&sandbox.ok("inspect bad.gguf --filter eos").out, &["13  Ċ"]);
    sandbox.ok("edit bad.gguf copied.gguf --copy-tokenizer-from toy");
    assert!(sandbox.read("copied.gguf") == sandbox.read("toy.gguf"));

    let problems = repair(&sandbox, "bad.gguf");
    assert_mentions(&problems[0], &["<|start_header_id|>, <|end_header_id|>, <|eot_id|>"]);
    assert_mentions(&problems[1], &["eos_token_id is 13", r#""\n""#]);
    assert!(repair(&sandbox, "bad.gguf").is_empty());
    assert_eq!(reply("bad.gguf").out, good.out);
}

#[test]
fn a_turn_that_no_end_token_ends_is_found_and_an_empty_reply_is_explained() {
    let sandbox = Sandbox::llama();
    sandbox.write(
        "t.jinja",
        "{% for message in messages %}{{ message.content }}<|im_start|>{% endfor %}",
    );
    sandbox.ok("edit toy.gguf --chat-template-file t.jinja");
    assert_mentions(&repair(&sandbox, "toy.gguf")[0], &["<|im_start|>", "no end token"]);
    assert_eq!(sandbox.key("toy.gguf", "tokenizer.ggml.eot_token_id").unwrap(), "1");

    let ends_at_once = (3..284).find_map(|id| {
        sandbox.ok(&format!("edit toy.gguf --set tokenizer.ggml.eos_token_id={id}"));
        Some(sandbox.ok("run toy.gguf -p hi -n 1 --temp 0").err).filter(|notes| notes.contains("the end token"))
    });
    assert_mentions(&ends_at_once.unwrap(), &["the reply is empty", "ggmill check"]);
}

#[test]
fn no_family_gets_a_warning() {
    for entry in std::fs::read_dir("testdata/configs").unwrap() {
        let path = entry.unwrap().path();
        let sandbox = Sandbox::with(path.file_stem().unwrap().to_str().unwrap(), json!({}));
        assert_eq!(
            sandbox.ok("check toy.gguf --json").json()["warnings"],
            json!([]),
            "{path:?}"
        );
    }
    let sandbox = Sandbox::llama();
    let zephyr =
        "{% for message in messages %}<|{{ message.role }}|>\n{{ message.content }}{{ eos_token }}{% endfor %}";
    sandbox.write("t.jinja", zephyr);
    assert_eq!(sandbox.ok("edit toy.gguf --chat-template-file t.jinja").err, "");
}

#[test]
fn edit_does_not_write_a_wrong_repair() {
    let sandbox = Sandbox::llama();
    let template = sandbox.key("toy.gguf", "tokenizer.chat_template");
    sandbox.ok("edit toy.gguf --remove tokenizer.chat_template");
    sandbox.ok("edit toy.gguf --chat-template-file toy/tokenizer_config.json");
    assert_eq!(sandbox.key("toy.gguf", "tokenizer.chat_template"), template);

    sandbox.checkpoint("other", "gemma3", json!({}));
    for (change, cause) in [
        ("--chat-template-file toy/config.json", "no chat_template"),
        (
            "--set tokenizer.chat_template=chatml",
            "leaves out what the messages say",
        ),
        ("--set tokenizer.ggml.eos_token_id=128009", "there are only"),
        ("--copy-tokenizer-from other", "cannot take the tokenizer of other"),
    ] {
        sandbox.refuses(1, &format!("edit toy.gguf {change}"), &[cause]);
    }
    sandbox.ok("edit toy.gguf --set tokenizer.chat_template=chatml --force");
    assert_mentions(&repair(&sandbox, "toy.gguf")[0], &["leaves out"]);
}
