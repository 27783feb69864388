#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    (limen_fuzz_harness::FRAMES.run)(input);
});
