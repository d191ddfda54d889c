//! A made-up internet: documentation addresses that lead to one test's servers, and nowhere else.

use std::collections::HashMap;
use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpStream};
use std::sync::{Arc, Mutex, MutexGuard, mpsc};
use std::thread;

use spacelet_vmm::proxy::{Event, IoFuture, Network, Policy, Stream};
use spacelet_vmm::{Sandbox, Template};
use tokio::runtime::{self, Runtime};

use crate::support::{TIMEOUT, template};

#[derive(Clone, Copy)]
pub struct Site {
    pub name: &'static str,
    pub address: &'static str,
}

pub const SITE: Site = Site {
    name: "site.test",
    address: "192.0.2.1",
};

impl Site {
    fn ip(self) -> IpAddr {
        self.address.parse().unwrap()
    }

    /// Allows the name on these ports, and its address, which is not a public one.
    pub fn allowed_on(self, ports: &str) -> Policy {
        let address = match self.ip() {
            IpAddr::V4(address) => format!("{address}"),
            IpAddr::V6(address) => format!("[{address}]"),
        };
        let mut policy = Policy::default();
        for host in [self.name, &address] {
            policy.allow(&format!("{host}:{ports}")).unwrap();
        }
        policy
    }
}

/// What the sandboxes' proxies did.
#[derive(Default)]
pub struct NetworkLog {
    pub queries: Vec<String>,
    pub dials: Vec<String>,
    pub events: Vec<Event>,
}

#[derive(Default)]
struct FakeNetwork {
    names: Mutex<HashMap<&'static str, IpAddr>>,
    listeners: Mutex<HashMap<SocketAddr, SocketAddr>>,
    log: Mutex<NetworkLog>,
}

impl Network for FakeNetwork {
    fn resolve<'a>(&'a self, name: &'a str) -> IoFuture<'a, Vec<IpAddr>> {
        self.log.lock().unwrap().queries.push(name.into());
        let answer = self.names.lock().unwrap().get(name).copied();
        Box::pin(async move { Ok(vec![answer.ok_or(io::ErrorKind::NotFound)?]) })
    }

    fn dial(&self, address: SocketAddr) -> IoFuture<'_, Box<dyn Stream>> {
        self.log.lock().unwrap().dials.push(address.to_string());
        let listener = self.listeners.lock().unwrap().get(&address).copied();
        Box::pin(async move {
            let listener = listener.ok_or(io::ErrorKind::ConnectionRefused)?;
            let stream = tokio::net::TcpStream::connect(listener).await?;
            stream.set_nodelay(true)?;
            Ok(Box::new(stream) as Box<dyn Stream>)
        })
    }

    fn own_addresses(&self) -> IoFuture<'_, Vec<IpAddr>> {
        Box::pin(async { Ok(Vec::new()) })
    }
}

/// Its servers stop listening when it is dropped.
pub struct Internet {
    network: Arc<FakeNetwork>,
    runtime: Runtime,
}

impl Internet {
    pub fn new() -> Self {
        let mut runtime = runtime::Builder::new_multi_thread();
        Self {
            network: Arc::default(),
            runtime: runtime.worker_threads(1).enable_all().build().unwrap(),
        }
    }

    /// A fresh sandbox that can reach nothing but this internet, whatever the policy.
    pub fn sandbox(&self, policy: Policy) -> Sandbox {
        self.sandbox_of(template(), policy)
    }

    pub fn sandbox_of(&self, template: &Template, mut policy: Policy) -> Sandbox {
        // On a software CPU, curl can take seconds between connecting and speaking.
        policy.limits_mut().refusal_wait = TIMEOUT;
        let network = self.network.clone();
        template
            .sandbox()
            .policy(policy)
            .network(self.network.clone())
            .audit(move |event| network.log.lock().unwrap().events.push(event.clone()))
            .start()
            .unwrap()
    }

    pub fn log(&self) -> MutexGuard<'_, NetworkLog> {
        self.network.log.lock().unwrap()
    }

    /// Calls `accept` with each connection to the site's port, inside a Tokio runtime.
    pub fn listen(
        &self,
        site: Site,
        port: u16,
        accept: impl Fn(tokio::net::TcpStream) + Send + 'static,
    ) {
        let _inside = self.runtime.enter();
        let socket = tokio::net::TcpSocket::new_v4().unwrap();
        socket.bind((Ipv4Addr::LOCALHOST, 0).into()).unwrap();
        let listener = socket.listen(1024).unwrap();
        let FakeNetwork {
            names, listeners, ..
        } = &*self.network;
        names.lock().unwrap().insert(site.name, site.ip());
        listeners
            .lock()
            .unwrap()
            .insert((site.ip(), port).into(), listener.local_addr().unwrap());
        tokio::spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                stream.set_nodelay(true).unwrap();
                accept(stream);
            }
        });
    }

    /// Serves each connection on a thread of its own.
    pub fn serve<T: Send + 'static>(
        &self,
        site: Site,
        port: u16,
        serve: impl Fn(TcpStream) -> io::Result<T> + Send + Sync + 'static,
    ) -> Server<T> {
        let serve = Arc::new(serve);
        let (sender, results) = mpsc::channel();
        self.listen(site, port, move |stream| {
            let stream = stream.into_std().unwrap();
            stream.set_nonblocking(false).unwrap();
            stream.set_read_timeout(Some(TIMEOUT)).unwrap();
            let serve = serve.clone();
            let sender = sender.clone();
            thread::spawn(move || drop(sender.send(serve(stream))));
        });
        Server(results)
    }
}

pub struct Server<T>(mpsc::Receiver<io::Result<T>>);

impl<T> Server<T> {
    /// Waits for the next connection to end, and returns its result.
    #[track_caller]
    pub fn result(&self) -> io::Result<T> {
        self.0.recv_timeout(TIMEOUT).unwrap()
    }
}
