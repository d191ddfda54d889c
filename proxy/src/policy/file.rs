//! The policy file. The parsed TOML is walked by hand, so that every error has its line and none
//! quotes a value that might be a secret.

use std::num::{NonZeroU32, NonZeroU64};
use std::path::Path;
use std::time::Duration;

use toml::de::{DeTable, DeValue};

use super::requests::{parse_method, parse_prefix};
use super::text::line_at;
use super::{InspectOptions, Policy, PolicyInputs, Secret, UpstreamOptions};
use crate::error::shorten;
use crate::{Limits, PolicyError};

type Result<T> = std::result::Result<T, PolicyError>;

pub(super) fn parse(text: &str, folder: &Path, inputs: &mut PolicyInputs) -> Result<Policy> {
    let source = text.trim_start_matches('\u{feff}');
    let document = DeTable::parse(source).map_err(|error| {
        let line = line_at(source.as_bytes(), error.span().map_or(0, |span| span.start));
        let cause = error.message().replace('\n', "; ");
        let is_lookalike = |c| matches!(c, '\u{a0}' | '\u{200b}' | '\u{2018}'..='\u{201f}');
        let hint = match source.lines().nth(line - 1) {
            Some(text) if text.contains(is_lookalike) => {
                "; retype its curly quotes or special spaces"
            }
            _ => "",
        };
        PolicyError::Format(format!("not valid TOML: {cause}{hint}")).at_line(line)
    })?;
    let value = DeValue::Table(document.into_inner());
    let root = Entry {
        key: "policy",
        value: &value,
        source,
        offset: 0,
    };
    let [allow, deny, roots, hosts, inspect, secret, upstream, limits] = root.fields([
        "allow", "deny", "roots", "hosts", "inspect", "secret", "upstream", "limits",
    ])?;

    let mut policy = Policy::default();
    for rule in items(allow) {
        rule.locate(policy.allow(rule.text()?))?;
    }
    for rule in items(deny) {
        rule.locate(policy.deny(rule.text()?))?;
    }
    for file in items(roots) {
        let pem = file.locate(inputs.file(&folder.join(file.text()?)))?;
        file.locate(policy.trust(&pem))?;
    }
    hosts.map_or(Ok(()), |table| read_hosts(&mut policy, table, ""))?;
    items(inspect)
        .into_iter()
        .try_for_each(|table| read_inspect(&mut policy, table))?;
    items(secret)
        .into_iter()
        .try_for_each(|table| read_secret(&mut policy, table, folder, inputs))?;
    upstream.map_or(Ok(()), |table| read_upstream(&mut policy, table))?;
    limits.map_or(Ok(()), |table| read_limits(&mut policy.limits, table))?;
    Ok(policy)
}

/// TOML reads an unquoted `db.test` as nested tables, which `parents` joins again.
fn read_hosts(policy: &mut Policy, table: Entry, parents: &str) -> Result<()> {
    for entry in table.children()? {
        let name = format!("{parents}{}", entry.key);
        if ["allow", "deny", "roots"].contains(&name.to_ascii_lowercase().as_str()) {
            return Err(entry.error("belongs above the first [table]"));
        }
        if entry.value.is_table() {
            read_hosts(policy, entry, &format!("{name}."))?;
            continue;
        }
        for address in entry.some_items()? {
            address.locate(policy.resolve(&name, address.text()?))?;
        }
    }
    Ok(())
}

fn read_inspect(policy: &mut Policy, table: Entry) -> Result<()> {
    let [host, methods, paths] = table.fields(["host", "methods", "paths"])?;
    let host = host.ok_or_else(|| table.error("needs a host"))?;
    let mut options = InspectOptions::default();
    if let Some(list) = methods {
        options = options.methods(list.checked_texts(parse_method)?);
    }
    if let Some(list) = paths {
        options = options.paths(list.checked_texts(parse_prefix)?);
    }
    host.locate(policy.inspect(host.text()?, options)).map(drop)
}

fn read_secret(
    policy: &mut Policy,
    table: Entry,
    folder: &Path,
    inputs: &mut PolicyInputs,
) -> Result<()> {
    let [host, header, env, file, prefix, basic_user] =
        table.fields(["host", "header", "env", "file", "prefix", "basic_user"])?;
    let host = host.ok_or_else(|| table.error("needs a host"))?;
    let secret = match (env, file) {
        (Some(env), None) => env.locate(Secret::read_variable(env.text()?, inputs))?,
        (None, Some(file)) => file.locate(Secret::read_file(&folder.join(file.text()?), inputs))?,
        _ => return Err(table.error("needs either env or file")),
    };
    let secret = match (prefix, basic_user) {
        (None, None) => secret,
        (Some(prefix), None) => secret.with_prefix(prefix.text()?),
        (None, Some(user)) => secret.with_basic_user(user.text()?),
        (Some(_), Some(_)) => return Err(table.error("takes prefix or basic_user, not both")),
    };
    let header = header.map_or(Ok("Authorization"), Entry::text)?;
    table
        .locate(policy.secret(host.text()?, header, &secret))
        .map(drop)
}

fn read_upstream(policy: &mut Policy, table: Entry) -> Result<()> {
    let [url, resolves_names] = table.fields(["url", "resolves_names"])?;
    let url = url.ok_or_else(|| table.error("needs a url"))?;
    let resolves_names = resolves_names.map_or(Ok(false), |entry| {
        entry
            .value
            .as_bool()
            .ok_or_else(|| entry.error("must be true or false"))
    })?;
    let options = UpstreamOptions::default().resolves_names(resolves_names);
    url.locate(policy.upstream(url.text()?, options)).map(drop)
}

fn read_limits(limits: &mut Limits, table: Entry) -> Result<()> {
    let [connections, rate, bandwidth, idle, refusal_wait] = table.fields([
        "connections",
        "connections_per_second",
        "bytes_per_second",
        "idle_seconds",
        "refusal_wait_seconds",
    ])?;
    if let Some(entry) = connections {
        limits.connections = entry.count()?;
    }
    if let Some(entry) = rate {
        limits.connections_per_second = entry.count()?;
    }
    limits.bytes_per_second = bandwidth
        .map(Entry::count)
        .transpose()?
        .map(NonZeroU64::from);
    if let Some(entry) = idle {
        limits.idle = Duration::from_secs(entry.count()?.get().into());
    }
    if let Some(entry) = refusal_wait {
        limits.refusal_wait = Duration::from_secs(entry.count()?.get().into());
    }
    Ok(())
}

/// A list's items. A lone value counts as a list of one.
fn items(entry: Option<Entry>) -> Vec<Entry> {
    let Some(entry) = entry else {
        return Vec::new();
    };
    let Some(list) = entry.value.as_array() else {
        return vec![entry];
    };
    list.iter()
        .map(|item| Entry {
            value: item.get_ref(),
            offset: item.span().start,
            ..entry
        })
        .collect()
}

/// A value, with its key and its place.
#[derive(Clone, Copy)]
struct Entry<'a> {
    key: &'a str,
    value: &'a DeValue<'a>,
    source: &'a str,
    offset: usize,
}

impl<'a> Entry<'a> {
    fn line(self) -> usize {
        line_at(self.source.as_bytes(), self.offset)
    }

    fn locate<T>(self, result: Result<T>) -> Result<T> {
        result.map_err(|error| error.at_line(self.line()))
    }

    fn error(self, cause: &str) -> PolicyError {
        PolicyError::Format(format!("{:?} {cause}", shorten(self.key))).at_line(self.line())
    }

    fn children(self) -> Result<Vec<Self>> {
        let table = self
            .value
            .as_table()
            .ok_or_else(|| self.error("must be a table"))?;
        let entries = table.iter().map(|(key, value)| Self {
            key: key.get_ref(),
            value: value.get_ref(),
            offset: key.span().start,
            ..self
        });
        Ok(entries.collect())
    }

    /// The table's entries under these keys, in any case. It may have no others.
    fn fields<const N: usize>(self, keys: [&str; N]) -> Result<[Option<Self>; N]> {
        let mut found = [None; N];
        for entry in self.children()? {
            let Some(index) = keys
                .iter()
                .position(|key| key.eq_ignore_ascii_case(entry.key))
            else {
                return Err(entry.error(&format!(
                    "is unknown here; the keys are {}",
                    keys.join(", ")
                )));
            };
            if found[index].replace(entry).is_some() {
                return Err(entry.error("is given twice"));
            }
        }
        Ok(found)
    }

    fn text(self) -> Result<&'a str> {
        self.value
            .as_str()
            .ok_or_else(|| self.error("takes text in quotes"))
    }

    /// For lists where "none" and "no limit" would both be fair readings of `[]`.
    fn some_items(self) -> Result<Vec<Self>> {
        let items = items(Some(self));
        if items.is_empty() {
            return Err(self.error("is empty; fill it or leave it out"));
        }
        Ok(items)
    }

    fn checked_texts<T>(self, check: fn(&str) -> Result<T>) -> Result<Vec<&'a str>> {
        let checked = |item: Self| item.locate(check(item.text()?)).and(item.text());
        self.some_items()?.into_iter().map(checked).collect()
    }

    fn count(self) -> Result<NonZeroU32> {
        let integer = self.value.as_integer();
        integer
            .and_then(|integer| u32::from_str_radix(integer.as_str(), integer.radix()).ok())
            .and_then(NonZeroU32::new)
            .ok_or_else(|| {
                self.error("must be a whole number from 1 to 4294967295, without quotes")
            })
    }
}
