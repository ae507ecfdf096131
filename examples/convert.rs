//! Converts a checkpoint folder or a Hub model to GGUF.
//!
//! ```text
//! cargo run --release --example convert -- HuggingFaceTB/SmolLM2-135M-Instruct smol-bf16.gguf
//! ```

use ggmill::Source;
use ggmill::quantize::convert;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let [source, output] = &Vec::from_iter(std::env::args().skip(1))[..] else {
        return Err("usage: convert SOURCE OUTPUT".into());
    };
    let report = convert(&Source::open(source, &())?, output, None, &())?;
    println!("wrote {} bytes", report.written.bytes);
    Ok(())
}
