//! Makes programs trust the proxy's certificate authority, besides the roots that they have.

mod java;

use std::collections::BTreeSet;
use std::fs::{self, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use spacelet_protocol::{CA_BUNDLES, STEP_ROOTS_FILE};

use crate::error::{Context, Result};
use crate::files::{make_folder, make_parents};
use crate::user::certificates::{AUTHORITY_FILE, bundle_path};
use crate::user::profile::{self, Profile};

/// The link that `update-ca-certificates` would make. Debian's Java imports the `.pem` files of
/// this folder when it is installed.
const AUTHORITY_LINK: &str = "/etc/ssl/certs/spacelet.pem";
/// With these, an image can send its programs to a bundle of its own.
const BUNDLE_VARIABLES: [&str; 8] = [
    "AWS_CA_BUNDLE",
    "CURL_CA_BUNDLE",
    "GIT_SSL_CAINFO",
    "NIX_SSL_CERT_FILE",
    "NODE_EXTRA_CA_CERTS",
    "PIP_CERT",
    "REQUESTS_CA_BUNDLE",
    "SSL_CERT_FILE",
];

pub fn add_certificate(certificate_pem: &[u8]) -> Result<()> {
    let profile = profile::current();
    make_folder("/etc/ssl/certs")?;
    make_parents(AUTHORITY_FILE.as_ref())
        .and_then(|()| fs::write(AUTHORITY_FILE, certificate_pem))
        .context("install the proxy's certificate")?;
    // The image may have the link already.
    let _ = symlink(AUTHORITY_FILE, AUTHORITY_LINK);
    for bundle in bundles(&profile) {
        append(&bundle, certificate_pem)
            .context(format_args!("add the proxy's certificate to {bundle:?}"))?;
    }
    // The image may have a file of this name.
    let _ = make_parents(STEP_ROOTS_FILE.as_ref())
        .and_then(|()| symlink(bundle_path(), STEP_ROOTS_FILE));
    java::import_authority(&profile);
    Ok(())
}

/// Each bundle once, though several names may lead to it.
fn bundles(profile: &Profile) -> BTreeSet<PathBuf> {
    let named = BUNDLE_VARIABLES.map(|name| profile.variable(name));
    let mut bundles: BTreeSet<_> = CA_BUNDLES
        .into_iter()
        .chain(named.into_iter().flatten())
        .filter_map(|path| fs::canonicalize(path).ok())
        .filter(|path| path.is_file())
        .collect();
    if !Path::new(bundle_path()).is_file() {
        bundles.insert(bundle_path().into());
    }
    bundles
}

fn append(bundle: &Path, certificate_pem: &[u8]) -> io::Result<()> {
    let mut bundle = OpenOptions::new().create(true).append(true).open(bundle)?;
    bundle.write_all(&[b"\n", certificate_pem].concat())
}
