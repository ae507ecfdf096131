//! Writes a seeded checkpoint in a family's real file layout, for tests and benchmarks.
//!
//! ```text
//! cargo run --release --example toy -- testdata/configs/llama.json FOLDER [SETTING=JSON]...
//! ```
//!
//! Each `SETTING=JSON` replaces a member of the configuration. Beside the family's own settings, `toy_ternary=true`
//! makes the layers' matrices ternary, `toy_extreme=true` makes their rows hard to round, and
//! `torch_dtype` is `float32`, `float16` or `bfloat16`. `vocab_size=8` gives a tokenizer of as few tokens.

mod checkpoint;
mod layout;
mod vocabulary;

use std::error::Error;
use std::path::Path;

fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [config, folder, settings @ ..] = &arguments[..] else {
        return Err("usage: toy CONFIG FOLDER [SETTING=JSON]...".into());
    };
    let mut config: serde_json::Value = serde_json::from_str(&std::fs::read_to_string(config)?)?;
    for setting in settings {
        let (name, value) = setting.split_once('=').ok_or("expected SETTING=JSON")?;
        config[name] = serde_json::from_str(value).unwrap_or_else(|_| value.into());
    }
    checkpoint::write(&config, Path::new(folder))
}
