//! Quantizes a GGUF file, a checkpoint folder or a Hub model, and shows how to follow a job's progress.
//!
//! ```text
//! cargo run --release --example quantize -- HuggingFaceTB/SmolLM2-135M-Instruct smol.gguf Q4_0
//! ```

use ggmill::quantize::{Options, quantize};
use ggmill::{Progress, Source, Unit};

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
    let [source, output, file_type] = &Vec::from_iter(std::env::args().skip(1))[..] else {
        return Err("usage: quantize SOURCE OUTPUT TYPE".into());
    };
    let options = Options::new(file_type.parse()?);
    quantize(&Source::open(source, &Log)?, output, &options, &Log)?;
    println!("wrote {output}");
    Ok(())
}
