//! Docker's credentials file, and the helper programs that it names.

use std::collections::BTreeMap;
use std::io::{ErrorKind, Write};
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::{env, fs};

use base64::prelude::{BASE64_STANDARD, BASE64_STANDARD_NO_PAD, Engine};
use oci_spec::distribution::Reference;
use serde::Deserialize;

use super::options::Options;
use crate::problem::{Problem, quoted};
use crate::tool::find_program;

pub(super) enum Credentials {
    Password {
        user: String,
        password: String,
    },
    /// Exchanged for an access token at the registry's token service.
    IdentityToken(String),
    /// Public images need none, so the reason is reported only if the registry refuses.
    Missing(Problem),
}

impl Credentials {
    pub(super) fn find(reference: &Reference, options: &Options) -> Result<Self, Problem> {
        if let Some((user, password)) = options.credentials.clone() {
            return Ok(Self::Password { user, password });
        }
        Self::in_docker_config(reference, options)
    }

    pub(super) fn in_docker_config(
        reference: &Reference,
        options: &Options,
    ) -> Result<Self, Problem> {
        let path = options.docker_config.clone().or_else(default_path);
        let Some(path) = path.filter(|_| !options.ignores_docker_config) else {
            return Ok(Self::Missing("there are no credentials".into()));
        };
        let problem = |problem: String| format!("{} {problem}", path.display());
        let missing = Self::Missing(problem(format!(
            "has no credentials for {}",
            reference.registry()
        )));
        let bytes = match fs::read(&path) {
            Ok(bytes) => bytes,
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(missing),
            Err(error) => return Ok(Self::Missing(problem(format!("cannot be read: {error}")))),
        };
        let json = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes);
        if json.trim_ascii().is_empty() {
            return Ok(missing);
        }
        // The parser's own message could quote a secret.
        let file: DockerConfig = serde_json::from_slice(json).map_err(|error| {
            problem(format!(
                "is malformed at line {}, column {}",
                error.line(),
                error.column()
            ))
        })?;

        let helper = entry_for(reference, file.cred_helpers).or(file.creds_store);
        let from_helper = helper
            .filter(|name| !name.is_empty())
            .map(|name| run_helper(&name, &server_name(reference)));
        if let Some(Ok(credentials)) = from_helper {
            return Ok(credentials);
        }
        let login = entry_for(reference, file.auths).unwrap_or_default();
        Ok(match (login.credentials().map_err(problem)?, from_helper) {
            (Some(credentials), _) => credentials,
            (None, Some(Err(reason))) => Self::Missing(reason),
            (None, _) => missing,
        })
    }

    fn unless_empty(user: &str, password: &str) -> Option<Self> {
        (!user.is_empty() || !password.is_empty()).then(|| Self::Password {
            user: user.into(),
            password: password.into(),
        })
    }

    /// The value of an `Authorization` header.
    pub(super) fn basic(&self) -> Option<String> {
        let Self::Password { user, password } = self else {
            return None;
        };
        Some(format!(
            "Basic {}",
            BASE64_STANDARD.encode(format!("{user}:{password}"))
        ))
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct DockerConfig {
    auths: Option<BTreeMap<String, Login>>,
    creds_store: Option<String>,
    cred_helpers: Option<BTreeMap<String, String>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Login {
    auth: String,
    username: String,
    password: String,
    identitytoken: String,
}

impl Login {
    fn credentials(self) -> Result<Option<Credentials>, Problem> {
        if !self.identitytoken.is_empty() {
            return Ok(Some(Credentials::IdentityToken(self.identitytoken)));
        }
        if self.auth.is_empty() {
            return Ok(Credentials::unless_empty(&self.username, &self.password));
        }
        let text = BASE64_STANDARD_NO_PAD
            .decode(self.auth.trim().trim_end_matches('='))
            .ok()
            .and_then(|bytes| String::from_utf8(bytes).ok());
        let (user, password) = text
            .as_deref()
            .and_then(|text| text.split_once(':'))
            .ok_or("has an \"auth\" that is not USER:PASSWORD in base64")?;
        Ok(Credentials::unless_empty(user, password))
    }
}

fn default_path() -> Option<PathBuf> {
    let folder = env::var_os("DOCKER_CONFIG")
        .filter(|folder| !folder.is_empty())
        .map(PathBuf::from)
        .or_else(|| Some(env::home_dir()?.join(".docker")))?;
    Some(folder.join("config.json"))
}

/// The key that `docker login` uses for the registry: its host, but a URL for the default registry.
fn server_name(reference: &Reference) -> String {
    match reference.resolve_registry() {
        host if host == reference.registry() => host.into(),
        host => format!("https://{host}/v1/"),
    }
}

/// The registry's entry. A key is a host, or a URL on that host.
fn entry_for<T>(reference: &Reference, entries: Option<BTreeMap<String, T>>) -> Option<T> {
    let mut entries = entries?;
    let is_for_registry = |key: &str| {
        let host = key
            .split_once("://")
            .map_or(key, |(_, rest)| rest.split('/').next().unwrap_or(rest));
        [reference.registry(), reference.resolve_registry()]
            .into_iter()
            .any(|known| known.eq_ignore_ascii_case(host.trim_end_matches('/')))
    };
    entries
        .remove(&server_name(reference))
        .or_else(|| Some(entries.into_iter().find(|(key, _)| is_for_registry(key))?.1))
}

fn run_helper(helper: &str, server: &str) -> Result<Credentials, Problem> {
    #[derive(Deserialize)]
    #[serde(rename_all = "PascalCase")]
    struct Reply {
        username: String,
        secret: String,
    }

    let name = format!("docker-credential-{helper}");
    let problem = |problem: &str| format!("the credential helper {} {problem}", quoted(&name));
    let program = find_program(&name).filter(|_| !helper.contains('/'));
    let output = Command::new(program.ok_or_else(|| problem("is not installed"))?)
        .arg("get")
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .spawn()
        .and_then(|mut child| {
            // A helper that reads nothing may still answer.
            if let Some(mut stdin) = child.stdin.take() {
                let _ = stdin.write_all(server.as_bytes());
            }
            child.wait_with_output()
        })
        .map_err(|error| problem(&format!("cannot be run: {error}")))?;
    match serde_json::from_slice::<Reply>(&output.stdout) {
        Ok(Reply {
            username: user,
            secret,
        }) if output.status.success() && !secret.is_empty() => Ok(match &*user {
            "<token>" => Credentials::IdentityToken(secret),
            _ => Credentials::Password {
                user,
                password: secret,
            },
        }),
        _ => Err(problem(&format!("gave no credentials for {server}"))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_short_reference_finds_the_entry_that_docker_login_writes() {
        let short: Reference = "python:3.12".parse().unwrap();
        assert_eq!(short.repository(), "library/python");
        let url = format!("https://{}/v1/", short.resolve_registry());
        assert_eq!(server_name(&short), url);
        for key in [&url, short.registry()] {
            let entries = [("example.com".into(), 1), (key.into(), 2)];
            assert_eq!(entry_for(&short, Some(entries.into())), Some(2));
        }
    }

    #[test]
    fn an_entry_serves_only_its_own_host_and_port() {
        let reference = "example.com:5000/app".parse().unwrap();
        let serves = |key: &str| entry_for(&reference, Some([(key.into(), ())].into())).is_some();
        assert!(serves("example.com:5000") && serves("https://Example.com:5000/v2/"));
        for other in [
            "example.com",
            "example.com:500",
            "a.example.com:5000",
            "https://a.test/example.com:5000",
        ] {
            assert!(!serves(other), "{other}");
        }
    }
}
