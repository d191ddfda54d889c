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
use crate::samples::Guest;
use crate::spacelet;
use crate::staging::{drop_from_page_cache, temporary_folder};

pub(crate) struct Snapshots<'a> {
    bench: &'a Bench<'a>,
    template: OnceCell<Template>,
    probe_folder: OnceCell<TempDir>,
    firecracker_snapshots: RefCell<Vec<(Option<Language>, Arc<Snapshot>)>>,
}

impl<'a> Snapshots<'a> {
    pub(crate) fn new(bench: &'a Bench<'a>) -> Self {
        Self {
            bench,
            template: OnceCell::new(),
            probe_folder: OnceCell::new(),
            firecracker_snapshots: RefCell::default(),
        }
    }

    /// Spacelet first, then Firecracker if it was given.
    pub(crate) fn restoring(&self, job: Option<&'a Job>) -> Result<Vec<Contender<'a>>> {
        let mut contenders = vec![spacelet::restoring(self.template()?, job)];
        contenders.extend(self.firecracker_restoring(job)?);
        Ok(contenders)
    }

    pub(super) fn firecracker_restoring(
        &self,
        job: Option<&'a Job>,
    ) -> Result<Option<Contender<'a>>> {
        let taken = self.firecracker(job)?;
        Ok(taken.map(|(firecracker, snapshot)| firecracker.restoring(snapshot, job)))
    }

    pub(super) fn pooled(&self, job: &'a Job) -> Result<Vec<Contender<'a>>> {
        self.template()?;
        let template = self.bench.builder().pool(job.language, 1).open()?;
        let mut contenders = vec![spacelet::pooled(template, job)];
        contenders.extend(
            self.firecracker(Some(job))?
                .map(|(firecracker, snapshot)| firecracker.pooled(snapshot, job)),
        );
        Ok(contenders)
    }

    /// As [`restoring`](Self::restoring), with the files out of the page cache at each request.
    pub(super) fn evicted(&self, job: Option<&'a Job>) -> Result<Vec<Contender<'a>>> {
        let mut paths = Vec::new();
        if let Some(folder) = self.template()?.snapshot_folder() {
            let files = fs::read_dir(folder).during(format_args!("list {folder:?}"))?;
            paths.extend(files.flatten().map(|file| file.path()));
        }
        paths.extend(
            self.firecracker(job)?
                .iter()
                .flat_map(|(_, snapshot)| snapshot.paths()),
        );
        if job.is_some() {
            paths.push(self.bench.builder().files()?.root_disk);
        }
        let with_cold_cache = |contender: Contender<'a>| {
            let paths = paths.clone();
            contender.with_setup(move || drop_from_page_cache(&paths))
        };
        Ok(self
            .restoring(job)?
            .into_iter()
            .map(with_cold_cache)
            .collect())
    }

    pub(crate) fn template(&self) -> Result<Template> {
        if let Some(template) = self.template.get() {
            return Ok(template.clone());
        }
        self.bench.progress("preparing Spacelet's snapshot");
        let builder = self.bench.builder();
        let template = match self.bench.setup.guest {
            Guest::Linux => self.bench.open_template()?,
            Guest::Probe => {
                let folder = temporary_folder(&self.bench.scratch)?;
                builder.open_probe(self.probe_folder.get_or_init(|| folder).path())?
            }
        };
        Ok(self.template.get_or_init(|| template).clone())
    }

    fn firecracker(&self, job: Option<&Job>) -> Result<Option<(&'a Firecracker, Arc<Snapshot>)>> {
        let Some(firecracker) = &self.bench.firecracker else {
            return Ok(None);
        };
        let language = job.map(|job| job.language);
        let mut taken = self.firecracker_snapshots.borrow_mut();
        if let Some((_, snapshot)) = taken.iter().find(|(other, _)| *other == language) {
            return Ok(Some((firecracker, snapshot.clone())));
        }
        self.bench.progress("preparing Firecracker's snapshot");
        let snapshot = Arc::new(self.bench.retry(|| firecracker.snapshot(language))?);
        taken.push((language, snapshot.clone()));
        Ok(Some((firecracker, snapshot)))
    }
}
