//! How fast this machine reads a mapped file that is already in memory, which bounds generation.
//!
//! Usage: read_speed FILE THREADS. Prints the best of several tries, in bytes a second.

use std::hint::black_box;
use std::time::Instant;

const LINE: usize = 64;

/// Touches each cache line, in that many streams side by side.
fn read(bytes: &[u8], streams: usize) -> u8 {
    let len = bytes.len() / streams / LINE * LINE;
    let step = |sum: u8, at: usize| (0..streams).fold(sum, |sum, stream| sum ^ bytes[stream * len + at]);
    (0..len).step_by(LINE).fold(0, step)
}

#[allow(unsafe_code)]
fn main() -> Result<(), Box<dyn std::error::Error>> {
    let [_, path, threads] = &Vec::from_iter(std::env::args())[..] else {
        return Err("usage: read_speed FILE THREADS".into());
    };
    // SAFETY: nothing changes the file while a benchmark runs.
    let map = unsafe { memmap2::Mmap::map(&std::fs::File::open(path)?)? };
    let shares = map.chunks(map.len().div_ceil(threads.parse()?));
    let speed = |streams: usize| {
        let start = Instant::now();
        std::thread::scope(|scope| {
            for share in shares.clone() {
                scope.spawn(move || black_box(read(share, streams)));
            }
        });
        map.len() as f64 / start.elapsed().as_secs_f64()
    };
    println!(
        "{:.0}",
        [1, 1, 1, 2, 2, 4, 4, 8, 8].map(speed).into_iter().fold(0.0, f64::max)
    );
    Ok(())
}
