//! The zygote, which the library embeds and starts. It is not meant to be run by hand.

// Without Rust's usual start-up, no thread maps a signal stack, and so each starts sooner.
#![no_main]
#![expect(unsafe_code, reason = "exports the C entry point")]

#[unsafe(no_mangle)]
extern "C" fn main() -> std::ffi::c_int {
    spacelet_worker::zygote::main()
}
