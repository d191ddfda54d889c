//! Unix sockets that lead to the outer process. Each takes one connection.

use std::fs;
use std::io;
use std::os::unix::fs::chown;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::thread::{self, JoinHandle};

use crate::emulated::SOCKETS;
use crate::emulated::link::{Link, Router};
use crate::emulated::wire::{FIRST_SOCKET, User};

pub struct Sockets(Vec<(PathBuf, JoinHandle<io::Result<()>>)>);

impl Sockets {
    pub fn listen(
        names: &[String],
        user: &User,
        router: &mut Router,
        link: &Link,
    ) -> io::Result<Self> {
        let open = |(id, name)| {
            fs::create_dir_all(SOCKETS)?;
            let path = Path::new(SOCKETS).join(name);
            let listener = UnixListener::bind(&path)?;
            chown(&path, Some(user.uid), Some(user.gid))?;
            let socket = router.both_ways(id, link);
            let relay = thread::spawn(move || {
                let (stream, _) = listener.accept()?;
                drop(listener);
                socket.pump(stream)
            });
            Ok((path, relay))
        };
        let relays = (FIRST_SOCKET..).zip(names).map(open);
        relays.collect::<io::Result<_>>().map(Self)
    }

    /// Waits until all that the command wrote is sent. Call it once no process is left.
    pub fn finish(self) {
        for (path, relay) in self.0 {
            // Releases a relay to which nothing connected.
            _ = UnixStream::connect(path);
            _ = relay.join();
        }
    }
}
