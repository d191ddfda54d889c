//! The formats of apt's, pip's and npm's configuration.

use std::collections::BTreeMap;

/// The output of this machine's tools and the text of its files, unparsed.
/// It may hold passwords.
#[derive(Clone, Default)]
pub struct HostConfig {
    /// The environment.
    pub variables: BTreeMap<String, String>,
    /// The text of each of apt's source files, in either format, and of the mirror lists they name:
    /// this machine's, and those of the built-in templates.
    pub apt_sources: Vec<String>,
    /// What `pip config list` prints.
    pub pip_config: String,
    /// The URL of pip's own default index, a space, and the host of that index's files.
    pub pip_defaults: String,
    /// What `npm config list --json` prints.
    pub npm_config: String,
    /// The text of npm's global file and the user's, since npm prints no tokens.
    pub npmrc: String,
}

/// The URIs of the enabled entries in a file of sources, or in a list of mirrors.
pub(super) fn apt_uris(text: &str) -> Vec<String> {
    let mut uris = Vec::new();
    let mut stanza = Vec::new();
    let mut enabled = true;
    let mut field = String::new();
    for line in text
        .lines()
        .chain([""])
        .filter(|line| !line.trim_start().starts_with('#'))
    {
        let line = line.split('#').next().unwrap_or_default();
        let first = line.split_whitespace().next().unwrap_or_default();
        if first.is_empty() {
            uris.extend(stanza.drain(..).filter(|_| enabled));
            enabled = true;
        } else if first == "deb" || first == "deb-src" {
            let after_options = line
                .split_once(" [")
                .and_then(|(_, rest)| rest.split_once(']'));
            let rest = after_options.map_or(&line.trim_start()[first.len()..], |(_, rest)| rest);
            uris.extend(rest.split_whitespace().next());
        } else if line.starts_with("http://") || line.starts_with("https://") {
            uris.push(first);
        } else {
            let mut value = line;
            if !line.starts_with([' ', '\t'])
                && let Some((name, rest)) = line.split_once(':')
            {
                field = name.to_ascii_lowercase();
                value = rest;
            }
            match field.as_str() {
                "uris" => stanza.extend(value.split_whitespace()),
                "enabled" => {
                    enabled = !["no", "false", "0"].contains(&value.trim().to_lowercase().as_str())
                }
                _ => {}
            }
        }
    }
    uris.into_iter().map(str::to_owned).collect()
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
