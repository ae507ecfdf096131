//! Tests that an interrupted calibration resumes from its last finished layer and gives the same bytes.

use std::io::{BufRead, BufReader};
use std::process::Stdio;

use rustix::process::{Pid, Signal, kill_process};
use serde_json::json;

use crate::support::*;

/// The file in which [`COMMAND`] saves its finished layers.
const JOURNAL: &str = "out.gguf.ggmill-resume";
const COMMAND: &str = "quantize --calibrate --calibration-tokens 4096 toy out.gguf Q4_0";

/// Runs `command`, and sends it `signal` once it reports that `layer` is calibrated.
fn stop_after(sandbox: &Sandbox, command: &str, layer: usize, signal: Signal) {
    let mut child = sandbox
        .command(command)
        .stdout(Stdio::null())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let mut lines = BufReader::new(child.stderr.take().unwrap())
        .lines()
        .map_while(Result::ok);
    assert!(lines.any(|line| line.starts_with(&format!("calibrated layer {layer} of"))));
    kill_process(Pid::from_child(&child), signal).unwrap();
    assert!(!child.wait().unwrap().success() && !sandbox.path("out.gguf").exists());
}

/// Creates a toy with enough layers to interrupt. Also returns the output of an uninterrupted run.
fn deep_toy() -> (Sandbox, Vec<u8>) {
    let sandbox = Sandbox::with("llama", json!({"num_hidden_layers": 10}));
    sandbox.ok(COMMAND);
    let whole = sandbox.read("out.gguf");
    sandbox.remove("out.gguf");
    (sandbox, whole)
}

#[test]
fn the_same_command_goes_on_and_gives_the_same_bytes() {
    let (sandbox, whole) = deep_toy();
    let before = sandbox.listing();
    stop_after(&sandbox, COMMAND, 1, Signal::INT);
    stop_after(&sandbox, COMMAND, 5, Signal::KILL);
    let log = sandbox.ok(&format!("{COMMAND} -t 1")).err;
    assert!(
        log.contains("resuming")
            && log.contains("layer 10 of 10")
            && !log.contains("layer 5 of")
            && !log.contains("went back"),
        "{log}"
    );
    assert!(sandbox.read("out.gguf") == whole);
    sandbox.remove("out.gguf");
    assert_eq!(sandbox.listing(), before);
}

#[test]
fn a_target_size_takes_one_backward_pass_and_keeps_its_prices() {
    let sandbox = Sandbox::with("llama", json!({"num_hidden_layers": 10}));
    let command = COMMAND.replace("Q4_0", "--target-size Q5_0");
    let log = sandbox.ok(&command.replace("out.gguf", "whole.gguf")).err;
    assert_eq!(log.matches("went back through layer 1 of").count(), 1, "{log}");
    stop_after(&sandbox, &command, 1, Signal::KILL);
    let log = sandbox.ok(&command).err;
    assert!(log.contains("resuming") && !log.contains("went back"), "{log}");
    assert!(sandbox.read("out.gguf") == sandbox.read("whole.gguf") && !sandbox.path(JOURNAL).exists());
}

#[test]
fn caches_that_later_layers_share_are_saved_too() {
    let sandbox = Sandbox::with("gemma4", json!({}));
    let layers = sandbox
        .key("toy.gguf", "gemma4.block_count")
        .unwrap()
        .parse::<usize>()
        .unwrap();
    let command = COMMAND.replace("4096", "16384");
    sandbox.ok(&command.replace("out.gguf", "whole.gguf"));
    stop_after(&sandbox, &command, layers - 2, Signal::KILL);
    assert_mentions(&sandbox.ok(&command).err, &["resuming"]);
    assert!(sandbox.read("out.gguf") == sandbox.read("whole.gguf"));
}

#[test]
fn damaged_state_and_that_of_another_job_are_never_used() {
    let (sandbox, whole) = deep_toy();
    let finishes = |parts: &[&str]| {
        assert_mentions(&sandbox.ok(COMMAND).err, parts);
        assert!(sandbox.read("out.gguf") == whole && !sandbox.path(JOURNAL).exists());
        sandbox.remove("out.gguf");
    };
    stop_after(&sandbox, &format!("{COMMAND} --seed 1"), 2, Signal::INT);
    finishes(&["starting over"]);

    // One weight differs, in a file of the same name and size.
    let flip = |name: &str| {
        let mut bytes = sandbox.read(name);
        let at = bytes.len() - 100;
        bytes[at] ^= 1;
        sandbox.write(name, bytes);
    };
    flip("toy/model.safetensors");
    stop_after(&sandbox, COMMAND, 2, Signal::INT);
    flip("toy/model.safetensors");
    finishes(&["starting over"]);

    stop_after(&sandbox, COMMAND, 2, Signal::INT);
    flip(&format!("{JOURNAL}/tensors-0"));
    finishes(&["0 finished layers"]);

    stop_after(&sandbox, COMMAND, 2, Signal::INT);
    flip(&format!("{JOURNAL}/hessians-9"));
    finishes(&["resuming", "went back through layer 10"]);
}
