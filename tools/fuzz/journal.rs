//! Reads what a stopped calibration left.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    ggmill::robustness::journal(bytes);
});
