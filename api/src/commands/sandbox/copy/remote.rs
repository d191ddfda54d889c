//! Paths in a sandbox.

use std::fmt;
use std::path::{Path, PathBuf};

use jiff::Timestamp;
use serde::Deserialize;

use crate::commands::sandbox::client::{Client, escaped, sandbox_path};
use crate::failure::{Failure, Result};

const MAX_LINKS: usize = 40;

#[derive(Clone)]
pub struct RemotePath {
    pub sandbox: String,
    /// A relative one starts at the account's home.
    pub path: PathBuf,
    pub user: Option<String>,
}

/// The part of the API's description of a file that a copy needs.
#[derive(Deserialize)]
pub struct RemoteInfo {
    kind: String,
    target: Option<PathBuf>,
    pub mode: u32,
    pub modified_at: Timestamp,
}

impl RemoteInfo {
    pub fn is_folder(&self) -> bool {
        self.kind == "folder"
    }
}

impl RemotePath {
    pub fn with_path(&self, path: impl Into<PathBuf>) -> Self {
        Self {
            path: path.into(),
            ..self.clone()
        }
    }

    pub fn parent(&self) -> Self {
        self.with_path(self.path.parent().unwrap_or(Path::new("")))
    }

    /// The API's path for a `call` on this path, such as `files`.
    pub fn url(&self, call: &str) -> Result<String> {
        let path = self
            .path
            .to_str()
            .ok_or_else(|| Failure::usage(format!("{:?} is not UTF-8", self.path)))?;
        let user = self.user.as_deref();
        let user = user.map(|name| format!("&user={}", escaped(name)));
        Ok(format!(
            "{}/{call}?path={}{}",
            sandbox_path(&self.sandbox),
            escaped(path),
            user.unwrap_or_default()
        ))
    }

    /// Follows links. Returns the path that they lead to, and what is there, if anything.
    pub async fn resolve(mut self, client: &Client) -> Result<(Self, Option<RemoteInfo>)> {
        for _ in 0..MAX_LINKS {
            match client.find::<RemoteInfo>(&self.url("files/info")?).await? {
                Some(RemoteInfo {
                    target: Some(target),
                    ..
                }) => self.path = self.parent().path.join(target),
                info => return Ok((self, info)),
            }
        }
        Err(Failure::usage(format!("{self} is behind too many links")))
    }
}

impl fmt::Display for RemotePath {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{:?} in the sandbox", self.path)
    }
}
