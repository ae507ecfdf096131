//! Reads an importance matrix.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    ggmill::robustness::imatrix(bytes);
});
