//! The tools that move a file in or out.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use rmcp::model::{ContentBlock, ResourceContents};
use serde::Deserialize;

use super::images::format_of;
use super::tool_output::{MAX_IMAGE_BYTES, ToolOutput};
use super::workspace::Workspace;
use crate::{Code, Result, utf8};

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

pub async fn write(sandbox: &Workspace, write: Write, output: &mut ToolOutput) -> Result<()> {
    let mut bytes = write.content.into_bytes();
    if let Some(Encoding::Base64) = write.encoding {
        bytes.retain(|byte| !byte.is_ascii_whitespace());
        let invalid = |error| Code::Invalid.because(format!("the content is not base64: {error}"));
        bytes = BASE64_STANDARD.decode(bytes).map_err(invalid)?;
    }
    let _guard = sandbox.entry.edit_lock.lock().await;
    let path = sandbox.folder.join(write.path);
    let info = sandbox.files().write(path, bytes).await?;
    output.note(format!("Wrote {} bytes to {:?}.", info.size, info.path));
    Ok(())
}

pub async fn read(sandbox: &Workspace, read: Read, output: &mut ToolOutput) -> Result<()> {
    let offset = read.offset.unwrap_or_default();
    let path = sandbox.folder.join(read.path);
    let mut reader = sandbox.files().open_at(path, offset).await?;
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
    if is_image(&bytes) && output.add_image(&bytes) {
        return Ok(());
    }

    let has_more = bytes.len() > PART_BYTES;
    let info = reader.info();
    bytes.truncate(PART_BYTES);
    // A character that is cut here goes with the next part.
    let text = utf8::as_text(&bytes, has_more);
    let bytes = text.map_or(&bytes[..], str::as_bytes);
    match text {
        Some("") => output.note(format!(
            "There is nothing to read: the file has {} bytes.",
            info.size
        )),
        Some(text) if !text.contains('\0') => output.attach(ContentBlock::text(text)),
        _ => {
            let path = info.path.to_string_lossy();
            let uri = format!(
                "sandbox://{}{}",
                sandbox.entry.id,
                utf8_percent_encode(&path, ESCAPED_IN_PATHS)
            );
            let contents = ResourceContents::blob(BASE64_STANDARD.encode(bytes), uri);
            output.attach(ContentBlock::resource(
                contents.with_mime_type("application/octet-stream"),
            ));
        }
    }
    if has_more {
        let next = offset.saturating_add(bytes.len() as u64);
        output.note(format!(
            "The file has {} bytes. For more, read from the offset {next}.",
            info.size
        ));
    }
    Ok(())
}
