//! The user's own HTTP proxy, found as Docker finds it.

use std::env;

use ureq::{Proxy, ProxyProtocol};

use crate::problem::Problem;

/// ureq's own detection would prefer `ALL_PROXY`, and bypass a proxy whose protocol it lacks.
pub(super) fn from_env() -> Result<Option<Proxy>, Problem> {
    variable("HTTPS_PROXY").as_deref().map(parse).transpose()
}

pub(super) fn is_bypassed_for(host: &str) -> bool {
    variable("NO_PROXY").is_some_and(|list| covers(&list, host))
}

fn variable(name: &str) -> Option<String> {
    [name, &name.to_ascii_lowercase()]
        .map(env::var)
        .into_iter()
        .flatten()
        .find(|value| !value.is_empty())
}

/// The error leaves out the URL, which may hold a password.
fn parse(url: &str) -> Result<Proxy, Problem> {
    Proxy::new(url)
        .ok()
        .filter(|proxy| matches!(proxy.protocol(), ProxyProtocol::Http | ProxyProtocol::Https))
        .ok_or_else(|| "HTTPS_PROXY must be an http:// or https:// URL".into())
}

fn covers(list: &str, host: &str) -> bool {
    let host = format!(".{}", host.to_ascii_lowercase());
    list.split(',').map(str::trim).any(|entry| {
        let domain = entry.trim_start_matches(['*', '.']).to_ascii_lowercase();
        entry == "*" || !domain.is_empty() && host.ends_with(&format!(".{domain}"))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_no_proxy_entry_covers_its_domain_and_no_other() {
        for list in ["*", "Example.com", "a.test, .example.com", "*.example.com"] {
            assert!(covers(list, "registry.example.com"), "{list}");
        }
        for list in [",", ".", "ample.com", "a.registry.example.com"] {
            assert!(!covers(list, "registry.example.com"), "{list}");
        }
    }

    #[test]
    fn a_socks_proxy_is_refused_rather_than_bypassed() {
        assert!(parse("socks5://proxy.test:1080").is_err());
        assert_eq!(parse("proxy.test:3128").unwrap().port(), 3128);
    }
}
