//! Tests faults in a running job's files on Unix: a model that is truncated or overwritten, and a write that fails.

use std::fs::File;
use std::io::{BufRead, BufReader, Write};
use std::process::{Command, Stdio};

use crate::support::*;

#[test]
fn a_model_that_changes_while_it_runs_ends_in_an_error_that_names_it() {
    let sandbox = Sandbox::llama();
    let original = sandbox.read("toy.gguf");
    let path = sandbox.path("toy.gguf");
    let cut = || File::create(&path).map(drop);
    let overwrite = || std::fs::write(&path, [&original[..], b"more"].concat());
    let rename_over = || std::fs::write(sandbox.path("new"), "").and(std::fs::rename(sandbox.path("new"), &path));
    for (change, status) in [(&cut as &dyn Fn() -> _, 1), (&overwrite, 1), (&rename_over, 0)] {
        sandbox.write("toy.gguf", &original);
        let mut command = sandbox.command("chat toy.gguf -p one -n 2 --json");
        let piped = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        let mut child = piped.spawn().unwrap();
        let mut replies = BufReader::new(child.stdout.take().unwrap());
        replies.read_line(&mut String::new()).unwrap();
        change().unwrap();
        child.stdin.take().unwrap().write_all(b"two\n").unwrap();
        let output = child.wait_with_output().unwrap();
        assert_eq!(output.status.code(), Some(status));
        let is_named = String::from_utf8_lossy(&output.stderr).contains("toy.gguf: it was cut short or overwritten");
        assert_eq!(is_named, status == 1);
    }
}

#[test]
fn no_command_loses_a_file_when_a_write_fails() {
    let sandbox = Sandbox::llama();
    sandbox.ok("quantize toy.gguf q.gguf Q4_0");
    sandbox.ok("split toy.gguf s --split-max-tensors 9999");
    for name in ["out.gguf", "out.dat", "out.svg", "out-00001-of-00001.gguf"] {
        sandbox.write(name, "older");
    }
    let before = sandbox.listing();
    for command in [
        "convert toy out.gguf",
        "quantize toy out.gguf Q8_0",
        "quantize toy out.gguf Q4_0 --calibrate",
        "repack q.gguf out.gguf",
        "edit q.gguf --set general.name=Other",
        "split q.gguf out --split-max-tensors 9999",
        "merge s-00001-of-00001.gguf out.gguf",
        "imatrix toy out.gguf --chunks 1 -c 32",
        "imatrix toy out.dat --chunks 1 -c 32",
        "validate q.gguf --base toy --chunks 1 --plot out.svg",
    ] {
        // `ulimit -f 1` makes every write beyond the first block of a file fail.
        let mut limited = Command::new("sh");
        limited
            .args(["-c", "ulimit -f 1; exec \"$@\"", "sh"])
            .args(Sandbox::words(&format!("{command} --yes")));
        let output = Output::of(limited.current_dir(sandbox.path("")));
        assert_eq!((output.status, &sandbox.listing()), (1, &before), "{command}");
        let target = command.split(' ').find(|word| word.starts_with("out"));
        assert_mentions(
            &output.err,
            &[target.unwrap_or("q.gguf"), "cannot write", "File too large"],
        );
    }
}
