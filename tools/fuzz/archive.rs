//! Reads PyTorch's archive of tensors.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    ggmill::robustness::archive(bytes);
});
