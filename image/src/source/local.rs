//! Images in files: OCI layouts, `docker save` archives and root tarballs.

use std::fs::File;
use std::io::{Read, Seek};
use std::path::Path;

use rustix::fs::{Mode, OFlags, ResolveFlags, openat2};
use rustix::io::Errno;
use serde::Deserialize;

use super::compression::Compression;
use super::digest::{Digest, Measured};
use super::documents::{self, Descriptor, Manifest};
use super::store::{Blobs, Store};
use super::unpack::Packed;
use super::{Image, Layer, registry};
use crate::error::{Context, Error};
use crate::problem::{Problem, quoted};
use crate::tree::{Budget, Tree};

/// Opening a FIFO must not wait.
const READING: OFlags = OFlags::RDONLY
    .union(OFlags::CLOEXEC)
    .union(OFlags::NONBLOCK)
    .union(OFlags::NOCTTY);

pub(super) fn import(path: &Path, tag: Option<&str>, mut store: Store) -> Result<Image, Error> {
    let opened = rustix::fs::open(path, READING, Mode::empty());
    let file =
        File::from(opened.map_err(|cause| store.refuse(format!("it cannot be read: {cause}")))?);
    let metadata = file.metadata().context("open", path)?;
    if metadata.is_dir() {
        let files = Files::Folder(file);
        let catalog = files.catalog().ok_or_else(|| {
            store.refuse(
                "it is a folder, but not an OCI layout; for a root folder, make a tarball of it",
            )
        })?;
        return files.import(catalog, tag, store);
    }
    if !metadata.is_file() {
        return Err(store.refuse("it is neither a regular file nor a folder"));
    }

    let (compression, _) = Compression::detect(&file).map_err(|it| store.refuse(it))?;
    let mut stored = None;
    let tar = match compression {
        Compression::None => file.try_clone().context("open", path)?,
        _ => {
            let layer = stored.insert(store_tarball(&file, path, &mut store)?);
            File::open(&layer.path).context("open", &layer.path)?
        }
    };
    let mut tree = Tree::new(store.limits);
    tree.apply_plain(tar, &store.what)?;
    let files = Files::Archive(tree.into());
    if let Some(catalog) = files.catalog() {
        return files.import(catalog, tag, store);
    }
    if tag.is_some() {
        return Err(store.refuse("it is a root tarball, which has no tags"));
    }
    let layer = stored.map_or_else(|| store_tarball(&file, path, &mut store), Ok)?;
    Ok(Image {
        digest: layer.digest.clone(),
        layers: vec![layer],
        env: Vec::new(),
        user: None,
        workdir: None,
    })
}

fn store_tarball(mut file: &File, path: &Path, store: &mut Store) -> Result<Layer, Error> {
    let size = file.metadata().context("read", path)?.len();
    Budget::new(store.limits)
        .spend(0, size)
        .map_err(|it| store.refuse(it))?;
    file.rewind().context("read", path)?;
    let report = |done| store.report("reading the archive", Some((done, size)));
    let digest = Measured::new(Box::new(file), size, &report).finish();
    let digest = digest.map_err(|it| store.refuse(it))?;
    file.rewind().context("read", path)?;
    let packed = Packed {
        input: Box::new(file),
        size,
        digest: Some(digest.clone()),
    };
    Ok(Layer {
        path: store.tarball(packed, &digest)?,
        digest: digest.to_string(),
    })
}

/// An entry in the `manifest.json` of `docker save`.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Saved {
    config: String,
    repo_tags: Option<Vec<String>>,
    layers: Option<Vec<String>>,
}

/// How the images in some [`Files`] are listed.
enum Catalog {
    Docker(Vec<Saved>),
    Oci,
    /// From before Docker 1.10.
    Obsolete,
}

/// No name or link leads out of either.
enum Files {
    Folder(File),
    Archive(Box<Tree>),
}

impl Files {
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
        let file = match openat2(folder, name, READING, Mode::empty(), ResolveFlags::BENEATH) {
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

    fn read(&self, name: &str) -> Result<Vec<u8>, Problem> {
        documents::read(self.open(name)?.0)
    }

    /// Docker's list comes first where there are both: its index can name platforms that it left out.
    fn catalog(&self) -> Option<Catalog> {
        let saved = self
            .read("manifest.json")
            .and_then(|it| documents::parse::<Vec<_>>(&it));
        let has = |name| self.open(name).is_ok();
        let is_obsolete = || {
            let tags = self
                .read("repositories")
                .and_then(|it| documents::parse::<serde_json::Map<_, _>>(&it));
            tags.is_ok_and(|tags| !tags.is_empty())
        };
        match saved {
            Ok(saved) if !saved.is_empty() => Some(Catalog::Docker(saved)),
            _ if has("oci-layout") => Some(Catalog::Oci),
            _ => is_obsolete().then_some(Catalog::Obsolete),
        }
    }

    fn import(&self, catalog: Catalog, tag: Option<&str>, store: Store) -> Result<Image, Error> {
        match catalog {
            Catalog::Docker(saved) => self.import_saved(&saved, tag, store),
            Catalog::Oci => self.import_layout(tag, store),
            Catalog::Obsolete => {
                Err(store.refuse("it has no manifest.json; save it again with a newer Docker"))
            }
        }
    }

    fn import_layout(&self, tag: Option<&str>, store: Store) -> Result<Image, Error> {
        let index = self.read("index.json").and_then(|it| documents::parse(&it));
        let mut index: Manifest = index.map_err(|it| store.refuse_part("the index", it))?;
        let mut entries = index.manifests.take().unwrap_or_default();
        entries.retain(|entry| !entry.is_attestation());
        let chosen = select(&entries, tag, |entry: &Descriptor| entry.names().collect());
        let chosen = chosen.map_err(|it| store.refuse(it))?;
        index.manifests = Some(chosen.into_iter().cloned().collect());
        store.manifest(self, index)
    }

    fn import_saved(
        &self,
        saved: &[Saved],
        tag: Option<&str>,
        mut store: Store,
    ) -> Result<Image, Error> {
        let chosen = select(saved, tag, |it| {
            it.repo_tags.iter().flatten().map(String::as_str).collect()
        });
        let [saved] = chosen.map_err(|it| store.refuse(it))?[..] else {
            return Err(store.refuse("it holds several images that no tag tells apart"));
        };
        let config = self.read(&saved.config).and_then(|config| {
            let named = digest_in_name(&saved.config);
            named.map_or(Ok(()), |digest| digest.check(&Digest::of(&config)))?;
            Ok(config)
        });
        let config = config.map_err(|it| store.refuse_part("the configuration", it))?;
        let layers = saved.layers.as_deref().unwrap_or_default();
        store.image(&config, layers.len(), Self::VERB, |number| {
            let (input, size) = self.open(&layers[number])?;
            Ok(Packed {
                input,
                size,
                digest: None,
            })
        })
    }
}

impl Blobs for Files {
    const VERB: &'static str = "unpacking";

    fn manifest(&self, digest: &Digest) -> Result<Box<dyn Read + '_>, Problem> {
        self.blob(digest)
    }

    fn blob(&self, digest: &Digest) -> Result<Box<dyn Read + '_>, Problem> {
        Ok(self.open(&format!("blobs/sha256/{}", digest.hex()))?.0)
    }
}

/// The entries with this tag. With no tag, all entries if they have the same names.
fn select<'a, T>(
    entries: &'a [T],
    tag: Option<&str>,
    names: impl Fn(&'a T) -> Vec<&'a str>,
) -> Result<Vec<&'a T>, Problem> {
    let known = || match entries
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
                known()
            ));
        }
        return Ok(entries.iter().collect());
    };
    let in_full = registry::parse(tag).ok();
    let is_named = |name: &str| {
        name.rsplit_once(':').is_some_and(|(_, end)| end == tag)
            || in_full.is_some() && registry::parse(name).ok() == in_full
    };
    let having = |test: &dyn Fn(&str) -> bool| {
        Vec::from_iter(entries.iter().filter(|it| names(it).into_iter().any(test)))
    };
    let exact = Some(having(&|name| name == tag)).filter(|it| !it.is_empty());
    let tagged = exact.unwrap_or_else(|| having(&is_named));
    match tagged.first() {
        None => Err(format!("it has no tag {}; {}", quoted(tag), known())),
        Some(first) if tagged.iter().any(|it| names(it) != names(first)) => Err(format!(
            "several of its images match {}; {}",
            quoted(tag),
            known()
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
    use super::select;

    #[test]
    fn an_exact_tag_wins_and_an_ambiguous_one_is_refused() {
        let entries = ["app:v1", "v1", "a:latest", "b:latest", "c:v2"];
        let choose = |tag| select(&entries, Some(tag), |it| vec![*it]);
        assert_eq!(choose("v1").unwrap(), [&"v1"]);
        assert_eq!(choose("v2").unwrap(), [&"c:v2"]);
        assert!(choose("latest").unwrap_err().contains("several"));
    }
}
