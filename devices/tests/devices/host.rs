//! The VMM's part: interrupt lines, device threads, files and stored state.

use std::collections::VecDeque;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Condvar, Mutex};
use std::thread::JoinHandle;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use spacelet_devices::{Interrupt, Listener, PollableDevice};

/// Only a test that is failing waits this long.
pub const TIMEOUT: Duration = Duration::from_secs(60);

/// An interrupt line that counts its edges.
#[derive(Default)]
pub struct Line {
    edges: Mutex<usize>,
    raised: Condvar,
}

impl Interrupt for Line {
    fn trigger(&self) {
        *self.edges.lock().unwrap() += 1;
        self.raised.notify_all();
    }
}

impl Line {
    /// The edges since the last call.
    pub fn take(&self) -> usize {
        std::mem::take(&mut self.edges.lock().unwrap())
    }

    pub fn wait(&self) {
        let edges = self.edges.lock().unwrap();
        let waited = self
            .raised
            .wait_timeout_while(edges, TIMEOUT, |count| *count == 0);
        assert!(!waited.unwrap().1.timed_out(), "no interrupt came");
    }
}

/// Listens on every port but `REFUSED`.
#[derive(Default)]
pub struct Host {
    accepted: Mutex<VecDeque<UnixStream>>,
    prepared: Mutex<VecDeque<UnixStream>>,
}

impl Host {
    pub const REFUSED: u32 = 1;

    pub fn next_accepted(&self) -> Option<UnixStream> {
        self.accepted.lock().unwrap().pop_front()
    }

    /// Returns the host's end of the next stream that is reattached.
    pub fn prepare(&self) -> UnixStream {
        let (host_end, device_end) = socket_pair();
        self.prepared.lock().unwrap().push_back(device_end);
        host_end
    }
}

impl Listener for Host {
    fn accept(&self, port: u32) -> Option<UnixStream> {
        (port != Self::REFUSED).then(|| {
            let (host_end, device_end) = socket_pair();
            self.accepted.lock().unwrap().push_back(host_end);
            device_end
        })
    }

    fn reattach(&self, _port: u32) -> Option<UnixStream> {
        self.prepared.lock().unwrap().pop_front()
    }
}

/// The host's end, which doesn't block, and the device's, whose small buffer forces partial writes.
pub fn socket_pair() -> (UnixStream, UnixStream) {
    let (host_end, device_end) = UnixStream::pair().unwrap();
    host_end.set_nonblocking(true).unwrap();
    rustix::net::sockopt::set_socket_send_buffer_size(&device_end, 8 << 10).unwrap();
    (host_end, device_end)
}

fn becomes_ready(device: &dyn PollableDevice, tv_nsec: i64) -> bool {
    let fd = device.ready_fd();
    let timeout = Timespec { tv_sec: 0, tv_nsec };
    let files = &mut [PollFd::new(&fd, PollFlags::IN)];
    rustix::io::retry_on_intr(|| poll(files, Some(&timeout))).unwrap() == 1
}

pub fn is_ready(device: &dyn PollableDevice) -> bool {
    becomes_ready(device, 0)
}

/// Does the work of the device's thread until that thread would sleep.
pub fn run_until_idle(device: &dyn PollableDevice) {
    for _ in 0..1000 {
        if !is_ready(device) {
            return;
        }
        device.process().unwrap();
    }
    panic!("the device spins");
}

/// Serves a device, only ever when it says that it is ready, until dropped.
pub struct DeviceThread(Arc<AtomicBool>, Option<JoinHandle<()>>);

impl DeviceThread {
    pub fn start(device: Arc<dyn PollableDevice>) -> Self {
        let stop = Arc::new(AtomicBool::new(false));
        let stopped = stop.clone();
        let thread = std::thread::spawn(move || {
            while !stopped.load(Ordering::Relaxed) {
                if becomes_ready(&*device, 20_000_000) {
                    device.process().unwrap();
                }
            }
        });
        Self(stop, Some(thread))
    }
}

impl Drop for DeviceThread {
    fn drop(&mut self) {
        self.0.store(true, Ordering::Relaxed);
        let result = self.1.take().unwrap().join();
        assert!(result.is_ok() || std::thread::panicking());
    }
}

pub fn file_of(bytes: &[u8]) -> Arc<File> {
    let file = empty_file();
    file.write_all_at(bytes, 0).unwrap();
    Arc::new(file)
}

pub fn empty_file() -> File {
    tempfile::tempfile().unwrap()
}

/// Pseudo-random bytes.
pub fn random_bytes(seed: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

/// A state after a trip through its stored encoding.
pub fn stored<T: Serialize + DeserializeOwned>(state: &T) -> T {
    postcard::from_bytes(&postcard::to_stdvec(state).unwrap()).unwrap()
}

/// A state with the field at a JSON pointer replaced.
pub fn edited<T: Serialize + DeserializeOwned>(state: &T, field: &str, value: Value) -> T {
    let mut tree = serde_json::to_value(state).unwrap();
    *tree.pointer_mut(field).unwrap() = value;
    serde_json::from_value(tree).unwrap()
}
