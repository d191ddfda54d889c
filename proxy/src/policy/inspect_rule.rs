//! Which methods and paths an inspected destination accepts.

use hyper::Method;
use hyper::http::uri::PathAndQuery;
use percent_encoding::percent_decode_str;

use super::rule::{Effect, Rule};
use crate::{InspectOptions, PolicyError};

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct InspectRule {
    pub rule: Rule,
    /// Empty if any method is allowed.
    methods: Vec<Method>,
    /// Path prefixes. Empty if any path is allowed.
    prefixes: Vec<String>,
}

impl InspectRule {
    pub(crate) fn new(rule: &str, options: InspectOptions) -> Result<Self, PolicyError> {
        Ok(Self {
            rule: Rule::parse(rule, Effect::Restrict)?,
            methods: parse_limit("methods", options.methods, parse_method)?,
            prefixes: parse_limit("paths", options.paths, parse_prefix)?,
        })
    }

    pub(crate) fn has_limits(&self) -> bool {
        !self.methods.is_empty() || !self.prefixes.is_empty()
    }

    pub(crate) fn allows(&self, method: &Method, path: &str) -> bool {
        let has_prefix = || self.prefixes.iter().any(|prefix| is_under(path, prefix));
        (self.methods.is_empty() || self.methods.contains(method))
            && (self.prefixes.is_empty() || has_prefix() && !may_traverse(path))
    }
}

/// Refuses an empty list, which could mean "none" as well as "no limit".
fn parse_limit<T>(
    name: &str,
    list: Option<Vec<String>>,
    parse: fn(&str) -> Result<T, PolicyError>,
) -> Result<Vec<T>, PolicyError> {
    if list.as_ref().is_some_and(Vec::is_empty) {
        return Err(PolicyError::invalid(
            name,
            "is empty; fill it or leave it out",
        ));
    }
    list.iter().flatten().map(|text| parse(text)).collect()
}

pub(super) fn parse_method(text: &str) -> Result<Method, PolicyError> {
    let name = text.trim().to_ascii_uppercase();
    name.parse()
        .ok()
        .filter(|_| {
            name.bytes()
                .all(|byte| byte.is_ascii_uppercase() || byte == b'-')
        })
        .ok_or_else(|| PolicyError::invalid(text, "is no HTTP method"))
}

pub(super) fn parse_prefix(text: &str) -> Result<String, PolicyError> {
    let prefix = text.trim();
    let is_path = prefix
        .parse::<PathAndQuery>()
        .is_ok_and(|parsed| parsed.path() == prefix);
    if is_path
        && prefix.starts_with('/')
        && prefix.is_ascii()
        && !prefix.contains('*')
        && !may_traverse(prefix)
    {
        return Ok(prefix.to_owned());
    }
    let cause = "is no path prefix; write it like /v1/models, percent-encoded, with no *, ? or ..";
    Err(PolicyError::invalid(text, cause))
}

fn is_under(path: &str, prefix: &str) -> bool {
    path.strip_prefix(prefix)
        .is_some_and(|rest| prefix.ends_with('/') || rest.is_empty() || rest.starts_with('/'))
}

/// Whether some server might find a `..` segment in the path.
///
/// Servers differ in how often they decode, and in what they make of `\`, `;`, spaces and bad
/// UTF-8. So the path is never normalized here: it passes as it is, or not at all.
fn may_traverse(path: &str) -> bool {
    const MAX_DECODINGS: usize = 4;
    let mut path = path.to_owned();
    for _ in 0..MAX_DECODINGS {
        match percent_decode_str(&path).decode_utf8() {
            Err(_) => return true,
            Ok(decoded) if decoded != path => path = decoded.into_owned(),
            Ok(_) => {
                return path.contains(char::is_control)
                    || path.to_ascii_lowercase().contains("%u00")
                    || path.split(['/', '\\']).any(is_parent_segment);
            }
        }
    }
    true
}

fn is_parent_segment(segment: &str) -> bool {
    let name = segment.split([';', '?', '#']).next().unwrap_or(segment);
    name.contains("..") && name.chars().all(|c| c == '.' || c == ' ')
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_prefix_holds_against_path_tricks() {
        let options = InspectOptions::default()
            .methods(["get"])
            .paths(["/v1/pub"]);
        let inspection = InspectRule::new("a.test", options).unwrap();
        for path in [
            "/v1/pub",
            "/v1/pub/",
            "/v1/pub/@scope%2fname",
            "/v1/pub/a...b",
            "/v1/pub/5%25",
        ] {
            assert!(inspection.allows(&Method::GET, path), "{path}");
            assert!(!inspection.allows(&Method::POST, path), "{path}");
        }
        for path in [
            "/v1/public",
            "/v1",
            "//v1/pub",
            "/V1/pub",
            "/v1/%70ub",
            "/v1/pub%2fx",
            "*",
        ] {
            assert!(!inspection.allows(&Method::GET, path), "{path}");
        }
        let tails = r".. ../x %2e%2E/x .%2e/x ..%2fx %252e%252e/x %25252525252e./x ..;a/x a\..\..\x
            ..%5cx ..%20/x ..%00/x .%09./x %c0%ae%c0%ae/x %u002e%u002e/x ..%3f";
        for tail in tails.split_whitespace() {
            assert!(
                !inspection.allows(&Method::GET, &format!("/v1/pub/{tail}")),
                "{tail}"
            );
        }
    }

    #[test]
    fn an_empty_list_does_not_lift_the_limit() {
        let empty = [""; 0];
        for options in [
            InspectOptions::default().methods(empty),
            InspectOptions::default().paths(empty),
        ] {
            let error = InspectRule::new("a.test", options).unwrap_err();
            assert!(error.to_string().contains("is empty"), "{error}");
        }
    }

    #[test]
    fn prefixes_and_methods_that_could_never_match_are_refused() {
        for prefix in ["", "v1", "/v1/*", "/v1?a", "/a b", "/a/../b", "/é"] {
            assert!(parse_prefix(prefix).is_err(), "{prefix}");
        }
        for method in ["", "*", "GET, POST"] {
            assert!(parse_method(method).is_err(), "{method}");
        }
    }
}
