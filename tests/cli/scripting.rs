//! Tests what scripts rely on: JSON output, quiet mode, standard input, exit statuses, and llama.cpp's flags.

use std::fs::File;

use serde_json::{Value as Json, json};

use crate::support::*;

/// Runs ggmill with `input` on its standard input.
fn piped(sandbox: &Sandbox, command: &str, input: &str) -> Output {
    sandbox.write("input", input);
    Output::of(
        sandbox
            .command(command)
            .stdin(File::open(sandbox.path("input")).unwrap()),
    )
}

#[test]
fn each_command_has_json_and_can_be_quiet() {
    let sandbox = Sandbox::llama();
    for (command, member) in [
        ("convert toy -o f.gguf", "/files/0/bytes"),
        ("convert toy --dry-run", "/tensors/0/type"),
        (
            "quantize toy q.gguf Q4_0 --validate --chunks 1",
            "/validation/models/0/kld_mean",
        ),
        (
            "quantize toy c.gguf Q4_0 --calibrate --calibration-tokens 128",
            "/outputs/0/calibration/kld_plain",
        ),
        ("repack -y q.gguf r.gguf", "/layout/tensors"),
        ("imatrix -m toy -o i.gguf --chunks 1 -c 64", "/tensors"),
        ("run -m toy -p hi -n 2", "/ending"),
        ("chat -m toy -p hi -n 2", "/content"),
        ("tokenize -m toy -p hi", "/pieces/1"),
        ("bench -m toy -p 4 -n 0 -r 1", "/0/avg_ts"),
        ("check toy", "/passed"),
        ("hash q.gguf", "/tensors/token_embd.weight"),
        ("diff toy c.gguf", "/equal_tensors"),
        ("edit q.gguf --set general.name=Q", "/changes/general.name/new"),
        ("split q.gguf s --split-max-tensors 9999", "/files/0/path"),
        ("merge s-00001-of-00001.gguf m.gguf", "/bytes"),
    ] {
        let output = sandbox.ok(&format!("{command} --json -q"));
        assert!(
            output.json().pointer(member).is_some_and(|value| !value.is_null()),
            "{command}"
        );
        assert_eq!(output.err, "", "{command}");
    }
    sandbox.write("manifest", sandbox.ok("hash q.gguf").out);
    assert_eq!(
        sandbox.ok("hash q.gguf --check manifest --json").json()["check"]["passed"],
        true
    );
    sandbox.refuses(1, "-q inspect missing.gguf", &["missing.gguf"]);
}

#[test]
fn a_text_can_come_from_standard_input() {
    let sandbox = Sandbox::llama();
    let expected = sandbox.ok("tokenize toy -p hi --ids").out;
    assert_eq!(piped(&sandbox, "tokenize toy -f - --ids", "\u{feff}hi").out, expected);
    let expected = sandbox.ok("run toy -p hi -s 1 -n 9").out;
    assert_eq!(piped(&sandbox, "run toy -f - -s 1 -n 9", "hi\r\n").out, expected);
    // This is "hi" in UTF-16, with a byte order mark.
    sandbox.write("wide.txt", b"\xff\xfeh\0i\0");
    sandbox.refuses(1, "run toy -f wide.txt", &["wide.txt", "must be saved as UTF-8"]);
}

#[test]
fn models_and_outputs_can_be_given_in_either_way() {
    let sandbox = Sandbox::llama();
    sandbox.ok("quantize toy.gguf expected.gguf Q8_0");
    for command in [
        "quantize -m toy.gguf -o out.gguf Q8_0",
        "quantize toy.gguf Q8_0 --output=out.gguf -t 1",
        "edit -o out.gguf --model expected.gguf --chat-template-file toy/tokenizer_config.json",
    ] {
        sandbox.ok(command);
        assert!(sandbox.read("out.gguf") == sandbox.read("expected.gguf"), "{command}");
        sandbox.remove("out.gguf");
    }
    sandbox.ok("convert toy out.gguf");
    assert!(sandbox.read("out.gguf") == sandbox.read("toy.gguf"));
    assert_eq!(
        sandbox.ok("inspect -m toy.gguf").out,
        sandbox.ok("inspect toy.gguf").out
    );
    sandbox.refuses(2, "run -m toy.gguf -p hi extra", &["extra"]);
    sandbox.refuses(2, "diff toy.gguf -o out.gguf", &["-o"]);
}

#[test]
fn llama_cpps_flags_work_or_are_said_not_to_apply() {
    let sandbox = Sandbox::llama();
    let expected = sandbox.ok("run -m toy.gguf --system Hm -p -ngl -n 9 -s 1 --repeat-last-n 9999");
    assert!(!expected.err.contains("does not apply"));
    let output =
        sandbox.ok("run -ngl 99 -fa on toy.gguf -sys Hm -p -ngl -b=512 -n 9 -s 1 --repeat-last-n -1 --mlock -ctk f16");
    assert_eq!(output.out, expected.out);
    assert_mentions(
        &output.err,
        &["-ngl does not apply", "-fa does not apply", "--mlock does not apply"],
    );
    for (flags, parts) in [
        ("--mirostat 2", ["--mirostat", "does not apply"]),
        ("-np 2", ["-np", "does not apply"]),
        ("--temp -1", ["--temp", "0 or more"]),
        ("--top-p 95", ["--top-p", "from 0 to 1"]),
    ] {
        sandbox.refuses(2, &format!("run -m toy.gguf -p hi {flags}"), &parts);
    }
}

#[test]
fn an_impossible_job_is_refused_by_the_name_of_its_flag() {
    let sandbox = Sandbox::llama();
    sandbox.refuses(2, "bench toy -p 0 -n 0", &["-p and -n"]);
    sandbox.refuses(1, "bench toy -p 100000000000", &["memory", "with -p, -n or -d"]);
    sandbox.refuses(1, "imatrix toy i.gguf --chunks 0", &["--chunks"]);
    sandbox.refuses(1, "imatrix toy i.gguf -c 1000000000", &["memory", "with -c"]);
    sandbox.edit_json("toy/config.json", |config| config["num_hidden_layers"] = json!(4097));
    sandbox.refuses(1, "convert toy", &["num_hidden_layers is 4097", "4096"]);
}

#[test]
fn a_piped_chat_has_a_line_for_each_reply_and_fails_if_it_drops_a_turn() {
    let sandbox = Sandbox::llama();
    let turns = format!("one\\\ntwo\n{}\nthree\n", "long ".repeat(99));
    let output = piped(&sandbox, "chat toy -n 3 -c 128 --temp 0 --json", &turns);
    assert_eq!(output.status, 1);
    assert_mentions(&output.err, &["1 turn got no reply"]);
    let replies: Vec<_> = output
        .out
        .lines()
        .map(|line| serde_json::from_str::<Json>(line).unwrap())
        .collect();
    let alone = piped(&sandbox, "run toy -n 3 --temp 0 --json -f -", "one\ntwo").json();
    assert_eq!(replies.len(), 2);
    assert_eq!(replies[0]["prompt_tokens"], alone["prompt_tokens"]);
}

#[test]
#[cfg_attr(windows, ignore = "no file can have such a name")]
fn a_files_name_stays_text_in_a_table_of_speeds() {
    let sandbox = Sandbox::llama();
    sandbox.write("=1+\x1b|.gguf", sandbox.read("toy.gguf"));
    let command = "bench -m =1+\x1b|.gguf,toy.gguf -p 1 -n 0 -r 1";
    assert_mentions(
        &sandbox.ok(&format!("{command} -o csv")).out,
        &[r#""'=1+\u{1b}|.gguf""#],
    );
    assert_mentions(&sandbox.ok(command).out, &[r"\|.gguf"]);
}

#[test]
fn a_long_text_scores_as_its_start_does() {
    let sandbox = Sandbox::llama();
    let text = include_str!("../../src/evaluate/built_in.txt");
    let score = |text: &str| piped(&sandbox, "perplexity toy -f - -c 16 --chunks 3 --json", text).json();
    assert_eq!(score(&text.repeat(200)), score(&text[..200]));
}

#[test]
fn repack_says_which_cpus_its_result_suits() {
    let sandbox = Sandbox::llama();
    sandbox.ok("quantize toy q.gguf Q4_0");
    assert_mentions(&sandbox.ok("repack q.gguf r.gguf --layout 4x4").out, &["Raspberry Pi"]);
    assert_mentions(&sandbox.ok("repack -y q.gguf r.gguf").err, &["picked for this CPU"]);
}

#[test]
fn a_forgotten_output_or_model_never_makes_an_edit_in_place() {
    let sandbox = Sandbox::llama();
    let original = sandbox.read("toy.gguf");
    sandbox.refuses(2, "edit toy.gguf --set general.name=A -o", &["value is required", "-o"]);
    sandbox.refuses(2, "edit -o toy.gguf --set general.name=A", &["no model"]);
    assert!(sandbox.read("toy.gguf") == original);
}
