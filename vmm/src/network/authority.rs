//! The proxy's certificate authority. Each warm snapshot has its own, which its interpreters
//! already trust. The key is stored beside the snapshot, and is never given to a zygote or a guest.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;

use spacelet_error::{During, Result, SnapshotProblem};
use spacelet_machine::snapshot::open_file;
use spacelet_proxy::CertificateAuthority;

pub(crate) const FILE: &str = "authority.pem";
const MAX_FILE_BYTES: usize = 16 << 10;

pub(crate) fn create(folder: &Path) -> Result<CertificateAuthority> {
    let create = || -> io::Result<_> {
        let authority = CertificateAuthority::generate().map_err(io::Error::other)?;
        let mut file = File::options()
            .write(true)
            .create_new(true)
            .mode(0o600)
            .open(folder.join(FILE))?;
        file.write_all(authority.to_pem().as_bytes())?;
        Ok(authority)
    };
    create().during("make the proxy's certificate authority")
}

pub(crate) fn load(folder: &Path) -> Result<CertificateAuthority> {
    read(&open_file(folder, FILE)?)
}

/// The caller has verified the file's checksum.
pub(crate) fn read(file: &File) -> Result<CertificateAuthority> {
    let mut bytes = vec![0; MAX_FILE_BYTES];
    let length = file.read_at(&mut bytes, 0).unwrap_or(0);
    let pem = String::from_utf8_lossy(&bytes[..length]);
    Ok(CertificateAuthority::from_trusted_pem(&pem)
        .map_err(|_| SnapshotProblem::Damaged(FILE.into()))?)
}
