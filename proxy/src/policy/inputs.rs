//! All that a policy file draws from its machine, so that it can be loaded again on another.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::Path;
use std::{env, fmt};

use rustls::RootCertStore;
use rustls::pki_types::CertificateDer;
use serde::{Deserialize, Serialize};

use super::text::read_text;
use super::{Policy, file};
use crate::PolicyError;

/// The files and variables that a policy has named, each read once. Serialized, it shows the secrets.
#[derive(Default, Serialize, Deserialize)]
pub struct PolicyInputs {
    files: BTreeMap<OsString, String>,
    secret_files: Vec<OsString>,
    variables: BTreeMap<String, String>,
    system_roots: Vec<Vec<u8>>,
}

impl PolicyInputs {
    /// As [`Policy::from_file`], but it keeps what it reads, and reads nothing that it has kept.
    pub fn load(&mut self, path: &Path) -> Result<Policy, PolicyError> {
        let text = self.file(path)?;
        let mut policy = file::parse(&text, path.parent().unwrap_or(Path::new("")), self)?;
        if (policy.upstream.as_ref()).is_some_and(|upstream| upstream.credentials.is_some()) {
            self.secret_files.push(path.into());
        }
        if !self.system_roots.is_empty() {
            let roots = self.system_roots.iter().map(|der| der.as_slice().into());
            (policy.extra_roots.get_or_insert_with(RootCertStore::empty))
                .add_parsable_certificates(roots);
        }
        Ok(policy)
    }

    /// Has the policies that are loaded from now on trust this machine's root certificates.
    pub fn keep_system_roots(&mut self) {
        let bytes = |certificate: &CertificateDer| certificate.to_vec();
        let found = rustls_native_certs::load_native_certs();
        self.system_roots = found.certs.iter().map(bytes).collect();
    }

    /// The files that a secret or a password was read from.
    pub fn secret_files(&self) -> impl Iterator<Item = &Path> {
        self.secret_files.iter().map(Path::new)
    }

    pub(super) fn secret_file(&mut self, path: &Path) -> Result<String, PolicyError> {
        self.secret_files.push(path.into());
        self.file(path)
    }

    pub(super) fn file(&mut self, path: &Path) -> Result<String, PolicyError> {
        if let Some(text) = self.files.get(path.as_os_str()) {
            return Ok(text.clone());
        }
        let text = read_text(path)?;
        self.files.insert(path.into(), text.clone());
        Ok(text)
    }

    /// Empty if it is unset.
    pub(super) fn variable(&mut self, name: &str) -> &str {
        self.variables
            .entry(name.into())
            .or_insert_with(|| env::var(name).unwrap_or_default())
    }
}

impl fmt::Debug for PolicyInputs {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PolicyInputs").finish_non_exhaustive()
    }
}
