//! Pulling from a registry, through its mirrors, or from the cache when it can't be reached.

use std::cell::Cell;
use std::io::{Cursor, Read};

use super::digest::Digest;
use super::documents::{self, Manifest};
use super::endpoint::{Endpoint, Resource};
use super::http::Failure;
use super::image::Image;
use super::importer::{BlobSource, Importer};
use super::manifest_cache::ManifestCache;
use super::options::Options;
use super::reference;
use crate::error::Error;
use crate::problem::{Problem, escape_and_truncate};
use crate::progress::Progress;

pub(super) fn import(text: &str, options: &Options, importer: Importer) -> Result<Image, Error> {
    let reference = reference::parse(text)?;
    importer.report("fetching the manifest", None);
    let mirrors = options
        .mirrors
        .iter()
        .filter_map(|mirror| mirror.locate(&reference));
    let repositories = mirrors
        .map(|mirrored| (mirrored, true))
        .chain([(reference.clone(), false)]);
    let registry = Registry {
        endpoints: repositories
            .map(|(repository, is_mirror)| {
                Endpoint::new(repository, is_mirror, options, importer.progress)
            })
            .collect::<Result<_, _>>()
            .map_err(|problem| importer.error(problem))?,
        first_endpoint: Cell::new(0),
        manifests: ManifestCache {
            cache: importer.cache,
            options,
            repository: format!(
                "{}/{}",
                reference.resolve_registry(),
                reference.repository()
            ),
        },
        progress: importer.progress,
    };
    let manifest = match reference.digest() {
        Some(digest) => {
            Digest::parse(digest).and_then(|digest| registry.manifest_by_digest(&digest))
        }
        None => registry.manifest_by_tag(reference.tag().unwrap_or("latest")),
    };
    let manifest = manifest
        .and_then(|bytes| documents::parse(&bytes).map_err(in_manifest))
        .map_err(|problem| importer.error(problem))?;
    importer.import_manifest(&registry, manifest)
}

struct Registry<'a> {
    /// The mirrors, and last the registry itself.
    endpoints: Vec<Endpoint<'a>>,
    /// The mirrors before this one have failed.
    first_endpoint: Cell<usize>,
    manifests: ManifestCache<'a>,
    progress: &'a dyn Fn(Progress),
}

impl<'a> Registry<'a> {
    fn manifest_by_tag(&self, tag: &str) -> Result<Vec<u8>, Problem> {
        let fetched = self.try_endpoints(|endpoint| {
            let digest = endpoint.look_up(tag)?;
            let cached = digest.and_then(|digest| self.manifests.get(&digest.to_string()));
            cached.map_or_else(|| fetch_manifest(endpoint, tag, None), Ok)
        });
        match fetched {
            Ok(bytes) => {
                self.manifests.put(tag, &bytes);
                Ok(bytes)
            }
            Err(Failure { problem, is_outage }) => {
                let cached = self.manifests.get(tag).filter(|_| is_outage);
                let bytes = cached.ok_or_else(|| problem.clone())?;
                self.warn(&problem, "using the cached image, which may be out of date");
                Ok(bytes)
            }
        }
    }

    fn manifest_by_digest(&self, digest: &Digest) -> Result<Vec<u8>, Problem> {
        let name = digest.to_string();
        if let Some(bytes) = self.manifests.get(&name) {
            return Ok(bytes);
        }
        let bytes = self
            .try_endpoints(|endpoint| fetch_manifest(endpoint, &name, Some(digest)))
            .map_err(|failure| failure.problem)?;
        self.manifests.put(&name, &bytes);
        Ok(bytes)
    }

    fn try_endpoints<'b, T>(
        &'b self,
        request: impl Fn(&'b Endpoint<'a>) -> Result<T, Failure>,
    ) -> Result<T, Failure> {
        loop {
            let endpoint = &self.endpoints[self.first_endpoint.get()];
            match request(endpoint) {
                Err(failure) if endpoint.is_mirror => {
                    self.warn(&failure.problem, "going on without this mirror");
                    self.first_endpoint.update(|index| index + 1);
                }
                result => return result,
            }
        }
    }

    fn warn(&self, problem: &str, consequence: &str) {
        (self.progress)(Progress::Warning {
            message: format!("{}; {consequence}", escape_and_truncate(problem, 600)),
        });
    }
}

impl BlobSource for Registry<'_> {
    const FETCH_VERB: &'static str = "downloading";

    fn manifest(&self, digest: &Digest) -> Result<Box<dyn Read + '_>, Problem> {
        Ok(Box::new(Cursor::new(self.manifest_by_digest(digest)?)))
    }

    fn blob(&self, digest: &Digest) -> Result<Box<dyn Read + '_>, Problem> {
        let (body, _) = self
            .try_endpoints(|endpoint| endpoint.get(Resource::Blob, &digest.to_string()))
            .map_err(|failure| failure.problem)?;
        Ok(Box::new(body))
    }
}

/// Checks the manifest against `pinned`, or else against the digest that the server states.
fn fetch_manifest(
    endpoint: &Endpoint,
    name: &str,
    pinned: Option<&Digest>,
) -> Result<Vec<u8>, Failure> {
    let (body, stated) = endpoint.get(Resource::Manifest, name)?;
    let bytes = documents::read(body).map_err(in_manifest)?;
    // Schema 1 is refused later, by name. The digest that a server states leaves out its signatures.
    let is_schema_1 = documents::parse::<Manifest>(&bytes)
        .is_ok_and(|manifest| manifest.schema_version == Some(1));
    if let Some(digest) = pinned.or(stated.as_ref().filter(|_| !is_schema_1)) {
        digest.check(&Digest::of(&bytes)).map_err(in_manifest)?;
    }
    documents::parse::<Manifest>(&bytes).map_err(in_manifest)?;
    Ok(bytes)
}

fn in_manifest(problem: Problem) -> Problem {
    format!("the manifest: {problem}")
}
