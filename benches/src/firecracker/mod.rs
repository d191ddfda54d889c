//! Runs a Firecracker binary that the user supplies, on our kernel and root disk.
//!
//! Where there is a choice, it is made in Firecracker's favour. `docs/benchmarks.md` lists each.

mod process;
mod warm_up;

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use spacelet_machine::arch::probe;
use spacelet_store::sparse;
use spacelet_vmm::{Language, TemplateFiles};

use self::process::{PreparedProcess, Process};
use self::warm_up::warm_up;
use crate::contender::{Contender, Machine, RunningGuest, Started, TIME_IN_POOL, Times};
use crate::error::{During, Result, check};
use crate::jobs::{Job, PYTHON};
use crate::samples::{COLD_BOOT, FIRST_REPLY, FIRST_RESULT, RESTORE, System};
use crate::staging::Executable;

const PYTHON_LISTENER: &str = include_str!("../../guest/listener.py");
/// Firecracker's defaults, which leave the serial port out, but a panic ends the guest at once.
/// The second disk is the listener's source.
const BOOT_ARGS: &str = "reboot=k panic=-1 nomodule 8250.nr_uarts=0 i8042.noaux i8042.nomux \
     i8042.dumbkbd swiotlb=noforce tsc=nowatchdog rodata=off rcupdate.rcu_expedited=1 quiet \
     rootfstype=squashfs \
     init=/usr/bin/python3 -- /dev/vdb";
/// `again: hlt; jmp again`. A probe that sleeps doesn't compete with the API's answer for a CPU.
const PROBE: &[u8] = &[0xf4, 0xeb, 0xfd];
const SECTOR: usize = 512;
/// Long enough for a guest to fall idle.
const SETTLE_TIME: Duration = Duration::from_millis(200);

pub(crate) struct Firecracker {
    binary: Executable,
    files: TemplateFiles,
    listener: TempFile,
    cpus: u8,
    memory: u64,
    /// The folder for snapshots, on the file system that holds our own snapshots.
    folder: PathBuf,
}

pub(crate) struct Snapshot {
    state: TempFile,
    memory: TempFile,
}

/// An unnamed file, which a child opens through `/proc`. No interruption leaves it behind.
struct TempFile(File);

impl TempFile {
    fn new(folder: &Path, mut contents: impl io::Read) -> Result<Self> {
        tempfile::tempfile_in(folder)
            .and_then(|mut file| io::copy(&mut contents, &mut file).map(|_| Self(file)))
            .during(format_args!("make a file in {folder:?}"))
    }

    fn path(&self) -> PathBuf {
        format!("/proc/{}/fd/{}", std::process::id(), self.0.as_raw_fd()).into()
    }
}

impl Snapshot {
    pub(crate) fn paths(&self) -> [PathBuf; 2] {
        [self.state.path(), self.memory.path()]
    }
}

impl Firecracker {
    pub(crate) fn new(
        binary: Executable,
        files: TemplateFiles,
        cpus: u8,
        memory: u64,
        folder: &Path,
    ) -> Result<Self> {
        let mut source = PYTHON_LISTENER.as_bytes().to_vec();
        source.resize(source.len().next_multiple_of(SECTOR), b'\n');
        Ok(Self {
            binary,
            files,
            listener: TempFile::new(folder, source.as_slice())?,
            cpus,
            memory,
            folder: folder.into(),
        })
    }

    /// A snapshot with a warm listener for `language`. With no language, a snapshot of the probe
    /// guest.
    pub(crate) fn snapshot(&self, language: Option<Language>) -> Result<Snapshot> {
        let probe = TempFile::new(&self.folder, probe::elf(PROBE).as_slice())?;
        let kernel = if language.is_some() {
            self.files.kernel.clone()
        } else {
            probe.path()
        };
        let config = self.config(&kernel, None);
        let mut process = PreparedProcess::new(&self.binary, Some(&config), true)?.spawn()?;
        let api = process.await_api()?;
        if let Some(language) = language {
            process.await_boot()?;
            warm_up(&process, language)?;
        }
        thread::sleep(SETTLE_TIME);
        let snapshot = Snapshot {
            state: TempFile::new(&self.folder, io::empty())?,
            memory: TempFile::new(&self.folder, io::empty())?,
        };
        let [state, memory] = snapshot.paths();
        process.request(&api, "PATCH /vm", &json!({"state": "Paused"}))?;
        process.request(
            &api,
            "PUT /snapshot/create",
            &json!({"snapshot_path": state, "mem_file_path": memory}),
        )?;
        Ok(snapshot)
    }

    /// Starts a process, restores `snapshot` and runs `job`. The probe guest takes none.
    pub(crate) fn restoring<'a>(
        &'a self,
        snapshot: Arc<Snapshot>,
        job: Option<&'a Job>,
    ) -> Contender<'a> {
        Contender::new(System::Firecracker, move || {
            let (process, mut times) = self.restore(&snapshot)?;
            if let Some(job) = job {
                let [reply, result] = process.run(job)?.map(|at| at - times.requested);
                let restore = times.clocks[0].1;
                times
                    .clocks
                    .extend([(FIRST_REPLY, reply), (FIRST_RESULT, result)]);
                times.phases.extend([
                    ("to the first reply", reply - restore),
                    ("to the result", result - reply),
                ]);
            }
            Ok(Started {
                times,
                machine: Machine::Other(Box::new(process)),
            })
        })
    }

    /// Runs `job` in a machine that was restored ahead of the request.
    pub(crate) fn pooled<'a>(&'a self, snapshot: Arc<Snapshot>, job: &'a Job) -> Contender<'a> {
        Contender::new(System::Firecracker, move || {
            let (process, _) = self.restore(&snapshot)?;
            thread::sleep(TIME_IN_POOL);
            run_job(process, job, Instant::now(), FIRST_RESULT)
        })
        .with_pool(true)
    }

    pub(crate) fn booting<'a>(&'a self, job: &'a Job) -> Contender<'a> {
        Contender::new(System::Firecracker, move || {
            let config = self.config(&self.files.kernel, None);
            let prepared = PreparedProcess::new(&self.binary, Some(&config), false)?;
            let requested = Instant::now();
            let mut process = prepared.spawn()?;
            process.await_boot()?;
            run_job(process, job, requested, COLD_BOOT)
        })
    }

    /// Boots a machine that has a copy of our empty writable disk at `/mnt`.
    pub(crate) fn boot_with_disk(&self) -> Result<Process> {
        let disk = TempFile::new(&self.folder, io::empty())?;
        copy_sparse(&self.files.blank_disk, &disk.0).during("copy the writable disk")?;
        let config = self.config(&self.files.kernel, Some(&disk.path()));
        let mut process = PreparedProcess::new(&self.binary, Some(&config), false)?.spawn()?;
        process.await_boot()?;
        let mount = "mount -t ext4 -o noatime,nobarrier,noinit_itable /dev/vdc /mnt";
        let (_, status) = process.call(&format!("import os; print(os.system('{mount}'))"))?;
        check("mounting Firecracker's disk", &status, "0\n").map(|()| process)
    }

    fn restore(&self, snapshot: &Snapshot) -> Result<(Process, Times)> {
        let [state, memory] = snapshot.paths();
        let body = json!({
            "snapshot_path": state,
            "mem_backend": {"backend_type": "File", "backend_path": memory},
            "resume_vm": true,
        });
        let prepared = PreparedProcess::new(&self.binary, None, true)?;
        let requested = Instant::now();
        let mut process = prepared.spawn()?;
        let api = process.await_api()?;
        let listening = requested.elapsed();
        process.request(&api, "PUT /snapshot/load", &body)?;
        let restore = requested.elapsed();
        let times = Times {
            requested,
            clocks: vec![(RESTORE, restore)],
            phases: vec![
                ("start the process", listening),
                ("load and resume", restore - listening),
            ],
        };
        Ok((process, times))
    }

    fn config(&self, kernel: &Path, writable_disk: Option<&Path>) -> Value {
        let drive = |id: &str, path: &Path| {
            json!({
                "drive_id": id,
                "path_on_host": path.to_string_lossy(),
                "is_root_device": id == "root",
                "is_read_only": id != "writable",
            })
        };
        let mut drives = vec![
            drive("root", &self.files.root_disk),
            drive("listener", &self.listener.path()),
        ];
        drives.extend(writable_disk.map(|path| drive("writable", path)));
        json!({
            "boot-source": {"kernel_image_path": kernel.to_string_lossy(), "boot_args": BOOT_ARGS},
            "drives": drives,
            "machine-config": {"vcpu_count": self.cpus, "mem_size_mib": self.memory >> 20},
            "vsock": {"guest_cid": 3, "uds_path": process::VSOCK},
        })
    }
}

fn run_job(
    process: Process,
    job: &Job,
    requested: Instant,
    clock: &'static str,
) -> Result<Started<'static>> {
    let [_, result] = process.run(job)?;
    Ok(Started {
        times: Times {
            requested,
            clocks: vec![(clock, result - requested)],
            phases: Vec::new(),
        },
        machine: Machine::Other(Box::new(process)),
    })
}

fn copy_sparse(from: &Path, to: &File) -> io::Result<()> {
    let from = File::open(from)?;
    to.set_len(from.metadata()?.len())?;
    sparse::copy(&from, sparse::ranges_with_data(&from)?, to)
}

impl RunningGuest for Process {
    fn check_alive(&self) -> Result<()> {
        self.run(&PYTHON).map(drop)
    }
}
