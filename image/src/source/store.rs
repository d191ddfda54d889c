//! From a manifest to checked layers in the cache.

use std::fmt::Display;
use std::fs;
use std::io::Read;
use std::path::PathBuf;

use super::digest::Digest;
use super::documents::{self, Config, Descriptor, Manifest};
use super::unpack::{Packed, unpack};
use super::{Image, Layer};
use crate::cache::{Cache, Key, Progress};
use crate::error::{Context, Error};
use crate::problem::{Problem, refuse};
use crate::tree::{Budget, Limits};

const MAX_LAYERS: usize = 256;
const MAX_NESTED_INDEXES: usize = 4;
const LAYER_FILE: &str = "layer.tar";
const CONFIG_FILE: &str = "config.json";

/// A registry or a layout.
pub(super) trait Blobs {
    /// What getting a layer from it is called.
    const VERB: &'static str;

    fn manifest(&self, digest: &Digest) -> Result<Box<dyn Read + '_>, Problem>;
    fn blob(&self, digest: &Digest) -> Result<Box<dyn Read + '_>, Problem>;
}

/// One import's way into the cache.
pub(super) struct Store<'a> {
    pub(super) what: String,
    pub(super) limits: Limits,
    cache: &'a Cache,
    budget: Budget,
    progress: &'a dyn Fn(Progress),
}

impl<'a> Store<'a> {
    pub(super) fn new(
        what: String,
        cache: &'a Cache,
        limits: Limits,
        progress: &'a dyn Fn(Progress),
    ) -> Self {
        let budget = Budget::new(limits);
        Self {
            what,
            limits,
            cache,
            budget,
            progress,
        }
    }

    pub(super) fn refuse(&self, problem: impl Display) -> Error {
        refuse(&self.what, problem)
    }

    pub(super) fn refuse_part(&self, part: &str, problem: impl Display) -> Error {
        refuse(format!("{part} of {}", self.what), problem)
    }

    pub(super) fn report(&self, step: &str, count: Option<(u64, u64)>) {
        let name = step.into();
        (self.progress)(Progress::Step { name, count });
    }

    /// Imports the image that a manifest describes, or the one for this platform in an index.
    pub(super) fn manifest<B: Blobs>(
        mut self,
        blobs: &B,
        manifest: Manifest,
    ) -> Result<Image, Error> {
        let (config, layers) = descend(blobs, manifest).map_err(|it| self.refuse(it))?;
        let config = self.config(blobs, &config)?;
        self.image(&config, layers.len(), B::VERB, |number| {
            let digest = layers[number].digest()?;
            Ok(Packed {
                input: blobs.blob(&digest)?,
                size: layers[number].size,
                digest: Some(digest),
            })
        })
    }

    fn config(&self, blobs: &impl Blobs, config: &Descriptor) -> Result<Vec<u8>, Error> {
        let refuse = |problem| self.refuse_part("the configuration", problem);
        let digest = config.digest().map_err(refuse)?;
        let key = Key::new("config").with(digest.to_string());
        let entry = self.cache.get_or_build(&key, &|_| {}, |folder| {
            let bytes = blobs.blob(&digest).and_then(|input| config.read(input));
            fs::write(folder.join(CONFIG_FILE), bytes.map_err(refuse)?).context("write in", folder)
        })?;
        let path = entry.path().join(CONFIG_FILE);
        fs::read(&path).context("read", &path)
    }

    /// Imports the image with this configuration. `open` gives each of its `count` layers.
    pub(super) fn image<'b>(
        &mut self,
        config: &[u8],
        count: usize,
        verb: &str,
        open: impl Fn(usize) -> Result<Packed<'b>, Problem>,
    ) -> Result<Image, Error> {
        if count > MAX_LAYERS {
            return Err(self.refuse(format!("it is past the limit of {MAX_LAYERS} layers")));
        }
        let parsed: Config =
            documents::parse(config).map_err(|it| self.refuse_part("the configuration", it))?;
        let (settings, digests) = parsed.check().map_err(|it| self.refuse(it))?;
        if digests.len() != count {
            let listed = digests.len();
            return Err(self.refuse(format!(
                "it has {count} layers, but its configuration lists {listed}"
            )));
        }
        let mut layers = Vec::new();
        for (number, digest) in digests.iter().enumerate() {
            let what = format!("layer {} of {}", number + 1, self.what);
            let step = format!("{verb} layer {} of {count}", number + 1);
            let path = self.layer(digest, Some(digest), &what, &step, || open(number))?;
            let digest = digest.to_string();
            layers.push(Layer { digest, path });
        }
        Ok(Image {
            layers,
            env: settings.env(),
            user: settings.user,
            workdir: settings.working_dir,
            digest: Digest::of(config).to_string(),
        })
    }

    /// Stores a tar under the digest of its file, and leaves the whole budget for what it holds.
    pub(super) fn tarball(&mut self, packed: Packed, digest: &Digest) -> Result<PathBuf, Error> {
        let path = self.layer(
            digest,
            None,
            &self.what.clone(),
            "unpacking the archive",
            || Ok(packed),
        );
        self.budget = Budget::new(self.limits);
        path
    }

    /// The uncompressed tar that is kept under `key`. `content` is the digest that it must have.
    fn layer<'b>(
        &mut self,
        key: &Digest,
        content: Option<&Digest>,
        what: &str,
        step: &str,
        open: impl FnOnce() -> Result<Packed<'b>, Problem>,
    ) -> Result<PathBuf, Error> {
        let (progress, mut is_counted) = (self.progress, false);
        let waiting = |_| {
            progress(Progress::Step {
                name: format!("waiting for another build, which is {step}"),
                count: None,
            })
        };
        let key = Key::new("layer").with(key.to_string());
        let entry = self.cache.get_or_build(&key, &waiting, |folder| {
            is_counted = true;
            let packed = open().map_err(|problem| refuse(what, problem))?;
            let size = packed.size;
            Budget::new(self.limits)
                .spend(0, size)
                .map_err(|it| refuse(what, it))?;
            let report = |done| {
                let (name, count) = (step.into(), Some((done, size)));
                progress(Progress::Step { name, count });
            };
            let path = folder.join(LAYER_FILE);
            unpack(packed, content, &path, &mut self.budget, &report)
                .context("write", &path)?
                .map_err(|problem| refuse(what, problem))
        })?;
        let path = entry.path().join(LAYER_FILE);
        if !is_counted {
            let size = path.metadata().context("read", &path)?.len();
            self.budget.spend(0, size).map_err(|it| refuse(what, it))?;
        }
        Ok(path)
    }
}

/// The configuration and the layers, through any indexes.
fn descend(
    blobs: &impl Blobs,
    mut manifest: Manifest,
) -> Result<(Descriptor, Vec<Descriptor>), Problem> {
    for _ in 0..=MAX_NESTED_INDEXES {
        if manifest.schema_version == Some(1) {
            return Err("its manifest has the obsolete schema 1; push it again".into());
        }
        if let Some(config) = manifest.config {
            return Ok((config, manifest.layers.unwrap_or_default()));
        }
        let index = manifest.manifests.unwrap_or_default();
        let entry = documents::choose(&index)?;
        let digest = entry.digest()?;
        manifest = (blobs
            .manifest(&digest)
            .and_then(|input| documents::parse(&entry.read(input)?)))
        .map_err(|problem| format!("the manifest {digest}: {problem}"))?;
    }
    Err("its indexes are nested too deeply".into())
}
