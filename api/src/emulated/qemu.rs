//! The QEMU process: its command line, its lifetime, and why it stopped.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, BufRead, BufReader, PipeReader, Read, Write};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use super::error::{Context, Error};
use super::initramfs::Initramfs;
use super::jail::{Confinement, Plan, Report};
use super::wire::{Layout, Share, encode_frame, read_frame, share_tag};
use super::{AGENT_COMMAND, JAIL_COMMAND, sys};

const KERNEL_OPTIONS: &[&str] = &[
    "console=ttyS0 loglevel=1 panic=-1 oops=panic reboot=t",
    // A software CPU stalls whenever the real one is busy, which is no fault of the timers.
    "tsc=reliable no_timer_check nowatchdog",
    // The rest only saves time.
    "mitigations=off init_on_alloc=0 cryptomgr.notests audit=0 lsm=landlock,yama",
    "noreplace-smp rodata=off swiotlb=noforce",
    "initcall_blacklist=jent_mod_init,crypto_kdf108_init,blake2s_mod_init,init_encrypted,\
     load_system_certificate_list,init_ima,init_evm,trace_eval_init,tracer_init_tracefs,\
     init_kprobe_trace,ftrace_check_for_weak_functions,bpf_tcp_ca_kfunc_init,\
     bpf_dummy_struct_ops_init",
];
/// Further shares use one interrupt line, since a CPU has only so many vectors.
const SHARES_WITH_VECTORS: usize = 32;
const FIRST_SHARE_SLOT: usize = 4;
const LONGEST_LINE: u64 = 400;
const SANDBOX: &str = "on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny";
const START: &str = "start QEMU";

pub struct Machine<'a> {
    pub kernel: File,
    pub initramfs: Initramfs,
    pub scratch: File,
    pub layout: &'a Layout,
    pub memory_mib: u64,
    pub counted: bool,
    pub tsc_khz: u64,
}

/// Killed when dropped, and when the thread that started it ends.
pub struct Qemu {
    child: Child,
    complaint: Option<JoinHandle<Option<String>>>,
}

impl Qemu {
    /// Starts it in as much of its jail as this host allows. Also returns our end of the agent's port.
    pub fn start(program: &Path, machine: Machine) -> Result<(Self, File, Confinement), Error> {
        let program = program.canonicalize().context("find QEMU")?;
        let (port, far_port) = UnixStream::pair().context(START)?;
        let mut gaps = Vec::new();
        loop {
            let plan = machine.plan(&program, &far_port, gaps.is_empty());
            let (qemu, mut socket) = Self::spawn(&machine, &far_port).context(START)?;
            let sent = encode_frame(&plan).and_then(|frame| socket.write_all(&frame));
            match sent.and_then(|()| read_frame(&mut socket)) {
                Ok(Report::Entered(mut confinement)) => {
                    confinement.gaps.splice(..0, gaps);
                    return Ok((qemu, OwnedFd::from(port).into(), confinement));
                }
                Ok(Report::NamespacesRefused(cause)) => gaps.push(format!("namespaces ({cause})")),
                Err(_) => return Err(Error::Died(qemu.cause_of_death())),
            }
        }
    }

    /// The process waits for its [`Plan`] on the socket.
    fn spawn(machine: &Machine, port: &UnixStream) -> io::Result<(Self, UnixStream)> {
        let (socket, far_socket) = UnixStream::pair()?;
        let (console, far_console) = io::pipe()?;
        let mut command = Command::new("/proc/self/exe");
        command
            .arg(JAIL_COMMAND)
            .stdin(OwnedFd::from(far_socket))
            .stdout(far_console.try_clone()?)
            .stderr(far_console);
        let files = [
            port.as_fd(),
            machine.kernel.as_fd(),
            machine.initramfs.file.as_fd(),
            machine.scratch.as_fd(),
        ];
        sys::tie_to_us(&mut command, &files);
        let qemu = Self {
            child: command.spawn()?,
            complaint: Some(thread::spawn(|| find_complaint(console))),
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
        let complaint = self.complaint.take().and_then(|reader| reader.join().ok()?);
        match (complaint, status) {
            (Some(complaint), _) => complaint,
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

impl Machine<'_> {
    fn plan(&self, program: &Path, port: &UnixStream, has_namespaces: bool) -> Plan {
        let inherited = |file, writable| Share {
            path: inherited_path(file).into(),
            writable,
        };
        let mut plan = Plan {
            program: program.into(),
            arguments: Vec::new(),
            inherited: vec![
                inherited(&self.kernel, false),
                inherited(&self.scratch, true),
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
            .args(["-sandbox", SANDBOX])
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
        line.push(format!(" tsc_early_khz={khz} LD_LIBRARY_PATH=\""));
        line.push(&self.initramfs.library_path);
        line.push(format!("\" -- {AGENT_COMMAND}"));
        line
    }

    fn add_devices(&self, command: &mut Command, port: &UnixStream, share_paths: &[PathBuf]) {
        let disk = inherited_path(&self.scratch);
        command
            .args(["-global", "virtio-pci.disable-legacy=on"])
            .args([
                "-chardev",
                &format!("socket,id=port,fd={}", port.as_raw_fd()),
            ])
            .args(["-device", "virtio-serial-pci,max_ports=2,addr=2"])
            .args(["-device", "virtserialport,chardev=port,nr=1"])
            .arg("-drive")
            .arg(format!(
                "if=none,id=scratch,format=raw,cache=unsafe,discard=unmap,file={disk}"
            ))
            .args(["-device", "virtio-blk-pci,drive=scratch,addr=3"]);
        for (index, share) in self.layout.shares.iter().enumerate() {
            let tag = share_tag(index);
            let read_only = if share.writable { "off" } else { "on" };
            let mut folder = OsString::from(format!(
                "local,id={tag},security_model=none,multidevs=remap,readonly={read_only},path="
            ));
            folder.push(escape_commas(share_paths[index].as_os_str()));
            let (slot, function) = (FIRST_SHARE_SLOT + index / 8, index % 8);
            let vectors = if index < SHARES_WITH_VECTORS { 2 } else { 0 };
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

/// The name under which a child opens a file that it has inherited.
pub fn inherited_path(file: &File) -> String {
    format!("/proc/self/fd/{}", file.as_raw_fd())
}

fn escape_commas(value: &OsStr) -> OsString {
    let parts: Vec<_> = value
        .as_encoded_bytes()
        .split(|&byte| byte == b',')
        .collect();
    OsString::from_vec(parts.join(&b",,"[..]))
}

/// The first line that QEMU, the agent or a dying kernel wrote. A healthy machine is silent.
fn find_complaint(console: PipeReader) -> Option<String> {
    let mut console = BufReader::new(console);
    let mut line = Vec::new();
    let mut complaint = None;
    while let Ok(1..) = console
        .by_ref()
        .take(LONGEST_LINE)
        .read_until(b'\n', &mut line)
    {
        let text = String::from_utf8_lossy(&line).replace(char::is_control, "");
        if complaint.is_none() && !text.trim().is_empty() && !text.contains("warning:") {
            complaint = Some(without_timestamp(&text).trim().to_owned());
        }
        line.clear();
    }
    complaint
}

fn without_timestamp(line: &str) -> &str {
    let stamped = line
        .strip_prefix('[')
        .and_then(|rest| rest.split_once("] "));
    stamped.map_or(line, |(_, text)| text)
}
