//! HTTP/2, which is relayed only inside inspected TLS.

use std::sync::Arc;

use http_body_util::Either;
use hyper::Request;
use hyper::body::Incoming;
use hyper::client::conn::http2::{self as client, SendRequest};
use hyper::server::conn::http2 as server;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use tokio::sync::watch;
use tokio::time::timeout;
use tracing::Instrument;

use super::{HttpRelay, ProxyResponse};
use crate::refusal::LINGER_TIMEOUT;
use crate::stream::BUFFER_SIZE;
use crate::{Outcome, Stream};

const MAX_STREAMS: u32 = 100;
/// Flow-control windows, which bound what waits here for a slow reader. A few stalled streams
/// must leave room in the connection's window for the others.
const STREAM_WINDOW: u32 = 512 << 10;
const CONNECTION_WINDOW: u32 = 4 * STREAM_WINDOW;
const MAX_HEADER_LIST_SIZE: u32 = 64 << 10;

impl HttpRelay {
    pub(crate) async fn serve_http2(
        self,
        client: &mut dyn Stream,
        server: Box<dyn Stream>,
    ) -> Outcome {
        let (scope, ended) = watch::channel(());
        let executor = ScopedExecutor(ended);
        let handshake = client::Builder::new(executor.clone())
            .initial_stream_window_size(STREAM_WINDOW)
            .initial_connection_window_size(CONNECTION_WINDOW)
            .max_send_buf_size(BUFFER_SIZE)
            .max_header_list_size(MAX_HEADER_LIST_SIZE)
            .handshake(TokioIo::new(server))
            .await;
        let Ok((sender, outbound)) = handshake else {
            return Outcome::Reset;
        };
        let relay = Arc::new(self);
        let service =
            service_fn(move |request| relay.clone().forward_http2(sender.clone(), request));
        let mut inbound = Box::pin(
            server::Builder::new(executor)
                .auto_date_header(false)
                .max_concurrent_streams(MAX_STREAMS)
                .initial_stream_window_size(STREAM_WINDOW)
                .initial_connection_window_size(2 * STREAM_WINDOW)
                .max_send_buf_size(BUFFER_SIZE)
                .max_header_list_size(MAX_HEADER_LIST_SIZE)
                .serve_connection(TokioIo::new(client), service),
        );
        let result = tokio::select! {
            result = &mut inbound => result,
            _ = outbound => {
                inbound.as_mut().graceful_shutdown();
                inbound.as_mut().await
            }
        };
        // With the last sender gone, hyper's task sends the server a GOAWAY and shuts down.
        // That is right after an error too: unfinished streams are reset one by one.
        drop(inbound);
        let _ = timeout(LINGER_TIMEOUT, scope.closed()).await;
        if result.is_ok() {
            Outcome::Closed
        } else {
            Outcome::Reset
        }
    }

    /// An error resets the client's stream, with the server's own code if there is one.
    async fn forward_http2(
        self: Arc<Self>,
        mut sender: SendRequest<Incoming>,
        request: Request<Incoming>,
    ) -> hyper::Result<ProxyResponse> {
        match self.prepare_request(request).await {
            Ok(request) => Ok(sender.send_request(request).await?.map(Either::Left)),
            Err(refusal) => Ok(self.refuse(&refusal)),
        }
    }
}

/// Spawns hyper's tasks in the current span. They are cancelled when the channel's sender is
/// dropped, so none outlives the connection.
#[derive(Clone)]
struct ScopedExecutor(watch::Receiver<()>);

impl<F: Future + Send + 'static> hyper::rt::Executor<F> for ScopedExecutor {
    fn execute(&self, task: F) {
        let mut ended = self.0.clone();
        tokio::spawn(
            async move {
                tokio::select! {
                    biased;
                    _ = ended.changed() => {}
                    _ = task => {}
                }
            }
            .in_current_span(),
        );
    }
}
