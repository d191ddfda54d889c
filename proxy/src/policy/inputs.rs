//! A cache of the files and variables that a policy reads, so that another machine can load it too.

use std::collections::BTreeMap;
use std::env;
use std::ffi::OsString;
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::text::read_text;

use crate::PolicyError;

/// The files and environment variables that policies have named, each read once. Serialize it to
/// load the same policies on another machine. The serialized form **contains the secrets**.
#[derive(Default, Serialize, Deserialize, derive_more::Debug)]
#[debug("PolicyInputs {{ .. }}")]
pub struct PolicyInputs {
    files: BTreeMap<OsString, String>,
    pub(super) secret_files: Vec<OsString>,
    variables: BTreeMap<String, String>,
    pub(super) system_roots: Vec<Vec<u8>>,
}

impl PolicyInputs {
    /// Makes the policies that are loaded from now on trust this machine's root certificates.
    pub fn keep_system_roots(&mut self) {
        let found = rustls_native_certs::load_native_certs();
        self.system_roots = found.certs.iter().map(|der| der.to_vec()).collect();
    }

    /// The files that a secret or a password was read from.
    pub fn secret_files(&self) -> impl Iterator<Item = &Path> {
        self.secret_files.iter().map(Path::new)
    }

    pub(super) fn file(&mut self, path: &Path) -> Result<String, PolicyError> {
        if let Some(text) = self.files.get(path.as_os_str()) {
            return Ok(text.clone());
        }
        let text = read_text(path).map_err(|cause| PolicyError::Read {
            path: path.to_owned(),
            cause,
        })?;
        self.files.insert(path.into(), text.clone());
        Ok(text)
    }

    /// The variable's value, which is empty if the variable is unset.
    pub(super) fn variable(&mut self, name: &str) -> &str {
        self.variables
            .entry(name.into())
            .or_insert_with(|| env::var(name).unwrap_or_default())
    }
}
