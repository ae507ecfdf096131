//! Asks a chat model one question, and streams its reply with greedy decoding.
//!
//! ```text
//! cargo run --release --example generate -- smol.gguf "What does a miller do?"
//! ```

use std::ops::ControlFlow;

use ggmill::Source;
use ggmill::generate::{Generator, Message, Options};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let [source, question] = &arguments[..] else {
        return Err("usage: generate SOURCE QUESTION".into());
    };
    let mut options = Options::default();
    options.temperature = Some(0.0);
    options.max_tokens = Some(200);
    // Passing `&()` as the `Progress` means that no progress is reported.
    let mut generator = Generator::new(&Source::open(source, &())?, &options)?;
    generator.chat(&[Message::User(question)], |piece| {
        print!("{piece}");
        ControlFlow::Continue(())
    })?;
    println!();
    Ok(())
}
