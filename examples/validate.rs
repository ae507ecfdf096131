//! Compares a quantized model with its original, on the start of the built-in text.
//!
//! ```text
//! cargo run --release --example validate -- smol.gguf HuggingFaceTB/SmolLM2-135M-Instruct
//! ```

use ggmill::Source;
use ggmill::evaluate::{Options, validate};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let arguments: Vec<_> = std::env::args_os().skip(1).collect();
    let [model, original] = &arguments[..] else {
        return Err("usage: validate MODEL ORIGINAL".into());
    };
    let mut options = Options::default();
    options.chunks = Some(2);
    let report = validate(
        &Source::open(original, &())?,
        &[&Source::open(model, &())?],
        &options,
        &(),
    )?;

    let result = &report.models[0];
    println!(
        "perplexity: {:.3}, from {:.3}",
        result.perplexity.value, report.perplexity.value
    );
    println!(
        "mean KL divergence: {:.4} ± {:.4}",
        result.kld_mean.value, result.kld_mean.standard_error
    );
    Ok(())
}
