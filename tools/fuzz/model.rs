//! Loads a tiny model and runs it.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    ggmill::robustness::run(bytes);
});
