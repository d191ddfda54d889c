//! From each manager's indexes to the rules, variables and certificates that reach them.

use std::fs;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::Path;

use super::{HostConfig, PackageSources, Url, config};
use crate::Error;
use crate::error::Context;

pub(super) struct Finder<'a> {
    pub found: PackageSources,
    pub host: &'a HostConfig,
    pub look_up: &'a dyn Fn(&str) -> Vec<IpAddr>,
}

impl Finder<'_> {
    pub fn apt(&mut self, mut urls: Vec<Url>) -> Vec<Url> {
        if urls.is_empty() {
            let mirror = self.host.variables.get("SPACELET_DEBIAN_MIRROR");
            let listed = self
                .host
                .apt_sources
                .iter()
                .flat_map(|text| config::apt_uris(text));
            urls = usable(mirror.cloned().into_iter().chain(listed));
        }
        for url in &urls {
            // The image's sources may name the same mirror with the other scheme.
            for is_https in [false, true] {
                let mut either = url.clone();
                either.is_https = is_https;
                self.allow(&either);
            }
        }
        urls
    }

    pub fn pip(&mut self, mut urls: Vec<Url>) -> Result<Vec<Url>, Error> {
        let host = self.host;
        let setting = |key| config::pip(host, key);
        let mut defaults = host.pip_defaults.split_whitespace();
        let (default_index, default_files) = (defaults.next(), defaults.next());
        // A mere default must not override what the image or a step configures.
        let is_chosen = !urls.is_empty() || setting("index-url").is_some();
        if urls.is_empty() {
            let index = setting("index-url").or(default_index.map(str::to_owned));
            urls = usable(index.into_iter().chain(setting("extra-index-url")));
        }
        let mut trusted = Vec::from_iter(setting("trusted-host"));
        let mut for_guest = Vec::new();
        for url in &urls {
            let seen = self.allow(url);
            // No certificate bears the name that we give to this machine.
            if !url.is_https || seen.host != url.host {
                trusted.push(seen.server());
            }
            for_guest.push(seen.with_credentials());
            if usable(default_index)
                .iter()
                .any(|default| default.host == url.host)
            {
                for files in usable(default_files.map(|name| format!("https://{name}"))) {
                    self.allow(&files);
                }
            }
        }
        if let Some((index, extra)) = for_guest.split_first() {
            let index = if is_chosen { index.as_str() } else { "" };
            self.set("PIP_INDEX_URL", index);
            self.set("PIP_EXTRA_INDEX_URL", &extra.join(" "));
            self.set("PIP_TRUSTED_HOST", &trusted.join(" "));
            self.set("UV_DEFAULT_INDEX", index);
            self.set("UV_EXTRA_INDEX_URL", &extra.join(" "));
        }
        self.trust_files(
            setting("cert"),
            &["REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_FILE"],
        )?;
        Ok(urls)
    }

    pub fn npm(&mut self, mut named: Vec<Url>) -> Result<Vec<Url>, Error> {
        let settings = config::npm(self.host);
        let is_registry = |key: &str| key.trim().eq_ignore_ascii_case("registry");
        let is_chosen = !named.is_empty()
            || (self.host.npmrc.lines())
                .any(|line| line.split('=').next().is_some_and(is_registry))
            || (self.host.variables.keys())
                .any(|it| it.eq_ignore_ascii_case("npm_config_registry"));
        let registries: Vec<_> = match named.pop() {
            Some(url) => vec![("registry", url)],
            None => (settings.iter())
                .filter(|(key, _)| {
                    *key == "registry" || (key.starts_with('@') && key.ends_with(":registry"))
                })
                .filter_map(|(key, url)| Some((key.as_str(), Url::parse(url).ok()?)))
                .collect(),
        };
        let mut entries = Vec::new();
        for (key, url) in &registries {
            let seen = self.allow(url);
            entries.push((key.to_string(), seen.with_credentials()));
            // Only this registry's own credentials enter the guest.
            for (key, value) in &settings {
                let Some(rest) = key.strip_prefix(&format!("//{}/", url.server())) else {
                    continue;
                };
                let (path, name) = rest.rsplit_once(':').unwrap_or_default();
                let covers = format!("{}/", url.path).starts_with(&format!("/{path}"));
                if covers && ["_authToken", "_auth", "username", "_password"].contains(&name) {
                    entries.push((format!("//{}/{rest}", seen.server()), value.clone()));
                }
            }
        }
        for (key, value) in entries {
            if key != "registry" {
                self.found.npmrc += &format!("{key}={}\n", serde_json::Value::from(value));
            } else if is_chosen {
                self.set("npm_config_registry", &value);
            }
        }
        self.trust(settings.get("ca").map_or("", String::as_str));
        self.trust_files(settings.get("cafile").cloned(), &["NODE_EXTRA_CA_CERTS"])?;
        Ok(registries.into_iter().map(|(_, url)| url).collect())
    }

    /// Opens the way to a server, and returns its URL as the guest must write it.
    fn allow(&mut self, url: &Url) -> Url {
        let port = url.port.unwrap_or(if url.is_https { 443 } else { 80 });
        let is_localhost = url.host.rsplit('.').next() == Some("localhost");
        let address = url
            .address()
            .or(is_localhost.then_some(Ipv4Addr::LOCALHOST.into()));
        let mut seen = url.clone();
        match address.map(|address| address.to_canonical()) {
            Some(address) if address.is_unspecified() => {
                seen.host = self.map(Ipv4Addr::LOCALHOST.into())
            }
            Some(address) if address.is_loopback() => seen.host = self.map(address),
            // A cloud's metadata service lives there, so only an explicit rule opens these.
            Some(IpAddr::V4(address)) if address.is_link_local() => return seen,
            Some(IpAddr::V6(address)) if address.is_unicast_link_local() => return seen,
            Some(_) => {}
            None => {
                for address in (self.look_up)(&url.host).into_iter().filter(is_private) {
                    self.add_rule(SocketAddr::new(address, port).to_string());
                }
            }
        }
        self.add_rule(format!("{}:{port}", seen.host));
        seen
    }

    fn add_rule(&mut self, rule: String) {
        if !self.found.rules.contains(&rule) {
            self.found.rules.push(rule);
        }
    }

    /// The name under which a guest reaches one of this machine's loopback addresses.
    fn map(&mut self, address: IpAddr) -> String {
        let (mapped, address) = (&mut self.found.resolve, address.to_string());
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

    fn set(&mut self, name: &str, value: &str) {
        if !value.is_empty() && self.found.env.iter().all(|(known, _)| known != name) {
            self.found.env.push((name.to_owned(), value.to_owned()));
        }
    }

    /// A variable may be meant for another tool, so its file need not exist.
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
        let known = String::from_utf8_lossy(&self.found.roots_pem);
        let new: String = config::certificates(pem)
            .filter(|block| !known.contains(block))
            .collect();
        self.found.roots_pem.extend(new.bytes());
    }
}

/// The HTTP URLs among some words. A guest can use no others, such as `file:`.
fn usable(texts: impl IntoIterator<Item = impl AsRef<str>>) -> Vec<Url> {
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

/// Whether an address is of a kind that networks use inside, which the proxy refuses without a rule.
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
