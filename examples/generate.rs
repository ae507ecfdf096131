//! Prints a model's likeliest reply as it is written.
//!
//! ```text
//! cargo run --release --example generate -- smol.gguf "What does a miller do?"
//! ```

use std::ops::ControlFlow;

use ggmill::Source;
use ggmill::generate::{Generator, Message, Options};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let [source, question] = &Vec::from_iter(std::env::args().skip(1))[..] else {
        return Err("usage: generate SOURCE QUESTION".into());
    };
    let mut options = Options::default();
    options.temperature = Some(0.0);
    options.max_tokens = Some(200);
    let mut generator = Generator::new(&Source::open(source, &())?, &options)?;
    generator.chat(&[Message::User(question)], |piece| {
        print!("{piece}");
        ControlFlow::Continue(())
    })?;
    println!();
    Ok(())
}
