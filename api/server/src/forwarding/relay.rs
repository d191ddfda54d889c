//! Passes a request to another server, and its response back.

use axum::extract::Request;
use axum::http::header::{CONNECTION, UPGRADE};
use axum::http::{HeaderValue, StatusCode, Version};
use axum::response::Response;
use hyper::upgrade::{self, OnUpgrade};
use hyper_util::rt::TokioIo;
use spacelet_cluster::Peer;

use crate::core::{Cluster, OWN_REQUEST_HEADER, TARGET_HEADER, Unsent, relay};
use crate::{Code, Result};

const HOPS_HEADER: &str = "spacelet-hops";
/// Tells the server that sent a request that it was passed on again.
const MOVED_HEADER: &str = "spacelet-moved";

/// Marks a request that has come over the link between servers.
#[derive(Clone, Copy)]
pub struct FromPeer;

/// How often the request has been passed on. A client's own claims are dropped.
pub fn hop_count(cluster: &Cluster, request: &mut Request) -> Result<u8> {
    let hops = request.headers_mut().remove(HOPS_HEADER);
    let target = request.headers_mut().remove(TARGET_HEADER);
    if request.extensions().get::<FromPeer>().is_none() {
        request.headers_mut().remove(OWN_REQUEST_HEADER);
        return Ok(0);
    }
    if target
        .zip(cluster.id())
        .is_none_or(|(target, own)| target != own)
    {
        return Err(Code::Unavailable.because("the server that the request was meant for has left"));
    }
    Ok(hops
        .and_then(|hops| hops.to_str().ok()?.parse().ok())
        .unwrap_or(1))
}

/// Also returns whether `peer` is worth asking first next time.
pub async fn forward(
    cluster: &Cluster,
    peer: &Peer,
    mut request: Request,
    hops: u8,
) -> Result<(Response, bool), Unsent> {
    let client = request.extensions().get::<OnUpgrade>().cloned();
    if !request.headers().contains_key(UPGRADE) {
        request.headers_mut().remove(CONNECTION);
    }
    *request.version_mut() = Version::HTTP_11;
    request
        .headers_mut()
        .insert(HOPS_HEADER, u16::from(hops + 1).into());
    let _claim = cluster.awaited.claim();
    let mut response = cluster.link.send(peer, request).await?;
    cluster.forwarded.inc();
    let status = response.status();
    if status != StatusCode::SWITCHING_PROTOCOLS {
        response.headers_mut().remove(CONNECTION);
    } else if let Some(client) = client {
        let holder = upgrade::on(&mut response);
        let departed = cluster.link.until_departed(peer);
        tokio::spawn(async move {
            if let Ok((client, holder)) = tokio::try_join!(client, holder) {
                relay(TokioIo::new(client), TokioIo::new(holder), departed).await;
            }
        });
    }
    let has_moved = response.headers_mut().remove(MOVED_HEADER).is_some();
    let is_right_server = !has_moved && !matches!(status.as_u16(), 404 | 503);
    Ok((response, is_right_server))
}

/// For the response to a request that this server has passed on, after `hops` others had.
pub fn mark_moved(mut response: Response, hops: u8) -> Response {
    if hops > 0 {
        response
            .headers_mut()
            .insert(MOVED_HEADER, HeaderValue::from_static("1"));
    }
    response
}
