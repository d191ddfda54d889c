//! `GET` and `POST /files`.

use std::io::{self, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use axum::Json;
use axum::body::Body;
use axum::extract::{FromRequest, Multipart, Request};
use axum::http::header::{CONTENT_DISPOSITION, CONTENT_TYPE, X_CONTENT_TYPE_OPTIONS};
use axum::response::{IntoResponse, Response};
use flate2::write::MultiGzDecoder;
use futures_util::StreamExt;
use serde_json::{Value, json};
use spacelet_vmm::{Async, FileInfo, FileWriter};

use super::error::{E2bError, Result};
use super::extract::{Query, media_type};
use super::files::expand_home;
use super::guest::Guest;
use super::metadata;
use crate::http::extract::header;
use crate::http::signed_url::FileQuery;
use crate::http::streaming::file_body;

const MAX_FILES: usize = 10_000;
/// How much of a form may arrive between two chunks of its files. This includes the parser's
/// read-ahead.
const MAX_BUFFERED_BYTES: usize = 16 << 20;

impl FileQuery {
    fn required_path(&self) -> Result<&str> {
        self.path
            .as_deref()
            .ok_or_else(|| E2bError::invalid("the query must give a path"))
    }
}

pub async fn download(guest: Guest, Query(query): Query<FileQuery>) -> Result<Response> {
    let path = expand_home(query.required_path()?);
    let reader = guest
        .with_root_fallback(&path, |files, path| files.open(path))
        .await?;

    // A browser that follows a signed link must not run a guest's page on this origin.
    let headers = [
        (CONTENT_TYPE, "application/octet-stream"),
        (CONTENT_DISPOSITION, "attachment"),
        (X_CONTENT_TYPE_OPTIONS, "nosniff"),
    ];
    Ok((headers, file_body(reader, guest)).into_response())
}

pub async fn upload(
    guest: Guest,
    Query(query): Query<FileQuery>,
    request: Request,
) -> Result<Json<Vec<Value>>> {
    let headers = request.headers();
    let metadata = metadata::from_headers(headers)?;
    let is_form = media_type(headers) == "multipart/form-data";
    let is_gzip = match header(headers, "content-encoding") {
        None | Some("identity") => false,
        Some("gzip") if !is_form => true,
        Some(other) => return Err(E2bError::unsupported(format_args!("this body in {other}"))),
    };
    let mut files = if is_form {
        upload_form(&guest, &query, request).await?
    } else {
        vec![upload_body(&guest, &query, request, is_gzip).await?]
    };
    guest.set_metadata(&mut files, &metadata).await?;
    Ok(Json(files))
}

async fn upload_body(
    guest: &Guest,
    query: &FileQuery,
    request: Request,
    is_gzip: bool,
) -> Result<Value> {
    let mut upload = guest
        .begin_upload(&expand_home(query.required_path()?))
        .await?;
    let mut decoder = is_gzip.then(|| MultiGzDecoder::new(Vec::new()));
    let mut chunks = request.into_body().into_data_stream();
    while let Some(chunk) = chunks.next().await {
        let chunk = chunk.map_err(unreadable)?;
        match &mut decoder {
            Some(decoder) => inflate(decoder, &chunk, &mut upload.writer).await?,
            None => upload.writer.append(&chunk).await?,
        }
    }
    if let Some(decoder) = decoder {
        let rest = decoder.finish().map_err(unreadable)?;
        upload.writer.append(&rest).await?;
    }
    Ok(written(&guest.finish_upload(upload).await?))
}

/// Writes after each step, since a small chunk can inflate to a great deal of data.
async fn inflate(
    decoder: &mut MultiGzDecoder<Vec<u8>>,
    mut bytes: &[u8],
    writer: &mut FileWriter<Async>,
) -> Result<()> {
    while !bytes.is_empty() {
        match decoder.write(bytes).map_err(unreadable)? {
            0 => return Err(unreadable("it goes on after its gzip data")),
            count => bytes = &bytes[count..],
        }
        writer.append(&std::mem::take(decoder.get_mut())).await?;
    }
    Ok(())
}

async fn upload_form(guest: &Guest, query: &FileQuery, request: Request) -> Result<Vec<Value>> {
    // Without this limit, the parser would buffer a preamble or a part's headers of any length.
    let buffered = Arc::new(AtomicUsize::new(0));
    let counter = buffered.clone();
    let request = request.map(|body| {
        Body::from_stream(body.into_data_stream().map(move |chunk| {
            let chunk = chunk.map_err(io::Error::other)?;
            match counter.fetch_add(chunk.len(), Relaxed) {
                ..=MAX_BUFFERED_BYTES => Ok(chunk),
                _ => Err(io::Error::other("a part's headers are too long")),
            }
        }))
    });
    let mut form = Multipart::from_request(request, &())
        .await
        .map_err(unreadable)?;
    let mut files = Vec::new();
    while let Some(mut part) = form.next_field().await.map_err(unreadable)? {
        let path = match &query.path {
            Some(path) if files.is_empty() => Some(path.as_str()),
            Some(_) => None,
            None => part.file_name(),
        };
        let path = match path {
            Some(path) if part.name() == Some("file") && files.len() < MAX_FILES => path,
            _ => {
                return Err(E2bError::invalid(format_args!(
                    "a form holds up to {MAX_FILES} parts named \"file\", each with its own path"
                )));
            }
        };
        let mut upload = guest.begin_upload(&expand_home(path)).await?;
        while let Some(chunk) = part.chunk().await.map_err(unreadable)? {
            buffered.store(0, Relaxed);
            upload.writer.append(&chunk).await?;
        }
        files.push(written(&guest.finish_upload(upload).await?));
    }
    Ok(files)
}

fn written(info: &FileInfo) -> Value {
    let name = info.path.file_name().unwrap_or_default().to_string_lossy();
    json!({"name": name, "type": "file", "path": info.path.to_string_lossy()})
}

fn unreadable(cause: impl std::fmt::Display) -> E2bError {
    E2bError::invalid(format_args!("cannot read the upload: {cause}"))
}
