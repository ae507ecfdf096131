//! Tests when an existing output is overwritten: a job replaces its own earlier output without asking, and any other
//! file only with consent, such as `--yes`.

use ggmill::quantize::{FileType, Options, quantize};
use ggmill::{Error, Setting, Source};
use serde_json::{Value as Json, json};

use crate::support::*;

/// Changes the last ten rows of the toy's embedding, as training a few new tokens would.
fn train(sandbox: &Sandbox) {
    sandbox.edit_stored(|tensors| {
        let (_, _, shape, bytes) = tensors
            .iter_mut()
            .find(|tensor| tensor.0.contains("embed_tokens"))
            .unwrap();
        let row_bytes = bytes.len() / shape[0];
        let end = bytes.len();
        bytes[end - 10 * row_bytes..].rotate_left(row_bytes);
    });
}

/// Creates a sandbox with `toy.gguf`, `q4.gguf`, `q8.gguf`, the shards `s-*`, and the adapter `lora`.
fn with_inputs() -> Sandbox {
    let sandbox = Sandbox::with("llama", golden("fine_tunes/adapters.json")["lora"]["settings"].take());
    sandbox.copy_adapter("lora", "lora");
    sandbox.ok("quantize toy.gguf q4.gguf Q4_0");
    sandbox.ok("quantize toy.gguf q8.gguf Q8_0");
    sandbox.ok("split toy.gguf s --split-max-tensors 12");
    sandbox
}

/// Each command that writes one file, with `OUT` for its name.
const WRITERS: [&str; 8] = [
    "convert toy -o OUT",
    "convert lora --base-model toy --adapter-only -o OUT",
    "quantize toy OUT Q5_0",
    "quantize toy OUT --target-size 99000",
    "imatrix -m toy -o OUT -c 16 --chunks 1",
    "repack q4.gguf OUT --layout 4x4",
    "merge s-00001-of-00002.gguf OUT",
    "edit q4.gguf OUT --set general.license=mit",
];

#[test]
fn no_command_replaces_a_foreign_file_without_yes() {
    let sandbox = with_inputs();
    sandbox.checkpoint("other", "qwen3", json!({}));
    sandbox.ok("convert other -o other.gguf");
    for name in ["notes.txt", "adapter_model.bin", "pytorch_model-00001-of-00002.bin"] {
        sandbox.write(name, "precious");
    }
    for writer in WRITERS {
        for name in [
            "notes.txt",
            "adapter_model.bin",
            "pytorch_model-00001-of-00002.bin",
            "other.gguf",
        ] {
            sandbox.refuses(1, &format!("-q {}", writer.replace("OUT", name)), &[name, "it holds"]);
        }
        sandbox.write("taken", "precious");
        let command = writer.replace("OUT", "taken");
        sandbox.refuses(1, &command, &["taken", "--yes"]);
        assert_mentions(&sandbox.ok(&format!("{command} --yes")).err, &["replaced taken"]);
        assert!(sandbox.read("taken").starts_with(b"GGUF"));
        assert!(!sandbox.ok(&command).err.contains("replaced"), "{command}");
    }
    sandbox.write("t-00002-of-00002.gguf", "precious");
    sandbox.refuses(
        1,
        "split toy.gguf t --split-max-tensors 12",
        &["t-00002-of-00002.gguf", "--yes"],
    );
    sandbox.refuses(
        1,
        "quantize toy t --target-size 99000 --split-max-size 20K",
        &["t-00002", "--yes"],
    );
    // `mktemp` leaves an empty file.
    sandbox.write("empty", "");
    sandbox.ok("quantize toy empty Q4_0");
}

#[test]
fn the_same_command_after_more_training_replaces_its_own_output() {
    let sandbox = Sandbox::llama();
    let pipeline = [
        ("convert toy -o toy.gguf", "toy.gguf"),
        ("quantize toy q4.gguf Q4_0", "q4.gguf"),
        ("quantize toy best.gguf --target-size 99000", "best.gguf"),
        (
            "quantize toy c.gguf Q4_0 --calibrate --calibration-tokens 256",
            "c.gguf",
        ),
        (
            "quantize toy all Q4_0,Q8_0 --validate -c 64 --chunks 1",
            "all/toy-Q8_0.gguf",
        ),
        ("repack q4.gguf arm.gguf --layout 4x4", "arm.gguf"),
        ("split q4.gguf s --split-max-tensors 12", "s-00001-of-00002.gguf"),
        ("merge s-00001-of-00002.gguf whole.gguf", "whole.gguf"),
    ];
    let run = || {
        sandbox.ok("imatrix -m toy -o i.gguf -c 16 --chunks 1");
        sandbox.ok("imatrix -m toy -o i.dat -c 16 --chunks 1");
        pipeline.map(|(command, output)| {
            assert!(!sandbox.ok(command).err.contains("replaced"), "{command}");
            sandbox.read(output)
        })
    };
    let before = run();
    train(&sandbox);
    assert!(run().iter().zip(&before).all(|(new, old)| new != old));
}

#[test]
fn another_type_target_name_or_shape_makes_another_job() {
    let sandbox = with_inputs();
    sandbox.ok("quantize toy best.gguf --target-size 99000");
    sandbox.ok("imatrix -m toy -o i.gguf -c 16 --chunks 1");
    sandbox.checkpoint("sibling", "llama", json!({}));
    std::fs::create_dir(sandbox.path("deeper")).unwrap();
    sandbox.checkpoint("deeper/toy", "llama", json!({"num_hidden_layers": 3}));
    for command in [
        // The first two are what a shell makes of `*.gguf`.
        "quantize q4.gguf q8.gguf Q4_0",
        "edit q4.gguf q8.gguf --set general.license=mit",
        "quantize toy best.gguf --target-size 98000",
        "quantize toy q4.gguf --target-size 99000",
        "quantize sibling q4.gguf Q4_0",
        "quantize deeper/toy q4.gguf Q4_0",
        "imatrix -m deeper/toy -o i.gguf -c 16 --chunks 1",
        "convert toy -o i.gguf",
    ] {
        sandbox.refuses(1, command, &["it holds a different", "--yes"]);
    }
}

#[test]
fn a_glob_of_two_fine_tunes_of_one_type_costs_neither() {
    let sandbox = Sandbox::llama();
    sandbox.ok("quantize toy first-q4.gguf Q4_0");
    train(&sandbox);
    sandbox.ok("convert toy -o second.gguf");
    sandbox.ok("quantize toy second-q4.gguf Q4_0");
    for command in [
        "merge toy.gguf second.gguf",
        "quantize first-q4.gguf second-q4.gguf Q4_0",
        "repack first-q4.gguf second-q4.gguf --layout plain",
    ] {
        sandbox.refuses(1, command, &["second", "--yes"]);
    }
    for _ in 0..2 {
        sandbox.ok("merge toy.gguf copy.gguf");
        sandbox.ok("quantize first-q4.gguf copy-q4.gguf Q4_0");
    }
}

#[test]
fn an_edited_copy_replaces_only_the_same_tensors_to_their_last_row() {
    let sandbox = Sandbox::llama();
    sandbox.ok("edit toy.gguf copy.gguf --set general.name=First");
    sandbox.ok("edit toy.gguf copy.gguf --set general.name=Second");
    train(&sandbox);
    sandbox.ok("convert toy -o trained.gguf");
    sandbox.refuses(
        1,
        "edit trained.gguf toy.gguf --set general.license=mit",
        &["toy.gguf", "--yes"],
    );
}

#[test]
fn a_side_file_is_replaced_only_if_it_is_as_ggmill_wrote_it() {
    let sandbox = Sandbox::llama();
    let ladder = "quantize toy all Q4_0,Q8_0 --validate -c 64 --chunks 1";
    let plot = "validate toy.gguf --base toy -c 64 --chunks 1 --plot p.svg";
    for (command, name) in [
        (ladder, "all/validation.md"),
        (ladder, "all/validation.svg"),
        (plot, "p.svg"),
    ] {
        sandbox.ok(command);
        let original = String::from_utf8(sandbox.read(name)).unwrap();
        sandbox.write(name, original.replace('\n', "\r\n"));
        sandbox.ok(command);
        for edited in [
            original.replacen("toy", "Toy", 1),
            format!("{original}More words.\n"),
            "mine".into(),
        ] {
            sandbox.write(name, &edited);
            sandbox.refuses(1, command, &[name, "edited", "--yes"]);
            assert_eq!(sandbox.read(name), edited.as_bytes());
        }
        sandbox.ok(&format!("{command} --yes"));
        assert_eq!(sandbox.read(name), original.as_bytes());
    }

    let gated = "quantize toy all/toy-Q4_0.gguf Q4_0 --validate -c 64 --chunks 1 --max-kld 0";
    for _ in 0..2 {
        assert_eq!(sandbox.run(gated).status, 3);
    }
    sandbox.ok("edit all/toy-Q4_0.rejected.gguf --set general.description=Kept");
    sandbox.refuses(1, gated, &["toy-Q4_0.rejected.gguf", "--yes"]);
}

#[test]
#[cfg(target_os = "linux")]
fn a_folder_that_takes_no_files_is_found_before_any_work() {
    // Not even root can create a file in /proc.
    let sandbox = Sandbox::llama();
    sandbox.edit_stored(|tensors| {
        for (_, _, _, bytes) in tensors {
            bytes.fill(0xff);
        }
    });
    // Any work on these weights would fail first, since they are all NaN.
    for command in [
        "imatrix -m toy -o /proc/out.gguf",
        "quantize toy /proc/out.gguf --target-size 99000",
        "quantize toy /proc/out.gguf Q4_0 --calibrate",
        "validate toy.gguf --base toy --plot /proc/out.svg",
    ] {
        sandbox.refuses(1, command, &["/proc/out.", "cannot create"]);
    }
}

#[test]
fn several_files_get_a_line_of_json_each_and_the_worst_status() {
    let sandbox = with_inputs();
    let files = "q4.gguf q8.gguf s-00001-of-00002.gguf s-00002-of-00002.gguf";
    let models = ["q4.gguf", "q8.gguf", "s-00001-of-00002.gguf"];
    let lines = |output: Output| -> Vec<Json> { output.out.lines().map(|line| line.parse().unwrap()).collect() };
    let tensors = sandbox.tensors("q8.gguf");
    let edits = lines(sandbox.ok(&format!("edit --in-place {files} --set general.license=mit --json")));
    assert_eq!(
        edits.iter().map(|line| &line["files"][0]["path"]).collect::<Vec<_>>(),
        models
    );
    assert!(
        models
            .iter()
            .all(|model| sandbox.key(model, "general.license").unwrap() == "mit")
    );
    assert!(sandbox.tensors("q8.gguf") == tensors);
    for command in ["check", "hash"] {
        let reports = lines(sandbox.ok(&format!("{command} {files} --json")));
        assert_eq!(reports.iter().map(|line| &line["path"]).collect::<Vec<_>>(), models);
        let output = sandbox.run(&format!("{command} absent.gguf q4.gguf --json"));
        assert_eq!(output.status, 1);
        assert_eq!(lines(output).len(), 1);
    }
    sandbox.write("cut.gguf", &sandbox.read("q4.gguf")[..20_000]);
    assert_eq!(sandbox.run("check cut.gguf q4.gguf").status, 3);
    sandbox.refuses(2, "edit q4.gguf q8.gguf toy.gguf --set a.b=1", &["--in-place"]);
    sandbox.refuses(2, "edit --in-place q4.gguf -o q8.gguf --set a.b=1", &["no output"]);
}

#[test]
fn the_library_follows_the_same_rule() {
    let sandbox = Sandbox::llama();
    sandbox.write("notes.txt", "precious");
    let source = Source::open(sandbox.path("toy"), &()).unwrap();
    let mut options = Options::new(FileType::Q4_0);
    let error = quantize(&source, sandbox.path("notes.txt"), &options, &()).unwrap_err();
    assert!(matches!(error, Error::WouldReplace { .. }));
    assert_eq!(error.options(), [Setting::Overwrite]);
    assert_eq!(sandbox.read("notes.txt"), b"precious");
    options.overwrite = true;
    quantize(&source, sandbox.path("notes.txt"), &options, &()).unwrap();
    assert!(sandbox.read("notes.txt").starts_with(b"GGUF"));
}
