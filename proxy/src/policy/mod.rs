//! What a sandbox may reach, and how.

mod document;
mod evaluate;
mod file;
mod host_proxy;
mod inputs;
mod inspect_rule;
mod login;
mod options;
mod rule;
mod secret;
mod text;
mod upstream;

use std::collections::BTreeMap;
use std::net::IpAddr;

use rustls::RootCertStore;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;

pub use self::evaluate::Verdict;
pub(crate) use self::evaluate::{AllowMatch, CheckLevel};
pub(crate) use self::host_proxy::HostProxy;
pub use self::inputs::PolicyInputs;
use self::inspect_rule::InspectRule;
use self::login::Logins;
pub use self::options::{InspectOptions, UpstreamOptions};
use self::rule::{Effect, Rule};
pub use self::secret::Secret;
use self::secret::SecretHeader;
pub(crate) use self::upstream::Upstream;
use crate::destination::Host;
use crate::{Limits, PolicyError};

/// Rules, secrets and limits for a sandbox's connections. The default denies everything.
///
/// The order in which rules are added makes no difference.
///
/// ```
/// let mut policy = spacelet_proxy::Policy::default();
/// policy.allow("*.example.com")?.deny("admin.example.com")?;
/// assert!(policy.check("www.example.com:443")?.allowed);
/// assert!(!policy.check("admin.example.com:443")?.allowed);
/// # Ok::<(), spacelet_proxy::PolicyError>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct Policy {
    allow: Vec<Rule>,
    deny: Vec<Rule>,
    /// The rule lists given to `narrow`. A destination must also match a rule in each list.
    narrowings: Vec<Vec<Rule>>,
    hosts: BTreeMap<String, Vec<IpAddr>>,
    inspect_rules: Vec<InspectRule>,
    secret_headers: Vec<SecretHeader>,
    pub(crate) logins: Logins,
    host_proxy: Option<HostProxy>,
    pub(crate) extra_roots: Option<RootCertStore>,
    pub(crate) upstream: Option<Upstream>,
    pub(crate) limits: Limits,
}

impl Policy {
    /// Allows `name`, `*.name`, an address, a CIDR range or `*`: on ports 80 and 443, or on those
    /// after a colon.
    pub fn allow(&mut self, rule: &str) -> Result<&mut Self, PolicyError> {
        self.allow.push(Rule::parse(rule, Effect::Allow)?);
        Ok(self)
    }

    /// Denies what the rule matches, whatever allows it. Without ports, it covers every port.
    pub fn deny(&mut self, rule: &str) -> Result<&mut Self, PolicyError> {
        self.deny.push(Rule::parse(rule, Effect::Restrict)?);
        Ok(self)
    }

    /// Keeps, of all that the policy allows, only what one of these rules matches too. The rules
    /// allow nothing new, so they may come from someone who is trusted less.
    ///
    /// ```
    /// let mut policy = spacelet_proxy::Policy::default();
    /// policy.allow("*.example.com")?.narrow(["www.example.com", "other.test"])?;
    /// assert!(policy.check("www.example.com:443")?.allowed);
    /// assert!(!policy.check("api.example.com:443")?.allowed);
    /// assert!(!policy.check("other.test:443")?.allowed);
    /// # Ok::<(), spacelet_proxy::PolicyError>(())
    /// ```
    pub fn narrow(
        &mut self,
        rules: impl IntoIterator<Item = impl AsRef<str>>,
    ) -> Result<&mut Self, PolicyError> {
        let rules = rules
            .into_iter()
            .map(|rule| Rule::parse(rule.as_ref(), Effect::Allow));
        self.narrowings.push(rules.collect::<Result<_, _>>()?);
        Ok(self)
    }

    /// Whether the allow rules match all the hosts and ports that `rule` names, so that
    /// [narrowing](Self::narrow) to it leaves all of them allowed. `*` names no host in particular,
    /// and so is always covered. Deny rules and the checks on addresses are not looked at.
    pub fn covers(&self, rule: &str) -> Result<bool, PolicyError> {
        Ok(Rule::parse(rule, Effect::Allow)?.is_covered_by(&self.allow))
    }

    /// Gives a name an address, public or not, in place of a lookup. Call it again to add another.
    /// The name still needs a rule that allows it.
    pub fn resolve(&mut self, name: &str, address: &str) -> Result<&mut Self, PolicyError> {
        let parse = |text: &str| {
            Host::parse(text.trim()).map_err(|cause| PolicyError::invalid(text, cause))
        };
        let Host::Name(name) = parse(name)? else {
            return Err(PolicyError::invalid(
                name,
                "is an address where a name belongs",
            ));
        };
        let Ok(Host::Address(address)) = parse(address) else {
            return Err(PolicyError::invalid(
                address,
                "is no plain IPv4 or IPv6 address",
            ));
        };
        self.hosts.entry(name).or_default().push(address);
        Ok(self)
    }

    /// Terminates TLS at the proxy for allowed destinations that match `rule`, and passes only
    /// requests that fit the options.
    pub fn inspect(
        &mut self,
        rule: &str,
        options: InspectOptions,
    ) -> Result<&mut Self, PolicyError> {
        self.inspect_rules.push(InspectRule::new(rule, options)?);
        Ok(self)
    }

    /// Sets a header on HTTPS requests to one host, which is therefore inspected.
    /// The host still needs a rule that allows it. Of two secrets for one header, the first is
    /// used.
    pub fn secret(
        &mut self,
        host: &str,
        header: &str,
        value: &Secret,
    ) -> Result<&mut Self, PolicyError> {
        self.secret_headers
            .push(SecretHeader::new(host, header, value)?);
        Ok(self)
    }

    /// Sets `Authorization` on the `GET` and `HEAD` requests that have none, if they are for a path
    /// below `url`, or for a package's file elsewhere on its server. The server is therefore inspected,
    /// and still needs a rule that allows it. Of several logins, the one with the closest path is used.
    pub fn login(&mut self, url: &str, authorization: &Secret) -> Result<&mut Self, PolicyError> {
        self.logins.add(url, authorization)?;
        Ok(self)
    }

    /// Trusts these root certificates, besides the system's, when verifying inspected servers.
    pub fn trust(&mut self, pem: &str) -> Result<&mut Self, PolicyError> {
        let unusable =
            || PolicyError::Format("the roots must be one or more PEM certificates".into());
        let mut roots = self
            .extra_roots
            .clone()
            .unwrap_or_else(RootCertStore::empty);
        let known = roots.len();
        for certificate in CertificateDer::pem_slice_iter(pem.as_bytes()) {
            roots
                .add(certificate.map_err(|_| unusable())?)
                .map_err(|_| unusable())?;
        }
        if roots.len() == known {
            return Err(unusable());
        }
        self.extra_roots = Some(roots);
        Ok(self)
    }

    /// Sends all connections through the HTTP proxy at `http://[user:password@]host:port`.
    pub fn upstream(
        &mut self,
        url: &str,
        options: UpstreamOptions,
    ) -> Result<&mut Self, PolicyError> {
        self.upstream = Some(Upstream::parse(url, options.resolves_names)?);
        Ok(self)
    }

    /// Sends connections to public addresses through the proxy in `HTTPS_PROXY`, if that is set, apart
    /// from those that `NO_PROXY` names. An [`upstream`](Self::upstream) takes precedence.
    ///
    /// That proxy is given a name only if a rule other than `*` allows it, since it might resolve
    /// the name to a private address. Otherwise it is given the address that was checked here.
    pub fn use_host_proxy(&mut self, inputs: &mut PolicyInputs) -> &mut Self {
        self.host_proxy = HostProxy::from_variables(inputs);
        self
    }

    /// Lets the [host's proxy](Self::use_host_proxy) have names that only `*` allows. It must then
    /// keep them away from private addresses itself.
    pub fn give_host_proxy_any_name(&mut self) -> &mut Self {
        if let Some(proxy) = &mut self.host_proxy {
            proxy.gets_any_name = true;
        }
        self
    }

    /// The limits, which apply to each sandbox separately.
    pub fn limits_mut(&mut self) -> &mut Limits {
        &mut self.limits
    }

    /// Whether any rule or secret needs a [`CertificateAuthority`](crate::CertificateAuthority).
    pub fn inspects(&self) -> bool {
        !self.inspect_rules.is_empty() || !self.secret_headers.is_empty() || !self.logins.is_empty()
    }
}
