//! Finds the thought and the tool calls in a reply.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    ggmill::robustness::reply(bytes);
});
