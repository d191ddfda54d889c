//! Makes programs trust the proxy's certificate authority.

use std::fs::{self, OpenOptions};
use std::io::Write;
use std::path::Path;

use spacelet_protocol::BUNDLES;

use crate::boot::make_folder;
use crate::error::{Context, Result};

/// From whose folder `update-ca-certificates` makes the bundle anew.
pub const AUTHORITY: &str = "/usr/local/share/ca-certificates/spacelet.crt";

pub fn bundle() -> &'static str {
    let found = BUNDLES.into_iter().find(|it| Path::new(it).is_file());
    found.unwrap_or(BUNDLES[0])
}

pub fn add(certificate_pem: &[u8]) -> Result<()> {
    make_folder("/usr/local/share/ca-certificates")?;
    make_folder("/etc/ssl/certs")?;
    fs::write(AUTHORITY, certificate_pem)
        .and_then(|()| OpenOptions::new().create(true).append(true).open(bundle()))
        .and_then(|mut bundle| bundle.write_all(&[b"\n", certificate_pem].concat()))
        .context("install the proxy's certificate")
}
