//! Tests that mistakes with output files, such as swapped arguments, concurrent edits or mixed-up shards, never destroy
//! a model.

use std::os::unix::fs::{FileTypeExt, symlink};
use std::process::{Command, Stdio};

use serde_json::json;

use crate::support::*;

/// Creates a sandbox with `toy.gguf` and its quantizations `q4.gguf` and `q8.gguf`.
fn with_quantized() -> Sandbox {
    let sandbox = Sandbox::llama();
    sandbox.ok("quantize toy.gguf q4.gguf Q4_0");
    sandbox.ok("quantize toy.gguf q8.gguf Q8_0");
    sandbox
}

/// Runs ggmill on a pseudo-terminal with `typed` as the user's input, and returns the exit status.
#[cfg(target_os = "linux")]
fn on_terminal(sandbox: &Sandbox, arguments: &str, typed: &str) -> i32 {
    use rustix::pty::{self, OpenptFlags};
    use std::{fs::File, io::Write};

    let keyboard = pty::openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC).unwrap();
    pty::grantpt(&keyboard).and_then(|()| pty::unlockpt(&keyboard)).unwrap();
    let name = pty::ptsname(&keyboard, []).unwrap().into_string().unwrap();
    let terminal = || File::options().read(true).write(true).open(&name).unwrap();
    let mut command = sandbox.command(arguments);
    command.stdin(terminal()).stderr(terminal());
    let mut keyboard = File::from(keyboard);
    keyboard.write_all(typed.as_bytes()).unwrap();
    Output::of(&mut command).status
}

#[test]
fn a_link_is_followed_and_a_pipe_refused() {
    let sandbox = with_quantized();
    symlink("target.gguf", sandbox.path("link.gguf")).unwrap();
    for ty in ["4", "8"] {
        sandbox.ok(&format!("quantize toy.gguf link.gguf Q{ty}_0 --yes"));
        assert!(sandbox.path("link.gguf").is_symlink());
        assert!(sandbox.read("target.gguf") == sandbox.read(&format!("q{ty}.gguf")));
    }

    assert!(
        Command::new("mkfifo")
            .arg(sandbox.path("pipe"))
            .status()
            .unwrap()
            .success()
    );
    symlink("pipe", sandbox.path("to-pipe")).unwrap();
    for command in [
        "quantize toy pipe Q4_0",
        "convert toy -o to-pipe",
        "imatrix -m toy -o pipe",
        "merge q4.gguf pipe",
    ] {
        sandbox.refuses(1, command, &["pipe", "not a regular file"]);
    }
    assert!(sandbox.path("pipe").metadata().unwrap().file_type().is_fifo());
}

#[test]
fn swapped_arguments_never_replace_the_original() {
    let sandbox = with_quantized();
    for command in [
        "quantize q4.gguf toy.gguf Q4_0",
        "quantize q8.gguf toy.gguf F16 --allow-requantize -y",
        "repack q4.gguf toy.gguf",
        "edit q4.gguf toy.gguf --set a.b=1",
    ] {
        sandbox.refuses(1, command, &["toy.gguf", "unquantized form", "swapped"]);
    }
    for command in [
        "quantize q4.gguf toy/model.safetensors Q4_0",
        "imatrix -m q4.gguf -o toy.gguf -c 8 --chunks 1",
    ] {
        sandbox.refuses(1, command, &["holds a model's weights"]);
    }
    // A copy in floats that was made from the quantized file has nothing to lose.
    for _ in 0..2 {
        sandbox.ok("quantize q8.gguf floats.gguf F16 --allow-requantize");
    }
}

#[test]
#[cfg(target_os = "linux")]
fn a_person_is_asked_and_a_script_refused_before_another_model_goes() {
    let sandbox = with_quantized();
    let q8 = sandbox.read("q8.gguf");
    let glob = "edit q4.gguf q8.gguf --set general.license=mit";
    for answer in ["n\n", "\n"] {
        assert_eq!(on_terminal(&sandbox, glob, answer), 1);
        assert!(sandbox.read("q8.gguf") == q8);
    }
    for (flag, typed) in [("", "y\n"), ("--yes", "n\n")] {
        sandbox.write("q8.gguf", &q8);
        assert_eq!(on_terminal(&sandbox, &format!("{glob} {flag}"), typed), 0);
        assert!(sandbox.tensors("q8.gguf") == sandbox.tensors("q4.gguf"));
    }
    sandbox.write("q8.gguf", &q8);
    sandbox.refuses(1, glob, &["q8.gguf", "a different model (toy, Q8_0", "--yes"]);

    // The same weights again are no loss.
    assert_eq!(on_terminal(&sandbox, "quantize toy q4.gguf Q4_0", "n\n"), 0);
    assert_eq!(sandbox.ok("quantize toy q4.gguf Q4_0").err, "");
}

#[test]
fn edits_in_place_at_once_all_count() {
    let sandbox = Sandbox::llama();
    let edit = |number| {
        sandbox
            .command(&format!("edit toy.gguf --set a.k{number}=1"))
            .stdout(Stdio::null())
            .spawn()
            .unwrap()
    };
    for mut child in (0..8).map(edit).collect::<Vec<_>>() {
        assert!(child.wait().unwrap().success());
    }
    assert!((0..8).all(|number| sandbox.key("toy.gguf", &format!("a.k{number}")).is_some()));
}

#[test]
fn shards_of_two_files_are_no_model() {
    let sandbox = with_quantized();
    for name in ["q4", "q8"] {
        sandbox.ok(&format!("split {name}.gguf {name} --split-max-tensors 12"));
    }
    sandbox.write("q8-00001-of-00002.gguf", sandbox.read("q4-00001-of-00002.gguf"));
    let output = sandbox.run("check q8-00001-of-00002.gguf");
    assert_eq!(output.status, 3);
    assert_mentions(&output.out, &["two different files", "from Q4_0 to Q8_0"]);
    sandbox.refuses(1, "run -m q8-00001-of-00002.gguf -p hi", &["two different files"]);

    // Such a model may be meant, and then its own shards open.
    sandbox.ok("merge q8-00001-of-00002.gguf mixed.gguf --force");
    sandbox.ok("split mixed.gguf mixed --split-max-tensors 12");
    sandbox.ok("check mixed-00001-of-00002.gguf");
}

#[test]
fn more_shards_than_open_files_are_written_and_read() {
    let sandbox = Sandbox::with("llama", json!({"num_hidden_layers": 8}));
    for arguments in [
        "split toy.gguf s --split-max-tensors 1",
        "merge s-00001-of-00075.gguf whole.gguf",
    ] {
        let mut limited = Command::new("sh");
        limited
            .args(["-c", "ulimit -n 32; exec \"$@\"", "sh"])
            .args(Sandbox::words(arguments))
            .current_dir(sandbox.path(""));
        let output = Output::of(&mut limited);
        assert_eq!(output.status, 0, "{}", output.err);
    }
    assert!(sandbox.read("whole.gguf") == sandbox.read("toy.gguf"));
}

#[test]
fn a_file_that_fails_its_gate_leaves_the_older_one() {
    let sandbox = with_quantized();
    let q8 = sandbox.read("q8.gguf");
    let gated = |limit| {
        sandbox.run(&format!(
            "quantize toy q8.gguf Q4_0 --yes --validate -c 64 --chunks 1 --max-kld {limit}"
        ))
    };
    let output = gated(0.0001);
    assert_eq!(output.status, 3);
    assert_mentions(&output.err, &["q8.gguf stays as it was", "q8.rejected.gguf"]);
    assert!(sandbox.read("q8.gguf") == q8 && sandbox.read("q8.rejected.gguf") == sandbox.read("q4.gguf"));
    assert_eq!(gated(10.0).status, 0);
    assert!(sandbox.read("q8.gguf") == sandbox.read("q4.gguf"));
}

#[test]
fn an_imatrix_named_dat_has_llama_imatrixs_older_form() {
    let sandbox = Sandbox::with("llama", golden("quantize.json")["toys"]["wide"]["settings"].take());
    sandbox.write("built_in.txt", include_str!("../../src/evaluate/built_in.txt"));
    sandbox.ok("convert -y toy --outtype f16 -o toy.gguf");
    sandbox.ok("imatrix -m toy.gguf -f built_in.txt --chunks 2 -o ours.dat");
    sandbox.copy_golden("wide.imatrix.dat");
    let [ours, theirs] = ["ours.dat", "wide.imatrix.dat"].map(|name| sandbox.read(name));
    assert_eq!(ours.len(), theirs.len());

    // All but the values must be the same.
    let number = |at: usize| u32::from_le_bytes(theirs[at..at + 4].try_into().unwrap()) as usize;
    let mut same = 0..4;
    for _ in 0..number(0) {
        same.end += 12 + number(same.end);
        assert_eq!(ours[same.clone()], theirs[same.clone()]);
        let values = same.end..same.end + 4 * number(same.end - 4);
        assert!(
            floats(&ours[values.clone()])
                .iter()
                .zip(floats(&theirs[values.clone()]))
                .all(|(ours, theirs)| (ours / theirs - 1.0).abs() < 0.01)
        );
        same = values.end..values.end;
    }
    assert_eq!(ours[same.start..], theirs[same.start..]);

    sandbox.ok("imatrix -m toy.gguf -f built_in.txt -c 16 --chunks 1 -o new.dat --output-format gguf");
    assert!(sandbox.read("new.dat").starts_with(b"GGUF"));
}
