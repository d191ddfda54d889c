//! Packing a tree into a squashfs, and reading one back.

use std::fs::{self, File};
use std::io::{self, BufWriter, ErrorKind, Read};
use std::path::{self, Path};
use std::process::{Child, Command, Stdio};
use std::thread;

use tracing::debug;

use super::Tree;
use super::layer::Whiteouts;
use super::writer::{self, Part};
use crate::error::{Context, Error};
use crate::problem::Problem;
use crate::progress::Progress;
use crate::tool::{describe_failure, require_program};

/// The same as for the template `base`. Files are not compressed: a guest would spend longer
/// unpacking than reading them. With the export table, overlayfs keeps a file's inode number when
/// the file is first changed.
const SQFSTAR_OPTIONS: &str = "-quiet -no-progress -exit-on-error -comp lz4 -noD -noF -b 64K -mem 256M \
    -exports -root-mode 755 -root-uid 0 -root-gid 0";
const REPORT_EVERY_BYTES: u64 = 4 << 20;
const TITLE: &str = "a template's disk";

impl Tree {
    /// Adds one of Spacelet's own disks over what is there, as overlayfs would.
    ///
    /// Until the tree is dropped, an unnamed copy takes space in the folder `scratch`.
    pub fn apply_disk(&mut self, squashfs: &Path, scratch: &Path) -> Result<(), Error> {
        let sqfs2tar = require_program("sqfs2tar", "squashfs-tools-ng", TITLE)?;
        File::open(squashfs).context("open", squashfs)?;
        let tar = tempfile::tempfile_in(scratch).context("create a file in", scratch)?;
        let child = Command::new(&sqfs2tar)
            .arg(path::absolute(squashfs).context("locate", squashfs)?)
            .stdin(Stdio::null())
            .stdout(tar.try_clone().context("create a file in", scratch)?)
            .stderr(Stdio::piped())
            .spawn()
            .context("run", &sqfs2tar)?;
        wait_for_success(child, "sqfs2tar")
            .map_err(io::Error::other)
            .context("read", squashfs)?;
        self.apply_with(tar, Whiteouts::Overlay, "a template's disk")
    }

    /// Creates or replaces the root disk `squashfs`. If that fails, no file is left.
    pub fn pack(&self, squashfs: &Path, progress: &dyn Fn(Progress)) -> Result<(), Error> {
        pack(&[self.root_part(None)], squashfs, progress)
    }

    /// As [`pack`](Self::pack), with only what has changed since the [base](Self::end_base), for
    /// overlayfs to lay over the base's disk. `extra` adds one folder of another tree.
    pub fn pack_changes(
        &self,
        extra: Option<(&Self, &Path)>,
        squashfs: &Path,
        progress: &dyn Fn(Progress),
    ) -> Result<(), Error> {
        let mut parts = vec![self.root_part(Some(self.last_base_layer))];
        parts.extend(extra.and_then(|(tree, path)| tree.part(path)));
        pack(&parts, squashfs, progress)
    }

    fn root_part(&self, since: Option<u32>) -> Part<'_> {
        Part {
            folder: &self.root,
            path: Vec::new(),
            since,
        }
    }
}

fn pack(parts: &[Part], squashfs: &Path, progress: &dyn Fn(Progress)) -> Result<(), Error> {
    let sqfstar = require_program("sqfstar", "squashfs-tools", TITLE)?;
    File::create(squashfs).context("create", squashfs)?;
    run_sqfstar(parts, &sqfstar, squashfs, progress)
        .inspect_err(|_| drop(fs::remove_file(squashfs)))
}

fn run_sqfstar(
    parts: &[Part],
    sqfstar: &Path,
    squashfs: &Path,
    progress: &dyn Fn(Progress),
) -> Result<(), Error> {
    let total = parts.iter().map(Part::total_size).sum();
    let report = |done| {
        progress(Progress::Step {
            name: "packing the disk".into(),
            count: Some((done, total)),
        });
    };
    debug!(?squashfs, bytes = total, "packing a disk");
    let mut done = 0;
    let mut reported = 0;
    let mut on_file = |size| {
        done += size;
        if done - reported >= REPORT_EVERY_BYTES {
            reported = done;
            report(done);
        }
    };
    report(0);

    let (tar, input) = io::pipe().context("run", sqfstar)?;
    let child = Command::new(sqfstar)
        // SOURCE_DATE_EPOCH would change the files' times.
        .env_clear()
        .args(SQFSTAR_OPTIONS.split(' '))
        // Version 4.5 can give a file the wrong bytes when it looks for duplicates.
        .args(["-no-duplicates", "-force"])
        .arg(path::absolute(squashfs).context("locate", squashfs)?)
        .stdin(tar)
        .stdout(Stdio::null())
        .stderr(Stdio::piped())
        .spawn()
        .context("run", sqfstar)?;
    let (written, packed) = thread::scope(|scope| {
        let packing = scope.spawn(|| wait_for_success(child, "sqfstar"));
        let input = BufWriter::with_capacity(256 << 10, input);
        (writer::write(parts, input, &mut on_file), packing.join())
    });
    match (
        written,
        packed.unwrap_or_else(|panic| std::panic::resume_unwind(panic)),
    ) {
        (Err(error), _) if error.kind() != ErrorKind::BrokenPipe => {
            Err(error).context("read a layer for", squashfs)
        }
        (_, Err(problem)) => Err(io::Error::other(problem)).context("write", squashfs),
        (written, Ok(())) => written.context("write", squashfs).map(|()| report(total)),
    }
}

/// Waits for a program, and returns the start of its standard error if it fails.
fn wait_for_success(mut child: Child, name: &str) -> Result<(), Problem> {
    let mut message = Vec::new();
    if let Some(mut stderr) = child.stderr.take() {
        let _ = stderr.by_ref().take(400).read_to_end(&mut message);
        let _ = io::copy(&mut stderr, &mut io::sink());
    }
    let status = child.wait().map_err(|error| error.to_string())?;
    if status.success() {
        return Ok(());
    }
    Err(describe_failure(name, status, &message))
}
