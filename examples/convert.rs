//! Converts a checkpoint folder or a Hub model to GGUF.
//!
//! ```text
//! cargo run --release --example convert -- HuggingFaceTB/SmolLM2-135M-Instruct smol-bf16.gguf
//! ```

use ggmill::Source;
use ggmill::quantize::convert;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let [source, output] = &arguments[..] else {
        return Err("usage: convert SOURCE OUTPUT".into());
    };
    // Passing `&()` as the `Progress` means that no progress is reported.
    let report = convert(&Source::open(source, &())?, output, None, &())?;
    println!("wrote {} bytes", report.written.bytes);
    Ok(())
}
