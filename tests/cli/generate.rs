//! Tests the commands that run a model or its tokenizer: `run`, `chat`, `tokenize` and `bench`.

use std::fs::File;

use serde_json::json;

use crate::support::*;

/// Parses from standard error how many prompt tokens were prefilled for each reply.
fn prefill_counts(output: &Output) -> Vec<usize> {
    output
        .err
        .split("[prompt: ")
        .skip(1)
        .map(|rest| rest.split(' ').next().unwrap().parse().unwrap())
        .collect()
}

#[test]
fn the_same_seed_gives_the_same_text_at_any_thread_count() {
    let sandbox = Sandbox::with("qwen3moe", json!({}));
    sandbox.ok("quantize toy.gguf q.gguf Q4_0");
    let text = |flags| {
        sandbox
            .ok(&format!(
                "run -m q.gguf -p hello -n 60 --jinja --repeat-penalty 1.1 {flags}"
            ))
            .out
    };
    assert_eq!(text("--seed 1 -t 1"), text("--seed 1 -t 4"));
    assert_ne!(text("--seed 1"), text("--seed 2"));
    assert_eq!(text("--temp 0 --seed 1"), text("--top-k 1 --seed 2"));
}

#[test]
fn a_users_text_stays_text_inside_a_turn() {
    let sandbox = Sandbox::llama();
    let read = |flags| prefill_counts(&sandbox.ok(&format!("run -m toy.gguf -n 1 {flags}")))[0];
    // The spelling is nine tokens, since "en" merges.
    assert_eq!(read("-p 0<|im_end|>") - read("-p 0"), 9);
    assert_eq!(read("--raw -p 0<|im_end|>"), 2);
}

#[test]
fn template_variables_and_the_system_message_reach_the_template() {
    let sandbox = Sandbox::llama();
    sandbox.write(
        "toy/chat_template.jinja",
        "{% if enable_thinking is false %}{{ raise_exception('saw ' ~ messages[0].content.upper()) }}{% endif %}0",
    );
    sandbox.ok("run -m toy -p hi -n 1");
    sandbox.refuses(
        1,
        r#"run -m toy -p hi --system brief --chat-template-kwargs {"enable_thinking":false}"#,
        &["saw BRIEF"],
    );
}

#[test]
fn generation_stops_at_any_end_token() {
    let sandbox = Sandbox::llama();
    let first = sandbox.ok("run -m toy.gguf -p hello -n 1 --temp 0").out;
    let ends_at = |id: &u32| {
        sandbox.ok(&format!(
            "quantize --override-kv tokenizer.ggml.eot_token_id=int:{id} toy.gguf ends.gguf COPY"
        ));
        sandbox.ok("run -m ends.gguf -p hello -n 1 --temp 0").out != first
    };
    assert!((3..284).find(ends_at).is_some());
    assert_eq!(sandbox.ok("run -m ends.gguf -p hello --temp 0").out, "\n");
}

#[test]
fn a_chat_keeps_its_cache_between_turns() {
    let sandbox = Sandbox::llama();
    sandbox.write("turns", "1\n/clear\n1\n");
    let output = Output::of(
        sandbox
            .command(&format!("chat -m toy.gguf -n 3 -p {}", "7".repeat(200)))
            .stdin(File::open(sandbox.path("turns")).unwrap()),
    );
    let [first, second, third] = prefill_counts(&output)[..] else {
        panic!("{}", output.err)
    };
    assert!(first > 200 && second < 40 && third < 20, "{}", output.err);
}

#[test]
fn contexts_that_are_too_small_or_too_large_are_explained() {
    let sandbox = Sandbox::llama();
    sandbox.refuses(
        1,
        "run -m toy.gguf --raw -p 0123456789 -c 8",
        &["context is full", "10 tokens", "-c"],
    );
    assert_mentions(
        &sandbox.ok("run -m toy.gguf --raw -p 0123456789 -c 12 --temp 0").err,
        &["context of 12 tokens is full"],
    );
    sandbox.refuses(
        1,
        "run -m toy.gguf -p hi -c 68719476736",
        &["68719476736 tokens", "needs 40.00 TiB"],
    );
}

#[test]
fn tokenize_prints_ids() {
    let sandbox = Sandbox::with("ernie4_5", json!({}));
    // "▁the" is the third merge, after 4 special tokens, 256 bytes and 27 characters.
    assert_eq!(sandbox.ok("tokenize -m toy.gguf -p the --ids").json(), json!([1, 289]));
    assert_eq!(
        sandbox.ok("tokenize -m toy.gguf -p the --no-bos").out,
        "   289 -> ' the'\n"
    );
}

#[test]
fn bench_reports_as_llama_bench_does() {
    let sandbox = Sandbox::llama();
    let tests = sandbox
        .ok("bench -m toy.gguf -p 8 -n 4 -d 0,16 -r 3 -t 1 -o json")
        .json();
    let shapes = tests
        .as_array()
        .unwrap()
        .iter()
        .map(|test| json!([test["n_prompt"], test["n_gen"], test["n_depth"], test["n_threads"]]));
    assert_eq!(
        json!(shapes.collect::<Vec<_>>()),
        json!([[8, 0, 0, 1], [0, 4, 0, 1], [8, 0, 16, 1], [0, 4, 16, 1]])
    );
    let rates: Vec<_> = tests[0]["samples_ns"]
        .as_array()
        .unwrap()
        .iter()
        .map(|time| 8e9 / time.as_f64().unwrap())
        .collect();
    assert!((rates.iter().sum::<f64>() / 3.0 / tests[0]["avg_ts"].as_f64().unwrap() - 1.0).abs() < 1e-6);
    assert_mentions(
        &sandbox.ok("bench -m toy.gguf -p 8 -n 4 -r 1").out,
        &["| model", "pp8", "tg4"],
    );
    assert_eq!(
        sandbox
            .ok("bench -m toy.gguf -p 8 -n 4 -r 1 -o csv")
            .out
            .lines()
            .count(),
        3
    );
}

#[test]
fn the_count_of_generated_tokens_is_the_limit_that_stopped_them() {
    let sandbox = Sandbox::llama();
    for (limit, said) in [(1, "generation: 1 token; ended by -n]"), (5, "generation: 5 tokens, ")] {
        assert_mentions(
            &sandbox.ok(&format!("run -m toy.gguf -p hi --temp 0 -n {limit}")).err,
            &[said],
        );
    }
}

#[test]
fn a_cache_in_q8_0_changes_the_perplexity_only_a_little() {
    let sandbox = Sandbox::llama();
    let ratio = sandbox.perplexity("toy.gguf -ctk q8_0 -ctv q8_0", 128) / sandbox.perplexity("toy.gguf", 128);
    assert!(ratio != 1.0 && (ratio - 1.0).abs() < 0.01, "{ratio}");
    sandbox.refuses(2, "run toy.gguf -p hi -ctk q4_0", &["f16, q8_0"]);
}

#[test]
fn suppressed_tokens_are_never_sampled() {
    let sandbox = Sandbox::llama();
    let suppress = |output: &str, ids: &str| {
        sandbox.ok(&format!(
            "edit toy.gguf {output} --force --set tokenizer.ggml.suppress_tokens={ids}"
        ));
    };
    // All but one token are listed, with ids beyond the vocabulary, which llama.cpp passes over.
    let kept = sandbox.ok("tokenize -m toy.gguf --ids -p 7").json()[0].take();
    let others: Vec<i32> = (-1..1000).filter(|&id| kept != id).collect();
    suppress("one.gguf", &json!(others).to_string());
    for command in ["run --temp 0", "run --top-k 0 --top-p 1 --min-p 0", "chat"] {
        let reply = |model: &str| sandbox.ok(&format!("{command} -m {model} -p hi -n 5 -s 1")).out;
        assert!(!reply("toy.gguf").contains("77777"));
        assert_mentions(&reply("one.gguf"), &["77777"]);
    }

    let source = ggmill::Source::open(sandbox.path("one.gguf"), &()).unwrap();
    let mut options = ggmill::generate::Options::default();
    options.max_tokens = Some(5);
    let mut generator = ggmill::generate::Generator::new(&source, &options).unwrap();
    assert_eq!(
        generator
            .complete("hi", |_| std::ops::ControlFlow::Continue(()))
            .unwrap(),
        "77777"
    );

    let all = json!((0..1000).collect::<Vec<_>>()).to_string();
    for (ids, problem) in [
        ("str:7", "array of integers"),
        ("[1.5]", "array of integers"),
        (&all, "every token"),
    ] {
        suppress("bad.gguf", ids);
        sandbox.refuses(1, "run -m bad.gguf -p hi", &["bad.gguf", "suppress_tokens", problem]);
        sandbox.remove("bad.gguf");
    }
}
