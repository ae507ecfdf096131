//! Tests that the temporary `.partial` file of a killed run is removed by the next run.

use std::process::{Child, Stdio};

use crate::support::*;

/// Starts a calibration that would take minutes, and returns once it has created its temporary file.
fn slow_job(sandbox: &Sandbox, output: &str) -> Child {
    let before = sandbox.partial_files();
    let command = format!("quantize --calibrate --calibration-tokens 200000 toy.gguf {output} Q4_0");
    let mut child = sandbox.command(&command).stderr(Stdio::null()).spawn().unwrap();
    while sandbox.partial_files() == before {
        assert!(child.try_wait().unwrap().is_none());
        std::thread::sleep(std::time::Duration::from_millis(5));
    }
    child
}

#[test]
fn the_next_run_removes_what_a_killed_one_left_but_not_what_a_live_one_has() {
    let sandbox = Sandbox::llama();
    sandbox.write(".ggmill-notes.partial", "a person's own");
    let mut child = slow_job(&sandbox, "slow.gguf");
    sandbox.ok("quantize toy.gguf out.gguf Q4_0");
    let while_alive = sandbox.partial_files();
    child.kill().and_then(|()| child.wait()).unwrap();
    sandbox.ok("quantize toy.gguf out.gguf Q4_0");
    assert_eq!([while_alive, sandbox.partial_files()], [2, 1]);
}
