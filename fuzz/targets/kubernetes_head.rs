#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    (limen_fuzz_harness::KUBERNETES_HEAD.run)(input);
});
