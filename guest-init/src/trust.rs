//! Makes programs trust the proxy's certificate authority.

use std::fs::{self, OpenOptions};
use std::io::Write;
use std::path::Path;

use spacelet_protocol::CA_BUNDLES;

use crate::error::{Context, Result};
use crate::files::make_folder;

/// In the folder that `update-ca-certificates` reads, so a rebuilt bundle still has it.
pub const CA_CERTIFICATE: &str = "/usr/local/share/ca-certificates/spacelet.crt";

/// The image's file of root certificates.
pub fn bundle_path() -> &'static str {
    CA_BUNDLES
        .into_iter()
        .find(|path| Path::new(path).is_file())
        .unwrap_or(CA_BUNDLES[0])
}

pub fn add_certificate(certificate_pem: &[u8]) -> Result<()> {
    make_folder("/usr/local/share/ca-certificates")?;
    make_folder("/etc/ssl/certs")?;
    fs::write(CA_CERTIFICATE, certificate_pem)
        .and_then(|()| {
            OpenOptions::new()
                .create(true)
                .append(true)
                .open(bundle_path())
        })
        .and_then(|mut bundle| bundle.write_all(&[b"\n", certificate_pem].concat()))
        .context("install the proxy's certificate")
}
