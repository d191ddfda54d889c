//! The kernel's end of a FUSE file system.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::path::Path;

use rustix::fs::{
    AtFlags, CWD, Mode, OFlags, RawDir, ResolveFlags, StatxFlags, openat, openat2, statx, syncfs,
};
use rustix::mount::{
    FsMountFlags, FsOpenFlags, FsPickFlags, MountAttrFlags, MoveMountFlags, fsconfig_create,
    fsconfig_reconfigure, fsconfig_set_flag, fsconfig_set_string, fsmount, fsopen, fspick,
    move_mount,
};
use spacelet_protocol::mount::{Header, MAX_DATA, MAX_MESSAGE, REQUEST_HEADER_BYTES, new_reply};

use crate::user::Credentials;

const READ_AHEAD_KIB: usize = 2 * MAX_DATA / 1024;
const MAX_PREFETCHED_ENTRIES: usize = 10_000;

pub struct FuseMount {
    device: File,
    root: OwnedFd,
    /// The kernel's count of the requests that have no reply yet, read or not.
    waiting: File,
}

impl FuseMount {
    /// Missing folders of `path` are made, as `owner` if that user may make them.
    pub fn new(path: &Path, writable: bool, owner: Credentials) -> io::Result<Self> {
        let create = || fs::create_dir_all(path);
        owner.impersonate(create).or_else(|_| create())?;

        let device = File::options().read(true).write(true).open("/dev/fuse")?;
        let context = fsopen("fuse", FsOpenFlags::FSOPEN_CLOEXEC)?;
        for (key, value) in [
            ("source", "host"),
            ("subtype", "spacelet"),
            ("fd", &device.as_raw_fd().to_string()),
            // The kernel goes by this mode for as long as notices overtake the real one.
            ("rootmode", "40777"),
            ("user_id", "0"),
            ("group_id", "0"),
        ] {
            fsconfig_set_string(&context, key, value)?;
        }
        for flag in ["allow_other", "default_permissions", access_flag(writable)] {
            fsconfig_set_flag(&context, flag)?;
        }
        fsconfig_create(&context)?;
        let attributes = MountAttrFlags::MOUNT_ATTR_NOSUID | MountAttrFlags::MOUNT_ATTR_NODEV;
        let root = fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, attributes)?;
        // With no field asked for, the kernel sends no request.
        let flags = AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC;
        let number = statx(&root, "", flags, StatxFlags::empty())?.stx_dev_minor;
        let mount = Self {
            device,
            root,
            waiting: open_waiting_count(number)?,
        };
        mount.answer_init()?;
        let read_ahead = format!("/sys/class/bdi/0:{number}/read_ahead_kb");
        fs::write(read_ahead, READ_AHEAD_KIB.to_string())?;
        let flags = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_SYMLINKS;
        move_mount(&mount.root, "", CWD, path, flags)?;
        Ok(mount)
    }

    /// Waits for the next request. `buffer` must have room for the longest.
    pub fn read_request<'a>(&self, buffer: &'a mut [u8]) -> io::Result<&'a [u8]> {
        let length = (&self.device).read(buffer)?;
        Ok(&buffer[..length])
    }

    /// Passes on a reply or a notice. The kernel refuses one about a node that it has forgotten.
    pub fn deliver(&self, message: &[u8]) {
        let _ = (&self.device).write(message);
    }

    /// Drops the names and files that no process is using, as a side effect of reconfiguring.
    pub fn drop_caches(&self) {
        let _ = self.reconfigure(None);
    }

    /// Turns the pages that were changed through `mmap` into requests, but doesn't wait for those.
    pub fn start_write_back(&self) {
        let flags = OFlags::DIRECTORY | OFlags::CLOEXEC;
        let _ = openat(&self.root, ".", flags, Mode::empty()).and_then(syncfs);
    }

    /// Lists a folder of the mount, which makes the kernel cache its entries.
    pub fn prefetch(&self, path: &[u8]) {
        let flags = OFlags::DIRECTORY | OFlags::CLOEXEC;
        let resolve = ResolveFlags::NO_SYMLINKS | ResolveFlags::NO_XDEV;
        let Ok(folder) = openat2(&self.root, path, flags, Mode::empty(), resolve) else {
            return;
        };
        // It holds all the entries of one reply. The kernel would ask again for any that didn't fit.
        let mut buffer = [MaybeUninit::uninit(); 4096];
        let mut entries = RawDir::new(folder, &mut buffer);
        for _ in 0..MAX_PREFETCHED_ENTRIES {
            let Some(Ok(_)) = entries.next() else { break };
        }
    }

    pub fn count_unanswered_requests(&self) -> usize {
        let mut text = [0; 16];
        let length = self.waiting.read_at(&mut text, 0).unwrap_or(0);
        let text = String::from_utf8_lossy(&text[..length]);
        text.trim().parse().unwrap_or(0)
    }

    /// This fails while a file is open for writing. The server refuses changes regardless.
    pub fn set_writable(&self, writable: bool) {
        let _ = self.reconfigure(Some(access_flag(writable)));
    }

    fn reconfigure(&self, flag: Option<&str>) -> rustix::io::Result<()> {
        let flags = FsPickFlags::FSPICK_CLOEXEC | FsPickFlags::FSPICK_EMPTY_PATH;
        let context = fspick(&self.root, "", flags)?;
        if let Some(flag) = flag {
            fsconfig_set_flag(&context, flag)?;
        }
        fsconfig_reconfigure(&context)
    }

    /// The kernel asks only once, and a mount may have many servers in its life.
    fn answer_init(&self) -> io::Result<()> {
        const VERSION: [u32; 2] = [7, 33];
        const ASYNC_READ: u32 = 1 << 0;
        const POSIX_LOCKS: u32 = 1 << 1;
        const BIG_WRITES: u32 = 1 << 5;
        const FLOCK_LOCKS: u32 = 1 << 10;
        const AUTO_INVAL_DATA: u32 = 1 << 12;
        const DO_READDIRPLUS: u32 = 1 << 13;
        const PARALLEL_DIROPS: u32 = 1 << 18;
        const MAX_PAGES: u32 = 1 << 22;
        const CACHE_SYMLINKS: u32 = 1 << 23;
        let flags = ASYNC_READ
            | POSIX_LOCKS
            | BIG_WRITES
            | FLOCK_LOCKS
            | AUTO_INVAL_DATA
            | DO_READDIRPLUS
            | PARALLEL_DIROPS
            | MAX_PAGES
            | CACHE_SYMLINKS;
        let max_read_ahead = READ_AHEAD_KIB as u32 * 1024;
        let default_background_limits = 0;
        let time_granularity_nanos = 1;
        // `fuse_init_out`, whose later fields are zero.
        let fields = [
            VERSION[0],
            VERSION[1],
            max_read_ahead,
            flags,
            default_background_limits,
            MAX_DATA as u32,
            time_granularity_nanos,
            MAX_DATA as u32 / 4096,
        ];
        let request = Header::of(self.read_request(&mut vec![0; MAX_MESSAGE])?)?;
        let reply = new_reply(0, request.id, fields.map(u32::to_le_bytes).as_flattened());
        (&self.device).write_all(&reply)
    }
}

fn open_waiting_count(device_number: u32) -> io::Result<File> {
    let context = fsopen("fusectl", FsOpenFlags::FSOPEN_CLOEXEC)?;
    fsconfig_create(&context)?;
    let flags = FsMountFlags::FSMOUNT_CLOEXEC;
    let connections = fsmount(&context, flags, MountAttrFlags::empty())?;
    let path = format!("{device_number}/waiting");
    Ok(openat(connections, path, OFlags::CLOEXEC, Mode::empty())?.into())
}

fn access_flag(writable: bool) -> &'static str {
    if writable { "rw" } else { "ro" }
}

/// Whether a request writes pages of the cache, for which no process waits.
pub fn is_write_back(request: &[u8]) -> bool {
    const WRITE: i32 = 16;
    const FLAGS_OFFSET: usize = REQUEST_HEADER_BYTES + 20;
    const WRITE_CACHE: u8 = 1;
    let has_flag = |flags: &u8| flags & WRITE_CACHE != 0;
    Header::of(request).is_ok_and(|header| header.code == WRITE)
        && request.get(FLAGS_OFFSET).is_some_and(has_flag)
}
