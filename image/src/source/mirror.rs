//! A server that holds copies of a registry's images.

use std::str::FromStr;

use oci_spec::distribution::Reference;

use super::reference;
use crate::error::Error;
use crate::problem::{image_error, quoted};

/// Written `[REGISTRY=]HOST[:PORT][/PREFIX]`, optionally with a scheme before the host. Without a
/// registry, it mirrors the one of short names such as `python:3.12`.
#[derive(Clone, Debug, PartialEq)]
pub struct Mirror {
    registry: String,
    host: String,
    /// What comes before a repository's name: nothing, or names that each end in a slash.
    prefix: String,
}

impl FromStr for Mirror {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let (registry, url) = text.split_once('=').unwrap_or(("", text));
        let invalid = || {
            // What comes before an @ may be a password.
            let shown = quoted(text.rsplit('@').next().unwrap_or_default());
            image_error(
                format!("the mirror {shown}"),
                "write it as [REGISTRY=]HOST[:PORT][/PREFIX]",
            )
        };
        let in_registry = |server: &str| {
            let parsed = reference::parse(&format!("{server}/repository/name")).ok();
            let host = server.split('/').next().unwrap_or_default();
            // A name without a dot or a port would be taken for a user of the default registry.
            parsed
                .filter(|_| host.contains(['.', ':']) || host == "localhost")
                .ok_or_else(invalid)
        };
        let registry = match without_scheme(registry) {
            "" => reference::parse("name")?,
            server => in_registry(server)?,
        };
        let mirror = in_registry(without_scheme(url))?;
        Ok(Self {
            registry: registry.resolve_registry().into(),
            host: mirror.registry().into(),
            prefix: mirror
                .repository()
                .trim_end_matches("repository/name")
                .into(),
        })
    }
}

impl Mirror {
    /// Its `HOST[:PORT]`.
    pub fn server(&self) -> &str {
        &self.host
    }

    /// The repository of `image` on this mirror, if it mirrors that image's registry.
    pub(super) fn locate(&self, image: &Reference) -> Option<Reference> {
        let repository = format!("{}{}", self.prefix, image.repository());
        image
            .resolve_registry()
            .eq_ignore_ascii_case(&self.registry)
            .then(|| Reference::with_tag(self.host.clone(), repository, "latest".into()))
    }
}

fn without_scheme(url: &str) -> &str {
    let url = url.trim().trim_end_matches('/');
    url.split_once("://").map_or(url, |(_, rest)| rest)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mirror_serves_one_registry() {
        let locate = |mirror: &str, image: &str| {
            let found = mirror
                .parse::<Mirror>()
                .unwrap()
                .locate(&image.parse().unwrap())?;
            Some(format!("{}/{}", found.registry(), found.repository()))
        };
        let short = locate(" https://mirror.test/ ", "python:3.12");
        assert_eq!(short.unwrap(), "mirror.test/library/python");
        assert_eq!(locate("mirror.test", "example.com/app"), None);
        let prefixed = locate("example.com=mirror.test:5000/cache", "example.com/app");
        assert_eq!(prefixed.unwrap(), "mirror.test:5000/cache/app");
        for wrong in ["", "mirror", "a=b=c", "https://user:secret@mirror.test"] {
            let error = wrong.parse::<Mirror>().unwrap_err().to_string();
            assert!(
                error.contains("write it as") && !error.contains("secret"),
                "{error}"
            );
        }
    }
}
