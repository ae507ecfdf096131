//! Lists the keys and tensors of a GGUF file.
//!
//! ```text
//! cargo run --release --example read -- FILE.gguf
//! ```

use ggmill::gguf::Gguf;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let path = std::env::args_os().nth(1).ok_or("usage: read FILE.gguf")?;
    let gguf = Gguf::open(path)?;
    for (key, value) in gguf.metadata().iter() {
        println!("{key} = {}", format!("{value:.60}").escape_debug());
    }
    for tensor in gguf.tensors() {
        println!(
            "{}: {:?} of {}, {} bytes",
            tensor.name(),
            tensor.shape(),
            tensor.tensor_type(),
            tensor.byte_len()
        );
    }
    Ok(())
}
