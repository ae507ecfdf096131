//! The library gives what the program gives. Most of it is reached through the programs in `examples`.

use std::ops::ControlFlow;
use std::path::Path;
use std::sync::Mutex;

use ggmill::generate::{self, Generator};
use ggmill::quantize::{Calibration, Effort, Options, quantize};
use ggmill::{Error, Progress, Source, Unit, evaluate};

use crate::support::*;

/// `cargo test` builds the examples beside the program.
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

/// Cancels the job in the stage with this name.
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
    calibration.effort = Effort::Fast;
    let mut options = Options::for_size(99_000);
    options.calibration = Some(calibration);
    options.overwrite = true;
    sandbox.write("out.gguf", "older");
    for stage in [
        "Collecting",
        "Measuring tensors",
        "Scoring tensors",
        "Comparing types",
        "Rounding plainly",
        "Sampling text",
        "Calibrating layers",
    ] {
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
