//! Quantizes a GGUF file, a checkpoint folder or a Hub model, and shows how to follow a job's progress.
//!
//! ```text
//! cargo run --release --example quantize -- HuggingFaceTB/SmolLM2-135M-Instruct smol.gguf Q4_0
//! ```

use ggmill::quantize::{Options, quantize};
use ggmill::{Progress, Source, Unit};

/// Prints each stage of a job, and its notes, to standard error.
struct Log;

impl Progress for Log {
    fn begin(&self, stage: &str, total: u64, unit: Unit) {
        eprintln!("{stage}: {total} {unit:?}");
    }

    fn note(&self, message: &str) {
        eprintln!("note: {message}");
    }
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let [source, output, file_type] = &arguments[..] else {
        return Err("usage: quantize SOURCE OUTPUT TYPE".into());
    };
    let options = Options::new(file_type.parse()?);
    quantize(&Source::open(source, &Log)?, output, &options, &Log)?;
    println!("wrote {output}");
    Ok(())
}
