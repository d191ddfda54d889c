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
use futures_util::{StreamExt, stream};
use serde::Deserialize;
use serde_json::{Value, json};
use spacelet_vmm::{Async, FileInfo, FileWriter};

use super::files::from_home;
use super::guest::Guest;
use super::metadata;
use super::refusal::{Refusal, Result};
use super::request::{Query, header, media_type};

const MOST_FILES: usize = 10_000;
/// Of a form, between two pieces of its files. Its parser also reads ahead.
const MOST_HELD_BYTES: usize = 16 << 20;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct FileQuery {
    pub path: Option<String>,
    pub username: Option<String>,
    pub signature: Option<String>,
    pub signature_expiration: Option<i64>,
}

impl FileQuery {
    fn required_path(&self) -> Result<&str> {
        let missing = || Refusal::invalid("the query must give a path");
        self.path.as_deref().ok_or_else(missing)
    }
}

pub async fn download(guest: Guest, Query(query): Query<FileQuery>) -> Result<Response> {
    let path = from_home(query.required_path()?);
    let reader = guest.on_file(&path, |files, path| files.open(path)).await?;
    let chunks = stream::try_unfold((guest, reader), |(guest, mut reader)| async {
        let chunk = reader.chunk().await;
        chunk.map(|chunk| chunk.map(|bytes| (bytes, (guest, reader))))
    });
    // A browser that follows a signed link must not run a guest's page on this origin.
    let headers = [
        (CONTENT_TYPE, "application/octet-stream"),
        (CONTENT_DISPOSITION, "attachment"),
        (X_CONTENT_TYPE_OPTIONS, "nosniff"),
    ];
    Ok((headers, Body::from_stream(chunks)).into_response())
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
        Some(other) => return Err(Refusal::unsupported(format_args!("this body in {other}"))),
    };
    let mut files = match is_form {
        true => upload_form(&guest, &query, request).await?,
        false => vec![upload_body(&guest, &query, request, is_gzip).await?],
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
    let mut upload = (guest.begin_upload(&from_home(query.required_path()?))).await?;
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

/// A step at a time, since a small chunk can hold a great deal.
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
    // The parser would hold on to a preamble or a part's headers of any length.
    let held = Arc::new(AtomicUsize::new(0));
    let counter = held.clone();
    let request = request.map(|body| {
        Body::from_stream(body.into_data_stream().map(move |chunk| {
            let chunk = chunk.map_err(io::Error::other)?;
            match counter.fetch_add(chunk.len(), Relaxed) {
                ..=MOST_HELD_BYTES => Ok(chunk),
                _ => Err(io::Error::other("a part's headers are too long")),
            }
        }))
    });
    let mut form = (Multipart::from_request(request, &()).await).map_err(unreadable)?;
    let mut files = Vec::new();
    while let Some(mut part) = form.next_field().await.map_err(unreadable)? {
        let path = match &query.path {
            Some(path) => Some(&**path).filter(|_| files.is_empty()),
            None => part.file_name(),
        };
        let path = match path {
            Some(path) if part.name() == Some("file") && files.len() < MOST_FILES => path,
            _ => {
                return Err(Refusal::invalid(format_args!(
                    "a form holds up to {MOST_FILES} parts named \"file\", each with its own path"
                )));
            }
        };
        let mut upload = guest.begin_upload(&from_home(path)).await?;
        while let Some(chunk) = part.chunk().await.map_err(unreadable)? {
            held.store(0, Relaxed);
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

fn unreadable(cause: impl std::fmt::Display) -> Refusal {
    Refusal::invalid(format_args!("cannot read the upload: {cause}"))
}
