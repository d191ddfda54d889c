//! Why a connection or request is refused, and the HTTP response or TLS alert that says so.

use std::net::IpAddr;
use std::time::Duration;

use hyper::StatusCode;
use tokio::io::{self, AsyncWriteExt};
use tokio::time::timeout;

use crate::destination::{Destination, is_web_port};
use crate::sniff::{FirstBytes, Protocol};
use crate::{Outcome, Stream};

/// How long a peer has to read the last bytes that it is sent, and to close its side.
pub(crate) const LINGER_TIMEOUT: Duration = Duration::from_secs(1);
pub(crate) const PLAIN_TEXT: &str = "text/plain; charset=utf-8";
/// TLS records that each hold a fatal alert. The last byte is the alert's code.
const ACCESS_DENIED_ALERT: [u8; 7] = [21, 3, 3, 0, 2, 2, 49];
const INTERNAL_ERROR_ALERT: [u8; 7] = [21, 3, 3, 0, 2, 2, 80];

/// Why a connection or a request goes no further.
#[derive(Clone, Debug)]
pub(crate) struct Refusal {
    /// Set if the policy allowed the destination, but the server could not be reached.
    pub is_unreachable: bool,
    pub reason: String,
    /// The text of the rule that refused it.
    pub rule: Option<String>,
    /// The address that was refused or could not be reached.
    pub address: Option<IpAddr>,
    /// The command-line flag that would allow it.
    pub flag: Option<String>,
}

impl Refusal {
    pub(crate) fn denied(reason: impl Into<String>) -> Self {
        Self {
            is_unreachable: false,
            reason: reason.into(),
            rule: None,
            address: None,
            flag: None,
        }
    }

    pub(crate) fn failed(reason: impl Into<String>) -> Self {
        Self {
            is_unreachable: true,
            ..Self::denied(reason)
        }
    }

    pub(crate) fn with_rule(self, rule: &str) -> Self {
        Self {
            rule: Some(rule.to_owned()),
            ..self
        }
    }

    pub(crate) fn with_address(self, address: IpAddr) -> Self {
        Self {
            address: Some(address),
            ..self
        }
    }

    pub(crate) fn suggest_allowing(self, destination: &Destination) -> Self {
        if is_web_port(destination.port) {
            self.suggest_rule(&destination.host.to_string())
        } else {
            self.suggest_rule(&destination.to_string())
        }
    }

    pub(crate) fn suggest_rule(self, rule: &str) -> Self {
        // Canonical hosts are safe in a shell, except for the brackets of IPv6.
        let quote = if rule.contains('[') { "'" } else { "" };
        Self {
            flag: Some(format!("--allow {quote}{rule}{quote}")),
            ..self
        }
    }

    pub(crate) fn status(&self) -> StatusCode {
        if self.is_unreachable {
            StatusCode::BAD_GATEWAY
        } else {
            StatusCode::FORBIDDEN
        }
    }

    /// What the guest is told, which leaves out any address that a name resolved to.
    pub(crate) fn message(&self, destination: &str) -> String {
        let hint = match self.address {
            Some(_) => String::new(),
            None => flag_hint(&self.flag),
        };
        format!(
            "Spacelet {} {destination}: {}{hint}\n",
            verb(self.is_unreachable),
            self.reason
        )
    }

    /// Sends the refusal in the protocol that the client's first bytes show.
    pub(crate) async fn send(
        &self,
        destination: &str,
        first_bytes: &FirstBytes,
        client: &mut dyn Stream,
    ) -> Outcome {
        let response = match first_bytes.protocol() {
            Protocol::Http => {
                self.http_response(destination, first_bytes.bytes.starts_with(b"HEAD "))
            }
            Protocol::Tls if self.is_unreachable => INTERNAL_ERROR_ALERT.to_vec(),
            Protocol::Tls => ACCESS_DENIED_ALERT.to_vec(),
            _ => return Outcome::Reset,
        };
        let mut outcome = Outcome::Reset;
        let sending = async {
            client.write_all(&response).await?;
            client.shutdown().await?;
            outcome = Outcome::Closed;
            // Closing with bytes unread would reset the stream, and the client could lose the
            // response.
            io::copy(client, &mut io::sink()).await
        };
        let _ = timeout(LINGER_TIMEOUT, sending).await;
        outcome
    }

    fn http_response(&self, destination: &str, is_head: bool) -> Vec<u8> {
        let message = self.message(destination);
        format!(
            "HTTP/1.1 {}\r\nContent-Type: {PLAIN_TEXT}\r\nContent-Length: {}\r\nConnection: close\r\n\r\n{}",
            self.status(),
            message.len(),
            if is_head { "" } else { &message },
        )
        .into_bytes()
    }
}

pub(crate) fn verb(is_unreachable: bool) -> &'static str {
    if is_unreachable {
        "could not reach"
    } else {
        "denied"
    }
}

/// The end of a message, which names the flag that would allow the destination, if there is one.
pub(crate) fn flag_hint(flag: &Option<String>) -> String {
    flag.as_ref()
        .map(|flag| format!("; to allow it, add {flag}"))
        .unwrap_or_default()
}
