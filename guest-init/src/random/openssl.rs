//! OpenSSL 3's generators: a primary one, and two for each thread that are seeded from it.
//!
//! Each generator stores the process's pid, and reseeds when `getpid` gives another. That is how
//! OpenSSL notices a `fork`. The primary one then reseeds from the kernel.

use std::io;

use super::memory::{ProcessMemory, Window};

const MAX_REQUEST: u64 = 1 << 16;
const MAX_INPUT: u64 = i32::MAX as u64;
/// The reseed intervals of the primary generator and of the per-thread generators.
const RESEED_SECONDS: [u64; 2] = [3600, 420];

/// Whether `words` are a `struct prov_drbg_st` from its `fork_id` on, with no reseed due.
pub fn is_generator(words: &Window, pid: u64) -> bool {
    let [
        fork_id,
        strength,
        max_request,
        _min_entropy,
        max_entropy,
        _min_nonce,
        max_nonce,
        max_personalization,
        max_additional_input,
        _request_counts,
        _reseed_time,
        reseed_seconds,
    ] = words;
    *max_request == MAX_REQUEST
        && *fork_id == pid
        && matches!(strength, 128 | 192 | 256)
        && [max_entropy, max_nonce] == [&MAX_INPUT; 2]
        && [max_personalization, max_additional_input] == [&MAX_INPUT; 2]
        && RESEED_SECONDS.contains(reseed_seconds)
}

/// Sets the `fork_id` at `address` to a pid that no process has.
pub fn force_reseed(memory: &ProcessMemory, address: u64) -> io::Result<()> {
    memory.write(address, &0_i32.to_ne_bytes())
}
