//! Both systems' snapshots, each taken when it is first needed.

use std::cell::{OnceCell, RefCell};
use std::fs;
use std::sync::Arc;

use spacelet_vmm::{Language, Template};
use tempfile::TempDir;

use crate::bench::Bench;
use crate::contender::Contender;
use crate::error::{During, Result};
use crate::firecracker::{Firecracker, Snapshot};
use crate::jobs::Job;
use crate::ours;
use crate::samples::Guest;
use crate::stage::evict;

pub(crate) struct Sources<'a> {
    bench: &'a Bench<'a>,
    template: OnceCell<Template>,
    probe_folder: OnceCell<TempDir>,
    peer_snapshots: RefCell<Vec<(Option<Language>, Arc<Snapshot>)>>,
}

impl<'a> Sources<'a> {
    pub(crate) fn new(bench: &'a Bench<'a>) -> Self {
        Self {
            bench,
            template: OnceCell::new(),
            probe_folder: OnceCell::new(),
            peer_snapshots: RefCell::default(),
        }
    }

    /// Spacelet first, then the peer if there is one.
    pub(crate) fn restoring(&self, job: Option<&'a Job>) -> Result<Vec<Contender<'a>>> {
        let mut all = vec![ours::restoring(self.template()?, job)];
        all.extend((self.peer(job)?).map(|(peer, snapshot)| peer.restoring(snapshot, job)));
        Ok(all)
    }

    pub(super) fn pooled(&self, job: &'a Job) -> Result<Vec<Contender<'a>>> {
        self.template()?;
        let template = self.bench.builder().pool(job.language, 1).open()?;
        let mut all = vec![ours::pooled(template, job)];
        all.extend((self.peer(Some(job))?).map(|(peer, snapshot)| peer.pooled(snapshot, job)));
        Ok(all)
    }

    /// As [`restoring`](Self::restoring), with the files out of the page cache at each request.
    pub(super) fn evicted(&self, job: Option<&'a Job>) -> Result<Vec<Contender<'a>>> {
        let mut paths = Vec::new();
        if let Some(folder) = self.template()?.snapshot_folder() {
            let files = fs::read_dir(folder).during(format_args!("list {folder:?}"))?;
            paths.extend(files.flatten().map(|file| file.path()));
        }
        paths.extend(self.peer(job)?.iter().flat_map(|(_, it)| it.paths()));
        if job.is_some() {
            paths.push(self.bench.builder().files()?.root_disk);
        }
        let chill = |contender: Contender<'a>| {
            let paths = paths.clone();
            contender.after(move || evict(&paths))
        };
        Ok(self.restoring(job)?.into_iter().map(chill).collect())
    }

    pub(super) fn template(&self) -> Result<Template> {
        if let Some(template) = self.template.get() {
            return Ok(template.clone());
        }
        (self.bench.setup.progress)("preparing Spacelet's snapshot");
        let builder = self.bench.builder();
        let template = match self.bench.setup.guest {
            Guest::Linux => builder.open()?,
            Guest::Probe => {
                let folder = folder(self.bench)?;
                builder.open_probe(self.probe_folder.get_or_init(|| folder).path())?
            }
        };
        Ok(self.template.get_or_init(|| template).clone())
    }

    fn peer(&self, job: Option<&Job>) -> Result<Option<(&'a Firecracker, Arc<Snapshot>)>> {
        let Some(peer) = &self.bench.peer else {
            return Ok(None);
        };
        let language = job.map(|job| job.language);
        let mut taken = self.peer_snapshots.borrow_mut();
        if let Some((_, snapshot)) = taken.iter().find(|(other, _)| *other == language) {
            return Ok(Some((peer, snapshot.clone())));
        }
        (self.bench.setup.progress)("preparing Firecracker's snapshot");
        let snapshot = Arc::new(peer.snapshot(language)?);
        taken.push((language, snapshot.clone()));
        Ok(Some((peer, snapshot)))
    }
}

/// For a snapshot of the probe guest.
pub(super) fn folder(bench: &Bench) -> Result<TempDir> {
    TempDir::with_prefix_in("spacelet-bench-", &bench.scratch)
        .during(format_args!("make a folder in {:?}", bench.scratch))
}
