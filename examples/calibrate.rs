//! Quantizes a model with calibration to a file of at most BYTES bytes, and cancels the job after SECONDS seconds.
//!
//! ```text
//! cargo run --release --example calibrate -- HuggingFaceTB/SmolLM2-135M-Instruct smol.gguf 95000000 3600
//! ```

use std::time::{Duration, Instant};

use ggmill::quantize::{Calibration, Effort, Options, quantize};
use ggmill::{Progress, Source};

/// Prints a job's milestones, and cancels the job once the given time has passed.
struct Deadline(Instant);

impl Progress for Deadline {
    fn milestone(&self, message: &str) {
        eprintln!("{message}");
    }

    fn is_cancelled(&self) -> bool {
        Instant::now() >= self.0
    }
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let [source, output, bytes, seconds] = &arguments[..] else {
        return Err("usage: calibrate SOURCE OUTPUT BYTES SECONDS".into());
    };
    let mut calibration = Calibration::default();
    calibration.effort = Effort::Fast;
    let mut options = Options::for_size(bytes.parse()?);
    options.calibration = Some(calibration);
    let deadline = Deadline(Instant::now() + Duration::from_secs(seconds.parse()?));
    // Passing `&()` as the `Progress` means that no progress is reported.
    quantize(&Source::open(source, &())?, output, &options, &deadline)?;
    Ok(())
}
