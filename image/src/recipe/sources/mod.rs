//! Where a build's packages come from. There are no built-in hosts.

mod config;
mod finder;
mod host;
mod url;

use std::fmt;
use std::net::{IpAddr, ToSocketAddrs};

use self::finder::Finder;
pub use self::host::HostConfig;
pub(super) use self::url::Url;
use super::{Action, Indexes, Manager, Step, fault};
use crate::Error;
use crate::cache::Cache;

/// Where packages come from: the recipe's indexes, else the user's own configuration on this machine.
#[derive(Clone, Default)]
pub struct PackageSources {
    /// The proxy's `allow` rules, as `host:port`.
    pub rules: Vec<String>,
    /// Variables for the steps, never to be stored. They may hold passwords.
    pub env: Vec<(String, String)>,
    /// npm's scopes and tokens, as a file, since a shell drops variables with such names.
    pub npmrc: String,
    /// The certificates that the user's pip, npm or variables name.
    pub roots_pem: Vec<u8>,
    /// The URLs of pip and npm without credentials, for cache keys. apt's are only allowed, and so
    /// change no step's result.
    pub fingerprint: String,
    /// Names and addresses for the proxy to map: a guest's `localhost` is not the host's.
    pub resolve: Vec<(String, String)>,
}

impl fmt::Debug for PackageSources {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let names: Vec<_> = self.env.iter().map(|(name, _)| name).collect();
        (formatter.debug_struct("PackageSources"))
            .field("rules", &self.rules)
            .field("env", &names)
            .field("resolve", &self.resolve)
            .finish_non_exhaustive()
    }
}

impl PackageSources {
    /// Asks this machine's tools about the managers that the steps use, and looks up their hosts.
    pub fn discover(indexes: &Indexes, steps: &[Step], cache: &Cache) -> Result<Self, Error> {
        let used = managers(indexes, steps).map(|(manager, _)| manager);
        let host = HostConfig::gather(used, cache);
        Self::from_config(indexes, steps, &host, &|name| {
            let found = (name, 0).to_socket_addrs().into_iter().flatten();
            found.map(|address| address.ip()).collect()
        })
    }

    /// The part of the fingerprint on which `step` depends. A command may call any manager through
    /// a script, so it depends on all of it.
    pub fn fingerprint_for(&self, step: &Step) -> String {
        let Action::Run {
            manager: Some(manager),
            ..
        } = step.action
        else {
            return self.fingerprint.clone();
        };
        let lines = self.fingerprint.split_inclusive('\n');
        lines
            .filter(|line| line.starts_with(manager.name()))
            .collect()
    }

    /// As [`discover`](Self::discover), from given answers. It reads only the certificate files that they name.
    pub fn from_config(
        indexes: &Indexes,
        steps: &[Step],
        host: &HostConfig,
        look_up: &dyn Fn(&str) -> Vec<IpAddr>,
    ) -> Result<Self, Error> {
        let mut finder = Finder {
            found: Self::default(),
            host,
            look_up,
        };
        for (manager, is_required) in managers(indexes, steps) {
            let name = manager.name();
            let parse = |urls: &[String]| {
                let urls = urls.iter().map(|url| Url::parse(url));
                (urls.collect::<Result<Vec<_>, _>>())
                    .map_err(|problem| fault(&format!("the {name} index"), problem))
            };
            let urls = match manager {
                Manager::Apt => finder.apt(parse(&indexes.apt)?),
                Manager::Pip => finder.pip(parse(&indexes.pip)?)?,
                Manager::Npm => finder.npm(parse(indexes.npm.as_slice())?)?,
            };
            if urls.is_empty() && is_required {
                let other_way = match manager {
                    Manager::Apt => "set SPACELET_DEBIAN_MIRROR",
                    Manager::Pip => "give --pip-index",
                    Manager::Npm => "give --npm-registry",
                };
                let problem = format!(
                    "this machine's {name} is missing or names no HTTP index; {other_way}, or name one in the recipe, as {name} = \"URL\" under [index]"
                );
                return Err(fault(name, problem));
            }
            for url in urls.iter().filter(|_| manager != Manager::Apt) {
                finder.found.fingerprint += &format!("{name} {}\n", url.without_credentials());
            }
        }
        Ok(finder.found)
    }
}

/// The managers that the steps seem to use, and whether a package step depends on each. A command
/// counts as using those that it mentions, and those for which the recipe names an index.
fn managers(indexes: &Indexes, steps: &[Step]) -> impl Iterator<Item = (Manager, bool)> {
    [Manager::Apt, Manager::Pip, Manager::Npm]
        .into_iter()
        .filter_map(|wanted| {
            let has_index = match wanted {
                Manager::Apt => !indexes.apt.is_empty(),
                Manager::Pip => !indexes.pip.is_empty(),
                Manager::Npm => indexes.npm.is_some(),
            };
            let uses = steps.iter().filter_map(|step| match &step.action {
                Action::Run {
                    manager: Some(manager),
                    ..
                } => (*manager == wanted).then_some(true),
                Action::Run { argv, .. } => {
                    let separates = |c: char| !c.is_alphanumeric() && c != '-' && c != '_';
                    let mut words = argv.iter().flat_map(|text| text.split(separates));
                    let is_mentioned = words.any(|word| wanted.commands().contains(&word));
                    (is_mentioned || has_index).then_some(false)
                }
                Action::Copy(_) => None,
            });
            Some((wanted, uses.max()?))
        })
}
