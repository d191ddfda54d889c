//! The filtering proxy that carries all guest networking.
//!
//! It works on plain byte streams and knows nothing of VMs. Each sandbox gets a [`Proxy`], which
//! checks every connection against a [`Policy`] and refuses whatever no rule allows.
//! `docs/policy.md` describes the rules.
//!
//! Each connection has a `tracing` span at debug level, with events for its verdict and its end.
//! They hold no secret, header value or query string.
//!
//! ```
//! use spacelet_proxy::{Policy, Proxy};
//! use tokio::io::{AsyncReadExt, AsyncWriteExt};
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let proxy = Proxy::builder("sandbox-1", Policy::default()).build();
//!
//! let (mut guest, stream) = tokio::io::duplex(4096);
//! guest.write_all(b"GET / HTTP/1.1\r\nHost: example.com\r\n\r\n").await?;
//! guest.shutdown().await?;
//! let _ = proxy.serve("example.com", 80, stream).await;
//!
//! let mut reply = String::new();
//! guest.read_to_string(&mut reply).await?;
//! assert!(reply.starts_with("HTTP/1.1 403"));
//! assert_eq!(proxy.denials()[0].flag.as_deref(), Some("--allow example.com"));
//! # Ok(())
//! # }
//! ```

mod address;
mod audit;
mod authority;
mod connection;
mod destination;
mod dial;
mod error;
mod guard;
mod headers;
mod http;
mod inspect;
mod limits;
mod meter;
mod network;
mod policy;
mod proxy;
mod rate_limiter;
mod refusal;
mod relay;
mod sandbox;
mod serve;
mod sniff;
mod stream;
mod tunnel;

pub use audit::{Denial, Event, EventKind};
pub use authority::CertificateAuthority;
pub use error::{AuthorityError, PolicyError};
pub use guard::GuardedNetwork;
pub use limits::Limits;
pub use network::{IoFuture, Network};
pub use policy::{InspectOptions, Policy, PolicyInputs, Secret, UpstreamOptions, Verdict};
pub use proxy::{Proxy, ProxyBuilder};
pub use stream::{Outcome, Stream};

/// Locks a mutex whose data stays valid even if a holder panicked.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex
        .lock()
        .unwrap_or_else(std::sync::PoisonError::into_inner)
}
