//! The formats of pip's and npm's configuration.

use std::collections::BTreeMap;

/// Each names a file of root certificates.
pub(super) const CERTIFICATE_VARIABLES: [&str; 4] = [
    "CURL_CA_BUNDLE",
    "NODE_EXTRA_CA_CERTS",
    "REQUESTS_CA_BUNDLE",
    "SSL_CERT_FILE",
];

/// The output of this machine's tools and the text of its files, unparsed.
/// It may hold passwords.
#[derive(Clone, Default)]
pub struct HostConfig {
    /// The environment.
    pub variables: BTreeMap<String, String>,
    /// What `pip config list` prints.
    pub pip_config: String,
    /// What `npm config list --json` prints.
    pub npm_config: String,
    /// The text of npm's global file and the user's, since npm prints no tokens.
    pub npmrc: String,
}

/// One of `pip install`'s settings, such as `index-url`.
pub(super) fn pip(host: &HostConfig, key: &str) -> Option<String> {
    let variable = format!("PIP_{}", key.to_ascii_uppercase().replace('-', "_"));
    let listed = |section: &str| {
        let start = format!("{section}.{key}=");
        let value = host
            .pip_config
            .lines()
            .rev()
            .find_map(|line| line.strip_prefix(&start))?;
        Some(value.trim_matches(['\'', '"']).replace("\\n", " "))
    };
    let values = [
        host.variables.get(&variable).cloned(),
        listed("install"),
        listed("global"),
    ];
    values
        .into_iter()
        .flatten()
        .find(|value| !value.trim().is_empty())
}

/// npm's settings. What npm prints overrides its files, and variables override both.
pub(super) fn npm(host: &HostConfig) -> BTreeMap<String, String> {
    let mut settings = BTreeMap::new();
    for line in host
        .npmrc
        .lines()
        .filter(|line| !line.trim_start().starts_with(['#', ';']))
    {
        if let Some((key, value)) = line.split_once('=') {
            let value = value.trim().trim_matches(['"', '\'']);
            settings.insert(key.trim().to_owned(), substitute(value, &host.variables));
        }
    }
    let printed: BTreeMap<String, serde_json::Value> =
        serde_json::from_str(&host.npm_config).unwrap_or_default();
    for (key, value) in printed
        .into_iter()
        .filter(|(key, _)| !key.starts_with("//"))
    {
        let values = value
            .as_array()
            .map_or(std::slice::from_ref(&value), Vec::as_slice);
        let texts: Vec<_> = values
            .iter()
            .filter_map(serde_json::Value::as_str)
            .collect();
        settings.insert(key, texts.join("\n"));
    }
    for (name, value) in host.variables.iter().filter(|(_, value)| !value.is_empty()) {
        if let Some((prefix, key)) = name.split_at_checked("npm_config_".len())
            && prefix.eq_ignore_ascii_case("npm_config_")
        {
            let key = if key.starts_with("//") {
                key.to_owned()
            } else {
                key.to_lowercase()
            };
            settings.insert(key, value.clone());
        }
    }
    settings.retain(|_, value| !value.is_empty());
    settings
}

/// Replaces each `${NAME}` that is set.
fn substitute(text: &str, variables: &BTreeMap<String, String>) -> String {
    let mut parts = text.split("${");
    let mut result = parts.next().unwrap_or_default().to_owned();
    for part in parts {
        let known = part
            .split_once('}')
            .and_then(|(name, rest)| Some([variables.get(name)?.as_str(), rest]));
        result.extend(known.unwrap_or(["${", part]));
    }
    result
}

/// The certificates in a PEM file, without any private key that it also holds.
pub(super) fn certificates(pem: &str) -> impl Iterator<Item = String> {
    let blocks = pem.split("-----BEGIN CERTIFICATE-----").skip(1);
    let bodies = blocks.filter_map(|block| block.split_once("-----END CERTIFICATE-----"));
    bodies.map(|(body, _)| {
        format!(
            "-----BEGIN CERTIFICATE-----\n{}\n-----END CERTIFICATE-----\n",
            body.trim()
        )
    })
}
