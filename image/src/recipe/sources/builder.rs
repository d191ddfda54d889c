//! From each manager's indexes to the rules, variables and certificates that reach them.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::Path;
use std::{fmt, fs};

use super::config::{self, HostConfig};
use super::url::Url;
use crate::error::{Context, Error};

/// Where packages come from: the recipe's indexes, else the user's configuration on this machine.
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
    /// The URLs of pip and npm without credentials, for cache keys. apt's URLs only open the
    /// proxy, and so change no step's result.
    pub fingerprint: String,
    /// Names and addresses for the proxy to map: a guest's `localhost` is not the host's.
    pub resolve: Vec<(String, String)>,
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

/// Each `add_` method takes the recipe's URLs for a manager, and returns the URLs that it will use.
pub(super) struct SourcesBuilder<'a> {
    pub sources: PackageSources,
    pub host: &'a HostConfig,
    pub look_up: &'a dyn Fn(&str) -> Vec<IpAddr>,
}

impl SourcesBuilder<'_> {
    pub fn add_apt(&mut self, mut urls: Vec<Url>) -> Vec<Url> {
        if urls.is_empty() {
            let mirror = self.host.variables.get("SPACELET_DEBIAN_MIRROR");
            let listed = self
                .host
                .apt_sources
                .iter()
                .flat_map(|text| config::apt_uris(text));
            urls = http_urls(mirror.cloned().into_iter().chain(listed));
        }
        for url in &urls {
            // The image's sources may name the same mirror with the other scheme.
            for is_https in [false, true] {
                let mut with_scheme = url.clone();
                with_scheme.is_https = is_https;
                self.allow(&with_scheme);
            }
        }
        urls
    }

    pub fn add_pip(&mut self, mut urls: Vec<Url>) -> Result<Vec<Url>, Error> {
        let host = self.host;
        let setting = |key| config::pip(host, key);
        let mut defaults = host.pip_defaults.split_whitespace();
        let default_index = defaults.next();
        let default_files = defaults.next();
        // A mere default must not override what the image or a step configures.
        let is_explicit = !urls.is_empty() || setting("index-url").is_some();
        if urls.is_empty() {
            let index = setting("index-url").or(default_index.map(str::to_owned));
            urls = http_urls(index.into_iter().chain(setting("extra-index-url")));
        }
        let mut trusted = Vec::from_iter(setting("trusted-host"));
        let mut guest_urls = Vec::new();
        for url in &urls {
            let guest_url = self.allow(url);
            // No certificate is valid for the name under which the guest reaches this machine.
            if !url.is_https || guest_url.host != url.host {
                trusted.push(guest_url.server());
            }
            guest_urls.push(guest_url.with_credentials());
            if http_urls(default_index)
                .iter()
                .any(|default| default.host == url.host)
            {
                for files in http_urls(default_files.map(|name| format!("https://{name}"))) {
                    self.allow(&files);
                }
            }
        }
        if let Some((index, extra)) = guest_urls.split_first() {
            let index = if is_explicit { index.as_str() } else { "" };
            self.set_variable("PIP_INDEX_URL", index);
            self.set_variable("PIP_EXTRA_INDEX_URL", &extra.join(" "));
            self.set_variable("PIP_TRUSTED_HOST", &trusted.join(" "));
            self.set_variable("UV_DEFAULT_INDEX", index);
            self.set_variable("UV_EXTRA_INDEX_URL", &extra.join(" "));
        }
        self.trust_files(
            setting("cert"),
            &["REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_FILE"],
        )?;
        Ok(urls)
    }

    pub fn add_npm(&mut self, mut named: Vec<Url>) -> Result<Vec<Url>, Error> {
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
        let mut entries = Vec::new();
        for (key, url) in &registries {
            let guest_url = self.allow(url);
            entries.push((key.to_string(), guest_url.with_credentials()));
            // Only this registry's own credentials enter the guest.
            for (key, value) in &settings {
                let Some(rest) = key.strip_prefix(&format!("//{}/", url.server())) else {
                    continue;
                };
                let (path, name) = rest.rsplit_once(':').unwrap_or_default();
                let covers_registry = format!("{}/", url.path).starts_with(&format!("/{path}"));
                if covers_registry
                    && ["_authToken", "_auth", "username", "_password"].contains(&name)
                {
                    entries.push((format!("//{}/{rest}", guest_url.server()), value.clone()));
                }
            }
        }
        for (key, value) in entries {
            if key != "registry" {
                self.sources.npmrc += &format!("{key}={}\n", serde_json::Value::from(value));
            } else if is_explicit {
                self.set_variable("npm_config_registry", &value);
            }
        }
        self.trust(settings.get("ca").map_or("", String::as_str));
        self.trust_files(settings.get("cafile").cloned(), &["NODE_EXTRA_CA_CERTS"])?;
        Ok(registries.into_iter().map(|(_, url)| url).collect())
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
    fn trust_files(&mut self, configured: Option<String>, variables: &[&str]) -> Result<(), Error> {
        let required = configured
            .map(|path| fs::read(&path).context("read the certificates in", Path::new(&path)));
        let host = self.host;
        let optional = variables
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
