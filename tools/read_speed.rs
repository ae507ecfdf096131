//! Measures memory bandwidth by reading a mapped file that is in the page cache. Decoding reads the weights once for
//! each token, so `tools/bench.py` uses this figure as the limit on decode speed.
//!
//! Usage: read_speed FILE THREADS. It prints the best of several tries, in bytes a second.

use std::hint::black_box;
use std::time::Instant;

const CACHE_LINE_BYTES: usize = 64;

/// Reads one byte of each cache line, going through `streams` equal parts of `bytes` in lockstep. Returns a checksum,
/// so that the reads cannot be optimized away.
fn read(bytes: &[u8], streams: usize) -> u8 {
    let len = bytes.len() / streams / CACHE_LINE_BYTES * CACHE_LINE_BYTES;
    let mut checksum = 0;
    for offset in (0..len).step_by(CACHE_LINE_BYTES) {
        for stream in 0..streams {
            checksum ^= bytes[stream * len + offset];
        }
    }
    checksum
}

#[allow(unsafe_code)]
fn main() -> Result<(), Box<dyn std::error::Error>> {
    let arguments: Vec<_> = std::env::args().collect();
    let [_, path, threads] = &arguments[..] else {
        return Err("usage: read_speed FILE THREADS".into());
    };
    // SAFETY: nothing changes the file while a benchmark runs.
    let map = unsafe { memmap2::Mmap::map(&std::fs::File::open(path)?)? };
    let shares = map.chunks(map.len().div_ceil(threads.parse()?));
    let mut best_speed: f64 = 0.0;
    // The number of streams that suits the prefetcher differs between CPUs, so each is tried more than once.
    for streams in [1, 1, 1, 2, 2, 4, 4, 8, 8] {
        let start = Instant::now();
        std::thread::scope(|scope| {
            for share in shares.clone() {
                scope.spawn(move || black_box(read(share, streams)));
            }
        });
        best_speed = best_speed.max(map.len() as f64 / start.elapsed().as_secs_f64());
    }
    println!("{best_speed:.0}");
    Ok(())
}
