//! Where a build's packages come from. There are no built-in hosts.

mod builder;
mod config;
mod host;
mod url;

use std::net::{IpAddr, ToSocketAddrs};

pub use self::builder::PackageSources;
use self::builder::SourcesBuilder;
pub use self::config::HostConfig;
pub(super) use self::url::Url;
use super::contents::Indexes;
use super::location::recipe_error;
use super::packages::Manager;
use super::step::{Action, Step};
use crate::cache::Cache;
use crate::error::Error;

impl PackageSources {
    /// Asks this machine's tools about the managers that the steps use, and looks up their hosts.
    pub fn discover(indexes: &Indexes, steps: &[Step], cache: &Cache) -> Result<Self, Error> {
        let used = managers_in_use(indexes, steps).map(|(manager, _)| manager);
        let host = HostConfig::gather(used, cache);
        Self::from_config(indexes, steps, &host, &|name| {
            (name, 0)
                .to_socket_addrs()
                .into_iter()
                .flatten()
                .map(|address| address.ip())
                .collect()
        })
    }

    /// The part of the fingerprint on which `step` depends. A command may call any manager through
    /// a script, so it depends on all of it.
    pub fn fingerprint_for(&self, step: &Step) -> String {
        let Some(manager) = step.manager() else {
            return self.fingerprint.clone();
        };
        self.fingerprint
            .split_inclusive('\n')
            .filter(|line| line.starts_with(manager.name()))
            .collect()
    }

    /// As [`discover`](Self::discover), from a given configuration and resolver. The only files that
    /// it reads are the certificates that the configuration names.
    pub fn from_config(
        indexes: &Indexes,
        steps: &[Step],
        host: &HostConfig,
        look_up: &dyn Fn(&str) -> Vec<IpAddr>,
    ) -> Result<Self, Error> {
        let mut builder = SourcesBuilder {
            sources: Self::default(),
            host,
            look_up,
        };
        for (manager, is_required) in managers_in_use(indexes, steps) {
            let name = manager.name();
            let parse = |urls: &[String]| {
                urls.iter()
                    .map(|url| Url::parse(url))
                    .collect::<Result<Vec<_>, _>>()
                    .map_err(|problem| recipe_error(&format!("the {name} index"), problem))
            };
            let urls = match manager {
                Manager::Apt => builder.add_apt(parse(&indexes.apt)?),
                Manager::Pip => builder.add_pip(parse(&indexes.pip)?)?,
                Manager::Npm => builder.add_npm(parse(indexes.npm.as_slice())?)?,
            };
            if urls.is_empty() && is_required {
                let alternative = match manager {
                    Manager::Apt => "set SPACELET_DEBIAN_MIRROR",
                    Manager::Pip => "give --pip-index",
                    Manager::Npm => "give --npm-registry",
                };
                let problem = format!(
                    "this machine's {name} is missing or names no HTTP index; {alternative}, or name one in the recipe, as {name} = \"URL\" under [index]"
                );
                return Err(recipe_error(name, problem));
            }
            for url in urls.iter().filter(|_| manager != Manager::Apt) {
                builder.sources.fingerprint += &format!("{name} {}\n", url.without_credentials());
            }
        }
        Ok(builder.sources)
    }
}

/// The managers that the steps seem to use, and whether a package step depends on each. A command
/// counts as using those that it mentions, and those for which the recipe names an index.
fn managers_in_use(indexes: &Indexes, steps: &[Step]) -> impl Iterator<Item = (Manager, bool)> {
    [Manager::Apt, Manager::Pip, Manager::Npm]
        .into_iter()
        .filter_map(|manager| {
            let has_index = match manager {
                Manager::Apt => !indexes.apt.is_empty(),
                Manager::Pip => !indexes.pip.is_empty(),
                Manager::Npm => indexes.npm.is_some(),
            };
            let is_required = steps.iter().any(|step| step.manager() == Some(manager));
            let is_used = steps.iter().any(|step| match &step.action {
                Action::Run {
                    argv,
                    manager: None,
                    ..
                } => has_index || manager.is_mentioned_in(argv),
                _ => false,
            });
            (is_required || is_used).then_some((manager, is_required))
        })
}
