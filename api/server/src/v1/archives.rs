//! Whole folders, as tar archives. The guest packs and unpacks them, so the host parses none.

use std::io::ErrorKind;

use axum::body::Body;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use spacelet_vmm::{Async, Command, Error, Events, Process, ProcessEvent, Status};

use super::extract::{QueryParams, RunningSandbox};
use super::files::{Binary, PathParams, files, write_body};
use super::kill_on_drop::KillOnDrop;
use crate::core::Lease;
use crate::http::extract::incomplete_body;
use crate::{Code, Result};

const MEDIA_TYPE: &str = "application/x-tar";

fn tar(params: PathParams, arguments: &[&str]) -> Command {
    let command = Command::new("tar").args(arguments).folder(params.path);
    match params.user {
        Some(user) => command.user(user),
        None => command,
    }
}

/// Download all that a folder holds, as a tar archive
///
/// If a file can't be read, or changes meanwhile, the connection breaks off.
#[utoipa::path(get, path = "/v1/sandboxes/{sandbox}/folders/archive", tag = "files", params(PathParams),
    responses((status = 200, description = "The archive.", body = Binary, content_type = "application/x-tar")))]
pub async fn download_folder(
    RunningSandbox(lease): RunningSandbox,
    QueryParams(params): QueryParams<PathParams>,
) -> Result<Response> {
    let (kill_on_drop, _, events) =
        KillOnDrop::spawn(&lease, &tar(params, &["--create", "."])).await?;
    let next = async |(mut events, guards): (_, (KillOnDrop, Lease))| {
        let chunk = next_chunk(&mut events).await;
        chunk.map(|chunk| chunk.map(|bytes| (bytes, (events, guards))))
    };
    let body = Body::from_stream(stream::try_unfold((events, (kill_on_drop, lease)), next));
    Ok(([(header::CONTENT_TYPE, MEDIA_TYPE)], body).into_response())
}

/// Returns `None` only after the whole archive.
async fn next_chunk(events: &mut Events<ProcessEvent, Async>) -> Result<Option<Vec<u8>>> {
    loop {
        match events.receive().await? {
            Some(ProcessEvent::Stdout(bytes)) => return Ok(Some(bytes)),
            Some(ProcessEvent::Stderr(_)) => {}
            Some(ProcessEvent::Ended(Status::Exited(0))) => return Ok(None),
            _ => return Err(Code::Invalid.because("the archive is incomplete")),
        }
    }
}

/// Unpack a tar archive of any size into a folder
///
/// The folder is made if need be, and keeps the files that the archive doesn't name. What was
/// unpacked before a failure stays. Each file appears whole, or stays as it was.
#[utoipa::path(put, path = "/v1/sandboxes/{sandbox}/folders/archive", tag = "files", params(PathParams),
    request_body(content = Binary, content_type = "application/x-tar"),
    responses((status = 204, description = "All of it is unpacked.")))]
pub async fn upload_folder(
    RunningSandbox(lease): RunningSandbox,
    QueryParams(params): QueryParams<PathParams>,
    body: Body,
) -> Result<StatusCode> {
    let writer = match files(&lease, params.user.clone())
        .unpack(&params.path)
        .await
    {
        Err(Error::Guest {
            kind: ErrorKind::Unsupported,
            ..
        }) => return unpack_with_tar(&lease, params, body).await,
        writer => writer?,
    };
    write_body(writer, body).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// For a sandbox that was saved with version 1 of the guest protocol.
async fn unpack_with_tar(lease: &Lease, params: PathParams, body: Body) -> Result<StatusCode> {
    files(lease, params.user.clone())
        .make_folder(&params.path)
        .await?;
    let command = tar(
        params,
        &["--extract", "--no-same-owner", "--same-permissions"],
    )
    .open_input();
    let (_leash, process, events) = KillOnDrop::spawn(lease, &command).await?;
    let output = async { Ok(events.output().await?) };
    let ((), output) = tokio::try_join!(feed(&process, body), output)?;
    if output.status == Status::Exited(0) {
        return Ok(StatusCode::NO_CONTENT);
    }
    let stderr = String::from_utf8_lossy(&output.stderr);
    let cause = stderr.lines().next().unwrap_or("tar was ended");
    Err(Code::Invalid.because(format!("cannot unpack the archive: {cause:.400}")))
}

/// If tar stops reading, its own status says whether that is a failure.
async fn feed(process: &Process<Async>, body: Body) -> Result<()> {
    let mut chunks = body.into_data_stream();
    while let Some(chunk) = chunks.next().await {
        if process
            .write(&chunk.map_err(incomplete_body)?)
            .await
            .is_err()
        {
            break;
        }
    }
    _ = process.close_input().await;
    Ok(())
}
