//! Images in files: OCI layouts, `docker save` archives and root tarballs.

use std::fs::File;
use std::io::{Read, Seek};
use std::path::Path;

use rustix::fs::{Mode, OFlags, ResolveFlags, openat2};
use rustix::io::Errno;
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::digest::Digest;
use super::digest_reader::DigestReader;
use super::documents::{self, Descriptor, Manifest};
use super::image::{Image, Layer};
use super::importer::{BlobSource, Importer};
use super::reference;
use super::unpack::PackedLayer;
use crate::commands::ImageCommands;
use crate::compression::Compression;
use crate::error::{Context, Error};
use crate::problem::{Problem, quoted};
use crate::tree::{Budget, Tree};

/// `NONBLOCK` keeps the opening of a FIFO from waiting.
const READ_FLAGS: OFlags = OFlags::RDONLY
    .union(OFlags::CLOEXEC)
    .union(OFlags::NONBLOCK)
    .union(OFlags::NOCTTY);

pub(super) fn import(
    path: &Path,
    tag: Option<&str>,
    mut importer: Importer,
) -> Result<Image, Error> {
    let opened = rustix::fs::open(path, READ_FLAGS, Mode::empty());
    let file =
        File::from(opened.map_err(|cause| importer.error(format!("it cannot be read: {cause}")))?);
    let metadata = file.metadata().context("open", path)?;
    if metadata.is_dir() {
        let files = ImageFiles::Folder(file);
        let catalog = files.catalog().ok_or_else(|| {
            importer.error(
                "it is a folder, but not an OCI layout; for a root folder, make a tarball of it",
            )
        })?;
        return files.import(catalog, tag, importer);
    }
    if !metadata.is_file() {
        return Err(importer.error("it is neither a regular file nor a folder"));
    }

    let (compression, _) = Compression::detect(&file).map_err(|problem| importer.error(problem))?;
    let mut stored = None;
    let tar = match compression {
        Compression::None => file.try_clone().context("open", path)?,
        _ => {
            let layer = stored.insert(import_tarball(&file, path, &mut importer)?);
            File::open(&layer.path).context("open", &layer.path)?
        }
    };
    let mut tree = Tree::new(importer.limits);
    tree.apply_plain(tar, &importer.name)?;
    let files = ImageFiles::Archive(tree.into());
    if let Some(catalog) = files.catalog() {
        return files.import(catalog, tag, importer);
    }
    if tag.is_some() {
        return Err(importer.error("it is a root tarball, which has no tags"));
    }
    let layer = stored.map_or_else(|| import_tarball(&file, path, &mut importer), Ok)?;
    Ok(image_of(layer))
}

pub(super) fn import_root(path: &Path, mut importer: Importer) -> Result<Image, Error> {
    let file =
        File::open(path).map_err(|cause| importer.error(format!("it cannot be read: {cause}")))?;
    import_tarball(&file, path, &mut importer).map(image_of)
}

fn image_of(layer: Layer) -> Image {
    Image {
        digest: layer.digest.clone(),
        layers: vec![layer],
        env: Vec::new(),
        user: None,
        workdir: None,
        commands: ImageCommands::default(),
    }
}

fn import_tarball(mut file: &File, path: &Path, importer: &mut Importer) -> Result<Layer, Error> {
    let size = file.metadata().context("read", path)?.len();
    Budget::new(importer.limits)
        .charge(0, size)
        .map_err(|problem| importer.error(problem))?;
    file.rewind().context("read", path)?;
    let report = |done| importer.report("reading the archive", Some((done, size)));
    let digest = DigestReader::new(Box::new(file), size, &report)
        .finish()
        .map_err(|problem| importer.error(problem))?;
    file.rewind().context("read", path)?;
    let packed = PackedLayer {
        input: Box::new(file),
        size,
        digest: Some(digest.clone()),
    };
    Ok(Layer {
        path: importer.import_tarball(packed, &digest)?,
        digest: digest.to_string(),
    })
}

/// An entry in the `manifest.json` of `docker save`.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct DockerImage {
    config: String,
    repo_tags: Option<Vec<String>>,
    layers: Option<Vec<String>>,
}

/// How the images in some [`ImageFiles`] are listed.
enum Catalog {
    Docker(Vec<DockerImage>),
    Oci,
    /// From before Docker 1.10.
    Obsolete,
}

/// A folder or a tar that holds images. No name or link can lead out of it.
enum ImageFiles {
    Folder(File),
    Archive(Box<Tree>),
}

impl ImageFiles {
    fn open(&self, name: &str) -> Result<(Box<dyn Read + '_>, u64), Problem> {
        let problem = |problem: &str| format!("{} {problem}", quoted(name));
        let folder = match self {
            Self::Archive(tree) => {
                return tree
                    .open(Path::new(name))
                    .ok_or_else(|| problem("is missing"));
            }
            Self::Folder(folder) => folder,
        };
        let file = match openat2(
            folder,
            name,
            READ_FLAGS,
            Mode::empty(),
            ResolveFlags::BENEATH,
        ) {
            Ok(file) => File::from(file),
            Err(Errno::NOENT) => return Err(problem("is missing")),
            Err(Errno::XDEV) => return Err(problem("leads outside the folder")),
            Err(error) => return Err(problem(&format!("cannot be opened: {error}"))),
        };
        match file.metadata() {
            Ok(metadata) if metadata.is_file() => Ok((Box::new(file), metadata.len())),
            _ => Err(problem("is not a regular file")),
        }
    }

    fn load<T: DeserializeOwned>(&self, name: &str) -> Result<T, Problem> {
        documents::load(self.open(name)?.0)
    }

    /// Where there are both, `manifest.json` wins: Docker's `index.json` can name platforms that it
    /// did not save.
    fn catalog(&self) -> Option<Catalog> {
        let has = |name| self.open(name).is_ok();
        let is_obsolete = || {
            self.load::<serde_json::Map<_, _>>("repositories")
                .is_ok_and(|tags| !tags.is_empty())
        };
        match self.load::<Vec<_>>("manifest.json") {
            Ok(saved) if !saved.is_empty() => Some(Catalog::Docker(saved)),
            _ if has("oci-layout") => Some(Catalog::Oci),
            _ if is_obsolete() => Some(Catalog::Obsolete),
            _ => None,
        }
    }

    fn import(
        &self,
        catalog: Catalog,
        tag: Option<&str>,
        importer: Importer,
    ) -> Result<Image, Error> {
        match catalog {
            Catalog::Docker(saved) => self.import_docker_archive(&saved, tag, importer),
            Catalog::Oci => self.import_layout(tag, importer),
            Catalog::Obsolete => {
                Err(importer.error("it has no manifest.json; save it again with a newer Docker"))
            }
        }
    }

    fn import_layout(&self, tag: Option<&str>, importer: Importer) -> Result<Image, Error> {
        let mut index: Manifest = self
            .load("index.json")
            .map_err(|problem| importer.part_error("the index", problem))?;
        let mut entries = index.manifests.take().unwrap_or_default();
        entries.retain(|entry| !entry.is_attestation());
        let chosen = select_by_tag(&entries, tag, |entry: &Descriptor| entry.names().collect())
            .map_err(|problem| importer.error(problem))?;
        index.manifests = Some(chosen.into_iter().cloned().collect());
        importer.import_manifest(self, index)
    }

    fn import_docker_archive(
        &self,
        saved: &[DockerImage],
        tag: Option<&str>,
        mut importer: Importer,
    ) -> Result<Image, Error> {
        let chosen = select_by_tag(saved, tag, |image| {
            image
                .repo_tags
                .iter()
                .flatten()
                .map(String::as_str)
                .collect()
        });
        let [saved] = chosen.map_err(|problem| importer.error(problem))?[..] else {
            return Err(importer.error("it holds several images that no tag tells apart"));
        };
        let config = self
            .open(&saved.config)
            .and_then(|(input, _)| {
                let config = documents::read(input)?;
                if let Some(expected) = digest_in_name(&saved.config) {
                    expected.check(&Digest::of(&config))?;
                }
                Ok(config)
            })
            .map_err(|problem| importer.part_error("the configuration", problem))?;
        let layers = saved.layers.as_deref().unwrap_or_default();
        importer.import_image(&config, layers.len(), Self::FETCH_VERB, |number| {
            let (input, size) = self.open(&layers[number])?;
            Ok(PackedLayer {
                input,
                size,
                digest: None,
            })
        })
    }
}

impl BlobSource for ImageFiles {
    const FETCH_VERB: &'static str = "unpacking";

    fn manifest(&self, digest: &Digest) -> Result<Box<dyn Read + '_>, Problem> {
        self.blob(digest)
    }

    fn blob(&self, digest: &Digest) -> Result<Box<dyn Read + '_>, Problem> {
        Ok(self.open(&format!("blobs/sha256/{}", digest.hex()))?.0)
    }
}

/// The entries with this tag. With no tag, all entries if they have the same names.
fn select_by_tag<'a, T>(
    entries: &'a [T],
    tag: Option<&str>,
    names: impl Fn(&'a T) -> Vec<&'a str>,
) -> Result<Vec<&'a T>, Problem> {
    let describe_tags = || match entries
        .iter()
        .flat_map(&names)
        .collect::<Vec<_>>()
        .join(", ")
    {
        list if list.is_empty() => "it has no tags".into(),
        list => format!("its tags are {list}"),
    };
    let Some(tag) = tag else {
        if entries
            .iter()
            .any(|entry| names(entry) != names(&entries[0]))
        {
            return Err(format!(
                "it holds several images, so name one, as in oci:PATH:TAG; {}",
                describe_tags()
            ));
        }
        return Ok(entries.iter().collect());
    };
    let full_reference = reference::parse(tag).ok();
    let is_same_tag = |name: &str| {
        name.rsplit_once(':').is_some_and(|(_, end)| end == tag)
            || full_reference.is_some() && reference::parse(name).ok() == full_reference
    };
    let entries_named = |test: &dyn Fn(&str) -> bool| {
        Vec::from_iter(
            entries
                .iter()
                .filter(|entry| names(entry).into_iter().any(test)),
        )
    };
    let mut tagged = entries_named(&|name| name == tag);
    if tagged.is_empty() {
        tagged = entries_named(&is_same_tag);
    }
    match tagged.first() {
        None => Err(format!(
            "it has no tag {}; {}",
            quoted(tag),
            describe_tags()
        )),
        Some(first) if tagged.iter().any(|entry| names(entry) != names(first)) => Err(format!(
            "several of its images match {}; {}",
            quoted(tag),
            describe_tags()
        )),
        Some(_) => Ok(tagged),
    }
}

/// Docker names a configuration `HEX.json` or `blobs/sha256/HEX`.
fn digest_in_name(path: &str) -> Option<Digest> {
    let hex = path.rsplit(['/', ':']).next()?.trim_end_matches(".json");
    Digest::parse(&format!("sha256:{hex}")).ok()
}

#[cfg(test)]
mod tests {
    use super::select_by_tag;

    #[test]
    fn an_exact_tag_wins_and_an_ambiguous_one_is_refused() {
        let entries = ["app:v1", "v1", "a:latest", "b:latest", "c:v2"];
        let choose = |tag| select_by_tag(&entries, Some(tag), |name| vec![*name]);
        assert_eq!(choose("v1").unwrap(), [&"v1"]);
        assert_eq!(choose("v2").unwrap(), [&"c:v2"]);
        assert!(choose("latest").unwrap_err().contains("several"));
    }
}
