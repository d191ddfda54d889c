//! Random ids and tokens, and how they are compared.

use ring::digest::{SHA256, digest};
use ring::rand::{SystemRandom, generate};

use super::{Code, Result};

/// `N` random bytes, in hexadecimal.
pub fn random<const N: usize>() -> Result<String> {
    let bytes = generate::<[u8; 32]>(&SystemRandom::new())
        .map_err(|_| Code::Internal.because("cannot get random bytes"))?;
    Ok(hex(&bytes.expose()[..N]))
}

/// Keys are long and random, so a quick hash is enough.
pub fn hash(secret: &str) -> String {
    hex(digest(&SHA256, secret.as_bytes()).as_ref())
}

/// Compares hashes, so that the time taken reveals nothing about either secret.
pub fn equal(one: &str, other: &str) -> bool {
    hash(one) == hash(other)
}

pub fn hex(bytes: &[u8]) -> String {
    bytes
        .iter()
        .flat_map(|byte| [byte >> 4, byte & 15])
        .filter_map(|digit| char::from_digit(digit.into(), 16))
        .collect()
}
