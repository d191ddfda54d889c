//! Where Spacelet keeps its state.

use std::env;
use std::ffi::OsString;
use std::path::{self, Path, PathBuf};

use spacelet_error::{During, Error, Result};
use spacelet_image::cache::Cache;

const TEMPLATES: &str = "templates";

/// The state folder.
#[derive(Debug, Clone)]
pub struct Home {
    folder: PathBuf,
    cache: PathBuf,
    templates: PathBuf,
}

impl Home {
    /// `$SPACELET_HOME`, or else `spacelet` in the user's XDG folders.
    pub fn from_env() -> Result<Self> {
        if let Some(folder) = variable("SPACELET_HOME") {
            return Self::at(&folder);
        }
        let folder = xdg_folder("XDG_CACHE_HOME", ".cache")?;
        // A service may be given a cache, and no home.
        let data = xdg_folder("XDG_DATA_HOME", ".local/share").unwrap_or_else(|_| folder.clone());
        Ok(Self {
            cache: folder.clone(),
            templates: data.join(TEMPLATES),
            folder,
        })
    }

    /// Everything under `folder`.
    pub fn at(folder: &Path) -> Result<Self> {
        let folder =
            path::absolute(folder).during(format_args!("find the state folder {folder:?}"))?;
        Ok(Self {
            cache: folder.join("cache"),
            templates: folder.join(TEMPLATES),
            folder,
        })
    }

    pub(crate) fn at_or_default(folder: Option<&Path>) -> Result<Self> {
        match folder {
            Some(folder) => Self::at(folder),
            None => Self::from_env(),
        }
    }

    /// The folder that holds the cache, and with `$SPACELET_HOME` all the state.
    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// The variables that lead another process to the same state, from any folder.
    pub fn as_variables(&self) -> Vec<(OsString, OsString)> {
        match (self.folder.parent(), self.templates.ancestors().nth(2)) {
            (Some(caches), Some(data)) if self.cache == self.folder => vec![
                ("XDG_CACHE_HOME".into(), caches.into()),
                ("XDG_DATA_HOME".into(), data.into()),
            ],
            _ => vec![("SPACELET_HOME".into(), self.folder.clone().into())],
        }
    }

    /// The folder of the user's own templates, which are data and not a cache.
    pub fn templates(&self) -> &Path {
        &self.templates
    }

    /// What Spacelet builds for itself, and can build again.
    pub fn cache(&self) -> Cache {
        let shipped = match variable("SPACELET_SHIPPED") {
            Some(folder) => vec![folder],
            None => spacelet_image::shipped_folders(),
        };
        Cache::new(&self.cache).with_shipped(shipped)
    }

    /// Where sandboxes' writable layers go. It is not the temporary folder, which is often in
    /// memory.
    pub fn layer_folder(&self) -> PathBuf {
        variable("SPACELET_SCRATCH").unwrap_or_else(|| self.cache.clone())
    }
}

fn xdg_folder(name: &str, default: &str) -> Result<PathBuf> {
    // The XDG specification says to ignore a relative path.
    let named = variable(name).filter(|folder| folder.is_absolute());
    let folder = named.or_else(|| Some(path::absolute(env::home_dir()?).ok()?.join(default)));
    folder
        .map(|folder| folder.join("spacelet"))
        .ok_or_else(|| Error::invalid("the state folder", "is unknown; set SPACELET_HOME"))
}

fn variable(name: &str) -> Option<PathBuf> {
    env::var_os(name)
        .filter(|value| !value.is_empty())
        .map(PathBuf::from)
}
