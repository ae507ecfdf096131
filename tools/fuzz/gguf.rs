//! Reads, checks and plans to rewrite a GGUF file.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    ggmill::robustness::plan(bytes);
    ggmill::robustness::examine(bytes);
});
