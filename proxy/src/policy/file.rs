//! The policy file: its keys, and how they become a [`Policy`].

use std::num::{NonZeroU32, NonZeroU64};
use std::path::Path;
use std::time::Duration;

use rustls::RootCertStore;
use serde::Deserialize;
use toml::Spanned;

use super::document::Document;
use super::inspect_rule::{parse_method, parse_prefix};
use super::{InspectOptions, Policy, PolicyInputs, Secret, UpstreamOptions};
use crate::{Limits, PolicyError};

type Result<T> = std::result::Result<T, PolicyError>;
type Text = Spanned<String>;
type TextList = Spanned<Vec<Text>>;

/// A new key that takes a list or a table must also be named in `document.rs`.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct PolicyFile {
    allow: Vec<Text>,
    deny: Vec<Text>,
    roots: Vec<Text>,
    /// Each name with its addresses.
    hosts: Vec<(String, TextList)>,
    inspect: Vec<InspectTable>,
    secret: Vec<Spanned<SecretTable>>,
    upstream: Option<UpstreamTable>,
    limits: LimitsTable,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct InspectTable {
    host: Text,
    methods: Option<TextList>,
    paths: Option<TextList>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct SecretTable {
    host: String,
    header: Option<String>,
    env: Option<Text>,
    file: Option<Text>,
    prefix: Option<String>,
    basic_user: Option<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct UpstreamTable {
    url: Text,
    #[serde(default)]
    resolves_names: bool,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct LimitsTable {
    connections: Option<NonZeroU32>,
    connections_per_second: Option<NonZeroU32>,
    bytes_per_second: Option<NonZeroU32>,
    idle_seconds: Option<NonZeroU32>,
    refusal_wait_seconds: Option<NonZeroU32>,
}

impl Policy {
    /// Reads a policy file, and the secrets and certificates that it names, relative to its folder.
    pub fn from_file(path: impl AsRef<Path>) -> std::result::Result<Self, PolicyError> {
        PolicyInputs::default().load(path.as_ref())
    }

    /// Reads a policy file's text. Paths in it are relative to the current folder.
    ///
    /// The text can name any file or environment variable as a secret and send it anywhere, so it
    /// must come from someone who may read those.
    pub fn from_toml(text: &str) -> std::result::Result<Self, PolicyError> {
        parse(text, Path::new(""), &mut PolicyInputs::default())
    }
}

impl PolicyInputs {
    /// Like [`Policy::from_file`], but it caches each file and variable that it reads, and takes
    /// from the cache those that it has read before.
    pub fn load(&mut self, path: &Path) -> std::result::Result<Policy, PolicyError> {
        let text = self.file(path)?;
        let mut policy = parse(&text, path.parent().unwrap_or(Path::new("")), self)?;
        if policy
            .upstream
            .as_ref()
            .is_some_and(|upstream| upstream.credentials.is_some())
        {
            self.secret_files.push(path.into());
        }
        if !self.system_roots.is_empty() {
            policy
                .extra_roots
                .get_or_insert_with(RootCertStore::empty)
                .add_parsable_certificates(
                    self.system_roots.iter().map(|der| der.as_slice().into()),
                );
        }
        Ok(policy)
    }
}

fn parse(text: &str, folder: &Path, inputs: &mut PolicyInputs) -> Result<Policy> {
    let (document, file) = Document::parse::<PolicyFile>(text)?;
    let mut policy = Policy {
        limits: file.limits.to_limits(),
        ..Policy::default()
    };
    for rule in &file.allow {
        document.with_line(rule, |rule| policy.allow(rule))?;
    }
    for rule in &file.deny {
        document.with_line(rule, |rule| policy.deny(rule))?;
    }
    for path in &file.roots {
        document.with_line(path, |path| policy.trust(&inputs.file(&folder.join(path))?))?;
    }
    for (name, addresses) in &file.hosts {
        for address in non_empty(&document, addresses)? {
            document.with_line(address, |address| policy.resolve(name, address))?;
        }
    }
    for table in &file.inspect {
        let options = InspectOptions {
            methods: check_each(&document, &table.methods, parse_method)?,
            paths: check_each(&document, &table.paths, parse_prefix)?,
        };
        document.with_line(&table.host, |host| policy.inspect(host, options))?;
    }
    for table in &file.secret {
        let secret = read_secret(&document, table, folder, inputs)?;
        document.with_line(table, |table| {
            policy.secret(
                &table.host,
                table.header.as_deref().unwrap_or("Authorization"),
                &secret,
            )
        })?;
    }
    if let Some(table) = &file.upstream {
        let options = UpstreamOptions::default().resolves_names(table.resolves_names);
        document.with_line(&table.url, |url| policy.upstream(url, options))?;
    }
    Ok(policy)
}

fn read_secret(
    document: &Document,
    table: &Spanned<SecretTable>,
    folder: &Path,
    inputs: &mut PolicyInputs,
) -> Result<Secret> {
    let fields = table.get_ref();
    let secret = match (&fields.env, &fields.file) {
        (Some(name), None) => {
            document.with_line(name, |name| Secret::read_variable(name, inputs))?
        }
        (None, Some(path)) => {
            document.with_line(path, |path| Secret::read_file(&folder.join(path), inputs))?
        }
        _ => return Err(document.error(table.span(), "needs either env or file")),
    };
    match (&fields.prefix, &fields.basic_user) {
        (None, None) => Ok(secret),
        (Some(prefix), None) => Ok(secret.with_prefix(prefix)),
        (None, Some(user)) => Ok(secret.with_basic_user(user)),
        (Some(_), Some(_)) => {
            Err(document.error(table.span(), "takes prefix or basic_user, not both"))
        }
    }
}

/// Refuses `[]`, which could mean "none" as well as "no limit".
fn non_empty<'a>(document: &Document, list: &'a TextList) -> Result<&'a [Text]> {
    if list.get_ref().is_empty() {
        return Err(document.error(list.span(), "is empty; fill it or leave it out"));
    }
    Ok(list.get_ref())
}

/// Checks the items one by one, so that an error has the item's own line.
fn check_each<T>(
    document: &Document,
    list: &Option<TextList>,
    check: fn(&str) -> Result<T>,
) -> Result<Option<Vec<String>>> {
    let Some(list) = list else { return Ok(None) };
    non_empty(document, list)?
        .iter()
        .map(|item| document.with_line(item, |text| check(text).map(|_| Some(text.clone()))))
        .collect()
}

impl LimitsTable {
    fn to_limits(&self) -> Limits {
        let defaults = Limits::default();
        let seconds = |count: NonZeroU32| Duration::from_secs(count.get().into());
        Limits {
            connections: self.connections.unwrap_or(defaults.connections),
            connections_per_second: self
                .connections_per_second
                .unwrap_or(defaults.connections_per_second),
            bytes_per_second: self.bytes_per_second.map(NonZeroU64::from),
            idle: self.idle_seconds.map_or(defaults.idle, seconds),
            refusal_wait: self
                .refusal_wait_seconds
                .map_or(defaults.refusal_wait, seconds),
        }
    }
}
