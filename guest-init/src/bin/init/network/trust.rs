//! Makes programs trust the proxy's certificate authority.

use std::fs::{self, OpenOptions};
use std::io::Write;

use crate::boot::make_folder;
use crate::error::{Context, Result};

/// Where OpenSSL, GnuTLS and Debian's Node look. Variables lead the rest here.
pub const BUNDLE: &str = "/etc/ssl/certs/ca-certificates.crt";
/// From which `update-ca-certificates` makes the bundle anew.
const LOCAL_FOLDER: &str = "/usr/local/share/ca-certificates";

pub fn add(certificate_pem: &[u8]) -> Result<()> {
    make_folder(LOCAL_FOLDER)?;
    make_folder("/etc/ssl/certs")?;
    fs::write(format!("{LOCAL_FOLDER}/spacelet.crt"), certificate_pem)
        .and_then(|()| OpenOptions::new().create(true).append(true).open(BUNDLE))
        .and_then(|mut bundle| bundle.write_all(&[b"\n", certificate_pem].concat()))
        .context("install the proxy's certificate")
}
