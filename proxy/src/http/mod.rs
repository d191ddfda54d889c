//! Relays HTTP request by request, checking each, over one connection to the server.
//! Bodies stream through untouched, and redirects go back to the client.

mod http1;
mod http2;
mod request;
mod shared_stream;

use std::sync::Arc;

use bytes::Bytes;
use http_body_util::{Either, Full};
use hyper::body::Incoming;
use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::{Request, Response, Version};
use percent_encoding::{CONTROLS, utf8_percent_encode};

use crate::EventKind;
use crate::connection::Connection;
use crate::destination::Destination;
use crate::error::shorten;
use crate::policy::Upstream;
use crate::refusal::{PLAIN_TEXT, Refusal};

/// A response with the server's body, or with the proxy's own message.
type ProxyResponse = Response<Either<Incoming, Full<Bytes>>>;

/// Relays the requests and responses of one connection.
pub(crate) struct HttpRelay {
    connection: Arc<Connection>,
    destination: Destination,
    forward_proxy: Option<Upstream>,
    /// The server's certificate and the client's SNI both match the destination. Secrets are added
    /// only then.
    is_verified: bool,
}

impl HttpRelay {
    pub(crate) fn plaintext(
        connection: &Arc<Connection>,
        destination: &Destination,
        forward_proxy: Option<Upstream>,
    ) -> Self {
        Self {
            connection: connection.clone(),
            destination: destination.clone(),
            forward_proxy,
            is_verified: false,
        }
    }

    pub(crate) fn over_verified_tls(
        connection: &Arc<Connection>,
        destination: &Destination,
    ) -> Self {
        Self {
            is_verified: true,
            ..Self::plaintext(connection, destination, None)
        }
    }

    /// Checks a request against the current policy, and returns the request to send to the server.
    async fn prepare_request(
        &self,
        request: Request<Incoming>,
    ) -> Result<Request<Incoming>, Refusal> {
        self.connection.sandbox.audit.throttle_request().await;
        let policy = self.connection.sandbox.policy.borrow().clone();
        let (mut head, body) = request.into_parts();
        policy.evaluate(&self.destination)?;
        request::check(
            &head,
            &policy,
            &self.destination,
            self.forward_proxy.as_ref(),
        )?;
        if head.version != Version::HTTP_2 {
            request::normalize_http1(&mut head, &self.destination);
        }
        if let Some(forward_proxy) = &self.forward_proxy {
            request::rewrite_for_forward_proxy(&mut head, forward_proxy, &self.destination)?;
        }
        if self.is_verified {
            for secret in policy.secret_headers(&self.destination) {
                head.headers.insert(&secret.header, secret.value.clone());
            }
        }
        policy
            .logins
            .apply(&self.destination, self.is_verified, &mut head);
        self.connection.emit(EventKind::Request, |event| {
            // A path may hold any character beyond ASCII, and some of those control a terminal.
            let path = utf8_percent_encode(head.uri.path(), CONTROLS);
            event.request = Some(shorten(&format!("{} {path}", head.method)));
        });
        Ok(Request::from_parts(head, body))
    }

    fn refuse(&self, refusal: &Refusal) -> ProxyResponse {
        self.connection.report_request(refusal);
        let mut response = Response::new(Either::Right(
            refusal.message(&self.connection.label).into(),
        ));
        *response.status_mut() = refusal.status();
        response
            .headers_mut()
            .insert(CONTENT_TYPE, HeaderValue::from_static(PLAIN_TEXT));
        response
    }
}
