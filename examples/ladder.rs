//! Quantizes a model to several types in one calibrated run (a "ladder"), and prints the report as JSON. The exit
//! status is 3 if a file's mean KL divergence from the original is over the limit. It does the same as
//! `ggmill quantize SOURCE FOLDER Q4_0,Q5_0 --calibrate --calibration-effort fast --validate --max-kld 0.1 --json`.
//!
//! ```text
//! cargo run --release --example ladder -- HuggingFaceTB/SmolLM2-135M-Instruct ladder
//! ```

use std::process::ExitCode;

use ggmill::quantize::{Calibration, Effort, FileType, Options, quantize};
use ggmill::{Source, evaluate};

fn main() -> Result<ExitCode, Box<dyn std::error::Error>> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [source, folder] = &arguments[..] else {
        return Err("usage: ladder SOURCE FOLDER".into());
    };
    let mut calibration = Calibration::default();
    calibration.effort = Effort::Fast;
    let mut validation = evaluate::Options::default();
    validation.max_kld = Some(0.1);
    let mut options = Options::for_targets(vec![FileType::Q4_0.into(), FileType::Q5_0.into()]);
    options.calibration = Some(calibration);
    options.validation = Some(validation);

    // Passing `&()` as the `Progress` means that no progress is reported.
    let report = quantize(&Source::open(source, &())?, folder, &options, &())?;
    println!("{}", serde_json::to_string_pretty(&report)?);
    Ok(ExitCode::from(if report.passed() { 0 } else { 3 }))
}
