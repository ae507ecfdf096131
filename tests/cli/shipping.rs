//! What `validate` adds to help choose a file: built-in conversations, replies, speed, true type names, and advice.

use serde_json::{Value as Json, json};

use crate::conversations::with_chats;
use crate::support::*;

#[test]
fn replies_agree_with_greedy_runs_of_both_models() {
    let sandbox = with_chats(0);
    sandbox.ok("quantize toy.gguf q8.gguf Q8_0");
    // The penalty is part of what `run` does, so the comparison must follow it too.
    sandbox.ok("edit --in-place toy.gguf q.gguf q8.gguf --set general.sampling.penalty_repeat=1.3");
    let prompts = ["rye", "oats", "wheat", "barley", "millet", "spelt"];
    let records = prompts.map(|prompt| json!({"prompt": prompt, "completion": "yes"}));
    sandbox.write("chats.json", json!(records).to_string());
    let command = "validate toy.gguf q8.gguf q.gguf --base toy.gguf -f chats.json --replies 6 -n 12";
    let report = sandbox.ok(&format!("{command} --json")).json();
    let reply = |model: &str, prompt: &str| {
        let output = sandbox.ok(&format!("run {model} -p {prompt} --temp 0 -n 12 --json"));
        output.json()["text"].take()
    };
    let expected = prompts.map(|prompt| reply("toy.gguf", prompt));
    for (index, model) in ["toy.gguf", "q8.gguf", "q.gguf"].into_iter().enumerate() {
        let found = &report["models"][index]["replies"];
        let same: Vec<bool> = (0..6).map(|at| reply(model, prompts[at]) == expected[at]).collect();
        let unparted: Vec<bool> = found["parted_after"]
            .as_array()
            .unwrap()
            .iter()
            .map(Json::is_null)
            .collect();
        assert_eq!(unparted, same, "{model}");
        assert_eq!(
            (&found["total"], &found["same"]),
            (&json!(6), &json!(same.iter().filter(|same| **same).count()))
        );
        for worst in found["worst"].as_array().unwrap() {
            assert_eq!(worst["reply"], reply(model, worst["prompt"].as_str().unwrap()));
        }
    }
    assert!(report["models"][2]["replies"]["same"].as_u64() < Some(6));
    assert_mentions(
        &sandbox.ok(command).out,
        &["Same replies", "6 of 6", "Prompt: ", "The base"],
    );

    let built_in = sandbox
        .ok("validate q.gguf --base toy --chunks 2 --replies 5 -n 4 --json")
        .json();
    assert_eq!(built_in["models"][0]["replies"]["total"], 5);
}

#[test]
fn built_in_conversations_get_a_column_but_count_in_no_overall_figure_or_gate() {
    let sandbox = with_chats(0);
    sandbox.write("text.txt", include_str!("../../src/evaluate/built_in.txt"));
    let command = "validate q.gguf --base toy --chunks 3";
    let on_text = sandbox.ok(&format!("{command} -f text.txt --json")).json();
    let report = sandbox.ok(&format!("{command} --json")).json();
    let model = &report["models"][0];
    assert_eq!(
        (&report["tokens"], &model["kld_mean"]),
        (&on_text["tokens"], &on_text["models"][0]["kld_mean"])
    );
    assert_eq!(
        (&model["texts"][1]["name"], &report["texts"][1]["conversations"]),
        (&json!("chats"), &json!(3))
    );
    assert_mentions(&sandbox.ok(command).out, &["KLD on chats", "3 built-in conversations"]);

    let failed = sandbox.run(&format!("{command} --max-kld 0 --json")).json();
    assert_eq!(failed["models"][0]["failures"].as_array().unwrap().len(), 1);
    sandbox.ok("edit toy.gguf --remove tokenizer.chat_template");
    assert!(
        !sandbox
            .ok("validate toy.gguf --base toy.gguf --chunks 2")
            .out
            .contains("chats")
    );
}

#[test]
fn one_run_gives_json_a_table_and_a_plot_with_speed_and_memory() {
    let sandbox = with_chats(2);
    let command = "validate q.gguf --base toy -f chats.jsonl -c 300 --speed --json --markdown-file t.md --plot t.svg";
    let model = sandbox.ok(command).json()["models"][0].take();
    assert!(model["prompt_per_second"].as_f64() > Some(0.0) && model["tokens_per_second"].as_f64() > Some(0.0));
    let planned = sandbox.ok("quantize toy.gguf Q4_0 --dry-run -c 300 --json").json();
    assert_eq!(model["memory"], planned["outputs"][0]["memory"]);
    let table = String::from_utf8(sandbox.read("t.md")).unwrap();
    assert_mentions(
        &table,
        &["| Generation t/s | Memory |", "context of 300 tokens", "Ship "],
    );
    assert!(sandbox.read("t.svg").starts_with(b"<svg"));

    let long = sandbox
        .ok("validate q.gguf --base toy --speed -c 32768 --chunks 1 --json")
        .json();
    assert_eq!(
        (&long["context"], &long["base"]["memory"]["context"]),
        (&json!(512), &json!(32768))
    );

    sandbox.ok(command);
    sandbox.write("t.md", table.replace("Model", "File"));
    sandbox.refuses(1, command, &["t.md", "--yes"]);
    let onto_input = "validate q.gguf --base toy -f chats.jsonl --markdown-file chats.jsonl --yes";
    sandbox.refuses(1, onto_input, &["chats.jsonl"]);
}

#[test]
fn a_file_is_named_by_what_it_holds() {
    let sandbox = with_chats(1);
    // No row of this toy divides into blocks of 256, so other types stand in for all the K-quants.
    let types = sandbox.ok("quantize toy.gguf k.gguf Q4_K_M --json").json()["outputs"][0].take();
    let stand_in = types["types"]
        .as_array()
        .unwrap()
        .iter()
        .find(|share| share["type"] == "Q5_0");
    let percent = 100.0 * stand_in.unwrap()["weights"].as_f64().unwrap() / types["parameters"].as_f64().unwrap();
    let report = sandbox
        .ok("validate k.gguf q.gguf --base toy -f chats.jsonl --json")
        .json();
    assert_eq!(report["models"][0]["type"], "Q4_K_M");
    assert_mentions(
        report["models"][0]["label"].as_str().unwrap(),
        &["Q4_K_M (", &format!("{percent:.0}% Q5_0")],
    );
    assert_eq!(report["models"][1]["label"], "Q4_0");
}

#[test]
fn the_advice_is_the_smallest_file_that_passes_and_what_the_next_buys() {
    let sandbox = with_chats(10);
    sandbox.ok("quantize toy.gguf q5.gguf Q5_1");
    sandbox.ok("quantize toy.gguf q8.gguf Q8_0");
    let command = "validate q8.gguf q.gguf q5.gguf --base toy -f chats.jsonl";
    let report = sandbox.ok(&format!("{command} --json")).json();
    let kld = |index: usize| report["models"][index]["kld_mean"].as_f64().unwrap();
    let gated = format!("{command} --max-kld {}", (kld(1) + kld(2)) / 2.0);
    let advice = sandbox.run(&format!("{gated} --json")).json()["advice"].take();
    assert_eq!(
        (&advice["ship"], &advice["next_larger"]),
        (&json!("q5.gguf"), &json!("q8.gguf"))
    );
    let text = sandbox.run(&gated).out;
    assert_mentions(
        text.lines().last().unwrap(),
        &["Ship q5.gguf", "q8.gguf", &format!("{:.4}", kld(0))],
    );
    let none = sandbox.run(&format!("{command} --max-kld 0")).out;
    assert_mentions(none.lines().last().unwrap(), &["none passes the gate"]);
}
