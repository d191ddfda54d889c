//! The choice of cryptography.

use std::sync::Arc;

use rustls::crypto::CryptoProvider;

/// The cryptography that the server's TLS uses.
#[allow(
    deprecated,
    reason = "ring lacks post-quantum key exchange, but builds in seconds"
)]
pub fn crypto_provider() -> Arc<CryptoProvider> {
    rustls::crypto::ring::default_provider().into()
}
