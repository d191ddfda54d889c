//! The two proxies, each of which tunnels only to the benchmark's server.

use std::io::{self, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::process::{Child, Command, Stdio};
use std::time::Duration;
use std::{env, thread};

use spacelet_proxy::{Outcome, Policy, Proxy};
use tempfile::NamedTempFile;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::Result;

/// With this flag, the benchmark's binary runs Spacelet's proxy.
pub const SERVE_FLAG: &str = "--serve";

pub struct Contender {
    pub name: String,
    pub address: SocketAddr,
    process: Child,
}

impl Contender {
    pub fn spacelet(server: SocketAddr) -> Result<Self> {
        let address = free_address()?;
        let mut command = Command::new(env::current_exe()?);
        command.args([SERVE_FLAG, &address.to_string(), &server.to_string()]);
        Self::start("spacelet", address, &mut command)
    }

    pub fn tinyproxy(server: SocketAddr) -> Result<Self> {
        let version = Command::new("tinyproxy")
            .arg("-v")
            .output()
            .map_err(|error| {
                format!("can't run tinyproxy: {error}; run: sudo apt-get install tinyproxy-bin")
            })?;
        let address = free_address()?;
        let mut config = NamedTempFile::new()?;
        writeln!(config, "Listen {}\nPort {}", address.ip(), address.port())?;
        writeln!(config, "ConnectPort {}", server.port())?;
        writeln!(config, "LogLevel Critical\nMaxClients 512\nTimeout 600")?;
        let mut command = Command::new("tinyproxy");
        command.args(["-d", "-c"]).arg(config.path());
        let name = str::from_utf8(&version.stdout)?.trim();
        Self::start(name, address, &mut command)
    }

    fn start(name: &str, address: SocketAddr, command: &mut Command) -> Result<Self> {
        let mut contender = Self {
            name: name.into(),
            address,
            process: command.stdout(Stdio::null()).spawn()?,
        };
        while TcpStream::connect(address).is_err() {
            if let Some(status) = contender.process.try_wait()? {
                return Err(format!("{name} ended before it listened: {status}").into());
            }
            thread::sleep(Duration::from_millis(10));
        }
        Ok(contender)
    }
}

impl Drop for Contender {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

fn free_address() -> io::Result<SocketAddr> {
    TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()
}

/// Our proxy behind a `CONNECT` front, on a multi-threaded runtime as in the supervisor.
pub fn serve(address: &str, server: &str) -> Result<()> {
    // tinyproxy has no limit on the rate of connections either.
    let policy = format!("allow = [{server:?}]\nlimits.connections_per_second = 1000000");
    let proxy = Proxy::builder("bench", Policy::from_toml(&policy)?).build();
    let address = address.to_owned();
    let runtime = tokio::runtime::Runtime::new()?;
    let accepting = runtime.spawn(async move {
        let listener = tokio::net::TcpListener::bind(address).await?;
        loop {
            tokio::spawn(tunnel(proxy.clone(), listener.accept().await?.0));
        }
    });
    let ended: io::Result<()> = runtime.block_on(accepting)?;
    Ok(ended?)
}

async fn tunnel(proxy: Proxy, mut client: tokio::net::TcpStream) -> Option<()> {
    client.set_nodelay(true).ok()?;
    let mut head = Vec::with_capacity(256);
    while !head.ends_with(b"\r\n\r\n") {
        client
            .read_buf(&mut head)
            .await
            .ok()
            .filter(|&length| length > 0)?;
    }
    let target = str::from_utf8(&head).ok()?.split(' ').nth(1)?;
    let (host, port) = target.rsplit_once(':')?;
    client.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await.ok()?;
    match proxy.serve(host, port.parse().ok()?, &mut client).await {
        Outcome::Closed => Some(()),
        Outcome::Reset => client.set_zero_linger().ok(),
    }
}
