//! The optional parts of a policy's entries.

/// Which requests [`Policy::inspect`](super::Policy::inspect) passes. The default passes all.
///
/// ```
/// use spacelet_proxy::{InspectOptions, Policy};
///
/// let reading = InspectOptions::default().methods(["GET", "HEAD"]).paths(["/v1"]);
/// Policy::default().inspect("api.example.com", reading)?;
/// # Ok::<(), spacelet_proxy::PolicyError>(())
/// ```
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
#[must_use]
pub struct InspectOptions {
    pub(super) methods: Option<Vec<String>>,
    pub(super) paths: Option<Vec<String>>,
}

impl InspectOptions {
    /// Passes only these methods. The policy refuses an empty list.
    pub fn methods(mut self, methods: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.methods = Some(methods.into_iter().map(Into::into).collect());
        self
    }

    /// Passes only paths under these prefixes. The policy refuses an empty list.
    pub fn paths(mut self, prefixes: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.paths = Some(prefixes.into_iter().map(Into::into).collect());
        self
    }
}

/// How [`Policy::upstream`](super::Policy::upstream) uses its proxy.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
#[must_use]
pub struct UpstreamOptions {
    pub(super) resolves_names: bool,
}

impl UpstreamOptions {
    /// Sends the upstream proxy names rather than checked addresses. The upstream proxy must then
    /// keep those names away from private addresses itself.
    pub fn resolves_names(mut self, resolves_names: bool) -> Self {
        self.resolves_names = resolves_names;
        self
    }
}
