//! Waits for DNS queries and connections, and gives each connection its threads.

use std::fs::File;
use std::io;
use std::net::{IpAddr, Ipv6Addr, SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::net::{SocketFlags, accept_with, sockopt};
use spacelet_protocol::{INBOUND_PORT, SERVICE_PORT};

use super::counter::ConnectionCounter;
use super::loopback::NAME_SERVER;
use super::names::Names;
use super::threads::small_thread;
use super::{dns, inbound, outbound};
use crate::mutex::lock;
use crate::poll::{readable, wait_any};
use crate::sys;

/// Above the ports that the kernel hands out, and no well-known one.
pub const PORT: u16 = 64_953;
const BACKLOG: i32 = 4096;
/// After a program exits, how long the data that it sent has to reach the host.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(5);
/// After that, how long the servers have to close the connections.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(1);

pub struct Relay {
    /// Outbound connections are redirected to this port, at the address of the interface on which
    /// they arrive.
    captured: TcpListener,
    inbound: OwnedFd,
    /// The service's listener is watched here, so that it needs no thread until it is called.
    service_listener: OwnedFd,
    /// The guest's name server, and where containers' queries are redirected.
    dns_sockets: [UdpSocket; 2],
    names: Mutex<Names>,
    /// The connections on which a program may still be sending.
    sending: Arc<ConnectionCounter>,
    /// The outbound connections that are open in either direction.
    open: Arc<ConnectionCounter>,
}

impl Relay {
    pub fn bind() -> io::Result<Arc<Self>> {
        // This also covers IPv4.
        let any_address = (Ipv6Addr::UNSPECIFIED, PORT);
        let relay = Arc::new(Self {
            captured: TcpListener::bind(any_address)?,
            inbound: sys::listen_to_host(INBOUND_PORT, BACKLOG)?,
            service_listener: sys::listen_to_host(SERVICE_PORT, BACKLOG)?,
            dns_sockets: [
                UdpSocket::bind((NAME_SERVER, 53))?,
                UdpSocket::bind(any_address)?,
            ],
            names: Mutex::default(),
            sending: Arc::default(),
            open: Arc::default(),
        });
        rustix::net::listen(&relay.captured, BACKLOG)?;
        relay.captured.set_nonblocking(true)?;
        for socket in &relay.dns_sockets {
            socket.set_nonblocking(true)?;
        }
        Ok(relay)
    }

    /// Starts the relay's thread, which also passes each new stream for the service to `on_call`.
    pub fn start(self: Arc<Self>, on_call: impl Fn(OwnedFd) + Send + 'static) -> io::Result<()> {
        small_thread().spawn(move || self.serve(on_call)).map(drop)
    }

    /// Makes `linger` and `is_idle` ignore the present connections, which belong to other
    /// processes.
    pub fn begin_run(&self) {
        self.sending.reset();
        self.open.reset();
    }

    /// Waits for the run's connections to finish. The kernel goes on sending after a process exits,
    /// but the host may destroy the machine as soon as it has the exit status.
    pub fn linger(&self) {
        self.accept_captured();
        self.sending.wait_until_empty(FLUSH_TIMEOUT);
        self.open.wait_until_empty(CLOSE_TIMEOUT);
    }

    /// Whether no connection of this run to the host is open, or about to be.
    pub fn is_idle(&self) -> bool {
        self.accept_captured();
        self.sending.is_empty() && self.open.is_empty()
    }

    fn serve(&self, on_call: impl Fn(OwnedFd)) -> ! {
        let [own_dns, redirected_dns] = self.dns_sockets.each_ref().map(readable);
        let interests = [
            readable(&self.service_listener),
            readable(&self.inbound),
            readable(&self.captured),
            own_dns,
            redirected_dns,
        ];
        loop {
            let [has_call, ..] = wait_any(interests, None);
            if has_call && let Ok(host) = accept_with(&self.service_listener, SocketFlags::CLOEXEC)
            {
                on_call(host);
                continue;
            }
            for socket in &self.dns_sockets {
                self.answer_dns_query(socket);
            }
            self.accept_captured();
            while let Ok(host) = accept_with(&self.inbound, SocketFlags::CLOEXEC) {
                let sending = self.sending.add();
                let _ = small_thread().spawn(move || inbound::forward(&File::from(host), sending));
            }
        }
    }

    fn answer_dns_query(&self, socket: &UdpSocket) {
        let mut query = [0; 512];
        if let Ok((length, client)) = socket.recv_from(&mut query)
            && let Some(reply) = dns::answer(&query[..length], &mut lock(&self.names))
        {
            let _ = socket.send_to(&reply, client);
        }
    }

    fn accept_captured(&self) {
        // The lock is held throughout, so that `linger` misses no connection that is accepted but
        // not yet counted.
        let names = lock(&self.names);
        // Poll first: a failing `accept` allocates a socket, and this runs before every result.
        while poll(
            &mut [PollFd::new(&self.captured, PollFlags::IN)],
            Some(&Default::default()),
        ) == Ok(1)
            && let Ok((client, _)) = self.captured.accept()
        {
            match destination(&client, &names) {
                Some((host, port)) => self.forward(client, host, port),
                None => outbound::reset(&client),
            }
        }
    }

    fn forward(&self, client: TcpStream, host: String, port: u16) {
        let sending = self.sending.add();
        let open = self.open.add();
        let client = Arc::new(client);
        let thread_client = client.clone();
        let started = small_thread().spawn(move || {
            let _open = open;
            outbound::forward(&thread_client, &host, port, sending)
                .unwrap_or_else(|_| outbound::reset(&thread_client));
        });
        if started.is_err() {
            outbound::reset(&client);
        }
    }
}

/// Where the program meant to connect, unless that was to the relay's own port.
fn destination(client: &TcpStream, names: &Names) -> Option<(String, u16)> {
    let own_address = client.local_addr().ok()?.ip().to_canonical();
    let original: SocketAddr = match own_address {
        IpAddr::V4(_) => sockopt::ip_original_dst(client).ok()?.into(),
        IpAddr::V6(_) => sockopt::ipv6_original_dst(client).ok()?.into(),
    };
    let name = match original {
        _ if original.ip() == own_address => return None,
        SocketAddr::V4(address) => names.name_of(*address.ip()),
        SocketAddr::V6(_) => None,
    };
    Some((
        name.map_or_else(|| original.ip().to_string(), String::from),
        original.port(),
    ))
}
