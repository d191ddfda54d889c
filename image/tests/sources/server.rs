//! An HTTP server on loopback that answers as a test tells it to.

use std::collections::HashMap;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::fd::AsFd;
use std::sync::{Arc, Mutex};
use std::thread;

#[derive(Clone, Debug)]
pub struct Request {
    pub method: String,
    pub path: String,
    headers: HashMap<String, String>,
    pub body: String,
}

impl Request {
    pub fn header(&self, name: &str) -> &str {
        self.headers.get(name).map_or("", String::as_str)
    }
}

pub struct Server {
    pub address: String,
    requests: Arc<Mutex<Vec<Request>>>,
}

impl Server {
    /// Sends what `answer` gives, and closes the connection.
    pub fn start(answer: impl Fn(&Request) -> Vec<u8> + Send + Sync + 'static) -> Self {
        Self::with_stream(move |request, mut stream| drop(stream.write_all(&answer(request))))
    }

    pub fn with_stream(serve: impl Fn(&Request, TcpStream) + Send + Sync + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap().to_string();
        let requests = Arc::default();
        let shared = Arc::new((serve, Arc::<Mutex<Vec<_>>>::clone(&requests)));
        thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let shared = shared.clone();
                thread::spawn(move || {
                    if let Some(request) = read_request(&stream) {
                        shared.1.lock().unwrap().push(request.clone());
                        shared.0(&request, stream);
                    }
                });
            }
        });
        Self { address, requests }
    }

    pub fn reference(&self) -> String {
        format!("{}/team/app", self.address)
    }

    /// The requests since the last call.
    pub fn requests(&self) -> Vec<Request> {
        std::mem::take(&mut self.requests.lock().unwrap())
    }
}

fn read_request(stream: &TcpStream) -> Option<Request> {
    let mut reader = BufReader::new(stream);
    let mut lines = reader.by_ref().lines().map_while(Result::ok);
    let first_line = lines.next()?;
    let mut words = first_line.split(' ').map(str::to_owned);
    let method = words.next()?;
    let path = words.next()?;
    let header = |line: String| {
        line.split_once(": ")
            .map(|(name, value)| (name.to_lowercase(), value.to_owned()))
    };
    let headers: HashMap<_, _> = lines.map_while(header).collect();
    let length = headers
        .get("content-length")
        .map_or(0, |value| value.parse().unwrap());
    let body = io::read_to_string(reader.take(length)).ok()?;
    Some(Request {
        method,
        path,
        headers,
        body,
    })
}

pub fn reply(status: &str, headers: &[(&str, &str)], body: impl AsRef<[u8]>) -> Vec<u8> {
    let length = body.as_ref().len();
    let mut head =
        format!("HTTP/1.1 {status}\r\nConnection: close\r\nContent-Length: {length}\r\n");
    head.extend(
        headers
            .iter()
            .map(|(name, value)| format!("{name}: {value}\r\n")),
    );
    [head.as_bytes(), b"\r\n", body.as_ref()].concat()
}

pub fn redirect(location: &str) -> Vec<u8> {
    reply("307 Temporary Redirect", &[("Location", location)], "")
}

/// Carries bytes both ways between a socket and a server of the test's.
pub fn relay(socket: impl AsFd, address: &str) {
    let file =
        |socket: &dyn AsFd| std::fs::File::from(socket.as_fd().try_clone_to_owned().unwrap());
    let server = TcpStream::connect(address).unwrap();
    for (mut from, mut to) in [
        (file(&socket), file(&server)),
        (file(&server), file(&socket)),
    ] {
        thread::spawn(move || {
            let mut buffer = [0; 16 << 10];
            while let Ok(count @ 1..) = from.read(&mut buffer) {
                let _ = to.write_all(&buffer[..count]);
            }
        });
    }
}
