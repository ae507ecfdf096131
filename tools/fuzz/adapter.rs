//! Applies a LoRA adapter, in either form, to the toy that `run.sh` writes.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    ggmill::robustness::adapter("target/fuzz/base.gguf".as_ref(), bytes);
});
