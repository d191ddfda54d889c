//! From a manifest to checked layers in the cache.

use std::fmt::Display;
use std::fs;
use std::io::Read;
use std::path::PathBuf;

use super::digest::Digest;
use super::documents::{self, Config, Descriptor, Manifest};
use super::image::{Image, Layer};
use super::options::Options;
use super::unpack::{PackedLayer, unpack};
use crate::cache::Cache;
use crate::error::{Context, Error};
use crate::problem::{Problem, image_error};
use crate::progress::Progress;
use crate::tree::{Budget, Limits};

const MAX_LAYERS: usize = 256;
const MAX_NESTED_INDEXES: usize = 4;
const LAYER_FILE: &str = "layer.tar";
const CONFIG_FILE: &str = "config.json";

/// A registry or a layout.
pub(super) trait BlobSource {
    /// The word for getting a layer from it, in progress reports.
    const FETCH_VERB: &'static str;

    fn manifest(&self, digest: &Digest) -> Result<Box<dyn Read + '_>, Problem>;
    fn blob(&self, digest: &Digest) -> Result<Box<dyn Read + '_>, Problem>;
}

/// Puts the parts of one image in the cache.
pub(super) struct Importer<'a> {
    /// The image, as errors name it.
    pub(super) name: String,
    pub(super) limits: Limits,
    pub(super) cache: &'a Cache,
    pub(super) progress: &'a dyn Fn(Progress),
    options: &'a Options,
    budget: Budget,
}

impl<'a> Importer<'a> {
    pub(super) fn new(
        name: String,
        cache: &'a Cache,
        options: &'a Options,
        progress: &'a dyn Fn(Progress),
    ) -> Self {
        Self {
            name,
            limits: options.limits,
            cache,
            options,
            budget: Budget::new(options.limits),
            progress,
        }
    }

    pub(super) fn error(&self, problem: impl Display) -> Error {
        image_error(&self.name, problem)
    }

    pub(super) fn part_error(&self, part: &str, problem: impl Display) -> Error {
        image_error(format!("{part} of {}", self.name), problem)
    }

    pub(super) fn report(&self, step: &str, count: Option<(u64, u64)>) {
        (self.progress)(Progress::Step {
            name: step.into(),
            count,
        });
    }

    /// Imports the image that a manifest describes, or the one for this platform in an index.
    pub(super) fn import_manifest<B: BlobSource>(
        mut self,
        blobs: &B,
        manifest: Manifest,
    ) -> Result<Image, Error> {
        let (config, layers) =
            resolve_indexes(blobs, manifest).map_err(|problem| self.error(problem))?;
        let config = self.fetch_config(blobs, &config)?;
        self.import_image(&config, layers.len(), B::FETCH_VERB, |number| {
            let digest = layers[number].digest()?;
            Ok(PackedLayer {
                input: blobs.blob(&digest)?,
                size: layers[number].size,
                digest: Some(digest),
            })
        })
    }

    fn fetch_config(&self, blobs: &impl BlobSource, config: &Descriptor) -> Result<Vec<u8>, Error> {
        let config_error = |problem| self.part_error("the configuration", problem);
        let digest = config.digest().map_err(config_error)?;
        let key = self.options.key("config").with(digest.to_string());
        let entry = self.cache.get_or_build(&key, &|_| {}, |folder| {
            let bytes = blobs.blob(&digest).and_then(|input| config.read(input));
            fs::write(folder.join(CONFIG_FILE), bytes.map_err(config_error)?)
                .context("write in", folder)
        })?;
        let path = entry.path().join(CONFIG_FILE);
        fs::read(&path).context("read", &path)
    }

    /// Imports the image with this configuration. `open` gives each of its `count` layers.
    pub(super) fn import_image<'b>(
        &mut self,
        config: &[u8],
        count: usize,
        verb: &str,
        open: impl Fn(usize) -> Result<PackedLayer<'b>, Problem>,
    ) -> Result<Image, Error> {
        if count > MAX_LAYERS {
            return Err(self.error(format!("it is past the limit of {MAX_LAYERS} layers")));
        }
        let parsed: Config = documents::parse(config)
            .map_err(|problem| self.part_error("the configuration", problem))?;
        let (settings, digests) = parsed.check().map_err(|problem| self.error(problem))?;
        if digests.len() != count {
            return Err(self.error(format!(
                "it has {count} layers, but its configuration lists {}",
                digests.len()
            )));
        }
        let mut layers = Vec::new();
        for (number, digest) in digests.iter().enumerate() {
            let name = format!("layer {} of {}", number + 1, self.name);
            let step = format!("{verb} layer {} of {count}", number + 1);
            let path = self.import_layer(digest, Some(digest), &name, &step, || open(number))?;
            layers.push(Layer {
                digest: digest.to_string(),
                path,
            });
        }
        Ok(Image {
            layers,
            env: settings.env(),
            commands: settings.commands(),
            user: settings.user,
            workdir: settings.working_dir,
            digest: Digest::of(config).to_string(),
        })
    }

    /// Stores a tar under the digest of its file, and leaves the whole budget for what it holds.
    pub(super) fn import_tarball(
        &mut self,
        packed: PackedLayer,
        digest: &Digest,
    ) -> Result<PathBuf, Error> {
        let path = self.import_layer(
            digest,
            None,
            &self.name.clone(),
            "unpacking the archive",
            || Ok(packed),
        );
        self.budget = Budget::new(self.limits);
        path
    }

    /// The uncompressed tar that is kept under `key`. `tar_digest` is the digest that it must have.
    fn import_layer<'b>(
        &mut self,
        key: &Digest,
        tar_digest: Option<&Digest>,
        name: &str,
        step: &str,
        open: impl FnOnce() -> Result<PackedLayer<'b>, Problem>,
    ) -> Result<PathBuf, Error> {
        let progress = self.progress;
        let mut is_charged = false;
        let waiting = |_| {
            progress(Progress::Step {
                name: format!("waiting for another build, which is {step}"),
                count: None,
            })
        };
        let key = self.options.key("layer").with(key.to_string());
        let entry = self.cache.get_or_build(&key, &waiting, |folder| {
            is_charged = true;
            let packed = open().map_err(|problem| image_error(name, problem))?;
            let size = packed.size;
            tracing::debug!(bytes = size, "{step}");
            Budget::new(self.limits)
                .charge(0, size)
                .map_err(|problem| image_error(name, problem))?;
            let report = |done| {
                progress(Progress::Step {
                    name: step.into(),
                    count: Some((done, size)),
                });
            };
            let path = folder.join(LAYER_FILE);
            unpack(packed, tar_digest, &path, &mut self.budget, &report)
                .context("write", &path)?
                .map_err(|problem| image_error(name, problem))
        })?;
        let path = entry.path().join(LAYER_FILE);
        if !is_charged {
            let size = path.metadata().context("read", &path)?.len();
            self.budget
                .charge(0, size)
                .map_err(|problem| image_error(name, problem))?;
        }
        Ok(path)
    }
}

/// Follows any indexes to an image's manifest, and returns its configuration and its layers.
fn resolve_indexes(
    blobs: &impl BlobSource,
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
        let entry = documents::choose_platform(&index)?;
        let digest = entry.digest()?;
        manifest = blobs
            .manifest(&digest)
            .and_then(|input| documents::parse(&entry.read(input)?))
            .map_err(|problem| format!("the manifest {digest}: {problem}"))?;
    }
    Err("its indexes are nested too deeply".into())
}
