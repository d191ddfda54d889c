//! An image's JSON: indexes, manifests and the configuration. OCI's and Docker's have one shape.

use std::collections::BTreeMap;
use std::fmt;
use std::io::Read;

use indexmap::IndexMap;
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::digest::Digest;
use crate::commands::ImageCommands;
use crate::problem::{Problem, quoted, read_problem};

/// The largest manifest that registries accept.
const MAX_DOCUMENT_BYTES: u64 = 4 << 20;

pub(super) const MANIFEST_TYPES: &str = "application/vnd.oci.image.index.v1+json, \
    application/vnd.oci.image.manifest.v1+json, \
    application/vnd.docker.distribution.manifest.list.v2+json, \
    application/vnd.docker.distribution.manifest.v2+json";

pub(super) fn read(input: impl Read) -> Result<Vec<u8>, Problem> {
    let mut bytes = Vec::new();
    input
        .take(MAX_DOCUMENT_BYTES + 1)
        .read_to_end(&mut bytes)
        .map_err(read_problem)?;
    if bytes.len() as u64 > MAX_DOCUMENT_BYTES {
        return Err("it is past the limit of 4 MiB".into());
    }
    Ok(bytes)
}

pub(super) fn parse<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, Problem> {
    serde_json::from_slice(bytes).map_err(|error| format!("it is malformed: {error}"))
}

/// Reads and parses a document.
pub(super) fn load<T: DeserializeOwned>(input: impl Read) -> Result<T, Problem> {
    parse(&read(input)?)
}

#[derive(Clone, Deserialize)]
pub(super) struct Descriptor {
    digest: String,
    pub(super) size: u64,
    platform: Option<Platform>,
    annotations: Option<BTreeMap<String, String>>,
}

impl Descriptor {
    pub(super) fn digest(&self) -> Result<Digest, Problem> {
        Digest::parse(&self.digest)
    }

    /// Reads the document that this describes.
    pub(super) fn read(&self, input: impl Read) -> Result<Vec<u8>, Problem> {
        let bytes = read(input)?;
        self.digest()?.check(&Digest::of(&bytes))?;
        if bytes.len() as u64 != self.size {
            return Err(format!("it has {} bytes, not {}", bytes.len(), self.size));
        }
        Ok(bytes)
    }

    /// The tags that a layout gives this image.
    pub(super) fn names(&self) -> impl Iterator<Item = &str> {
        let keys = [
            "org.opencontainers.image.ref.name",
            "io.containerd.image.name",
        ];
        keys.into_iter().filter_map(|key| self.annotation(key))
    }

    pub(super) fn is_attestation(&self) -> bool {
        self.annotation("vnd.docker.reference.type") == Some("attestation-manifest")
            || self
                .platform
                .as_ref()
                .is_some_and(|platform| platform.os == "unknown")
    }

    fn annotation(&self, key: &str) -> Option<&str> {
        Some(self.annotations.as_ref()?.get(key)?)
    }
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
struct Platform {
    os: String,
    architecture: String,
    variant: Option<String>,
}

impl Platform {
    /// An empty field counts as supported.
    fn is_supported(&self) -> bool {
        matches!(&*self.os, "linux" | "") && matches!(&*self.architecture, "amd64" | "x86_64" | "")
    }
}

impl fmt::Display for Platform {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}/{}", self.os, self.architecture)?;
        self.variant
            .iter()
            .try_for_each(|variant| write!(formatter, "/{variant}"))
    }
}

/// An index has `manifests`, and an image's manifest has the rest.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Manifest {
    pub(super) schema_version: Option<u32>,
    pub(super) manifests: Option<Vec<Descriptor>>,
    pub(super) config: Option<Descriptor>,
    pub(super) layers: Option<Vec<Descriptor>>,
}

/// The entry for linux/amd64 with the lowest CPU variant, or else one that names no platform.
pub(super) fn choose_platform(index: &[Descriptor]) -> Result<&Descriptor, Problem> {
    let images = || index.iter().filter(|entry| !entry.is_attestation());
    let supported =
        images().filter(|entry| entry.platform.as_ref().is_none_or(Platform::is_supported));
    let best = supported.min_by_key(|entry| match &entry.platform {
        Some(platform) => (false, platform.variant.as_deref()),
        None => (true, None),
    });
    best.ok_or_else(|| {
        let platforms = images().filter_map(|entry| Some(entry.platform.as_ref()?.to_string()));
        match platforms.collect::<Vec<_>>().join(", ") {
            list if list.is_empty() => "it holds no image".into(),
            list => format!("it has no image for linux/amd64, only for {list}"),
        }
    })
}

#[derive(Deserialize)]
pub(super) struct Config {
    #[serde(flatten)]
    platform: Platform,
    config: Option<Settings>,
    rootfs: RootFs,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub(super) struct Settings {
    env: Option<Vec<String>>,
    pub(super) user: Option<String>,
    pub(super) working_dir: Option<String>,
    entrypoint: Option<Vec<String>>,
    cmd: Option<Vec<String>>,
    shell: Option<Vec<String>>,
    on_build: Option<Vec<String>>,
}

#[derive(Deserialize)]
struct RootFs {
    diff_ids: Option<Vec<String>>,
}

impl Config {
    /// Its settings, and the digests of its layers once they are uncompressed.
    pub(super) fn check(self) -> Result<(Settings, Vec<Digest>), Problem> {
        if !self.platform.is_supported() {
            return Err(format!("it is for {}, not linux/amd64", self.platform));
        }
        let mut settings = self.config.unwrap_or_default();
        settings.user.take_if(|user| user.is_empty());
        settings.working_dir.take_if(|folder| folder.is_empty());
        let lists = [
            &settings.env,
            &settings.entrypoint,
            &settings.cmd,
            &settings.shell,
            &settings.on_build,
        ];
        let with_nul = lists
            .into_iter()
            .flatten()
            .flatten()
            .chain(&settings.user)
            .chain(&settings.working_dir)
            .find(|text| text.contains('\0'));
        if let Some(text) = with_nul {
            return Err(format!("its setting {} holds a NUL byte", quoted(text)));
        }
        let layers = self.rootfs.diff_ids.iter().flatten();
        Ok((
            settings,
            layers
                .map(|text| Digest::parse(text))
                .collect::<Result<_, _>>()?,
        ))
    }
}

impl Settings {
    pub(super) fn commands(&self) -> ImageCommands {
        ImageCommands {
            entrypoint: self.entrypoint.clone().unwrap_or_default(),
            cmd: self.cmd.clone().unwrap_or_default(),
            shell: self.shell.clone().unwrap_or_default(),
            on_build: self.on_build.clone().unwrap_or_default(),
        }
    }

    /// The last value of each name. An entry with no name or no `=` sets nothing.
    pub(super) fn env(&self) -> Vec<(String, String)> {
        let env: IndexMap<String, String> = self
            .env
            .iter()
            .flatten()
            .filter_map(|entry| entry.split_once('='))
            .filter(|(name, _)| !name.is_empty())
            .map(|(name, value)| (name.into(), value.into()))
            .collect();
        env.into_iter().collect()
    }
}
