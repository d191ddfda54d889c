//! `spacelet sandbox cp`. It chooses the destination as `cp -r` does.

mod bodies;
mod pack;
mod remote;
mod summary;
mod unpack;

use std::ffi::OsStr;
use std::fs::{self, Metadata};
use std::io::{self, BufWriter, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use clap::Args;
use hyper::Method;
use spacelet_server::confined::ConfinedPath;
use spacelet_server::report::EXIT_INTERNAL;
use tokio::task::spawn_blocking;

use self::bodies::{BodyReader, BodyWriter};
use self::pack::Packer;
use self::remote::{RemoteInfo, RemotePath};
use self::summary::Summary;
use self::unpack::Unpacker;
use super::client::Client;
use crate::failure::{Context, Failure, Result};

const CHUNK_BYTES: usize = 256 << 10;

#[derive(Args)]
#[command(
    after_help = "One of the two is ID:PATH, in a sandbox. Write DIR/. to copy only what a folder holds."
)]
pub struct Arguments {
    /// The account whose rights apply, and who owns the copies in a sandbox [default: user]
    #[arg(long, value_name = "NAME")]
    user: Option<String>,
    /// Also copy .git folders out, although they can name commands for git to run
    #[arg(long)]
    with_git: bool,
    /// A file or a folder
    source: PathBuf,
    /// Its new path, or a folder to put it in
    destination: PathBuf,
}

pub async fn copy(client: &Client, arguments: Arguments) -> Result<Summary> {
    let remote = |text: &Path| {
        split_remote(text).map(|(sandbox, path)| RemotePath {
            sandbox: sandbox.into(),
            path: path.into(),
            user: arguments.user.clone(),
        })
    };
    let summary = match (remote(&arguments.source), remote(&arguments.destination)) {
        (None, Some(destination)) => upload(client, arguments.source, destination).await?,
        (Some(source), None) => {
            download(client, source, arguments.destination, arguments.with_git).await?
        }
        _ => {
            return Err(Failure::usage(
                "exactly one of the two paths must be ID:PATH; start a local path with ./ if it has a colon",
            ));
        }
    };
    summary.report_skipped();
    Ok(summary)
}

/// Splits `ID:PATH`. A colon after a slash is part of a local path.
fn split_remote(text: &Path) -> Option<(&str, &Path)> {
    let bytes = text.as_os_str().as_bytes();
    let colon = bytes.iter().position(|&byte| byte == b':')?;
    let id = str::from_utf8(&bytes[..colon]).ok()?;
    let path = Path::new(OsStr::from_bytes(&bytes[colon + 1..]));
    (!id.is_empty() && !id.contains('/')).then_some((id, path))
}

/// The name that `source` keeps when it is put in a folder. `DIR/.` has none.
fn own_name(source: &Path) -> Option<&OsStr> {
    let is_contents = source.as_os_str().as_bytes().ends_with(b"/.");
    source.file_name().filter(|_| !is_contents)
}

fn ends_in_slash(path: &Path) -> bool {
    path.as_os_str().as_bytes().ends_with(b"/")
}

fn check_same_kind(is_folder: bool, existing_is_folder: Option<bool>, path: &Path) -> Result<()> {
    match (is_folder, existing_is_folder) {
        (true, Some(false)) => Err(Failure::usage(format!(
            "cannot copy a folder onto the file {path:?}"
        ))),
        (false, Some(true)) => Err(Failure::usage(format!(
            "cannot copy a file onto the folder {path:?}"
        ))),
        _ => Ok(()),
    }
}

async fn upload(client: &Client, source: PathBuf, destination: RemotePath) -> Result<Summary> {
    let metadata = fs::metadata(&source).map_err(|error| Failure::unreadable(&source, &error))?;
    if !metadata.is_file() && !metadata.is_dir() {
        return Err(Failure::usage(format!(
            "{source:?} is neither a plain file nor a folder"
        )));
    }
    let wants_folder = ends_in_slash(&destination.path);
    let (mut target, mut existing) = destination.resolve(client).await?;
    if wants_folder {
        check_same_kind(
            true,
            existing.as_ref().map(RemoteInfo::is_folder),
            &target.path,
        )?;
    }
    if let Some(name) = own_name(&source)
        && (wants_folder || existing.as_ref().is_some_and(RemoteInfo::is_folder))
    {
        let inside = target.with_path(target.path.join(name));
        (target, existing) = inside.resolve(client).await?;
    }
    let existing_is_folder = existing.as_ref().map(RemoteInfo::is_folder);
    check_same_kind(metadata.is_dir(), existing_is_folder, &target.path)?;

    // A folder that exists keeps its mode, so the archive holds only its contents.
    let name = target.path.file_name().map(PathBuf::from);
    let name = name.filter(|_| existing_is_folder != Some(true));
    let root = match name {
        Some(_) => target.parent(),
        None => target.clone(),
    };
    let url = root.url("folders/archive")?;
    let (writer, body) = BodyWriter::new();
    let packing = spawn_blocking(move || pack(writer, &source, name, &metadata));
    let sent = match client.send_stream(Method::PUT, &url, body).await {
        // The server's refusal must not wait for the rest of a large archive.
        Err(refusal) if refusal.status != EXIT_INTERNAL => return Err(refusal),
        sent => sent.map(drop),
    };
    let mut summary = packing.await.context("pack the files")??;
    sent?;
    summary.destination = target.path.to_string_lossy().into();
    Ok(summary)
}

/// Fails only if a file can't be read. If the request has ended, its own result says why.
fn pack(
    writer: BodyWriter,
    source: &Path,
    name: Option<PathBuf>,
    metadata: &Metadata,
) -> Result<Summary> {
    let mut packer = Packer::new(BufWriter::with_capacity(CHUNK_BYTES, writer));
    let packed = match name {
        Some(name) => packer.add(source, &name, metadata),
        None => packer.add_contents(source, Path::new("")),
    };
    match packed {
        Err(failure) if !packer.output().get_ref().is_closed() => {
            packer.output().get_ref().abort();
            return Err(failure);
        }
        _ => _ = packer.finish(),
    }
    Ok(packer.summary)
}

async fn download(
    client: &Client,
    source: RemotePath,
    mut target: PathBuf,
    keeps_git: bool,
) -> Result<Summary> {
    // Only a name that the user gave is used, and none that a link leads to.
    if let Some(name) = own_name(&source.path)
        && (ends_in_slash(&target) || target.is_dir())
    {
        target.push(name);
    }
    // An earlier copy or a mount may have put the link there, for this copy to follow.
    if target.is_symlink() {
        return Err(Failure::usage(format!(
            "{target:?} is a link; remove it, or name the place that it leads to"
        )));
    }
    let (source, info) = source.resolve(client).await?;
    let is_folder = info.as_ref().is_some_and(RemoteInfo::is_folder);
    let call = if is_folder {
        "folders/archive"
    } else {
        "files"
    };
    // If nothing is there, this says whether the file or the sandbox is missing.
    let body = BodyReader::new(client.send(Method::GET, &source.url(call)?, "").await?);
    let info = info.ok_or_else(|| Failure::usage(format!("{source} was not found")))?;
    let existing = fs::metadata(&target).ok();
    check_same_kind(is_folder, existing.as_ref().map(Metadata::is_dir), &target)?;
    if existing.is_some_and(|existing| !existing.is_file() && !existing.is_dir()) {
        return Err(Failure::usage(format!(
            "{target:?} is neither a plain file nor a folder; use `spacelet sandbox exec ID cat`"
        )));
    }

    let action = format!("copy {source} to {target:?}");
    let writing = spawn_blocking(move || write(body, &target, &info, keeps_git));
    writing.await.context(&action)?.context(&action)
}

fn write(
    body: BodyReader,
    target: &Path,
    info: &RemoteInfo,
    keeps_git: bool,
) -> io::Result<Summary> {
    let mut unpacker;
    if info.is_folder() {
        fs::create_dir_all(target)?;
        unpacker = Unpacker::new(target, keeps_git)?;
        unpacker.unpack(body)?;
    } else {
        // As with `cp`, a file that exists keeps its mode.
        let file = std::path::absolute(target)?;
        let (folder, name) = file
            .parent()
            .zip(file.file_name())
            .ok_or(ErrorKind::IsADirectory)?;
        fs::create_dir_all(folder)?;
        unpacker = Unpacker::new(folder, keeps_git)?;
        let modified = info.modified_at.try_into().ok();
        let mode = fs::metadata(&file).map_or(info.mode, |old| old.mode());
        unpacker.write_file(&ConfinedPath::new(name)?, body, mode, modified)?;
    }
    unpacker.summary.destination = target.to_string_lossy().into();
    Ok(unpacker.summary)
}
