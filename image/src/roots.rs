//! Root certificates for an image that has none.

use pem::{EncodeConfig, LineEnding, Pem};

/// This machine's root certificates, as a PEM bundle.
pub fn system_roots_pem() -> Vec<u8> {
    let certificates = rustls_native_certs::load_native_certs().certs;
    let blocks = certificates
        .iter()
        .map(|certificate| Pem::new("CERTIFICATE", certificate.to_vec()));
    let config = EncodeConfig::new().set_line_ending(LineEnding::LF);
    pem::encode_many_config(&Vec::from_iter(blocks), config).into_bytes()
}
