//! From each manager's indexes to the rules, variables and certificates that reach them.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::Path;
use std::{fmt, fs};

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::{Deserialize, Serialize};

use super::config::{self, HostConfig};
use super::url::Url;
use crate::error::{Context, Error};
use crate::recipe::packages::Manager;

/// Where packages come from: the recipe's indexes, else the user's configuration on this machine.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct PackageSources {
    /// The proxy's `allow` rules, as `host:port`.
    pub rules: Vec<String>,
    /// Variables for the steps, never to be stored.
    pub env: Vec<(String, String)>,
    /// npm's scopes, as a file, since a shell drops variables with such names.
    pub npmrc: String,
    /// What the proxy adds to requests.
    pub logins: Vec<IndexLogin>,
    /// The certificates that the user's pip, npm or variables name.
    pub roots_pem: Vec<u8>,
    /// The URLs of pip and npm without credentials, for cache keys. apt's URLs only open the
    /// proxy, and so change no step's result.
    pub fingerprint: String,
    /// Names and addresses for the proxy to map: a guest's `localhost` is not the host's.
    pub resolve: Vec<(String, String)>,
}

/// The credentials for one index, which no step is given.
#[derive(Clone, derive_more::Debug, Serialize, Deserialize)]
#[debug("a login for {url}")]
pub struct IndexLogin {
    /// The index's URL as steps know it.
    pub url: String,
    /// The value of the `Authorization` header.
    pub authorization: String,
}

impl fmt::Debug for PackageSources {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let names: Vec<_> = self.env.iter().map(|(name, _)| name).collect();
        formatter
            .debug_struct("PackageSources")
            .field("rules", &self.rules)
            .field("env", &names)
            .field("resolve", &self.resolve)
            .finish_non_exhaustive()
    }
}

/// Each `add_` method takes the recipe's URLs for a manager.
pub(super) struct SourcesBuilder<'a> {
    pub sources: PackageSources,
    pub host: &'a HostConfig,
    pub look_up: &'a dyn Fn(&str) -> Vec<IpAddr>,
}

impl SourcesBuilder<'_> {
    pub fn add_apt(&mut self, mut urls: Vec<Url>) {
        urls.extend(http_urls(self.host.variables.get("SPACELET_DEBIAN_MIRROR")));
        for mut url in urls {
            // The image's sources may name the same mirror with the other scheme.
            let is_plain = !url.is_https;
            for is_https in [false, true] {
                url.is_https = is_https;
                let guest_url = self.allow(&url);
                if is_https || is_plain {
                    self.add_login(&guest_url, url.authorization());
                }
            }
        }
    }

    pub fn add_pip(&mut self, mut urls: Vec<Url>) -> Result<(), Error> {
        let host = self.host;
        let setting = |key| config::pip(host, key);
        let mut main_count = urls.len().min(1);
        if urls.is_empty() {
            urls = http_urls(setting("index-url"));
            main_count = urls.len();
            urls.extend(http_urls(setting("extra-index-url")));
        }
        let mut trusted = Vec::from_iter(setting("trusted-host"));
        let mut guest_urls = Vec::new();
        for (index, url) in urls.iter().enumerate() {
            let guest_url = self.allow(url);
            // No certificate is valid for the name under which the guest reaches this machine.
            if !url.is_https || guest_url.host != url.host {
                trusted.push(guest_url.server());
            }
            // An index keeps its files beside its pages.
            let mut repository = guest_url.clone();
            let pages = guest_url.path.trim_end_matches('/');
            repository.path = pages
                .trim_end_matches("simple")
                .trim_end_matches('+')
                .into();
            self.add_login(&repository, url.authorization());
            self.add_to_fingerprint(
                Manager::Pip,
                if index < main_count { "main" } else { "extra" },
                url,
            );
            guest_urls.push(guest_url.without_login());
        }
        let (index, extra) = guest_urls.split_at(main_count);
        self.set_variable("PIP_INDEX_URL", &index.join(" "));
        self.set_variable("PIP_EXTRA_INDEX_URL", &extra.join(" "));
        self.set_variable("PIP_TRUSTED_HOST", &trusted.join(" "));
        self.set_variable("UV_DEFAULT_INDEX", &index.join(" "));
        self.set_variable("UV_EXTRA_INDEX_URL", &extra.join(" "));
        self.trust_files(setting("cert"))
    }

    pub fn add_npm(&mut self, mut named: Vec<Url>) -> Result<(), Error> {
        let settings = config::npm(self.host);
        let is_registry = |key: &str| key.trim().eq_ignore_ascii_case("registry");
        let is_explicit = !named.is_empty()
            || self
                .host
                .npmrc
                .lines()
                .any(|line| line.split('=').next().is_some_and(is_registry))
            || self
                .host
                .variables
                .keys()
                .any(|name| name.eq_ignore_ascii_case("npm_config_registry"));
        let registries: Vec<_> = match named.pop() {
            Some(url) => vec![("registry", url)],
            None => settings
                .iter()
                .filter(|(key, _)| {
                    *key == "registry" || (key.starts_with('@') && key.ends_with(":registry"))
                })
                .filter_map(|(key, url)| Some((key.as_str(), Url::parse(url).ok()?)))
                .collect(),
        };
        for (key, url) in registries {
            let authorization = url
                .authorization()
                .or_else(|| npm_authorization(&settings, &url));
            // A mere default must not override what the image or a step configures.
            if key == "registry" && !is_explicit {
                self.add_login(&url, authorization);
                continue;
            }
            let guest_url = self.allow(&url);
            self.add_login(&guest_url, authorization);
            self.add_to_fingerprint(Manager::Npm, key, &url);
            if key == "registry" {
                self.set_variable("npm_config_registry", &guest_url.without_login());
            } else {
                let quoted = serde_json::Value::from(guest_url.without_login());
                self.sources.npmrc += &format!("{key}={quoted}\n");
            }
        }
        self.trust(settings.get("ca").map_or("", String::as_str));
        self.trust_files(settings.get("cafile").cloned())
    }

    fn add_login(&mut self, guest_url: &Url, authorization: Option<String>) {
        self.sources
            .logins
            .extend(authorization.map(|authorization| IndexLogin {
                url: guest_url.without_credentials(),
                authorization,
            }));
    }

    fn add_to_fingerprint(&mut self, manager: Manager, role: &str, url: &Url) {
        self.sources.fingerprint +=
            &format!("{} {role} {}\n", manager.name(), url.without_credentials());
    }

    /// Adds the rules that allow a server, and returns its URL as the guest must write it.
    fn allow(&mut self, url: &Url) -> Url {
        let port = url.port.unwrap_or(if url.is_https { 443 } else { 80 });
        let is_localhost = url.host.rsplit('.').next() == Some("localhost");
        let address = if is_localhost {
            Some(Ipv4Addr::LOCALHOST.into())
        } else {
            url.address()
        };
        let mut guest_url = url.clone();
        match address.map(|address| address.to_canonical()) {
            Some(address) if address.is_unspecified() => {
                guest_url.host = self.name_for_loopback(Ipv4Addr::LOCALHOST.into())
            }
            Some(address) if address.is_loopback() => {
                guest_url.host = self.name_for_loopback(address)
            }
            // A cloud's metadata service is link-local, so only an explicit rule allows these.
            Some(IpAddr::V4(address)) if address.is_link_local() => return guest_url,
            Some(IpAddr::V6(address)) if address.is_unicast_link_local() => return guest_url,
            Some(_) => {}
            None => {
                for address in (self.look_up)(&url.host).into_iter().filter(is_private) {
                    self.add_rule(SocketAddr::new(address, port).to_string());
                }
            }
        }
        self.add_rule(format!("{}:{port}", guest_url.host));
        guest_url
    }

    fn add_rule(&mut self, rule: String) {
        if !self.sources.rules.contains(&rule) {
            self.sources.rules.push(rule);
        }
    }

    /// The name under which a guest reaches one of this machine's loopback addresses.
    fn name_for_loopback(&mut self, address: IpAddr) -> String {
        let mapped = &mut self.sources.resolve;
        let address = address.to_string();
        if let Some((name, _)) = mapped.iter().find(|(_, known)| *known == address) {
            return name.clone();
        }
        let name = match mapped.len() {
            0 => "host-index.test".to_owned(),
            count => format!("host-index-{}.test", count + 1),
        };
        mapped.push((name.clone(), address));
        name
    }

    fn set_variable(&mut self, name: &str, value: &str) {
        if !value.is_empty() && self.sources.env.iter().all(|(known, _)| known != name) {
            self.sources.env.push((name.to_owned(), value.to_owned()));
        }
    }

    /// Trusts the certificates in the configured file, and in those that the variables name. A
    /// variable may be meant for another tool, so its file need not exist.
    fn trust_files(&mut self, configured: Option<String>) -> Result<(), Error> {
        let required = configured
            .map(|path| fs::read(&path).context("read the certificates in", Path::new(&path)));
        let host = self.host;
        let optional = config::CERTIFICATE_VARIABLES
            .iter()
            .filter_map(|&name| fs::read(host.variables.get(name)?).ok());
        for pem in required.transpose()?.into_iter().chain(optional) {
            self.trust(&String::from_utf8_lossy(&pem));
        }
        Ok(())
    }

    fn trust(&mut self, pem: &str) {
        let known = String::from_utf8_lossy(&self.sources.roots_pem);
        let new: String = config::certificates(pem)
            .filter(|block| !known.contains(block))
            .collect();
        self.sources.roots_pem.extend(new.bytes());
    }
}

/// The credentials that npm's settings have for the registry `url`, by the longest path that covers it.
fn npm_authorization(settings: &BTreeMap<String, String>, url: &Url) -> Option<String> {
    let address = format!("//{}{}/", url.server(), url.path.trim_end_matches('/'));
    address.rmatch_indices('/').find_map(|(end, _)| {
        let setting = |name| {
            let key = |prefix: &str| settings.get(&format!("{prefix}:{name}"));
            key(&address[..=end]).or_else(|| key(&address[..end]))
        };
        let user_and_password = || {
            let password = BASE64_STANDARD.decode(setting("_password")?).ok()?;
            let login = [setting("username")?.as_bytes(), b":", &password].concat();
            Some(BASE64_STANDARD.encode(login))
        };
        let basic = setting("_auth").cloned().or_else(user_and_password);
        let bearer = setting("_authToken").map(|token| format!("Bearer {token}"));
        bearer.or(basic.map(|encoded| format!("Basic {encoded}")))
    })
}

/// The HTTP URLs among some words. A guest can use no others, such as `file:`.
fn http_urls(texts: impl IntoIterator<Item = impl AsRef<str>>) -> Vec<Url> {
    let parse = |text: &str| {
        text.split_whitespace()
            .filter_map(|word| Url::parse(word).ok())
            .collect::<Vec<_>>()
    };
    texts
        .into_iter()
        .flat_map(|text| parse(text.as_ref()))
        .collect()
}

/// Whether an address is private or reserved, so that the proxy refuses it without a rule.
fn is_private(address: &IpAddr) -> bool {
    match address.to_canonical() {
        IpAddr::V4(address) => {
            let shared_or_reserved = matches!(
                address.octets(),
                [100, 64..=127, ..] | [198, 18..=19, ..] | [240..=254, ..]
            );
            address.is_loopback()
                || address.is_private()
                || address.is_documentation()
                || shared_or_reserved
        }
        IpAddr::V6(address) => address.is_loopback() || address.is_unique_local(),
    }
}
