//! Remembers manifests, and the manifest that each tag last stood for. A failure to store one only
//! costs a later request.

use std::fs;

use super::digest::Digest;
use super::options::Options;
use crate::cache::{Cache, Key};
use crate::error::Context;

const KIND: &str = "manifest";
const FILE: &str = "manifest.json";

pub(super) struct ManifestCache<'a> {
    pub(super) cache: &'a Cache,
    pub(super) options: &'a Options,
    /// `HOST/REPOSITORY`
    pub(super) repository: String,
}

impl ManifestCache<'_> {
    /// `name` is a tag or a digest.
    pub(super) fn get(&self, name: &str) -> Option<Vec<u8>> {
        fs::read(self.cache.reuse(&self.key(name))?.path().join(FILE)).ok()
    }

    /// Stores a manifest under `name`, and under its digest.
    pub(super) fn put(&self, name: &str, manifest: &[u8]) {
        for name in [name, &Digest::of(manifest).to_string()] {
            if self.get(name).as_deref() != Some(manifest) {
                let _ = self.cache.replace(&self.key(name), |folder| {
                    fs::write(folder.join(FILE), manifest).context("write in", folder)
                });
            }
        }
    }

    fn key(&self, name: &str) -> Key {
        self.options.key(KIND).with(&self.repository).with(name)
    }
}
