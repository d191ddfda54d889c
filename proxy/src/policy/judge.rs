//! Verdicts on destinations, addresses and requests. Nothing here touches the network.

use std::fmt;
use std::net::IpAddr;

use hyper::Method;
use rustls::pki_types::TrustAnchor;

use super::Policy;
use super::requests::Inspection;
use super::rule::{Effect, Rule};
use super::secret::Injection;
use crate::PolicyError;
use crate::address::non_public_kind;
use crate::error::shorten;
use crate::name::{Destination, Host};
use crate::refusal::Refusal;

/// What a policy says of a destination. It displays as `allow` or `deny`, then the reason.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Verdict {
    /// Whether the rules let a connection through.
    pub allowed: bool,
    /// One line that names the destination and explains the verdict.
    pub reason: String,
    /// The command-line flag that would lift a denial, if one would.
    pub flag: Option<String>,
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{} {}",
            if self.allowed { "allow" } else { "deny" },
            self.reason
        )?;
        self.flag
            .iter()
            .try_for_each(|flag| write!(f, "; to allow it, add {flag}"))
    }
}

/// How closely an allowed connection is looked at, from least to most.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Scrutiny {
    Raw,
    /// The SNI and `Host` must agree with the destination.
    Names,
    Inspected,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Grant<'a> {
    pub rule: &'a str,
    pub scrutiny: Scrutiny,
}

impl Policy {
    /// Explains the verdict on `HOST:PORT` or `https://HOST`. A bare host means port 443.
    ///
    /// Nothing is looked up, so a name that passes here is still refused if it turns out to have
    /// only denied or non-public addresses.
    pub fn check(&self, destination: &str) -> Result<Verdict, PolicyError> {
        let destination = Rule::parse(destination, Effect::Grants)?
            .single_destination()
            .ok_or_else(|| {
                PolicyError::invalid(destination, "is not one destination; write HOST:PORT")
            })?;
        let (allowed, reason, flag) = match self.explain(&destination) {
            Ok(reason) => (true, reason, None),
            Err(refusal) => (false, refusal.reason, refusal.flag),
        };
        Ok(Verdict {
            allowed,
            reason: format!("{destination}: {reason}"),
            flag,
        })
    }

    fn explain(&self, destination: &Destination) -> Result<String, Refusal> {
        let grant = self.judge(destination)?;
        let mut parts = vec![format!("the rule {:?} allows it", grant.rule)];
        if let Some(addresses) = self.mapped(&destination.host) {
            let usable = self.usable_addresses(destination, addresses, &[])?;
            parts.extend(usable.iter().map(|address| format!("mapped to {address}")));
        }
        match grant.scrutiny {
            Scrutiny::Raw => parts.push("unchecked".into()),
            Scrutiny::Names => {}
            Scrutiny::Inspected => parts.push("inspected".into()),
        }
        parts.extend(
            self.injections(destination)
                .map(|it| format!("with a secret in {}", it.header)),
        );
        Ok(parts.join(", "))
    }

    /// The verdict that must come before any lookup.
    pub(crate) fn judge(&self, destination: &Destination) -> Result<Grant<'_>, Refusal> {
        if let Some(rule) = self.deny.iter().find(|rule| rule.matches(destination)) {
            return Err(
                Refusal::denied(format!("the rule {:?} denies it", rule.text)).by(&rule.text),
            );
        }
        let matching = self.allow.iter().filter(|rule| rule.matches(destination));
        let rule = matching
            .max_by_key(|rule| (rule.is_raw, rule.specificity()))
            .filter(|_| {
                (self.narrowings.iter()).all(|rules| rules.iter().any(|it| it.matches(destination)))
            })
            .ok_or_else(|| Refusal::denied("no rule allows it").lifted_by(destination))?;
        if let Host::Address(address) = destination.host {
            self.judge_address(destination, address, &[])?;
        }
        let is_inspected = !self.inspections(destination).is_empty()
            || self.injections(destination).next().is_some();
        let scrutiny = match (is_inspected, rule.is_raw) {
            (true, _) => Scrutiny::Inspected,
            (false, true) => Scrutiny::Raw,
            (false, false) => Scrutiny::Names,
        };
        Ok(Grant {
            rule: &rule.text,
            scrutiny,
        })
    }

    pub(crate) fn mapped(&self, host: &Host) -> Option<&[IpAddr]> {
        let Host::Name(name) = host else { return None };
        self.hosts.get(name).map(Vec::as_slice)
    }

    /// The names that are mapped to `address`.
    pub(crate) fn names_of(&self, address: IpAddr) -> impl Iterator<Item = Host> {
        (self.hosts.iter())
            .filter(move |(_, addresses)| addresses.contains(&address))
            .map(|(name, _)| Host::Name(name.clone()))
    }

    /// Whether a connection to some port of `host` would have the proxy look it up.
    pub(crate) fn may_resolve(&self, host: &Host) -> bool {
        if matches!(host, Host::Address(_)) || self.mapped(host).is_some() {
            return false;
        }
        match &self.upstream {
            Some(upstream) if upstream.server.host == *host => return true,
            Some(upstream) if upstream.resolves_names => return false,
            _ => {}
        }
        let narrowings = self.narrowings.iter().flatten();
        let rules = self.allow.iter().chain(&self.deny).chain(narrowings);
        // The verdict can change only at these ports.
        rules.flat_map(|rule| rule.port_bounds(host)).any(|port| {
            let host = host.clone();
            self.judge(&Destination { host, port }).is_ok()
        })
    }

    /// Whether the proxy would dial `address`, which is one of the destination's.
    pub(crate) fn may_dial(
        &self,
        destination: &Destination,
        address: IpAddr,
        own: &[IpAddr],
    ) -> bool {
        if let Some(upstream) = &self.upstream {
            return upstream.server == *destination;
        }
        self.judge(destination).is_ok() && self.judge_address(destination, address, own).is_ok()
    }

    /// Judges every answer and keeps those that pass. If none does, the first one's verdict counts.
    pub(crate) fn usable_addresses(
        &self,
        destination: &Destination,
        answers: &[IpAddr],
        own: &[IpAddr],
    ) -> Result<Vec<IpAddr>, Refusal> {
        let mut usable = Vec::new();
        let mut first_refusal = None;
        for address in answers.iter().map(IpAddr::to_canonical) {
            match self.judge_address(destination, address, own) {
                Ok(()) => usable.push(address),
                Err(refusal) => first_refusal = first_refusal.or(Some(refusal)),
            }
        }
        if usable.is_empty() {
            return Err(first_refusal.unwrap_or_else(|| Refusal::failed("the name has no address")));
        }
        Ok(usable)
    }

    pub(crate) fn judge_address(
        &self,
        destination: &Destination,
        address: IpAddr,
        own: &[IpAddr],
    ) -> Result<(), Refusal> {
        let port = destination.port;
        let target = Destination {
            host: Host::Address(address),
            port,
        };
        if let Some(rule) = self.deny.iter().find(|rule| rule.matches(&target)) {
            let reason = format!("the rule {:?} denies its address", rule.text);
            return Err(Refusal::denied(reason).by(&rule.text).at(address));
        }
        let Some(kind) = non_public_kind(address, own) else {
            return Ok(());
        };
        if self
            .mapped(&destination.host)
            .is_some_and(|mapped| mapped.contains(&address))
            || self.allow.iter().any(|rule| rule.names(address, port))
        {
            return Ok(());
        }
        let reason = format!("it leads to {kind}, which no rule names");
        Err(Refusal::denied(reason).lifted_by(&target).at(address))
    }

    /// The most specific entries that match, so that a broad one can't undo a narrow one's limits.
    fn inspections(&self, destination: &Destination) -> Vec<&Inspection> {
        let matching = self
            .inspections
            .iter()
            .filter(|entry| entry.rule.matches(destination));
        let best = matching.clone().map(|entry| entry.rule.specificity()).max();
        matching
            .filter(|entry| Some(entry.rule.specificity()) == best)
            .collect()
    }

    /// The first comes last, so that none added later can replace its header.
    pub(crate) fn injections(&self, destination: &Destination) -> impl Iterator<Item = &Injection> {
        self.injections
            .iter()
            .rev()
            .filter(|injection| injection.rule.matches(destination))
    }

    pub(crate) fn judge_request(
        &self,
        destination: &Destination,
        method: &Method,
        path: &str,
    ) -> Result<(), Refusal> {
        let entries = self.inspections(destination);
        match entries.first() {
            Some(first) if !entries.iter().any(|entry| entry.admits(method, path)) => {
                let request = shorten(&format!("{method} {path}"));
                let reason = format!("{request:?} is outside the allowed methods and paths");
                Err(Refusal::denied(reason).by(&first.rule.text))
            }
            _ => Ok(()),
        }
    }

    pub(crate) fn limits_requests(&self, destination: &Destination) -> bool {
        self.inspections(destination)
            .iter()
            .any(|entry| entry.has_limits())
    }

    fn roots(&self) -> &[TrustAnchor<'static>] {
        self.extra_roots.as_ref().map_or(&[], |store| &store.roots)
    }

    /// Refuses a connection that `earlier` admitted if this policy might not have let it come so far.
    pub(crate) fn judge_again(
        &self,
        earlier: &Self,
        destination: &Destination,
    ) -> Result<(), Refusal> {
        let (now, before) = (
            self.inspections(destination),
            earlier.inspections(destination),
        );
        let keeps_requests =
            now.is_empty() || !before.is_empty() && before.iter().all(|entry| now.contains(entry));
        let scrutiny = self.judge(destination)?.scrutiny;
        let earlier_scrutiny = earlier.judge(destination)?.scrutiny;
        let keeps_trust = earlier_scrutiny != Scrutiny::Inspected
            || earlier
                .roots()
                .iter()
                .all(|root| self.roots().contains(root));
        if scrutiny <= earlier_scrutiny && keeps_requests && keeps_trust {
            return Ok(());
        }
        Err(Refusal::denied(
            "the new policy checks it more strictly, so it must connect again",
        ))
    }
}
