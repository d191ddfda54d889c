//! The WebSockets over which a client serves a folder of its own machine to sandboxes.

use std::io;

use axum::extract::Request;
use axum::response::Response;
use serde::{Deserialize, Serialize};
use tokio::select;

use super::extract::{OuterPathId, PathId};
use crate::Result;
use crate::core::FolderConnection;
use crate::http::extract::{Caller, ServerState};
use crate::websocket::{self, WebSocket};

/// A text message on a client folder's WebSocket.
#[derive(Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum FolderMessage {
    /// From the server: a guest waits for the client to open this stream.
    Stream { id: u64 },
    /// From the client: it will ask for no more mounts, and wants to know when the folder is unused.
    Release,
    /// From the server, after `release`: no sandbox or snapshot uses the folder.
    Unused,
}

/// Serve a folder of the client's machine
///
/// The client chooses the id, and mounts can name it while this WebSocket is open. The server sends
/// `{"type": "stream", "id": N}` for each stream to open. After `{"type": "release"}` from the client,
/// it sends `{"type": "unused"}` once no sandbox or snapshot uses the folder.
#[utoipa::path(get, path = "/v1/client-folders/{folder}", tag = "client folders",
    responses((status = 101, description = "A WebSocket of JSON messages.")))]
pub async fn serve_client_folder(
    server: ServerState,
    Caller(key): Caller,
    PathId(id): PathId<String>,
    request: Request,
) -> Result<Response> {
    let (response, socket) = websocket::accept(request)?;
    let connection = server.mounts.client_folders.connect(key.id(), &id)?;
    tokio::spawn(async move {
        select! {
            _ = async { announce_streams(socket.await?, connection).await } => {}
            () = key.until_revoked() => {}
        }
    });
    Ok(response)
}

async fn announce_streams(
    mut socket: WebSocket,
    mut connection: FolderConnection,
) -> io::Result<()> {
    let mut is_released = false;
    loop {
        select! {
            id = connection.streams.recv() => match id {
                Some(id) => socket.send(&FolderMessage::Stream { id }).await?,
                None => break,
            },
            message = socket.receive() => {
                is_released |= matches!(message?, FolderMessage::Release);
            }
            () = connection.folder.until_unused(), if is_released => {
                socket.send(&FolderMessage::Unused).await?;
                break;
            }
        }
    }
    drop(connection);
    socket.close().await;
    Ok(())
}

/// Take a guest's stream to a client's folder
///
/// Binary messages of up to 1 MiB carry its bytes both ways.
#[utoipa::path(get, path = "/v1/client-folders/{folder}/streams/{stream}", tag = "client folders",
    responses((status = 101, description = "A WebSocket of binary messages.")))]
pub async fn take_stream(
    server: ServerState,
    Caller(key): Caller,
    OuterPathId(id): OuterPathId,
    PathId(stream_id): PathId<u64>,
    request: Request,
) -> Result<Response> {
    let (response, socket) = websocket::accept(request)?;
    let folders = &server.mounts.client_folders;
    let stream = folders.take_stream(key.id(), &id, stream_id)?;
    tokio::spawn(async move { socket.await?.relay(stream).await });
    Ok(response)
}
