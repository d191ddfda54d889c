//! Where images come from: registries, OCI layouts, `docker save` archives and root tarballs.

mod compression;
mod credentials;
mod digest;
mod documents;
mod http;
mod local;
mod proxy;
mod registry;
mod store;
mod token;
mod unpack;

use std::io;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use crate::Error;
use crate::cache::{Cache, Progress};
use crate::problem::refuse;
use crate::tree::Limits;
use store::Store;

const PATH_PREFIXES: [&str; 3] = ["oci:", "oci-archive:", "docker-archive:"];
const CATALOGS: [&str; 2] = ["oci-layout", "manifest.json"];
const ARCHIVE_ENDINGS: [&str; 9] = [
    ".tar", ".tar.gz", ".tgz", ".tar.zst", ".tzst", ".tar.xz", ".txz", ".tar.bz2", ".oci",
];

/// An image, as a user names it.
#[derive(Clone, Debug, PartialEq)]
pub enum Source {
    /// A reference such as `python:3.12` or `registry.example.com/team/app@sha256:...`.
    Registry(String),
    /// An OCI layout, a `docker save` archive or a root tarball, told apart by content.
    Path {
        /// A folder, or a tar that is plain or compressed with gzip or zstd.
        path: PathBuf,
        /// Which image to take, if it holds several.
        tag: Option<String>,
    },
}

impl Source {
    /// Reads `docker://REFERENCE`, `oci:PATH[:TAG]`, `oci-archive:PATH[:TAG]`,
    /// `docker-archive:PATH[:TAG]`, the path of a file or a layout, or else a reference.
    ///
    /// Text that looks like a path, but names nothing, is an error.
    pub fn parse(text: &str, relative_to: &Path) -> Result<Self, Error> {
        let existing = |path: &str, tag: Option<&str>| {
            let (is_named, path) = (!path.is_empty(), relative_to.join(path));
            let tag = tag.filter(|tag| !tag.is_empty()).map(str::to_owned);
            (is_named && path.exists()).then_some(Self::Path { path, tag })
        };
        let reference = |text: &str| registry::parse(text).map(|_| Self::Registry(text.into()));
        let missing = || refuse(text, "there is no such file or folder");

        if let Some(text) = text.strip_prefix("docker://") {
            return reference(text);
        }
        if let Some(rest) = PATH_PREFIXES.iter().find_map(|it| text.strip_prefix(it)) {
            // Both the path and the tag may hold colons.
            let tagged = |(at, _)| existing(&rest[..at], Some(&rest[at + 1..]));
            let found = existing(rest, None).or_else(|| rest.rmatch_indices(':').find_map(tagged));
            return found.ok_or_else(missing);
        }
        let is_archive = |name: &str| ARCHIVE_ENDINGS.iter().any(|end| name.ends_with(end));
        if text.starts_with(['.', '/', '~'])
            || text.ends_with('/')
            || text.split(':').any(is_archive)
        {
            return existing(text, None).ok_or_else(missing);
        }
        // A project may well have a folder named after its image, such as nginx.
        let path = relative_to.join(text);
        let is_image = !path.is_dir() || CATALOGS.iter().any(|it| path.join(it).exists());
        if let Some(source) = existing(text, None).filter(|_| is_image) {
            return Ok(source);
        }
        reference(text)
    }
}

/// Connects to a host and a port.
pub type Dial = Arc<dyn Fn(&str, u16) -> io::Result<UnixStream> + Send + Sync>;

/// How to [`import`].
#[derive(Clone, Default)]
#[non_exhaustive]
pub struct Options {
    /// How much the image may hold.
    pub limits: Limits,
    /// Docker's credentials file, if not `$DOCKER_CONFIG/config.json` or `~/.docker/config.json`.
    pub docker_config: Option<PathBuf>,
    /// A user and a password, which win over that file.
    pub credentials: Option<(String, String)>,
    /// Replaces DNS and TCP.
    pub dial: Option<Dial>,
    /// How long a server may be silent, if not a minute.
    pub stall_timeout: Option<Duration>,
}

/// An image whose layers are in the cache.
#[derive(Clone, Debug, PartialEq)]
pub struct Image {
    /// From the lowest to the highest.
    pub layers: Vec<Layer>,
    /// Its `ENV`, with each name once.
    pub env: Vec<(String, String)>,
    /// Its `USER`.
    pub user: Option<String>,
    /// Its `WORKDIR`.
    pub workdir: Option<String>,
    /// `sha256:...` of its configuration, which names its layers too, or of the root tarball.
    pub digest: String,
}

/// One layer of an [`Image`].
#[derive(Clone, Debug, PartialEq)]
pub struct Layer {
    /// `sha256:...` of its content.
    pub digest: String,
    /// An uncompressed tar in the cache.
    pub path: PathBuf,
}

/// Fetches and checks what `cache` lacks of an image. Reports only [`Progress::Step`].
pub fn import(
    source: &Source,
    cache: &Cache,
    options: &Options,
    progress: &dyn Fn(Progress),
) -> Result<Image, Error> {
    let store = |what| Store::new(what, cache, options.limits, progress);
    match source {
        Source::Registry(text) => registry::import(text, options, store(text.clone())),
        Source::Path { path, tag } => {
            local::import(path, tag.as_deref(), store(path.display().to_string()))
        }
    }
}
