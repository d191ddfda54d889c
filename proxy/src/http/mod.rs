//! Passes HTTP along request by request, judging each, over one connection to the server.
//! Bodies stream through untouched, and redirects go back to the client.

mod client;
mod request;
mod v1;
mod v2;

use std::sync::Arc;

use bytes::Bytes;
use http_body_util::{Either, Full};
use hyper::body::Incoming;
use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::{Request, Response, Version};
use percent_encoding::{CONTROLS, utf8_percent_encode};

pub(crate) use self::request::HOP_BY_HOP;
use crate::EventKind;
use crate::connection::Connection;
use crate::error::shorten;
use crate::name::Destination;
use crate::refusal::{PLAIN_TEXT, Refusal};
use crate::upstream::Upstream;

/// The server's body, or the proxy's own message.
type Reply = Response<Either<Incoming, Full<Bytes>>>;

/// The requests and responses of one connection.
pub(crate) struct Exchange {
    connection: Arc<Connection>,
    destination: Destination,
    forwarder: Option<Upstream>,
    /// The server proved its name, and the SNI agreed. Secrets go nowhere else.
    is_verified: bool,
}

impl Exchange {
    pub(crate) fn in_the_clear(
        connection: &Arc<Connection>,
        destination: &Destination,
        forwarder: Option<Upstream>,
    ) -> Self {
        Self {
            connection: connection.clone(),
            destination: destination.clone(),
            forwarder,
            is_verified: false,
        }
    }

    pub(crate) fn over_verified_tls(
        connection: &Arc<Connection>,
        destination: &Destination,
    ) -> Self {
        Self {
            is_verified: true,
            ..Self::in_the_clear(connection, destination, None)
        }
    }

    /// Judges a request by the policy now in force, and gives what the server should get.
    async fn admit(&self, request: Request<Incoming>) -> Result<Request<Incoming>, Refusal> {
        self.connection.sandbox.audit.make_way_for_a_request().await;
        let policy = self.connection.sandbox.policy.borrow().clone();
        let (mut head, body) = request.into_parts();
        policy.judge(&self.destination)?;
        request::judge(&head, &policy, &self.destination, self.forwarder.as_ref())?;
        if head.version != Version::HTTP_2 {
            request::normalize_http1(&mut head, &self.destination);
        }
        if let Some(forwarder) = &self.forwarder {
            request::address_to_forwarder(&mut head, forwarder, &self.destination)?;
        }
        if self.is_verified {
            for injection in policy.injections(&self.destination) {
                head.headers
                    .insert(&injection.header, injection.value.clone());
            }
        }
        self.connection.emit(EventKind::Request, |event| {
            // A path may hold any character beyond ASCII, and some of those act on a terminal.
            let path = utf8_percent_encode(head.uri.path(), CONTROLS);
            event.request = Some(shorten(&format!("{} {path}", head.method)));
        });
        Ok(Request::from_parts(head, body))
    }

    fn refuse(&self, refusal: &Refusal) -> Reply {
        self.connection.report(refusal);
        let mut reply = Response::new(Either::Right(
            refusal.message(&self.connection.label).into(),
        ));
        *reply.status_mut() = refusal.status();
        reply
            .headers_mut()
            .insert(CONTENT_TYPE, HeaderValue::from_static(PLAIN_TEXT));
        reply
    }
}
