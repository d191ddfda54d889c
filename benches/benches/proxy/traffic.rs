//! The client and the server. The client's first byte names a job, and the server ends by
//! repeating it.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::sync::LazyLock;
use std::thread;
use std::time::{Duration, Instant};

use crate::Result;

const PING: u8 = 0;
const DOWNLOAD: u8 = 1;
const UPLOAD: u8 = 2;

/// A prime, so that a buffer that is lost or repeated puts the rest out of step.
const BLOCK_BYTES: usize = 262_139;
const BLOCKS: usize = 2048;
pub const TRANSFER_BYTES: usize = BLOCK_BYTES * BLOCKS;

static BLOCK: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let words = (0_u32..).flat_map(u32::to_le_bytes);
    words.take(BLOCK_BYTES).collect()
});

fn send(stream: &mut TcpStream) -> io::Result<()> {
    (0..BLOCKS).try_for_each(|_| stream.write_all(&BLOCK))
}

fn receive(stream: &mut TcpStream) -> io::Result<()> {
    let mut block = vec![0; BLOCK_BYTES];
    for _ in 0..BLOCKS {
        stream.read_exact(&mut block)?;
        if block != *BLOCK {
            return Err(io::Error::other("the data arrived changed"));
        }
    }
    Ok(())
}

pub fn start_server() -> io::Result<SocketAddr> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
    let address = listener.local_addr();
    thread::spawn(move || {
        for stream in listener.incoming() {
            if let Err(error) = stream.and_then(answer) {
                eprintln!("the server: {error}");
            }
        }
    });
    address
}

fn answer(mut stream: TcpStream) -> io::Result<()> {
    stream.set_nodelay(true)?;
    let mut job = [0];
    stream.read_exact(&mut job)?;
    match job {
        [DOWNLOAD] => send(&mut stream)?,
        [UPLOAD] => receive(&mut stream)?,
        _ => {}
    }
    stream.write_all(&job)
}

pub struct Client {
    pub proxy: SocketAddr,
    pub server: SocketAddr,
}

impl Client {
    /// Includes a byte each way, since our front answers `CONNECT` before the server is dialled.
    pub fn connect(&self) -> Result<Duration> {
        self.time(PING, |_| Ok(()))
    }

    pub fn download(&self) -> Result<Duration> {
        self.time(DOWNLOAD, receive)
    }

    pub fn upload(&self) -> Result<Duration> {
        self.time(UPLOAD, send)
    }

    fn time(&self, job: u8, work: fn(&mut TcpStream) -> io::Result<()>) -> Result<Duration> {
        let start = Instant::now();
        let mut stream = self.open_tunnel()?;
        stream.write_all(&[job])?;
        work(&mut stream)?;
        let mut reply = [0];
        stream.read_exact(&mut reply)?;
        let time = start.elapsed();
        // Waiting for the close keeps one proxy's cleaning up out of the other's sample.
        if reply != [job] || stream.read(&mut reply)? != 0 {
            return Err("the server's reply arrived changed".into());
        }
        Ok(time)
    }

    fn open_tunnel(&self) -> Result<TcpStream> {
        let mut stream = TcpStream::connect(self.proxy)?;
        stream.set_nodelay(true)?;
        let request = format!("CONNECT {0} HTTP/1.1\r\nHost: {0}\r\n\r\n", self.server);
        stream.write_all(request.as_bytes())?;
        let mut head = String::new();
        let mut buffer = [0; 256];
        while !head.ends_with("\r\n\r\n") {
            match stream.read(&mut buffer)? {
                0 => break,
                length => head += str::from_utf8(&buffer[..length])?,
            }
        }
        match head.split(' ').nth(1) {
            Some("200") => Ok(stream),
            _ => Err(format!("the proxy answered CONNECT with {head:?}").into()),
        }
    }
}
