//! The package indexes that a recipe or this machine's tools name. There are no built-in hosts.

mod builder;
mod config;
mod host;
mod url;

use std::net::{IpAddr, ToSocketAddrs};

use self::builder::SourcesBuilder;
pub use self::builder::{IndexLogin, PackageSources};
pub use self::config::HostConfig;
pub(super) use self::url::Url;
use super::contents::Indexes;
use super::location::recipe_error;
use super::packages::Manager;
use crate::error::Error;

impl PackageSources {
    /// Combines a recipe's indexes with those of `host`. `look_up` resolves a name. The only files
    /// that it reads are the certificates that `host` names.
    pub fn new(
        indexes: &Indexes,
        host: &HostConfig,
        look_up: &dyn Fn(&str) -> Vec<IpAddr>,
    ) -> Result<Self, Error> {
        let parse = |manager: Manager, urls: &[String]| {
            let parsed: Result<Vec<_>, _> = urls.iter().map(|url| Url::parse(url)).collect();
            parsed
                .map_err(|problem| recipe_error(&format!("the {} index", manager.name()), problem))
        };
        let mut builder = SourcesBuilder {
            sources: Self::default(),
            host,
            look_up,
        };
        builder.add_apt(parse(Manager::Apt, &indexes.apt)?);
        builder.add_pip(parse(Manager::Pip, &indexes.pip)?)?;
        builder.add_npm(parse(Manager::Npm, indexes.npm.as_slice())?)?;
        Ok(builder.sources)
    }

    /// Resolves a name with this machine's resolver.
    pub fn look_up(name: &str) -> Vec<IpAddr> {
        let found = (name, 0).to_socket_addrs().into_iter().flatten();
        found.map(|address| address.ip()).collect()
    }

    /// The part of the fingerprint on which a step of this manager depends. Any other command may
    /// call any manager, so it depends on all of it.
    pub fn fingerprint_for(&self, manager: Option<Manager>) -> String {
        self.fingerprint
            .split_inclusive('\n')
            .filter(|line| manager.is_none_or(|manager| line.starts_with(manager.name())))
            .collect()
    }
}
