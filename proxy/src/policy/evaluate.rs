//! Checks destinations, addresses and requests against a policy. Nothing here touches the network.

use std::fmt;
use std::net::IpAddr;

use hyper::Method;
use rustls::pki_types::TrustAnchor;

use super::Policy;
use super::host_proxy::HostProxy;
use super::inspect_rule::InspectRule;
use super::rule::{Effect, Rule};
use super::secret::SecretHeader;
use crate::PolicyError;
use crate::address::non_public_kind;
use crate::destination::{Destination, Host};
use crate::error::shorten;
use crate::refusal::{Refusal, flag_hint};

/// What a policy says of a destination. It displays as `allow` or `deny`, then the reason.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Verdict {
    /// Whether the rules let a connection through.
    pub allowed: bool,
    /// One line that names the destination and explains the verdict.
    pub reason: String,
    /// The command-line flag that would allow a denied destination, if one would.
    pub flag: Option<String>,
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let verb = if self.allowed { "allow" } else { "deny" };
        write!(f, "{verb} {}{}", self.reason, flag_hint(&self.flag))
    }
}

/// How much of an allowed connection's traffic is checked, from least to most.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum CheckLevel {
    /// The bytes pass unchecked.
    Raw,
    /// The SNI and `Host` must agree with the destination.
    HostName,
    /// TLS is terminated at the proxy, and every request is checked.
    Inspected,
}

/// The rule that allows a destination, and how its connections are checked.

#[derive(Clone, Copy, Debug)]
pub(crate) struct AllowMatch<'a> {
    pub rule: &'a str,
    pub check_level: CheckLevel,
}

impl Policy {
    /// Explains the verdict on `HOST:PORT` or `https://HOST`. A bare host means port 443.
    ///
    /// Nothing is looked up, so a name that passes here is still refused if it turns out to have
    /// only denied or non-public addresses.
    pub fn check(&self, destination: &str) -> Result<Verdict, PolicyError> {
        let destination = Rule::parse(destination, Effect::Allow)?
            .single_destination()
            .ok_or_else(|| {
                PolicyError::invalid(destination, "is not one destination; write HOST:PORT")
            })?;
        match self.explain(&destination) {
            Ok(reason) => Ok(Verdict {
                allowed: true,
                reason: format!("{destination}: {reason}"),
                flag: None,
            }),
            Err(refusal) => Ok(Verdict {
                allowed: false,
                reason: format!("{destination}: {}", refusal.reason),
                flag: refusal.flag,
            }),
        }
    }

    fn explain(&self, destination: &Destination) -> Result<String, Refusal> {
        let allowed = self.evaluate(destination)?;
        let mut parts = vec![format!("the rule {:?} allows it", allowed.rule)];
        if let Some(addresses) = self.mapped_addresses(&destination.host) {
            let usable = self.usable_addresses(destination, addresses, &[])?;
            parts.extend(usable.iter().map(|address| format!("mapped to {address}")));
        }
        match allowed.check_level {
            CheckLevel::Raw => parts.push("unchecked".into()),
            CheckLevel::HostName => {}
            CheckLevel::Inspected => parts.push("inspected".into()),
        }
        parts.extend(
            self.secret_headers(destination)
                .map(|secret| format!("with a secret in {}", secret.header)),
        );
        Ok(parts.join(", "))
    }

    /// Applies the allow and deny rules to a destination. This must come before any lookup.
    pub(crate) fn evaluate(&self, destination: &Destination) -> Result<AllowMatch<'_>, Refusal> {
        if let Some(rule) = self.deny.iter().find(|rule| rule.matches(destination)) {
            return Err(
                Refusal::denied(format!("the rule {:?} denies it", rule.text))
                    .with_rule(&rule.text),
            );
        }
        let passes_narrowings = self
            .narrowings
            .iter()
            .all(|rules| rules.iter().any(|rule| rule.matches(destination)));
        let rule = self
            .allow
            .iter()
            .filter(|rule| passes_narrowings && rule.matches(destination))
            .max_by_key(|rule| (rule.is_raw, rule.specificity()))
            .ok_or_else(|| Refusal::denied("no rule allows it").suggest_allowing(destination))?;
        if let Host::Address(address) = destination.host {
            self.check_address(destination, address, &[])?;
        }
        let is_inspected =
            !self.inspect_rules(destination).is_empty() || self.has_secret(destination);
        let check_level = if is_inspected {
            CheckLevel::Inspected
        } else if rule.is_raw {
            CheckLevel::Raw
        } else {
            CheckLevel::HostName
        };
        Ok(AllowMatch {
            rule: &rule.text,
            check_level,
        })
    }

    /// The addresses that `[hosts]` gives a name, in place of a lookup.
    pub(crate) fn mapped_addresses(&self, host: &Host) -> Option<&[IpAddr]> {
        let Host::Name(name) = host else { return None };
        self.hosts.get(name).map(Vec::as_slice)
    }

    /// The host's proxy, unless the destination is exempt from it.
    pub(crate) fn host_proxy_for(&self, destination: &Destination) -> Option<&HostProxy> {
        let proxy = self.host_proxy.as_ref()?;
        let is_exempt = self.upstream.is_some()
            || self.mapped_addresses(&destination.host).is_some()
            || proxy
                .exceptions
                .iter()
                .any(|rule| rule.matches(destination));
        (!is_exempt).then_some(proxy)
    }

    pub(crate) fn host_proxy_server(&self) -> Option<&Destination> {
        Some(&self.host_proxy.as_ref()?.upstream.as_ref()?.server)
    }

    /// Whether `proxy` may look up the destination's name itself.
    pub(crate) fn may_send_name(&self, proxy: &HostProxy, destination: &Destination) -> bool {
        let names_it = |rule: &Rule| rule.matches(destination) && !rule.is_for_any_host();
        matches!(destination.host, Host::Name(_))
            && (proxy.gets_any_name || self.allow.iter().any(names_it))
    }

    /// The names that are mapped to `address`.
    pub(crate) fn names_mapped_to(&self, address: IpAddr) -> impl Iterator<Item = Host> {
        self.hosts
            .iter()
            .filter(move |(_, addresses)| addresses.contains(&address))
            .map(|(name, _)| Host::Name(name.clone()))
    }

    /// Whether a connection to some port of `host` would have the proxy look it up.
    pub(crate) fn may_resolve(&self, host: &Host) -> bool {
        if matches!(host, Host::Address(_)) || self.mapped_addresses(host).is_some() {
            return false;
        }
        match &self.upstream {
            Some(upstream) if upstream.server.host == *host => return true,
            Some(upstream) if upstream.resolves_names => return false,
            None if self
                .host_proxy_server()
                .is_some_and(|server| server.host == *host) =>
            {
                return true;
            }
            _ => {}
        }
        let narrowings = self.narrowings.iter().flatten();
        let rules = self.allow.iter().chain(&self.deny).chain(narrowings);
        // The verdict can change only at these ports.
        rules.flat_map(|rule| rule.port_bounds(host)).any(|port| {
            let host = host.clone();
            self.evaluate(&Destination { host, port }).is_ok()
        })
    }

    /// Whether the proxy would dial `address`, which is one of the destination's.
    pub(crate) fn may_dial(
        &self,
        destination: &Destination,
        address: IpAddr,
        own_addresses: &[IpAddr],
    ) -> bool {
        if let Some(upstream) = &self.upstream {
            return upstream.server == *destination;
        }
        if self.host_proxy_server() == Some(destination) {
            return true;
        }
        self.evaluate(destination).is_ok()
            && self
                .check_address(destination, address, own_addresses)
                .is_ok()
    }

    /// Checks every resolved address and keeps those that pass. If none passes, the first address's
    /// refusal is returned.
    pub(crate) fn usable_addresses(
        &self,
        destination: &Destination,
        resolved: &[IpAddr],
        own_addresses: &[IpAddr],
    ) -> Result<Vec<IpAddr>, Refusal> {
        let mut usable = Vec::new();
        let mut first_refusal = None;
        for address in resolved.iter().map(IpAddr::to_canonical) {
            match self.check_address(destination, address, own_addresses) {
                Ok(()) => usable.push(address),
                Err(refusal) => first_refusal = first_refusal.or(Some(refusal)),
            }
        }
        if usable.is_empty() {
            return Err(first_refusal.unwrap_or_else(|| Refusal::failed("the name has no address")));
        }
        Ok(usable)
    }

    /// Refuses an address that a rule denies, or that is non-public and neither mapped nor allowed
    /// explicitly.
    pub(crate) fn check_address(
        &self,
        destination: &Destination,
        address: IpAddr,
        own_addresses: &[IpAddr],
    ) -> Result<(), Refusal> {
        let port = destination.port;
        let target = Destination {
            host: Host::Address(address),
            port,
        };
        if let Some(rule) = self.deny.iter().find(|rule| rule.matches(&target)) {
            let reason = format!("the rule {:?} denies its address", rule.text);
            return Err(Refusal::denied(reason)
                .with_rule(&rule.text)
                .with_address(address));
        }
        let Some(kind) = non_public_kind(address, own_addresses) else {
            return Ok(());
        };
        if self
            .mapped_addresses(&destination.host)
            .is_some_and(|mapped| mapped.contains(&address))
            || self
                .allow
                .iter()
                .any(|rule| rule.explicitly_matches(address, port))
        {
            return Ok(());
        }
        let reason = format!("it leads to {kind}, which no rule names");
        Err(Refusal::denied(reason)
            .suggest_allowing(&target)
            .with_address(address))
    }

    /// The most specific inspect rules that match, so that a broad rule can't undo a narrow rule's
    /// limits.
    fn inspect_rules(&self, destination: &Destination) -> Vec<&InspectRule> {
        let matching = self
            .inspect_rules
            .iter()
            .filter(|entry| entry.rule.matches(destination));
        let best = matching.clone().map(|entry| entry.rule.specificity()).max();
        matching
            .filter(|entry| Some(entry.rule.specificity()) == best)
            .collect()
    }

    /// The secrets for a destination, newest first. They are set in this order, so the secret that
    /// was added first wins its header.
    pub(crate) fn secret_headers(
        &self,
        destination: &Destination,
    ) -> impl Iterator<Item = &SecretHeader> {
        self.secret_headers
            .iter()
            .rev()
            .filter(|secret| secret.rule.matches(destination))
    }

    pub(crate) fn has_secret(&self, destination: &Destination) -> bool {
        self.secret_headers(destination).next().is_some() || self.logins.has(destination)
    }

    pub(crate) fn check_request(
        &self,
        destination: &Destination,
        method: &Method,
        path: &str,
    ) -> Result<(), Refusal> {
        let entries = self.inspect_rules(destination);
        match entries.first() {
            Some(first) if !entries.iter().any(|entry| entry.allows(method, path)) => {
                let request = shorten(&format!("{method} {path}"));
                let reason = format!("{request:?} is outside the allowed methods and paths");
                Err(Refusal::denied(reason).with_rule(&first.rule.text))
            }
            _ => Ok(()),
        }
    }

    pub(crate) fn limits_requests(&self, destination: &Destination) -> bool {
        self.inspect_rules(destination)
            .iter()
            .any(|entry| entry.has_limits())
    }

    fn roots(&self) -> &[TrustAnchor<'static>] {
        self.extra_roots
            .as_ref()
            .map(|store| store.roots.as_slice())
            .unwrap_or_default()
    }

    /// Refuses an open connection that `earlier` allowed, if this policy denies it or might have
    /// refused any of its traffic so far.
    pub(crate) fn recheck(&self, earlier: &Self, destination: &Destination) -> Result<(), Refusal> {
        let now = self.inspect_rules(destination);
        let before = earlier.inspect_rules(destination);
        let allows_same_requests =
            now.is_empty() || !before.is_empty() && before.iter().all(|entry| now.contains(entry));
        let check_level = self.evaluate(destination)?.check_level;
        let earlier_check_level = earlier.evaluate(destination)?.check_level;
        let trusts_same_roots = earlier_check_level != CheckLevel::Inspected
            || earlier
                .roots()
                .iter()
                .all(|root| self.roots().contains(root));
        if check_level <= earlier_check_level && allows_same_requests && trusts_same_roots {
            return Ok(());
        }
        Err(Refusal::denied(
            "the new policy checks it more strictly, so it must connect again",
        ))
    }
}
