//! The older calls that take [`LayerFiles`] as a flat list, for callers that have not moved. Each
//! has to read the index to tell the files apart.

use std::io;
use std::os::fd::BorrowedFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use spacelet_error::{During, Result};

use super::worker::Worker;
use super::zygote::Zygote;
use crate::ipc::{MessageSocket, read_value};
use crate::messages::{LayerFiles, LayerIndex, Preparation};

impl Zygote {
    /// As [`spawn_from_layers`](Self::spawn_from_layers).
    pub fn spawn_with(
        self: &Arc<Self>,
        first_bytes: &[u8],
        preparation: Preparation,
        files: &[BorrowedFd<'_>],
    ) -> Result<(Worker, UnixStream, MessageSocket)> {
        let layers = name_files(files).during("list a sandbox's layers")?;
        self.spawn_from_layers(first_bytes, preparation, Some(layers))
    }
}

impl Worker {
    /// As [`replace_disk_layers`](Self::replace_disk_layers).
    pub fn restack(&self, files: &[BorrowedFd<'_>]) -> Result<()> {
        self.replace_disk_layers(name_files(files).during("list a sandbox's layers")?)
    }
}

fn name_files<'a>(files: &[BorrowedFd<'a>]) -> io::Result<LayerFiles<BorrowedFd<'a>>> {
    let mut files = files.iter().copied();
    let index_file = files.next().ok_or(io::ErrorKind::InvalidInput)?;
    let index: LayerIndex = read_value(&index_file.try_clone_to_owned()?.into())?;
    Ok(LayerFiles {
        index: index_file,
        state: index.shape.and_then(|_| files.next()),
        base_memory: index
            .shape
            .filter(|_| index.has_base_memory)
            .and_then(|_| files.next()),
        memory: files.by_ref().take(index.memory.len()).collect(),
        disk: files.collect(),
    })
}
