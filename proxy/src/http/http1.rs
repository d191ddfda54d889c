//! HTTP/1, and WebSocket on top of it.

use std::future::poll_fn;
use std::pin::Pin;
use std::task::{Poll, ready};

use http_body_util::Either;
use hyper::body::Incoming;
use hyper::client::conn::http1::{self as client, SendRequest};
use hyper::header::{CONNECTION, HeaderValue, UPGRADE};
use hyper::server::conn::http1 as server;
use hyper::service::service_fn;
use hyper::upgrade::OnUpgrade;
use hyper::{Request, StatusCode};
use hyper_util::rt::TokioIo;
use tokio::io::{self, AsyncWriteExt};
use tokio::sync::Mutex;
use tokio::time::timeout;

use super::shared_stream::SharedStream;
use super::{HttpRelay, ProxyResponse};
use crate::headers::has_token;
use crate::refusal::{LINGER_TIMEOUT, Refusal};
use crate::stream::{BUFFER_SIZE, copy_bidirectional, with_prefix};
use crate::{Outcome, Stream};

/// hyper's buffer, which also limits the size of a request's or response's head.
const MAX_BUFFER_SIZE: usize = 2 * BUFFER_SIZE;
const MAX_RESPONSE_HEADERS: usize = 500;

struct ServerSide {
    sender: SendRequest<Incoming>,
    /// Set once the server has agreed to WebSocket.
    upgrade: Option<OnUpgrade>,
}

impl HttpRelay {
    pub(crate) async fn serve_http1(
        self,
        client: &mut dyn Stream,
        server: Box<dyn Stream>,
    ) -> Outcome {
        let handshake = client::Builder::new()
            .preserve_header_case(true)
            .max_buf_size(MAX_BUFFER_SIZE)
            .max_headers(MAX_RESPONSE_HEADERS)
            .handshake(TokioIo::new(server));
        let Ok((sender, outbound)) = handshake.await else {
            return Outcome::Reset;
        };
        let server_side = Mutex::new(ServerSide {
            sender,
            upgrade: None,
        });
        let mut client = &SharedStream::new(client);
        let mut inbound = server::Builder::new()
            .preserve_header_case(true)
            .auto_date_header(false)
            .half_close(true)
            .max_buf_size(MAX_BUFFER_SIZE)
            .serve_connection(
                TokioIo::new(client),
                service_fn(|request| Box::pin(self.forward_http1(&server_side, request))),
            );

        let mut outbound = Some(Box::pin(outbound.with_upgrades()));
        let mut malformed = None;
        let result = poll_fn(|cx| {
            // The server's connection is dropped once it is done. Otherwise it would keep the
            // request's body, and the client would be stuck sending that body.
            outbound.take_if(|outbound| outbound.as_mut().poll(cx).is_ready());
            let mut progress = inbound.poll_without_shutdown(cx);
            // An idle client learns that the server hung up, as it would without a proxy.
            if progress.is_pending()
                && outbound.is_none()
                && server_side
                    .try_lock()
                    .is_ok_and(|server_side| server_side.upgrade.is_none())
            {
                Pin::new(&mut inbound).graceful_shutdown();
                progress = inbound.poll_without_shutdown(cx);
            }
            if progress.is_pending() && client.poll_for_reset(cx) {
                return Poll::Ready(Outcome::Reset);
            }
            match ready!(progress) {
                // hyper answers a parse error with a 400 or the like.
                Err(error) if error.is_parse() => malformed = Some(error),
                Err(_) => return Poll::Ready(Outcome::Reset),
                Ok(()) => {}
            }
            // hyper is done once the last bytes are in its buffer. Further polls flush that.
            if client.is_write_pending() {
                return Poll::Pending;
            }
            Poll::Ready(Outcome::Closed)
        })
        .await;
        let unread = inbound.into_parts().read_buf;
        if let Some(error) = malformed {
            let reason = format!("its request is malformed: {error}");
            self.connection.report(&Refusal::denied(reason));
        }
        if result == Outcome::Reset {
            return result;
        }
        let ServerSide { sender, upgrade } = server_side.into_inner();
        // Without its sender, hyper finishes writing and shuts the server's stream down.
        drop(sender);
        let server_closed_cleanly = async {
            match outbound {
                Some(outbound) => outbound.await.is_ok(),
                None => true,
            }
        };
        let Some(upgrade) = upgrade else {
            return tokio::join!(close_gracefully(&mut client), server_closed_cleanly).0;
        };
        if !server_closed_cleanly.await {
            return Outcome::Reset;
        }
        match upgrade.await {
            Ok(server) => {
                copy_bidirectional(
                    &mut with_prefix(unread, &mut client),
                    &mut TokioIo::new(server),
                )
                .await
            }
            Err(_) => Outcome::Reset,
        }
    }

    /// An error disconnects the client without a response, as the server disconnected the proxy.
    /// Clients retry when that happens on a kept-alive connection, but would not retry after a 502.
    async fn forward_http1(
        &self,
        server_side: &Mutex<ServerSide>,
        request: Request<Incoming>,
    ) -> hyper::Result<ProxyResponse> {
        let request = match self.prepare_request(request).await {
            Ok(request) => request,
            Err(refusal) => return Ok(self.refuse_and_close(&refusal)),
        };
        let wants_websocket = request.headers().contains_key(UPGRADE);
        let mut server_side = server_side.lock().await;
        server_side.sender.ready().await?;
        let mut response = match server_side.sender.send_request(request).await {
            Err(error) if error.is_parse() => {
                return Ok(self.refuse_and_close(&Refusal::failed(format!(
                    "its answer is malformed: {error}"
                ))));
            }
            result => result?,
        };
        if response.status() == StatusCode::SWITCHING_PROTOCOLS {
            if !wants_websocket || !has_token(response.headers(), "upgrade", "websocket") {
                return Ok(self.refuse_and_close(&Refusal::denied(
                    "it switches to a protocol other than WebSocket",
                )));
            }
            server_side.upgrade = Some(hyper::upgrade::on(&mut response));
        }
        Ok(response.map(Either::Left))
    }

    fn refuse_and_close(&self, refusal: &Refusal) -> ProxyResponse {
        let mut response = self.refuse(refusal);
        response
            .headers_mut()
            .insert(CONNECTION, HeaderValue::from_static("close"));
        response
    }
}

/// Shuts down, then discards input for a moment. Closing with a body unread would reset the
/// stream, and the client could lose the last response.
async fn close_gracefully(client: &mut dyn Stream) -> Outcome {
    if client.shutdown().await.is_ok() {
        let _ = timeout(LINGER_TIMEOUT, io::copy(client, &mut io::sink())).await;
    }
    Outcome::Closed
}
