//! The folder on the host from which a build copies. Nothing outside it is read.

use std::ffi::OsString;
use std::fs::{self, File, Metadata};
use std::io::ErrorKind;
use std::os::unix::fs::FileTypeExt;
use std::path::{Component, Path, PathBuf};

use rustix::fs::{Mode, OFlags, ResolveFlags};

use super::pattern::{DockerIgnore, Pattern};
use super::request::Copy;
use crate::error::{Context as _, Error};
use crate::recipe::dialect::Dialect;
use crate::recipe::text::read_error;

const MAX_ENTRIES: usize = 500_000;
const MAX_BYTES: u64 = 8 << 30;

/// A file, folder or link that a step names.
pub(super) struct Source {
    /// Its name before any link was followed.
    pub name: OsString,
    pub entry: Entry,
    /// All that a folder holds, parents first.
    pub contents: Vec<Entry>,
}

impl Source {
    /// What a folder holds, by paths from that folder.
    pub fn descendants(&self) -> impl Iterator<Item = (&Path, &Entry)> {
        self.contents.iter().map(|entry| {
            (
                entry
                    .path
                    .strip_prefix(&self.entry.path)
                    .unwrap_or(&entry.path),
                entry,
            )
        })
    }
}

pub(super) struct Entry {
    /// Relative to the context, with no symbolic link among its parents.
    pub path: PathBuf,
    pub metadata: Metadata,
}

pub(super) struct Context<'a> {
    copy: &'a Copy,
    root: PathBuf,
    folder: File,
    ignore: DockerIgnore,
    entries: usize,
    bytes: u64,
}

impl<'a> Context<'a> {
    pub fn open(root: &Path, copy: &'a Copy) -> Result<Self, Error> {
        // The parent of a bare file name is empty.
        let root = Path::new(".")
            .join(root)
            .canonicalize()
            .map_err(|cause| read_error(root, &cause))?;
        let mut own_ignore_file = Path::new(&copy.location.name)
            .file_name()
            .unwrap_or_default()
            .to_owned();
        own_ignore_file.push(".dockerignore");
        let candidates = [root.join(own_ignore_file), root.join(".dockerignore")];
        let beside_recipe = PathBuf::from(format!("{}.dockerignore", copy.location.name));
        let ignore = match candidates.iter().find(|path| path.is_file()) {
            _ if copy.location.line.is_some() && beside_recipe.is_file() => {
                DockerIgnore::load(&beside_recipe)?
            }
            Some(path)
                if !path
                    .canonicalize()
                    .context("read", path)?
                    .starts_with(&root) =>
            {
                return Err(copy.error(".dockerignore is a link that leaves the build's folder"));
            }
            Some(path) => DockerIgnore::load(path)?,
            None => DockerIgnore::default(),
        };
        let folder = File::open(&root).map_err(|cause| read_error(&root, &cause))?;
        Ok(Self {
            copy,
            root,
            folder,
            ignore,
            entries: 0,
            bytes: 0,
        })
    }

    pub fn host_path(&self, entry: &Entry) -> PathBuf {
        self.root.join(&entry.path)
    }

    /// Opens a file. No link is followed, even if one has replaced a parent since the listing.
    pub fn read(&self, entry: &Entry) -> Result<File, Error> {
        let flags = OFlags::RDONLY | OFlags::CLOEXEC | OFlags::NONBLOCK;
        let resolve = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS;
        rustix::fs::openat2(&self.folder, &entry.path, flags, Mode::empty(), resolve)
            .map(File::from)
            .map_err(|cause| read_error(&self.host_path(entry), &cause.into()))
    }

    /// Lists what the step copies, in an order that depends only on names.
    pub fn sources(&mut self) -> Result<Vec<Source>, Error> {
        let copy = self.copy;
        let mut sources = Vec::new();
        for text in &copy.sources {
            let source_error = |problem: &str| copy.error(format!("{text:?} {problem}"));
            let outside = format!(
                "is outside the build's folder, {}; move it there",
                self.root.display()
            );
            let path = self.relative(text).ok_or_else(|| source_error(&outside))?;
            let exists = self.root.join(&path).symlink_metadata().is_ok();
            let is_pattern = !exists && text.contains(['*', '?', '[']);
            let before = sources.len();
            if is_pattern {
                for found in self.glob(&path)? {
                    let real = self.resolve(&found)?.unwrap_or_else(|| found.clone());
                    sources.extend(self.source(&found, real)?);
                }
            } else if exists {
                let no_target = "is behind a link that leads nowhere, or out of the build's folder";
                let real = self
                    .resolve(&path)?
                    .ok_or_else(|| source_error(no_target))?;
                sources.push(
                    self.source(&path, real)?
                        .ok_or_else(|| source_error("is excluded by .dockerignore"))?,
                );
            }
            // Dockerfiles use a pattern for a file that may be absent.
            if sources.len() == before && !(is_pattern && copy.dialect == Dialect::Docker) {
                return Err(source_error(&format!(
                    "is not in the build's folder, {}",
                    self.root.display()
                )));
            }
        }
        Ok(sources)
    }

    fn relative(&self, text: &str) -> Option<PathBuf> {
        let mut path = Path::new(text);
        // In a Dockerfile, `/` is the context itself.
        if self.copy.dialect == Dialect::Toml && path.is_absolute() {
            path = path.strip_prefix(&self.root).ok()?;
        }
        let mut relative = PathBuf::new();
        for part in path.components() {
            match part {
                Component::Normal(name) => relative.push(name),
                Component::ParentDir if !relative.pop() => return None,
                _ => {}
            }
        }
        Some(relative)
    }

    /// Follows links. There is no result if they lead nowhere, or outside.
    fn resolve(&self, path: &Path) -> Result<Option<PathBuf>, Error> {
        let path = self.root.join(path);
        match path.canonicalize() {
            Ok(real) => Ok(real.strip_prefix(&self.root).ok().map(Path::to_owned)),
            Err(error) if error.kind() == ErrorKind::PermissionDenied => {
                Err(read_error(&path, &error))
            }
            Err(_) => Ok(None),
        }
    }

    /// The paths that match a pattern. Only the last part of each can be a link.
    fn glob(&mut self, pattern: &Path) -> Result<Vec<PathBuf>, Error> {
        let mut found = vec![PathBuf::new()];
        for part in pattern {
            let mut text = part.to_string_lossy().into_owned();
            while text.contains("**") {
                text = text.replace("**", "*");
            }
            let pattern = Pattern::new(&text).map_err(|problem| self.copy.error(problem))?;
            for folder in std::mem::take(&mut found) {
                if let Some(folder) = self
                    .resolve(&folder)?
                    .filter(|real| self.root.join(real).is_dir())
                {
                    let is_match = |path: &PathBuf| {
                        pattern.matches_path_or_parent(
                            &path.file_name().unwrap_or_default().to_string_lossy(),
                        )
                    };
                    found.extend(self.list(&folder)?.into_iter().filter(is_match));
                }
            }
        }
        Ok(found)
    }

    fn list(&mut self, folder: &Path) -> Result<Vec<PathBuf>, Error> {
        let mut paths = Vec::new();
        if self.ignore.excludes(folder) && !self.ignore.may_have_exceptions_in(folder) {
            return Ok(paths);
        }
        let host_path = self.root.join(folder);
        for entry in fs::read_dir(&host_path).map_err(|cause| read_error(&host_path, &cause))? {
            self.entries += 1;
            if self.entries > MAX_ENTRIES {
                return Err(self.limit_error("500,000 files"));
            }
            paths.push(folder.join(entry.context("list", &host_path)?.file_name()));
        }
        paths.sort();
        Ok(paths)
    }

    fn source(&mut self, named: &Path, real: PathBuf) -> Result<Option<Source>, Error> {
        if named != real && self.ignore.excludes(named) {
            return Ok(None);
        }
        let mut contents = Vec::new();
        self.walk(real, &mut contents)?;
        Ok((!contents.is_empty()).then(|| Source {
            name: named.file_name().unwrap_or_default().to_owned(),
            entry: contents.remove(0),
            contents,
        }))
    }

    /// Adds `path` and all below it. The kernel's limit on a path's length bounds the recursion.
    fn walk(&mut self, path: PathBuf, entries: &mut Vec<Entry>) -> Result<(), Error> {
        let host_path = self.root.join(&path);
        let metadata = host_path.symlink_metadata().context("read", &host_path)?;
        let kind = metadata.file_type();
        let is_excluded = self.ignore.excludes(&path);
        if kind.is_dir() {
            let children = self.list(&path)?;
            let before = entries.len();
            entries.push(Entry { path, metadata });
            for child in children {
                self.walk(child, entries)?;
            }
            if is_excluded && entries.len() == before + 1 {
                entries.pop();
            }
        } else if !is_excluded && !kind.is_socket() {
            if !kind.is_file() && !kind.is_symlink() {
                return Err(self.copy.error(format!(
                    "{path:?} is a device or a pipe; list it in .dockerignore"
                )));
            }
            self.bytes = self.bytes.saturating_add(metadata.len());
            if self.bytes > MAX_BYTES {
                return Err(self.limit_error("8 GiB"));
            }
            entries.push(Entry { path, metadata });
        }
        Ok(())
    }

    fn limit_error(&self, limit: &str) -> Error {
        self.copy.error(format!(
            "a step may copy at most {limit}; list what is not needed in .dockerignore"
        ))
    }
}
