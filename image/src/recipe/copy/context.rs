//! The folder on the host from which a build copies. Nothing outside it is read.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::ignore::DockerIgnore;
use super::origin::{Origin, without_dots};
use super::request::Copy;
use crate::error::{Context as _, Error};
use crate::recipe::dialect::Dialect;
use crate::recipe::text::read_error;
use crate::tree::{Content, Entry, HostFile, Leaf, Listing, Metadata};

const MAX_ENTRIES: usize = 500_000;
const MAX_BYTES: u64 = 8 << 30;

/// The folder from which a build copies.
#[derive(Clone, Debug)]
pub struct BuildContext {
    /// Its path.
    pub path: PathBuf,
    /// Whether it holds what a client has sent. Errors then leave out its path.
    pub is_temporary: bool,
}

pub(super) struct ContextOrigin<'a> {
    copy: &'a Copy,
    root: PathBuf,
    is_temporary: bool,
    folder: Arc<File>,
    ignore: DockerIgnore,
    entries: usize,
    bytes: u64,
}

impl<'a> ContextOrigin<'a> {
    pub fn open(context: &BuildContext, copy: &'a Copy) -> Result<Self, Error> {
        // The parent of a bare file name is empty.
        let root = Path::new(".")
            .join(&context.path)
            .canonicalize()
            .map_err(|cause| read_error(&context.path, &cause))?;
        let mut own_ignore_file = Path::new(&copy.location.name)
            .file_name()
            .unwrap_or_default()
            .to_owned();
        own_ignore_file.push(".dockerignore");
        let candidates = [root.join(own_ignore_file), root.join(".dockerignore")];
        let beside_recipe = PathBuf::from(format!("{}.dockerignore", copy.location.name));
        let is_recipe_a_file = copy.location.line.is_some() && !context.is_temporary;
        let ignore = match candidates.iter().find(|path| path.is_file()) {
            _ if is_recipe_a_file && beside_recipe.is_file() => DockerIgnore::load(&beside_recipe)?,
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
            is_temporary: context.is_temporary,
            folder: folder.into(),
            ignore,
            entries: 0,
            bytes: 0,
        })
    }

    /// Follows links. There is no result if they lead nowhere, or outside.
    fn resolve(&self, path: &Path) -> Result<Option<PathBuf>, Error> {
        match self.root.join(path).canonicalize() {
            Ok(real) => Ok(real.strip_prefix(&self.root).ok().map(Path::to_owned)),
            Err(error) if error.kind() == ErrorKind::PermissionDenied => {
                Err(self.read_error(path, &error))
            }
            Err(_) => Ok(None),
        }
    }

    /// The paths in a folder whose own path has no link.
    fn read_folder(&mut self, folder: &Path) -> Result<Vec<PathBuf>, Error> {
        let mut paths = Vec::new();
        if self.ignore.excludes(folder) && !self.ignore.may_have_exceptions_in(folder) {
            return Ok(paths);
        }
        for entry in
            fs::read_dir(self.root.join(folder)).map_err(|cause| self.read_error(folder, &cause))?
        {
            self.entries += 1;
            if self.entries > MAX_ENTRIES {
                return Err(self.limit_error("500,000 files"));
            }
            let entry = entry.map_err(|cause| self.read_error(folder, &cause))?;
            paths.push(folder.join(entry.file_name()));
        }
        paths.sort();
        Ok(paths)
    }

    /// Adds `path` and all below it. The kernel's limit on a path's length bounds the recursion.
    fn walk(&mut self, path: PathBuf, entries: &mut Vec<(PathBuf, Entry)>) -> Result<(), Error> {
        let host_path = self.root.join(&path);
        let found = host_path
            .symlink_metadata()
            .map_err(|cause| self.read_error(&path, &cause))?;
        let kind = found.file_type();
        let is_excluded = self.ignore.excludes(&path);
        // The context itself may be a private folder.
        let mode = if path == Path::new("") {
            0o755
        } else {
            found.mode() & 0o7777
        };
        let metadata = Metadata::owned_by_root(mode as u16, found.mtime().try_into().unwrap_or(0));
        if kind.is_dir() {
            let children = self.read_folder(&path)?;
            let before = entries.len();
            entries.push((path, Entry::Folder(metadata)));
            for child in children {
                self.walk(child, entries)?;
            }
            if is_excluded && entries.len() == before + 1 {
                entries.pop();
            }
            return Ok(());
        }
        if is_excluded || kind.is_socket() {
            return Ok(());
        }
        self.bytes = self.bytes.saturating_add(found.len());
        if self.bytes > MAX_BYTES {
            return Err(self.limit_error("8 GiB"));
        }
        let content = if kind.is_symlink() {
            let target =
                fs::read_link(host_path).map_err(|cause| self.read_error(&path, &cause))?;
            Content::Symlink(target.into_os_string().into_vec().into())
        } else if kind.is_file() {
            Content::Host(HostFile {
                folder: self.folder.clone(),
                path: path.clone(),
                size: found.len(),
            })
        } else {
            let problem = format!("{path:?} is a device or a pipe; list it in .dockerignore");
            return Err(self.copy.error(problem));
        };
        entries.push((path, Entry::Leaf(Leaf { metadata, content }.into())));
        Ok(())
    }

    fn read_error(&self, path: &Path, cause: &io::Error) -> Error {
        self.copy.error(format!("{path:?} cannot be read: {cause}"))
    }

    fn limit_error(&self, limit: &str) -> Error {
        self.copy.error(format!(
            "a step may copy at most {limit}; list what is not needed in .dockerignore"
        ))
    }
}

impl Origin for ContextOrigin<'_> {
    fn describe(&self) -> String {
        if self.is_temporary {
            "the files that were sent".into()
        } else {
            format!("the build's folder, {}", self.root.display())
        }
    }

    fn relative(&self, text: &str) -> Option<PathBuf> {
        let mut path = Path::new(text);
        // In a Dockerfile, `/` is the context itself.
        if self.copy.dialect != Dialect::Docker && path.is_absolute() {
            path = path.strip_prefix(&self.root).ok()?;
        }
        without_dots(path)
    }

    /// Behind a link that leads outside, everything counts as existing. That reveals nothing.
    fn exists(&self, path: &Path) -> bool {
        let is_outside = |folder: &Path| {
            let real = self.root.join(folder).canonicalize();
            real.is_ok_and(|real| !real.starts_with(&self.root))
        };
        let is_plain = !path.to_string_lossy().contains(['*', '?', '[']);
        if path.ancestors().skip(1).any(is_outside) {
            return is_plain;
        }
        self.root.join(path).symlink_metadata().is_ok()
    }

    fn children(&mut self, folder: &Path) -> Result<Vec<PathBuf>, Error> {
        match self.resolve(folder)? {
            Some(real) if self.root.join(&real).is_dir() => self.read_folder(&real),
            _ => Ok(Vec::new()),
        }
    }

    fn list(
        &mut self,
        path: &Path,
        keeps_broken_link: bool,
    ) -> Result<Result<Listing, &'static str>, Error> {
        let real = match self.resolve(path)? {
            Some(real) => real,
            None if keeps_broken_link => path.to_owned(),
            None => {
                return Ok(Err(
                    "is behind a link that leads nowhere, or out of the build's folder",
                ));
            }
        };
        let mut entries = Vec::new();
        if path == real || !self.ignore.excludes(path) {
            self.walk(real.clone(), &mut entries)?;
        }
        let mut entries = entries.into_iter();
        let Some((_, top)) = entries.next() else {
            return Ok(Err("is excluded by .dockerignore"));
        };
        let depth = real.iter().count();
        let contents = entries.map(|(path, entry)| (path.iter().skip(depth).collect(), entry));
        Ok(Ok(Listing {
            top,
            contents: contents.collect(),
        }))
    }
}
