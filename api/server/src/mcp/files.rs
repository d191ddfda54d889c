//! The tools that move a file in or out.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use rmcp::model::{ContentBlock, ResourceContents};
use serde::Deserialize;

use super::images::format_of;
use super::report::{MAX_IMAGE_BYTES, Report};
use crate::{Code, Lease, Result};

const PART_BYTES: usize = 64 << 10;
const ESCAPED_IN_PATHS: &AsciiSet = &NON_ALPHANUMERIC
    .remove(b'/')
    .remove(b'.')
    .remove(b'-')
    .remove(b'_');

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Write {
    path: String,
    content: String,
    encoding: Option<Encoding>,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Encoding {
    Text,
    Base64,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Read {
    path: String,
    offset: Option<u64>,
}

pub async fn write(sandbox: &Lease, write: Write, report: &mut Report) -> Result<()> {
    let mut bytes = write.content.into_bytes();
    if let Some(Encoding::Base64) = write.encoding {
        bytes.retain(|byte| !byte.is_ascii_whitespace());
        let bad = |error| Code::Invalid.because(format!("the content is not base64: {error}"));
        bytes = BASE64_STANDARD.decode(bytes).map_err(bad)?;
    }
    let info = sandbox.files().write(write.path, bytes).await?;
    report.note(format!("Wrote {} bytes to {:?}.", info.size, info.path));
    Ok(())
}

pub async fn read(sandbox: &Lease, read: Read, report: &mut Report) -> Result<()> {
    let offset = read.offset.unwrap_or_default();
    let mut reader = sandbox.files().open_at(read.path, offset).await?;
    let may_be_image = offset == 0 && reader.info().size <= MAX_IMAGE_BYTES as u64;
    let is_image = |bytes: &[u8]| may_be_image && format_of(bytes).is_some();
    let wanted = |bytes: &[u8]| {
        if is_image(bytes) {
            MAX_IMAGE_BYTES
        } else {
            PART_BYTES
        }
    };
    let mut bytes = Vec::new();
    while bytes.len() <= wanted(&bytes)
        && let Some(chunk) = reader.chunk().await?
    {
        bytes.extend(chunk);
    }
    if is_image(&bytes) && report.show(&bytes) {
        return Ok(());
    }

    let (has_more, info) = (bytes.len() > PART_BYTES, reader.info());
    bytes.truncate(PART_BYTES);
    // A character that is cut goes with the next part.
    if let Err(error) = str::from_utf8(&bytes)
        && has_more
        && error.error_len().is_none()
    {
        bytes.truncate(error.valid_up_to());
    }
    match str::from_utf8(&bytes) {
        Ok("") => report.note(format!(
            "There is nothing to read: the file has {} bytes.",
            info.size
        )),
        Ok(text) if !text.contains('\0') => report.attach(ContentBlock::text(text)),
        _ => {
            let path = info.path.to_string_lossy();
            let uri = format!(
                "sandbox://{}{}",
                sandbox.entry.id,
                utf8_percent_encode(&path, ESCAPED_IN_PATHS)
            );
            let contents = ResourceContents::blob(BASE64_STANDARD.encode(&bytes), uri);
            report.attach(ContentBlock::resource(
                contents.with_mime_type("application/octet-stream"),
            ));
        }
    }
    if has_more {
        let next = offset.saturating_add(bytes.len() as u64);
        report.note(format!(
            "The file has {} bytes. For more, read from the offset {next}.",
            info.size
        ));
    }
    Ok(())
}
