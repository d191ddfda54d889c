//! Saying no, in words that the client's protocol can carry.

use std::net::IpAddr;
use std::time::Duration;

use hyper::StatusCode;
use tokio::io::{self, AsyncWriteExt};
use tokio::time::timeout;

use crate::name::{Destination, is_web_port};
use crate::sniff::{Opening, Protocol};
use crate::{Outcome, Stream};

/// How long a client has to take a refusal and hang up.
pub(crate) const LINGER: Duration = Duration::from_secs(1);
const ACCESS_DENIED: u8 = 49;
const INTERNAL_ERROR: u8 = 80;

/// Why a connection or a request goes no further.
#[derive(Clone, Debug)]
pub(crate) struct Refusal {
    /// Set if the policy had no objection, and the server could not be reached.
    pub is_failure: bool,
    pub reason: String,
    pub rule: Option<String>,
    pub address: Option<IpAddr>,
    pub flag: Option<String>,
}

impl Refusal {
    pub(crate) fn denied(reason: impl Into<String>) -> Self {
        Self {
            is_failure: false,
            reason: reason.into(),
            rule: None,
            address: None,
            flag: None,
        }
    }

    pub(crate) fn failed(reason: impl Into<String>) -> Self {
        Self {
            is_failure: true,
            ..Self::denied(reason)
        }
    }

    pub(crate) fn by(self, rule: &str) -> Self {
        Self {
            rule: Some(rule.to_owned()),
            ..self
        }
    }

    pub(crate) fn at(self, address: IpAddr) -> Self {
        Self {
            address: Some(address),
            ..self
        }
    }

    pub(crate) fn lifted_by(self, destination: &Destination) -> Self {
        match is_web_port(destination.port) {
            true => self.lifted_by_rule(&destination.host.to_string()),
            false => self.lifted_by_rule(&destination.to_string()),
        }
    }

    pub(crate) fn lifted_by_rule(self, rule: &str) -> Self {
        // Canonical hosts are safe in a shell, but for the brackets of IPv6.
        let quote = if rule.contains('[') { "'" } else { "" };
        Self {
            flag: Some(format!("--allow {quote}{rule}{quote}")),
            ..self
        }
    }

    pub(crate) fn status(&self) -> StatusCode {
        if self.is_failure {
            StatusCode::BAD_GATEWAY
        } else {
            StatusCode::FORBIDDEN
        }
    }

    /// What the guest is told, which leaves out any address that a name resolved to.
    pub(crate) fn message(&self, destination: &str) -> String {
        let verb = verb(self.is_failure);
        let cure = match (&self.flag, self.address) {
            (Some(flag), None) => format!("; to allow it, add {flag}"),
            _ => String::new(),
        };
        format!("Spacelet {verb} {destination}: {}{cure}\n", self.reason)
    }

    /// Answers a client according to what it has said so far.
    pub(crate) async fn deliver(
        &self,
        destination: &str,
        opening: &Opening,
        client: &mut dyn Stream,
    ) -> Outcome {
        let reply = match opening.protocol() {
            Protocol::Http => self.http_reply(destination, opening.bytes.starts_with(b"HEAD ")),
            Protocol::Tls => {
                vec![
                    21,
                    3,
                    3,
                    0,
                    2,
                    2,
                    if self.is_failure {
                        INTERNAL_ERROR
                    } else {
                        ACCESS_DENIED
                    },
                ]
            }
            _ => return Outcome::Reset,
        };
        let mut outcome = Outcome::Reset;
        let telling = async {
            client.write_all(&reply).await?;
            client.shutdown().await?;
            outcome = Outcome::Closed;
            // Closing over unread bytes would reset the stream, and could take the reply with it.
            io::copy(client, &mut io::sink()).await
        };
        let _ = timeout(LINGER, telling).await;
        outcome
    }

    fn http_reply(&self, destination: &str, is_head: bool) -> Vec<u8> {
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

pub(crate) fn verb(is_failure: bool) -> &'static str {
    if is_failure {
        "could not reach"
    } else {
        "denied"
    }
}

pub(crate) const PLAIN_TEXT: &str = "text/plain; charset=utf-8";
