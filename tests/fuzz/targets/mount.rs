//! Gives libFuzzer's inputs to the harness of this name.
#![no_main]

libfuzzer_sys::fuzz_target!(init: spacelet_fuzz::MOUNT.write_seeds(), |bytes: &[u8]| {
    spacelet_fuzz::MOUNT.run(bytes);
});
