//! Where Spacelet keeps its state.

use std::env;
use std::ffi::OsString;
use std::path::{self, Path, PathBuf};

use spacelet_image::cache::Cache;

use crate::error::{During, Error, Result};

/// The state folder.
#[derive(Debug, Clone)]
pub struct Home {
    folder: PathBuf,
    cache: PathBuf,
}

impl Home {
    /// `$SPACELET_HOME`, or else `spacelet` in the user's XDG cache folder.
    pub fn from_env() -> Result<Self> {
        if let Some(folder) = variable("SPACELET_HOME") {
            return Self::at(&folder);
        }
        // The XDG specification says to ignore a relative path.
        let caches = variable("XDG_CACHE_HOME").filter(|folder| folder.is_absolute());
        let caches = caches.or_else(|| Some(path::absolute(env::home_dir()?).ok()?.join(".cache")));
        let folder = caches
            .ok_or_else(|| Error::invalid("the state folder", "is unknown; set SPACELET_HOME"))?
            .join("spacelet");
        Ok(Self {
            cache: folder.clone(),
            folder,
        })
    }

    /// Everything under `folder`.
    pub fn at(folder: &Path) -> Result<Self> {
        let folder =
            path::absolute(folder).during(format_args!("find the state folder {folder:?}"))?;
        Ok(Self {
            cache: folder.join("cache"),
            folder,
        })
    }

    /// The folder that holds all the state.
    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// The variable that leads another process to the same state, from any folder.
    pub fn as_variable(&self) -> (OsString, OsString) {
        match self.folder.parent() {
            Some(caches) if self.cache == self.folder => ("XDG_CACHE_HOME".into(), caches.into()),
            _ => ("SPACELET_HOME".into(), self.folder.clone().into()),
        }
    }

    /// What Spacelet builds for itself, and can build again.
    pub fn cache(&self) -> Cache {
        let named = variable("SPACELET_SHIPPED");
        let shipped = named.map_or_else(super::shipped::installed, |folder| vec![folder]);
        Cache::new(&self.cache).with_shipped(shipped)
    }

    /// Where sandboxes' writable layers go. Not the temporary folder, which is often in memory.
    pub fn layer_folder(&self) -> PathBuf {
        variable("SPACELET_SCRATCH").unwrap_or_else(|| self.cache.clone())
    }
}

fn variable(name: &str) -> Option<PathBuf> {
    env::var_os(name)
        .filter(|value| !value.is_empty())
        .map(PathBuf::from)
}
