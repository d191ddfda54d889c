//! Sends the host what is new or changed in the working folder.

use std::fs::File;
use std::io::{self, Read};

use rustix::fs::{FileType, OFlags};
use spacelet_protocol::MAX_CHUNK;
use spacelet_protocol::control::{EntryKind, Response};

use crate::changes::{Baseline, Entry};
use crate::connection::ControlConnection;
use crate::error::{Context, Result};

pub fn send_changes(baseline: &Baseline, connection: &mut ControlConnection) -> Result<()> {
    let mut last_sent = Vec::new();
    baseline
        .visit_changes(&mut |entry| {
            for parent in unsent_parents(entry.path, &last_sent) {
                send_header(connection, parent, EntryKind::Folder)?;
            }
            last_sent = [entry.path, b"/"].concat();
            send_entry(connection, entry)
        })
        .context("send the changes in the working folder")
}

/// The walk is depth first, so a parent has been sent only if it leads to the last entry sent.
fn unsent_parents<'a>(path: &'a [u8], last_sent: &[u8]) -> impl Iterator<Item = &'a [u8]> {
    (0..path.len())
        .filter(move |&end| path[end] == b'/' && !last_sent.starts_with(&path[..=end]))
        .map(|end| &path[..end])
}

fn send_header(connection: &mut ControlConnection, path: &[u8], kind: EntryKind) -> io::Result<()> {
    connection
        .send(&Response::Changed {
            path: path.to_vec().into(),
            kind,
        })
        .map_err(io::Error::other)
}

fn send_entry(connection: &mut ControlConnection, entry: &Entry) -> io::Result<()> {
    if entry.is_folder() {
        return send_header(connection, entry.path, EntryKind::Folder);
    }
    if entry.kind() != FileType::RegularFile {
        return send_header(connection, entry.path, EntryKind::Other);
    }
    let file = File::from(entry.open(OFlags::NONBLOCK)?);
    let size = entry.stat.st_size as u64;
    send_header(connection, entry.path, EntryKind::File { size })?;
    // Should the file shrink meanwhile, zeros make up the size that was announced.
    let mut content = file.chain(io::repeat(0));
    for offset in (0..size).step_by(MAX_CHUNK) {
        let mut chunk = vec![0; (size - offset).min(MAX_CHUNK as u64) as usize];
        content.read_exact(&mut chunk)?;
        connection
            .send(&Response::Data(chunk.into()))
            .map_err(io::Error::other)?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::unsent_parents;

    #[test]
    fn each_parent_is_sent_once() {
        let unsent = |last: &str| -> Vec<_> { unsent_parents(b"a/b/c", last.as_bytes()).collect() };
        assert_eq!(unsent(""), [&b"a"[..], b"a/b"]);
        assert_eq!(unsent("ab/"), [&b"a"[..], b"a/b"]);
        assert_eq!(unsent("a/a/z/"), [b"a/b"]);
        assert!(unsent("a/b/").is_empty());
    }
}
