//! Tests quantizing to several types in one run, as in `quantize MODEL FOLDER Q4_0,Q8_0`. Such a set of files is called
//! a ladder, and a gate is a quality threshold such as `--max-kld`.

use crate::support::*;

#[test]
fn a_plain_ladder_has_the_files_of_single_runs() {
    let sandbox = Sandbox::with("llama", wide());
    sandbox.ok("quantize toy.gguf new/files Q4_0,q4_k_m,Q8_0");
    for ty in ["Q4_0", "Q4_K_M", "Q8_0"] {
        sandbox.ok(&format!("quantize -y toy.gguf one.gguf {ty}"));
        assert!(sandbox.read(&format!("new/files/toy-{ty}.gguf")) == sandbox.read("one.gguf"));
    }
    assert_mentions(
        &sandbox.ok("quantize --dry-run toy other Q4_0,Q6_K").out,
        &["other/toy-Q4_0.gguf", "other/toy-Q6_K.gguf"],
    );
    assert!(!sandbox.path("other").exists());
    sandbox.refuses(2, "quantize toy out.gguf Q4_0,Q8_0", &["must be a folder"]);
    sandbox.refuses(2, "quantize toy out Q4_0,q4_0", &["given twice"]);
    sandbox.refuses(2, "quantize toy out Q4_0,Q9_9", &["Q9_9"]);
    sandbox.refuses(1, "quantize toy out Q4_0,TQ2_0", &["not ternary"]);
}

#[test]
fn a_calibrated_ladder_shares_one_pass_and_leaves_a_card() {
    let sandbox = Sandbox::llama();
    let calibrate = "quantize --calibrate --calibration-tokens 1024 toy";
    let output = sandbox.ok(&format!("{calibrate} files Q5_0,Q4_0,F16 --validate -c 64 --chunks 2"));
    assert_eq!(output.err.matches("calibrated layer 1 of").count(), 1);
    assert_eq!(
        output.out.matches("Calibrated 16 matrices").count(),
        2,
        "{}",
        output.out
    );
    // The smallest type generates the calibration samples, so its file equals that of a run with it alone.
    sandbox.ok(&format!("{calibrate} one.gguf Q4_0"));
    assert!(sandbox.read("files/toy-Q4_0.gguf") == sandbox.read("one.gguf"));

    for card in ["files/validation.md", "files/validation.svg"] {
        assert_mentions(&String::from_utf8(sandbox.read(card)).unwrap(), &["Q4_0", "Q5_0"]);
    }
    assert_eq!(std::fs::read_dir(sandbox.path("files")).unwrap().count(), 5);
}

#[test]
fn a_gate_judges_each_rung_by_itself() {
    let sandbox = Sandbox::llama();
    std::fs::create_dir(sandbox.path("files")).unwrap();
    for ty in ["Q4_0", "Q8_0"] {
        sandbox.write(&format!("files/toy-{ty}.gguf"), "older");
    }
    assert_eq!(
        sandbox
            .run("quantize toy files Q4_0,Q8_0 --yes --validate -c 64 --chunks 2 --max-kld 0.02")
            .status,
        3
    );
    assert_eq!(sandbox.read("files/toy-Q4_0.gguf"), b"older");
    sandbox.ok("check files/toy-Q4_0.rejected.gguf");
    sandbox.ok("check files/toy-Q8_0.gguf");
}
