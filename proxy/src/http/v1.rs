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

use super::client::Client;
use super::request::has_token;
use super::{Exchange, Reply};
use crate::adapters::Replay;
use crate::refusal::{LINGER, Refusal};
use crate::relay::{BUFFER, pipe};
use crate::{Outcome, Stream};

/// Also the limit on a head's size.
const MAX_BUFFER: usize = 2 * BUFFER;
const MAX_RESPONSE_HEADERS: usize = 500;

struct ServerSide {
    sender: SendRequest<Incoming>,
    /// Set once the server has agreed to WebSocket.
    upgrade: Option<OnUpgrade>,
}

impl Exchange {
    pub(crate) async fn serve_http1(
        self,
        client: &mut dyn Stream,
        server: Box<dyn Stream>,
    ) -> Outcome {
        let handshake = client::Builder::new()
            .preserve_header_case(true)
            .max_buf_size(MAX_BUFFER)
            .max_headers(MAX_RESPONSE_HEADERS)
            .handshake(TokioIo::new(server));
        let Ok((sender, outbound)) = handshake.await else {
            return Outcome::Reset;
        };
        let side = Mutex::new(ServerSide {
            sender,
            upgrade: None,
        });
        let mut client = &Client::new(client);
        let mut inbound = server::Builder::new()
            .preserve_header_case(true)
            .auto_date_header(false)
            .half_close(true)
            .max_buf_size(MAX_BUFFER)
            .serve_connection(
                TokioIo::new(client),
                service_fn(|request| Box::pin(self.forward_http1(&side, request))),
            );

        let mut outbound = Some(Box::pin(outbound.with_upgrades()));
        let mut malformed = None;
        let result = poll_fn(|cx| {
            // Dropped once done, or the client would be stuck on the request body that it holds.
            outbound.take_if(|outbound| outbound.as_mut().poll(cx).is_ready());
            let mut progress = inbound.poll_without_shutdown(cx);
            // An idle client learns that the server hung up, as it would without a proxy.
            if progress.is_pending()
                && outbound.is_none()
                && side.try_lock().is_ok_and(|side| side.upgrade.is_none())
            {
                Pin::new(&mut inbound).graceful_shutdown();
                progress = inbound.poll_without_shutdown(cx);
            }
            if progress.is_pending() && client.has_failed(cx) {
                return Poll::Ready(Outcome::Reset);
            }
            match ready!(progress) {
                // hyper answers these with a 400 or the like.
                Err(error) if error.is_parse() => malformed = Some(error),
                Err(_) => return Poll::Ready(Outcome::Reset),
                Ok(()) => {}
            }
            // hyper is done once the last bytes are in its buffer. Further polls flush that.
            match client.is_behind() {
                true => Poll::Pending,
                false => Poll::Ready(Outcome::Closed),
            }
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
        let ServerSide { sender, upgrade } = side.into_inner();
        // Without its sender, hyper finishes writing and shuts the server's stream down.
        drop(sender);
        let server_ends_well = async {
            match outbound {
                Some(outbound) => outbound.await.is_ok(),
                None => true,
            }
        };
        let Some(upgrade) = upgrade else {
            return tokio::join!(close(&mut client), server_ends_well).0;
        };
        if !server_ends_well.await {
            return Outcome::Reset;
        }
        match upgrade.await {
            Ok(server) => {
                pipe(
                    &mut Replay::new(unread, &mut client),
                    &mut TokioIo::new(server),
                )
                .await
            }
            Err(_) => Outcome::Reset,
        }
    }

    /// An error cuts the client off without an answer, as the server did to the proxy. Clients
    /// know to retry that on a kept-alive connection, which they would not do after a 502.
    async fn forward_http1(
        &self,
        side: &Mutex<ServerSide>,
        request: Request<Incoming>,
    ) -> hyper::Result<Reply> {
        let request = match self.admit(request).await {
            Ok(request) => request,
            Err(refusal) => return Ok(self.refuse_and_close(&refusal)),
        };
        let wants_websocket = request.headers().contains_key(UPGRADE);
        let mut side = side.lock().await;
        side.sender.ready().await?;
        let mut response = match side.sender.send_request(request).await {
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
            side.upgrade = Some(hyper::upgrade::on(&mut response));
        }
        Ok(response.map(Either::Left))
    }

    fn refuse_and_close(&self, refusal: &Refusal) -> Reply {
        let mut reply = self.refuse(refusal);
        reply
            .headers_mut()
            .insert(CONNECTION, HeaderValue::from_static("close"));
        reply
    }
}

/// Reads on for a moment, since closing over an unread body could take the last reply with it.
async fn close(client: &mut dyn Stream) -> Outcome {
    if client.shutdown().await.is_ok() {
        let _ = timeout(LINGER, io::copy(client, &mut io::sink())).await;
    }
    Outcome::Closed
}
