//! Conversations as an input: which tokens are scored, the forms that are read, and what is refused.

use serde_json::{Value as Json, json};

use crate::support::*;

/// Returns `count` different pairs of a question and its answer.
fn pairs(count: usize) -> Vec<(String, String)> {
    let pair = |index| {
        (
            format!("What is in sack {index}?"),
            format!("Sack {index} holds rye.\nIt is dry."),
        )
    };
    (0..count).map(pair).collect()
}

/// Returns one line of JSON for each of `count` pairs, in the form that `record` gives it.
fn jsonl(count: usize, record: impl Fn(&str, &str) -> Json) -> String {
    let line = |(question, answer): &(String, String)| format!("{}\n", record(question, answer));
    pairs(count).iter().map(line).collect()
}

fn as_messages(question: &str, answer: &str) -> Json {
    json!({"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]})
}

/// Creates a sandbox with the Llama toy, its Q4_0 as `q.gguf`, and `count` conversations as `chats.jsonl`.
pub fn with_chats(count: usize) -> Sandbox {
    let sandbox = Sandbox::llama();
    sandbox.ok("quantize toy.gguf q.gguf Q4_0");
    sandbox.write("chats.jsonl", jsonl(count, as_messages));
    sandbox
}

/// Counts the tokens of `text`, with control tokens parsed.
fn token_count(sandbox: &Sandbox, text: &str) -> usize {
    sandbox.write("count.txt", text);
    let ids = sandbox.ok("tokenize toy.gguf -f count.txt --ids").json();
    ids.as_array().unwrap().len()
}

#[test]
fn replies_with_a_tool_call_and_thoughts_score_as_in_transformers() {
    let expected = golden("conversations.json");
    let sandbox = Sandbox::llama();
    sandbox.write("toy/chat_template.jinja", expected["template"].as_str().unwrap());
    sandbox.write("chats.json", expected["records"].to_string());
    let report = sandbox.ok("perplexity toy -f chats.json --json").json();
    assert_eq!(
        (&report["tokens"], &report["conversations"]),
        (&expected["tokens"], &json!(2))
    );
    let ratio = report["perplexity"].as_f64().unwrap() / expected["perplexity"].as_f64().unwrap();
    assert!((ratio - 1.0).abs() < 1e-3, "{ratio}");

    // ShareGPT has the call and its result as turns, and the tools within a string.
    let first = &expected["records"][0];
    let mut without_thought = first.clone();
    without_thought["messages"][1]["reasoning_content"] = Json::Null;
    sandbox.write("a.jsonl", without_thought.to_string());
    let turns = [
        ("human", "Weigh the second sack."),
        ("function_call", r#"{"name": "weigh", "arguments": "{\"sack\": 2}"}"#),
        ("observation", "25 kg"),
        ("gpt", "It weighs 25 kg."),
    ];
    let turns = turns.map(|(from, value)| json!({"from": from, "value": value}));
    sandbox.write(
        "b.jsonl",
        json!({"conversations": turns, "tools": first["tools"].to_string()}).to_string(),
    );
    assert_eq!(
        sandbox.ok("perplexity toy -f a.jsonl").out,
        sandbox.ok("perplexity toy -f b.jsonl").out
    );
}

#[test]
fn a_tool_call_that_the_template_leaves_out_is_not_scored_as_an_empty_reply() {
    let sandbox = Sandbox::llama();
    let mut record = golden("conversations.json")["records"][0].take();
    sandbox.write("chats.jsonl", record.to_string());
    let output = sandbox.ok("perplexity toy -f chats.jsonl --json");
    assert_eq!(
        output.json()["tokens"],
        token_count(&sandbox, "It weighs 25 kg.<|im_end|>")
    );
    assert_mentions(
        &output.err,
        &["a tool call that the chat template leaves out", "a thought"],
    );
    record["messages"].as_array_mut().unwrap().truncate(2);
    sandbox.write("chats.jsonl", record.to_string());
    sandbox.refuses(1, "perplexity toy -f chats.jsonl", &["tool calls", "leaves out"]);
}

#[test]
fn every_form_and_variant_of_the_same_data_gives_the_same_figures() {
    let sandbox = with_chats(10);
    let expected = sandbox.ok("perplexity q.gguf -f chats.jsonl --json").json();
    let replies = pairs(10).into_iter().map(|(_, answer)| format!("{answer}<|im_end|>"));
    assert_eq!(expected["tokens"], token_count(&sandbox, &replies.collect::<String>()));

    let plain = jsonl(10, as_messages);
    let records: Vec<Json> = plain.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let part = |role: &str, text: &str| json!({"role": role, "content": [{"type": "text", "text": text}]});
    let turn = |from: &str, value: &str| json!({"from": from, "value": value});
    let files = [
        (
            "a.jsonl",
            jsonl(10, |q, a| json!({"conversations": [turn("human", q), turn("gpt", a)]})),
        ),
        (
            "b.jsonl",
            jsonl(
                10,
                |q, a| json!({"instruction": q, "input": "", "output": a, "text": "unused"}),
            ),
        ),
        (
            "c.jsonl",
            jsonl(10, |q, a| json!({"prompt": q, "completion": a, "messages": null})),
        ),
        (
            "d.jsonl",
            jsonl(
                10,
                |q, a| json!({"prompt": [part("user", q)], "completion": [part("assistant", a)]}),
            ),
        ),
        (
            "e.jsonl",
            jsonl(10, |q, a| json!([part("user", q), part("assistant", a)])),
        ),
        ("f.JSONL", format!("\u{feff}\r\n{}", plain.replace('\n', "\r\n \r\n"))),
        ("g.json", serde_json::to_string_pretty(&records).unwrap()),
        ("h.json", plain.trim_end().into()),
        ("i.txt", plain.clone()),
    ];
    for (name, contents) in files {
        sandbox.write(name, contents);
        let found = sandbox.ok(&format!("perplexity q.gguf -f {name} --json")).json();
        assert_eq!(found, expected, "{name}");
    }
    let mut piped = sandbox.command("perplexity q.gguf -f - --json");
    let piped = piped.stdin(std::fs::File::open(sandbox.path("chats.jsonl")).unwrap());
    assert_eq!(Output::of(piped).json(), expected);
}

#[test]
fn a_bad_record_is_named_by_its_line_in_every_command() {
    let sandbox = with_chats(2);
    let good = jsonl(2, as_messages);
    let image = json!({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}).to_string();
    for (record, cause) in [
        (r#"{"messages": [{"role": "user", "content": "a"}"#, "invalid JSON"),
        (r#"{"question": "a", "answer": "b"}"#, "question, answer"),
        (r#"{"messages": [{"role": "robot", "content": "a"}]}"#, "robot"),
        (r#"{"messages": []}"#, "no messages"),
        (r#"{"instruction": "a"}"#, "no output"),
        (r#"{"text": 7}"#, "must be a string"),
        ("plain words", "invalid JSON"),
        (&image, "image_url"),
    ] {
        sandbox.write("bad.jsonl", format!("{good}\n{record}\n{good}"));
        sandbox.refuses(1, "perplexity q.gguf -f bad.jsonl", &["bad.jsonl: line 4", cause]);
    }
    for command in [
        "validate q.gguf --base toy -f bad.jsonl",
        "imatrix toy -o out -f bad.jsonl",
        "quantize toy out.gguf Q4_0 --validate -f bad.jsonl",
        "quantize toy out.gguf Q4_0 --calibrate --calibration-text bad.jsonl",
    ] {
        sandbox.refuses(1, command, &["bad.jsonl: line 4"]);
    }
    sandbox.write("list.json", "[\n{\"text\": \"a\"},\n{\n\"txt\": \"b\"}\n]");
    sandbox.refuses(1, "perplexity q.gguf -f list.json", &["list.json: line 3", "txt"]);
    sandbox.write("huge.jsonl", json!({"text": "a".repeat(9 << 20)}).to_string());
    sandbox.refuses(1, "perplexity q.gguf -f huge.jsonl", &["line 1", "8.00 MiB"]);
    sandbox.write("qa.txt", jsonl(50, |q, a| json!({"question": q, "answer": a})));
    sandbox.refuses(1, "perplexity q.gguf -c 16 -f qa.txt", &["qa.txt: line 1", "question"]);
    sandbox.write("empty.jsonl", "\n");
    sandbox.refuses(1, "perplexity q.gguf -f empty.jsonl", &["empty.jsonl", "no records"]);
    for (name, contents, reader) in [("t.csv", "a,b", "read_csv"), ("t.bin", "PAR1\x15", "read_parquet")] {
        sandbox.write(name, contents);
        sandbox.refuses(1, &format!("perplexity q.gguf -f {name}"), &[reader, "t.jsonl"]);
    }
}

#[test]
fn a_text_record_is_scored_whole_and_a_long_one_is_cut() {
    let sandbox = with_chats(3);
    let long = "the mill ".repeat(50);
    sandbox.write(
        "texts.jsonl",
        format!("{}\n{}", json!({"text": "rye"}), json!({"text": long})),
    );
    let (short_len, long_len) = (token_count(&sandbox, "rye"), token_count(&sandbox, &long));
    let whole = sandbox.ok("perplexity q.gguf -f texts.jsonl --json").json();
    assert_eq!(
        (&whole["tokens"], &whole["cut"]),
        (&json!(short_len + long_len - 2), &json!(0))
    );
    let cut = sandbox.ok("perplexity q.gguf -f texts.jsonl -c 32 --json").json();
    assert_eq!((&cut["tokens"], &cut["cut"]), (&json!(short_len + 32 - 2), &json!(1)));

    let prompt = "<|im_start|>user\nWhat is in sack 0?<|im_end|>\n<|im_start|>assistant\n";
    let context = token_count(&sandbox, prompt) + 5;
    let output = sandbox.ok(&format!("validate q.gguf --base toy -f chats.jsonl -c {context}"));
    assert_mentions(&output.out, &["15 tokens", "3 records (3 cut at"]);
    sandbox.refuses(1, "perplexity q.gguf -f chats.jsonl -c 8", &["no reply starts", "-c"]);
}

#[test]
fn text_with_turn_markers_is_refused_until_a_flag_says_what_they_are() {
    let sandbox = with_chats(1);
    let rendered = "<|im_start|>user\nHi <unk><|im_end|>\n".repeat(20);
    sandbox.write("chat.txt", &rendered);
    sandbox.write("chat.jsonl", json!({"text": rendered}).to_string());
    for command in [
        "perplexity q.gguf -c 16 -f chat.txt",
        "perplexity q.gguf -f chat.jsonl",
        "validate q.gguf --base toy -c 16 -f chat.txt",
        "imatrix toy -o out -c 16 -f chat.txt",
        "quantize toy out.gguf Q4_0 --calibrate --calibration-tokens 256 --calibration-text chat.txt",
    ] {
        sandbox.refuses(1, command, &["chat.", "<|im_", "--parse-special", "--no-parse-special"]);
        sandbox.ok(&format!("{command} --parse-special"));
    }
    for (flag, tokenize_flag) in [("--parse-special", ""), ("--no-parse-special", "--no-parse-special")] {
        let ids = sandbox
            .ok(&format!("tokenize toy -f chat.txt --ids {tokenize_flag}"))
            .json();
        let report = sandbox
            .ok(&format!("perplexity q.gguf -f chat.jsonl -c 4096 --json {flag}"))
            .json();
        assert_eq!(report["tokens"], ids.as_array().unwrap().len() - 1);
    }
    sandbox.write("wiki.txt", "the <unk> mill <|endoftext|> ".repeat(20));
    sandbox.ok("perplexity q.gguf -c 16 -f wiki.txt");
}

#[test]
fn an_importance_matrix_counts_every_token_of_the_conversations() {
    let sandbox = with_chats(4);
    sandbox.ok("imatrix toy -f chats.jsonl -o out.gguf");
    let turns = |(question, answer)| {
        format!("<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n{answer}<|im_end|>")
    };
    let expected = token_count(&sandbox, &pairs(4).into_iter().map(turns).collect::<String>());
    let imatrix = sandbox.gguf("out.gguf");
    assert_eq!(
        floats(imatrix.tensor_data("blk.0.ffn_up.weight.counts").unwrap()),
        [expected as f32]
    );
}

#[test]
fn calibrating_and_judging_on_one_file_holds_a_fifth_back() {
    let sandbox = with_chats(10);
    let calibrate = "quantize toy out.gguf Q4_0 --calibrate --calibration-tokens 1024 --json --calibration-text";
    let output = sandbox.ok(&format!("{calibrate} chats.jsonl --validate -f chats.jsonl"));
    assert_mentions(&output.err, &["chats.jsonl", "held back"]);
    let (together, file) = (output.json(), sandbox.read("out.gguf"));

    // The same comes of dividing the file by hand.
    let lines = jsonl(10, as_messages);
    for (name, is_held_back) in [("seen.jsonl", false), ("unseen.jsonl", true)] {
        let own = lines
            .lines()
            .enumerate()
            .filter(|(index, _)| (index % 5 == 0) == is_held_back);
        sandbox.write(name, own.map(|(_, line)| line).collect::<Vec<_>>().join("\n"));
    }
    let apart = sandbox
        .ok(&format!("{calibrate} seen.jsonl --validate -f unseen.jsonl"))
        .json();
    assert!(sandbox.read("out.gguf") == file);
    assert_eq!(together["validation"]["conversations"], 2);
    assert_eq!(
        together["validation"]["models"][0]["kld_mean"],
        apart["validation"]["models"][0]["kld_mean"]
    );
    assert!(together["outputs"][0]["calibration"]["tokens"].as_u64().unwrap() > 1024);

    sandbox.write("text.txt", include_str!("../../src/evaluate/built_in.txt"));
    let report = sandbox
        .ok(&format!("{calibrate} text.txt --validate -f text.txt -c 64"))
        .json();
    let whole = sandbox.ok("perplexity toy -f text.txt -c 64 --json").json();
    assert_eq!(report["validation"]["texts"][0]["held_back"], true);
    assert!(report["validation"]["chunks"].as_u64().unwrap() * 3 < whole["chunks"].as_u64().unwrap() * 2);
}

#[test]
fn a_template_that_differs_on_the_users_conversations_fails_the_model() {
    let sandbox = with_chats(2);
    let template = sandbox.ok("inspect toy.gguf --key tokenizer.chat_template").out;
    sandbox.write(
        "t.jinja",
        format!("{{% if messages[0].role != 'system' %}}Hi{{% endif %}}{template}"),
    );
    sandbox.ok("edit q.gguf --chat-template-file t.jinja");
    sandbox.ok("validate q.gguf --base toy --chunks 2");
    assert_eq!(sandbox.run("validate q.gguf --base toy -f chats.jsonl").status, 3);
}
