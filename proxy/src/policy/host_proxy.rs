//! The HTTP proxy that this machine's `HTTPS_PROXY` names.

use super::inputs::PolicyInputs;
use super::rule::{Effect, Rule};
use super::upstream::Upstream;
use crate::destination::split_port;

#[derive(Clone, Debug)]
pub(crate) struct HostProxy {
    /// `None` if the variable holds no usable URL. Only a connection that needs the proxy then fails.
    pub upstream: Option<Upstream>,
    /// What `NO_PROXY` names.
    pub(super) exceptions: Vec<Rule>,
    pub(super) gets_any_name: bool,
}

impl HostProxy {
    pub(super) fn from_variables(inputs: &mut PolicyInputs) -> Option<Self> {
        let mut variable = |name: &str| match inputs.variable(&name.to_ascii_lowercase()).trim() {
            "" => inputs.variable(name).trim().to_owned(),
            value => value.to_owned(),
        };
        let url = variable("HTTPS_PROXY");
        (!url.is_empty()).then(|| Self {
            upstream: Upstream::parse(&with_port(&url), true).ok(),
            exceptions: exceptions(&variable("NO_PROXY")),
            gets_any_name: false,
        })
    }
}

fn with_port(url: &str) -> String {
    let url = url.trim_end_matches('/');
    let server = url.rsplit(['/', '@']).next().unwrap_or_default();
    match split_port(server) {
        (_, Some(_)) => url.into(),
        (_, None) => format!("{url}:80"),
    }
}

/// A name in the list stands for its subdomains too. Entries that are no rule are skipped.
fn exceptions(list: &str) -> Vec<Rule> {
    let entries = list.split([',', ' ']).filter(|entry| !entry.is_empty());
    let forms = |entry: &str| {
        let name = entry.trim_start_matches("*.").trim_start_matches('.');
        [name.to_owned(), format!("*.{name}")]
    };
    entries
        .flat_map(forms)
        .filter_map(|rule| Rule::parse(&rule, Effect::Restrict).ok())
        .collect()
}
