//! Tests that the public Rust API gives the same results as the program. Most of it is reached through the programs in
//! `examples`.

use std::ops::ControlFlow;
use std::path::Path;
use std::sync::Mutex;

use ggmill::generate::{self, Generator};
use ggmill::quantize::{Calibration, Effort, FileType, Options, quantize};
use ggmill::{Error, Progress, Refusal, Setting, Source, Unit, bench, evaluate, inspect, tokenize};
use serde_json::json;

use crate::support::*;

/// Runs one of the programs in `examples`, which `cargo test` builds beside ggmill.
fn example(sandbox: &Sandbox, name: &str, arguments: &str) -> Output {
    let mut words = Sandbox::words(arguments);
    let program = words.len() - arguments.split_whitespace().count() - 1;
    let path = Path::new(&words[program]).with_file_name("examples").join(name);
    words[program] = format!("{}{}", path.display(), std::env::consts::EXE_SUFFIX);
    Output::of(
        std::process::Command::new(&words[0])
            .args(&words[1..])
            .current_dir(sandbox.path("")),
    )
}

#[test]
fn each_example_gives_what_its_command_gives() {
    let sandbox = Sandbox::llama();
    for (name, arguments, command) in [
        ("convert", "", "convert toy expected.gguf"),
        ("quantize", "Q4_0", "quantize toy expected.gguf Q4_0"),
        (
            "calibrate",
            "99000 9999",
            "quantize toy expected.gguf --target-size 99000 --calibrate --calibration-effort fast",
        ),
    ] {
        sandbox.ok(command);
        assert_eq!(example(&sandbox, name, &format!("toy out.gguf {arguments}")).status, 0);
        assert!(sandbox.read("out.gguf") == sandbox.read("expected.gguf"), "{name}");
        sandbox.remove("expected.gguf");
        std::fs::rename(sandbox.path("out.gguf"), sandbox.path("last.gguf")).unwrap();
    }
    assert_eq!(
        example(&sandbox, "generate", "last.gguf hi").out,
        sandbox.ok("run last.gguf -p hi -n 200 --temp 0").out
    );
    let divergence =
        sandbox.ok("validate last.gguf --base toy --chunks 2 --json").json()["models"][0]["kld_mean"].take();
    assert_mentions(
        &example(&sandbox, "validate", "last.gguf toy").out,
        &[&format!("{:.4}", divergence.as_f64().unwrap())],
    );
    assert_mentions(&example(&sandbox, "read", "last.gguf").out, &["token_embd.weight"]);
}

#[test]
fn the_ladder_example_prints_the_report_that_the_program_prints() {
    let sandbox = Sandbox::llama();
    let flags = "--calibrate --calibration-effort fast --validate --max-kld 0.1 --json";
    let expected = sandbox.run(&format!("quantize toy ladder Q4_0,Q5_0 {flags}"));
    std::fs::remove_dir_all(sandbox.path("ladder")).unwrap();
    let found = example(&sandbox, "ladder", "toy ladder");
    assert_eq!(expected.json()["outputs"].as_array().unwrap().len(), 2);
    assert_eq!((found.status, found.out), (expected.status, expected.out));
}

#[test]
fn each_report_serializes_to_what_its_command_prints() {
    let sandbox = Sandbox::llama();
    sandbox.ok("quantize toy q.gguf Q4_0");
    let path = sandbox.path("q.gguf");
    let [toy, model] = ["toy", "q.gguf"].map(|name| Source::open(sandbox.path(name), &()).unwrap());
    let reports = [
        (
            "inspect q.gguf",
            json!(inspect::inspect(&path, &Default::default(), &()).unwrap()),
        ),
        (
            "check q.gguf",
            json!(inspect::check(&path, &Default::default(), &()).unwrap()),
        ),
        ("diff toy q.gguf", json!(inspect::diff(&toy, &model, &()).unwrap())),
        (
            "tokenize q.gguf -p mill",
            json!(tokenize::tokenize(&model, "mill", &Default::default()).unwrap()),
        ),
    ];
    for (command, report) in reports {
        let report = report.to_string().replace(&json!(path).to_string(), "\"q.gguf\"");
        let report: serde_json::Value = serde_json::from_str(&report).unwrap();
        assert_eq!(report, sandbox.ok(&format!("{command} --json")).json(), "{command}");
    }
}

#[test]
fn two_jobs_with_different_options_run_at_once() {
    let sandbox = Sandbox::llama();
    let source = Source::open(sandbox.path("toy"), &()).unwrap();
    let mut pure = Options::new(FileType::Q5_0);
    pure.pure = true;
    let jobs = [("Q4_0", 1, Options::new(FileType::Q4_0)), ("Q5_0 --pure", 2, pure)];
    std::thread::scope(|scope| {
        for (_, threads, options) in &jobs {
            let (source, output) = (&source, sandbox.path(&format!("{threads}.gguf")));
            let pool = rayon::ThreadPoolBuilder::new().num_threads(*threads).build().unwrap();
            scope.spawn(move || pool.install(|| quantize(source, output, options, &()).unwrap()));
        }
    });
    for (flags, threads, _) in jobs {
        sandbox.ok(&format!("quantize --yes toy expected.gguf {flags}"));
        assert!(sandbox.read(&format!("{threads}.gguf")) == sandbox.read("expected.gguf"));
    }
}

#[test]
fn an_error_that_can_be_acted_on_is_a_variant_and_names_its_option() {
    let sandbox = Sandbox::llama();
    sandbox.ok("quantize toy q.gguf Q8_0");
    let source = Source::open(sandbox.path("q.gguf"), &()).unwrap();
    let error = quantize(&source, sandbox.path("out.gguf"), &Options::new(FileType::Q4_0), &()).unwrap_err();
    assert!(matches!(
        error,
        Error::Refused {
            reason: Refusal::AlreadyQuantized,
            ..
        }
    ));
    assert_eq!(error.options(), [Setting::AllowRequantize]);
    assert_mentions(&error.to_string(), &["`allow_requantize`"]);
    assert_mentions(&error.message().with_flags(), &["--allow-requantize"]);

    let mut options = generate::Options::default();
    options.context = Some(4);
    let mut chat = generate::Chat::new(&source, None, &options, &()).unwrap();
    let error = chat.say("one two three four", &mut |_: &str| ControlFlow::Continue(()));
    assert!(matches!(error, Err(Error::ContextFull { context: 4, .. })));

    let mut options = bench::Options::default();
    options.depths = vec![1 << 50];
    let error = bench::bench(&source, &options, &(), &mut |_| ControlFlow::Continue(())).unwrap_err();
    assert!(matches!(error, Error::OutOfMemory { .. }));
    assert_eq!(error.options(), [Setting::BenchTokens]);
}

/// Cancels a job in the stage that the first field names. The second field tracks the current stage.
struct CancelIn(&'static str, Mutex<String>);

impl Progress for CancelIn {
    fn begin(&self, stage: &str, _total: u64, _unit: Unit) {
        *self.1.lock().unwrap() = stage.into();
    }

    fn is_cancelled(&self) -> bool {
        *self.1.lock().unwrap() == self.0
    }
}

#[test]
fn each_stage_can_be_cancelled_and_leaves_the_older_file() {
    let sandbox = Sandbox::llama();
    let source = Source::open(sandbox.path("toy"), &()).unwrap();
    let mut calibration = Calibration::default();
    assert!(calibration.keep_channels);
    calibration.effort = Effort::Fast;
    let mut options = Options::for_size(99_000);
    options.overwrite = true;
    sandbox.write("out.gguf", "older");
    for stage in [
        "Collecting",
        "Measuring tensors",
        "Scoring tensors",
        "Comparing types",
        "Pricing tensors",
        "Rounding plainly",
        "Sampling text",
        "Calibrating layers",
    ] {
        // A job that calibrates prices the tensors, and does not measure them one by one.
        if stage == "Pricing tensors" {
            options.calibration = Some(calibration.clone());
        }
        let result = quantize(
            &source,
            sandbox.path("out.gguf"),
            &options,
            &CancelIn(stage, Mutex::default()),
        );
        assert!(matches!(result, Err(Error::Cancelled)), "{stage}");
        assert_eq!(sandbox.read("out.gguf"), b"older");
        assert_eq!(sandbox.partial_files(), 0);
    }
    let result = evaluate::validate(
        &source,
        &[],
        &Default::default(),
        &CancelIn("Scoring", Mutex::default()),
    );
    assert!(matches!(result, Err(Error::Cancelled)));
}

#[test]
fn a_continuation_is_that_of_run_and_ends_when_it_is_told_to() {
    let sandbox = Sandbox::llama();
    let mut options = generate::Options::default();
    options.temperature = Some(0.0);
    let mut generator = Generator::new(&Source::open(sandbox.path("toy"), &()).unwrap(), &options).unwrap();
    let mut pieces = 0;
    let text = generator.complete("the", |_| {
        pieces += 1;
        if pieces < 5 {
            ControlFlow::Continue(())
        } else {
            ControlFlow::Break(())
        }
    });
    assert_eq!(
        text.unwrap() + "\n",
        sandbox.ok("run toy --raw -p the -n 5 --temp 0").out
    );
}
