//! Waits for lookups and connections, and gives each connection its threads.

use std::fs::File;
use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Mutex, OnceLock};
use std::thread::{self, Builder};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::net::{SocketFlags, accept_with, sockopt};
use spacelet_protocol::INBOUND_PORT;
use spacelet_protocol::service::SERVICE_PORT;

use super::names::Names;
use super::tally::Tally;
use super::{NAME_SERVER, dns, inbound, outbound};
use crate::lock;
use crate::sys;

/// Above the ports that the kernel hands out, and no well-known one.
pub const PORT: u16 = 64_953;
const BACKLOG: i32 = 4096;
const STACK_BYTES: usize = 64 * 1024;
/// After a program's end: how long what it sent has to reach the host, and the server to close.
const FLUSH_PATIENCE: Duration = Duration::from_secs(5);
const CLOSE_PATIENCE: Duration = Duration::from_secs(1);

pub struct Relay {
    captured: Vec<TcpListener>,
    inbound: OwnedFd,
    /// The service's listener is watched here, so that it needs no thread until it is called.
    calls: OwnedFd,
    service: OnceLock<Box<dyn Fn(OwnedFd) + Send + Sync>>,
    lookups: UdpSocket,
    names: Mutex<Names>,
    sending: Arc<Tally>,
    open: Arc<Tally>,
}

impl Relay {
    pub fn start() -> io::Result<Arc<Self>> {
        let listen = |address: SocketAddr| {
            let listener = TcpListener::bind(address)?;
            rustix::net::listen(&listener, BACKLOG)?;
            listener.set_nonblocking(true).map(|()| listener)
        };
        let relay = Arc::new(Self {
            captured: vec![
                listen((Ipv4Addr::LOCALHOST, PORT).into())?,
                listen((Ipv6Addr::LOCALHOST, PORT).into())?,
            ],
            inbound: sys::listen_to_host(INBOUND_PORT, BACKLOG)?,
            calls: sys::listen_to_host(SERVICE_PORT, BACKLOG)?,
            service: OnceLock::new(),
            lookups: UdpSocket::bind((NAME_SERVER, 53))?,
            names: Mutex::default(),
            sending: Arc::default(),
            open: Arc::default(),
        });
        relay.lookups.set_nonblocking(true)?;
        let serving = relay.clone();
        thread().spawn(move || serving.serve())?;
        Ok(relay)
    }

    pub fn pass_calls_to(&self, service: impl Fn(OwnedFd) + Send + Sync + 'static) {
        let _ = self.service.set(Box::new(service));
    }

    /// Leaves the present connections, which are other processes', out of what follows.
    pub fn begin_run(&self) {
        self.sending.forget_members();
        self.open.forget_members();
    }

    /// A kernel goes on sending after a process ends, but this whole machine may end with it.
    pub fn linger(&self) {
        self.accept_captured();
        self.sending.wait_for_none(FLUSH_PATIENCE);
        self.open.wait_for_none(CLOSE_PATIENCE);
    }

    /// Whether no connection of this run to the host is open, or about to be.
    pub fn is_idle(&self) -> bool {
        self.accept_captured();
        self.sending.is_empty() && self.open.is_empty()
    }

    fn serve(&self) -> ! {
        let sockets = [
            self.calls.as_fd(),
            self.lookups.as_fd(),
            self.inbound.as_fd(),
        ]
        .into_iter()
        .chain(self.captured.iter().map(AsFd::as_fd));
        let mut watched =
            Vec::from_iter(sockets.map(|socket| PollFd::from_borrowed_fd(socket, PollFlags::IN)));
        loop {
            let _ = poll(&mut watched, None);
            if !watched[0].revents().is_empty()
                && let Ok(host) = accept_with(&self.calls, SocketFlags::CLOEXEC)
            {
                self.service.get().inspect(|service| service(host));
                continue;
            }
            self.answer_lookup();
            self.accept_captured();
            while let Ok(host) = accept_with(&self.inbound, SocketFlags::CLOEXEC) {
                let sending = self.sending.enter();
                let _ = thread().spawn(move || inbound::carry(&File::from(host), sending));
            }
        }
    }

    fn answer_lookup(&self) {
        let mut query = [0; 512];
        if let Ok((length, asker)) = self.lookups.recv_from(&mut query)
            && let Some(reply) = dns::answer(&query[..length], &mut lock(&self.names))
        {
            let _ = self.lookups.send_to(&reply, asker);
        }
    }

    fn accept_captured(&self) {
        // Held throughout, so that `linger` misses no connection between the queue and the tally.
        let names = lock(&self.names);
        for listener in &self.captured {
            // A failing accept costs a socket, and this is on the way to every result.
            while poll(
                &mut [PollFd::new(listener, PollFlags::IN)],
                Some(&Default::default()),
            ) == Ok(1)
                && let Ok((client, _)) = listener.accept()
            {
                match destination(&client, &names) {
                    Some((host, port)) => self.carry(client, host, port),
                    None => outbound::reset(&client),
                }
            }
        }
    }

    fn carry(&self, client: TcpStream, host: String, port: u16) {
        let (sending, open) = (self.sending.enter(), self.open.enter());
        let client = Arc::new(client);
        let carried = client.clone();
        let started = thread().spawn(move || {
            let _open = open;
            outbound::carry(&carried, &host, port, sending)
                .unwrap_or_else(|_| outbound::reset(&carried));
        });
        if started.is_err() {
            outbound::reset(&client);
        }
    }
}

/// Where the program meant to connect, unless that was to the relay's own port.
fn destination(client: &TcpStream, names: &Names) -> Option<(String, u16)> {
    let original: SocketAddr = match client.local_addr().ok()? {
        SocketAddr::V4(_) => sockopt::ip_original_dst(client).ok()?.into(),
        SocketAddr::V6(_) => sockopt::ipv6_original_dst(client).ok()?.into(),
    };
    let name = match original {
        _ if original.ip().is_loopback() => return None,
        SocketAddr::V4(address) => names.name_of(*address.ip()),
        SocketAddr::V6(_) => None,
    };
    Some((
        name.map_or_else(|| original.ip().to_string(), String::from),
        original.port(),
    ))
}

fn thread() -> Builder {
    Builder::new().stack_size(STACK_BYTES)
}

pub fn both_at_once(one: impl FnOnce() + Send, other: impl FnOnce()) -> io::Result<()> {
    thread::scope(|scope| thread().spawn_scoped(scope, one).map(|_| other()))
}
