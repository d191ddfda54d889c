//! The QEMU process: its command line, its lifetime, and why it stopped.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, BufRead, BufReader, PipeReader, Read};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use crate::agent::AGENT_COMMAND;
use crate::error::{Context, Error};
use crate::frame::{read_frame, write_frame};
use crate::initramfs::Initramfs;
use crate::jail::{Confinement, JAIL_COMMAND, JailPlan, JailReport};
use crate::protocol::{Layout, Share, share_tag};
use crate::sys::{self, inherited_path};

const KERNEL_OPTIONS: &[&str] = &[
    "console=ttyS0 loglevel=1 panic=-1 oops=panic reboot=t",
    // A software CPU stalls whenever the real one is busy, and the kernel must not blame its timers.
    "tsc=reliable no_timer_check nowatchdog",
    // The rest only saves time.
    "mitigations=off init_on_alloc=0 cryptomgr.notests audit=0 lsm=landlock,yama",
    "noreplace-smp rodata=off swiotlb=noforce",
];
/// These too only take time.
const SKIPPED_INITCALLS: &str = "jent_mod_init,crypto_kdf108_init,blake2s_mod_init,init_encrypted,\
     load_system_certificate_list,init_ima,init_evm,trace_eval_init,init_kprobe_trace,\
     ftrace_check_for_weak_functions,bpf_tcp_ca_kfunc_init,bpf_dummy_struct_ops_init";
/// How many shares get MSI-X vectors. The rest use one interrupt line, since a CPU has few vectors.
const MAX_SHARES_WITH_VECTORS: usize = 32;
const FIRST_SHARE_SLOT: usize = 4;
const MAX_LINE_BYTES: u64 = 400;
const SECCOMP_OPTIONS: &str =
    "on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny";
const START_QEMU: &str = "start QEMU";

pub struct MachineConfig<'a> {
    pub kernel: File,
    pub initramfs: Initramfs,
    pub scratch_disk: File,
    pub layout: &'a Layout,
    pub memory_mib: u64,
    pub counted: bool,
    pub tsc_khz: u64,
}

/// Killed when dropped, and when the thread that started it ends.
pub struct Qemu {
    child: Child,
    /// The thread that reads the console.
    error_line: Option<JoinHandle<Option<String>>>,
}

impl Qemu {
    /// Starts QEMU in as much of its jail as this host allows. Also returns the outer end of the agent's port.
    pub fn start(
        program: &Path,
        config: MachineConfig,
    ) -> Result<(Self, UnixStream, Confinement), Error> {
        let program = program.canonicalize().context("find QEMU")?;
        let (port, child_port) = UnixStream::pair().context(START_QEMU)?;
        let mut gaps = Vec::new();
        loop {
            let plan = config.jail_plan(&program, &child_port, gaps.is_empty());
            let (qemu, mut socket) = Self::spawn(&config, &child_port).context(START_QEMU)?;
            match write_frame(&mut socket, &plan).and_then(|()| read_frame(&mut socket)) {
                Ok(JailReport::Entered(mut confinement)) => {
                    confinement.gaps.splice(..0, gaps);
                    return Ok((qemu, port, confinement));
                }
                Ok(JailReport::NamespacesRefused(cause)) => {
                    gaps.push(format!("namespaces ({cause})"))
                }
                Err(_) => return Err(Error::Died(qemu.cause_of_death())),
            }
        }
    }

    /// The process waits for its [`JailPlan`] on the socket.
    fn spawn(config: &MachineConfig, port: &UnixStream) -> io::Result<(Self, UnixStream)> {
        let (socket, child_socket) = UnixStream::pair()?;
        let (console, child_console) = io::pipe()?;
        let mut command = Command::new("/proc/self/exe");
        command
            .arg(JAIL_COMMAND)
            .stdin(OwnedFd::from(child_socket))
            .stdout(child_console.try_clone()?)
            .stderr(child_console);
        let files = [
            port.as_fd(),
            config.kernel.as_fd(),
            config.initramfs.file.as_fd(),
            config.scratch_disk.as_fd(),
        ];
        sys::tie_to_parent(&mut command, &files);
        let qemu = Self {
            child: command.spawn()?,
            error_line: Some(thread::spawn(|| first_error_line(console))),
        };
        Ok((qemu, socket))
    }

    /// Why the machine stopped, once its port has closed.
    pub fn cause_of_death(mut self) -> String {
        // The port closes just before the process ends, and a kill would hide its status.
        let deadline = Instant::now() + Duration::from_secs(2);
        while matches!(self.child.try_wait(), Ok(None)) && Instant::now() < deadline {
            thread::sleep(Duration::from_millis(5));
        }
        _ = self.child.kill();
        let status = self.child.wait();
        let error_line = self
            .error_line
            .take()
            .and_then(|reader| reader.join().ok()?);
        match (error_line, status) {
            (Some(error_line), _) => error_line,
            (None, Ok(status)) if status.success() => "it was reset or switched off".into(),
            (None, Ok(status)) => format!("QEMU ended with {status}"),
            (None, Err(error)) => error.to_string(),
        }
    }
}

impl Drop for Qemu {
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
    }
}

impl MachineConfig<'_> {
    fn jail_plan(&self, program: &Path, port: &UnixStream, has_namespaces: bool) -> JailPlan {
        let inherited = |file, writable| Share {
            path: inherited_path(file).into(),
            writable,
        };
        let mut plan = JailPlan {
            program: program.into(),
            arguments: Vec::new(),
            inherited: vec![
                inherited(&self.kernel, false),
                inherited(&self.scratch_disk, true),
            ],
            shares: self.layout.shares.clone(),
            hidden: self.layout.hidden.clone(),
            has_namespaces,
        };
        let mut command = Command::new(program);
        self.add_board(&mut command);
        self.add_devices(&mut command, port, &plan.share_paths());
        plan.arguments = command.get_args().map(OsString::from).collect();
        plan
    }

    fn add_board(&self, command: &mut Command) {
        command
            .args([
                "-nodefaults",
                "-no-user-config",
                "-no-reboot",
                "-display",
                "none",
            ])
            .args([
                "-machine",
                "q35,sata=off,smbus=off,usb=off,vmport=off,smm=off,i8042=off",
            ])
            // With more than one CPU, nested guests crash the machine.
            .args(["-accel", "tcg,thread=single", "-smp", "1"])
            // Without ERMS and FSRM the kernel copies by the word, not by the byte.
            .args(["-cpu", "max,-erms,-fsrm"])
            .args(["-m", &self.memory_mib.to_string()])
            .args(["-sandbox", SECCOMP_OPTIONS])
            .args(["-serial", "file:/proc/self/fd/1"])
            .args(["-initrd", &inherited_path(&self.initramfs.file)])
            .args(["-kernel", &inherited_path(&self.kernel)])
            .arg("-append")
            .arg(self.kernel_command_line());
        if self.counted {
            command.args(["-icount", "shift=0,sleep=off"]);
        }
    }

    fn kernel_command_line(&self) -> OsString {
        let khz = if self.counted {
            1_000_000
        } else {
            self.tsc_khz
        };
        let mut line = OsString::from(KERNEL_OPTIONS.join(" "));
        line.push(format!(" initcall_blacklist={SKIPPED_INITCALLS}"));
        // Benchmarks in counted time trace KVM's exits.
        if !self.counted {
            line.push(",tracer_init_tracefs");
        }
        line.push(format!(" tsc_early_khz={khz} LD_LIBRARY_PATH=\""));
        line.push(&self.initramfs.library_path);
        line.push(format!("\" -- {AGENT_COMMAND}"));
        line
    }

    fn add_devices(&self, command: &mut Command, port: &UnixStream, share_paths: &[PathBuf]) {
        let disk = inherited_path(&self.scratch_disk);
        command
            .args(["-global", "virtio-pci.disable-legacy=on"])
            .args([
                "-chardev",
                &format!("socket,id=port,fd={}", port.as_raw_fd()),
            ])
            .args(["-device", "virtio-serial-pci,max_ports=2,addr=2"])
            .args(["-device", "virtserialport,chardev=port,nr=1"])
            // To lock the disk, QEMU would open `/dev/null`, which its jail lacks. The error line
            // from that would later pass for the cause of the machine's death.
            .arg("-drive")
            .arg(format!(
                "if=none,id=scratch,format=raw,cache=unsafe,discard=unmap,file={disk},\
                 file.locking=off"
            ))
            .args(["-device", "virtio-blk-pci,drive=scratch,addr=3"]);
        for (index, share) in self.layout.shares.iter().enumerate() {
            let tag = share_tag(index);
            let read_only = if share.writable { "off" } else { "on" };
            let mut folder = OsString::from(format!(
                "local,id={tag},security_model=none,multidevs=remap,readonly={read_only},path="
            ));
            folder.push(escape_commas(share_paths[index].as_os_str()));
            let slot = FIRST_SHARE_SLOT + index / 8;
            let function = index % 8;
            let vectors = if index < MAX_SHARES_WITH_VECTORS {
                2
            } else {
                0
            };
            command
                .arg("-fsdev")
                .arg(folder)
                .arg("-device")
                .arg(format!(
                    "virtio-9p-pci,fsdev={tag},mount_tag={tag},vectors={vectors},\
                 multifunction=on,addr={slot:x}.{function}"
                ));
        }
    }
}

fn escape_commas(value: &OsStr) -> OsString {
    let parts: Vec<_> = value
        .as_encoded_bytes()
        .split(|&byte| byte == b',')
        .collect();
    OsString::from_vec(parts.join(&b",,"[..]))
}

/// The first line that QEMU, the agent or a dying kernel wrote. A healthy machine is silent.
fn first_error_line(console: PipeReader) -> Option<String> {
    let mut console = BufReader::new(console);
    let mut line = Vec::new();
    let mut error_line = None;
    while let Ok(1..) = console
        .by_ref()
        .take(MAX_LINE_BYTES)
        .read_until(b'\n', &mut line)
    {
        let text = String::from_utf8_lossy(&line).replace(char::is_control, "");
        if error_line.is_none() && !text.trim().is_empty() && !text.contains("warning:") {
            error_line = Some(without_timestamp(&text).trim().to_owned());
        }
        line.clear();
    }
    error_line
}

fn without_timestamp(line: &str) -> &str {
    match line
        .strip_prefix('[')
        .and_then(|rest| rest.split_once("] "))
    {
        Some((_timestamp, text)) => text,
        None => line,
    }
}
