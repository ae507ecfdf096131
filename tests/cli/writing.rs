//! Tests that writing never loses a file or leaves one half-written, and that it takes bounded memory.

use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::ExitStatusExt;
use std::process::Stdio;

use rustix::process::{Pid, Signal, kill_process};

use crate::support::*;

#[test]
fn the_output_never_replaces_an_input() {
    let sandbox = Sandbox::llama();
    std::os::unix::fs::symlink("toy.gguf", sandbox.path("soft.gguf")).unwrap();
    std::fs::hard_link(sandbox.path("toy.gguf"), sandbox.path("hard.gguf")).unwrap();
    for output in ["toy.gguf", "./toy/../toy.gguf", "soft.gguf", "hard.gguf"] {
        sandbox.refuses(
            1,
            &format!("quantize toy.gguf {output} Q4_0"),
            &[output, "same file as the input"],
        );
    }
    sandbox.refuses(1, "convert toy -o toy/model.safetensors", &["same file as the input"]);
    sandbox.refuses(1, "imatrix -m toy.gguf -o hard.gguf", &["same file as the input"]);

    sandbox.ok("quantize --split-max-size 90K toy.gguf p COPY");
    let shards = [
        "p-00001-of-00003.gguf",
        "p-00002-of-00003.gguf",
        "p-00003-of-00003.gguf",
    ];
    sandbox.refuses(
        2,
        &format!("quantize {} Q4_0", shards.join(" ")),
        &["too many arguments"],
    );
    sandbox.refuses(
        1,
        &format!("quantize {} Q4_0", shards[..2].join(" ")),
        &["same file as the input"],
    );
    sandbox.refuses(
        1,
        &format!("quantize --keep-split {} p.gguf Q4_0", shards[0]),
        &["same file as the input"],
    );
}

#[test]
fn a_missing_folder_or_a_damaged_input_gets_one_clear_message() {
    let sandbox = Sandbox::llama();
    sandbox.refuses(
        1,
        "quantize toy.gguf nowhere/out.gguf Q4_0",
        &["the folder nowhere does not exist"],
    );
    sandbox.refuses(1, "quantize toy.gguf toy Q4_0", &["not a regular file"]);
    sandbox.refuses(1, "quantize toy/config.json Q4_0", &["config.json", "not a GGUF file"]);
    for mistyped in ["tyo.gguf", "models/toy.gguf", "toy/other", "./a/b"] {
        sandbox.refuses(1, &format!("quantize {mistyped} Q4_0"), &[mistyped, "(os error 2)"]);
    }
    sandbox.write("cut.gguf", &sandbox.read("toy.gguf")[..100_000]);
    sandbox.refuses(1, "quantize cut.gguf Q4_0", &["cut.gguf", "cut short"]);
}

#[test]
fn a_stopped_run_leaves_the_older_output_and_ctrl_c_cleans_up() {
    let sandbox = Sandbox::llama();
    sandbox.write("out.gguf", "older");
    let before = sandbox.listing();
    for signal in [Signal::INT, Signal::TERM, Signal::KILL] {
        let slow = "quantize --yes --calibrate --calibration-tokens 200000 toy.gguf out.gguf Q4_0";
        let mut child = sandbox.command(slow).stderr(Stdio::null()).spawn().unwrap();
        while sandbox.listing() == before {
            assert!(child.try_wait().unwrap().is_none());
            std::thread::sleep(std::time::Duration::from_millis(5));
        }
        kill_process(Pid::from_child(&child), signal).unwrap();
        assert_eq!(child.wait().unwrap().signal(), Some(signal.as_raw()));
        assert_eq!(sandbox.read("out.gguf"), b"older");
        assert_eq!(sandbox.listing() == before, signal != Signal::KILL);
    }
}

#[test]
fn outputs_get_the_usual_permissions() {
    let sandbox = Sandbox::llama();
    sandbox.write("plain", "");
    let mode = |name| sandbox.path(name).metadata().unwrap().permissions().mode();
    assert_eq!(mode("toy.gguf"), mode("plain"));
}

/// Returns the peak resident memory, in KiB, of quantizing `toy` to Q4_0.
#[cfg(target_os = "linux")]
fn peak_kib(sandbox: &Sandbox, flags: &str) -> u64 {
    // The kernel keeps the peak, and a full pipe holds the finished program until that has been read.
    let (mut reader, mut writer) = std::io::pipe().unwrap();
    std::io::Write::write_all(
        &mut writer,
        &vec![0; rustix::pipe::fcntl_getpipe_size(&reader).unwrap()],
    )
    .unwrap();
    let command = format!("quantize toy out.gguf Q4_0 2 {flags}");
    let mut child = sandbox
        .command(&command)
        .stdout(writer)
        .stderr(Stdio::null())
        .spawn()
        .unwrap();
    while !sandbox.path("out.gguf").exists() {
        assert!(child.try_wait().unwrap().is_none());
        std::thread::sleep(std::time::Duration::from_millis(5));
    }
    let status = std::fs::read_to_string(format!("/proc/{}/status", child.id())).unwrap();
    std::io::copy(&mut reader, &mut std::io::sink()).unwrap();
    assert!(child.wait().unwrap().success());
    sandbox.remove("out.gguf");
    status
        .split("VmHWM:")
        .nth(1)
        .unwrap()
        .split_whitespace()
        .next()
        .unwrap()
        .parse()
        .unwrap()
}

#[test]
#[cfg(target_os = "linux")]
fn memory_grows_with_neither_the_model_nor_the_imatrix() {
    let sandbox = Sandbox::new();
    let write_model = |layers: u32| {
        sandbox.checkpoint(
            "toy",
            "llama",
            serde_json::json!({"num_hidden_layers": layers, "hidden_size": 512, "intermediate_size": 512}),
        )
    };
    write_model(2);
    let limit = peak_kib(&sandbox, "") + 24 * 1024;

    // 64 entries of 1 MiB, each with a one-letter name, one call and zeros; and one that the model uses.
    let entry = |name: u8| {
        [
            &1u32.to_le_bytes()[..],
            &[name],
            &1u32.to_le_bytes(),
            &(1u32 << 18).to_le_bytes(),
            &vec![0; 1 << 20],
        ]
        .concat()
    };
    let name = b"blk.0.ffn_up.weight";
    let used = [
        &(name.len() as u32).to_le_bytes()[..],
        name,
        &1u32.to_le_bytes(),
        &512u32.to_le_bytes(),
        bytemuck::cast_slice(&[1f32; 512]),
    ];
    sandbox.write(
        "large.dat",
        [
            65u32.to_le_bytes().into(),
            used.concat(),
            (b'0'..).take(64).map(entry).collect::<Vec<_>>().concat(),
        ]
        .concat(),
    );
    assert!(peak_kib(&sandbox, "--imatrix large.dat") < limit);

    // This model has 110 MiB more.
    write_model(64);
    assert!(peak_kib(&sandbox, "") < limit);
}

/// Runs ggmill with its address space limited to `mebibytes`.
#[cfg(target_os = "linux")]
fn capped(sandbox: &Sandbox, mebibytes: u32, arguments: &str) -> Output {
    let mut limited = std::process::Command::new("sh");
    limited
        .args(["-c", &format!("ulimit -v {}; exec \"$@\"", mebibytes * 1024), "sh"])
        .args(Sandbox::words(arguments));
    Output::of(limited.current_dir(sandbox.path("")))
}

#[test]
#[cfg(target_os = "linux")]
fn a_job_too_large_for_a_memory_cap_is_refused_and_a_long_text_fits() {
    let sandbox = Sandbox::llama();
    for (command, cause) in [
        ("imatrix -m toy -o i.gguf --chunks 100000000 -t 2", "--chunks"),
        (
            "quantize toy out.gguf Q4_0 2 --calibrate --calibration-tokens 2000000",
            "of memory",
        ),
        ("run toy -p hi -c 8000000 -t 2", "of memory"),
    ] {
        let output = capped(&sandbox, 1024, command);
        assert_eq!(output.status, 1, "{command}: {}", output.err);
        assert_mentions(&output.err, &[cause]);
    }
    // Each of these bytes is a token. As a tree of JSON values, they would take over 400 MiB.
    let tokens = 3_000_000;
    sandbox.write("long.txt", "1.".repeat(tokens / 2));
    let output = capped(&sandbox, 400, "tokenize -m toy.gguf -f long.txt --json");
    assert_eq!(output.status, 0, "{}", output.err);
    assert_eq!(output.out.lines().count(), 2 * tokens + 6);
}

#[test]
fn a_closed_pipe_ends_the_program_quietly() {
    let sandbox = Sandbox::llama();
    for command in [
        "inspect toy.gguf --json-array",
        "run -m toy.gguf -p hi",
        "bench -m toy.gguf -r 1",
    ] {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let output = Output::of(sandbox.command(command).stdout(writer));
        assert_eq!((output.status, &*output.err), (0, ""), "{command}");
    }
}
