//! A client's first bytes, through the whole proxy to a server in memory, on a paused clock.

mod received;

use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, LazyLock, Mutex};
use std::time::Duration;

use spacelet_proxy::{IoFuture, Network, Policy, Proxy, Stream};
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream, copy, duplex, sink, split};
use tokio::runtime::Builder;
use tokio::time::{sleep, timeout};

use crate::choices::Choices;
use crate::{Harness, assert_safe_text};

/// A client's first bytes, through the whole proxy.
pub const PROXY: Harness = Harness {
    check,
    seeds,
    heap: 1 << 20,
};

const POLICY: &str = "
    allow = ['a.test:80,443,8080', 'b.test']
    inspect = [{ host = 'b.test', methods = ['GET'], paths = ['/open'] }]";
const DESTINATIONS: [(&str, u16); 5] = [
    ("a.test", 80),
    ("a.test", 443),
    ("a.test", 8080),
    ("b.test", 80),
    ("denied.test", 80),
];
/// Beyond all of the proxy's own limits.
const FOREVER: Duration = Duration::from_secs(24 * 3600);

/// Every name leads to one server in memory. Nothing reaches the system's network.
struct OneServer {
    stream: Mutex<Option<DuplexStream>>,
    asked_for: Mutex<Option<String>>,
}

impl Network for OneServer {
    fn resolve<'a>(&'a self, name: &'a str) -> IoFuture<'a, Vec<IpAddr>> {
        assert!(matches!(name, "a.test" | "b.test"), "it looked up {name:?}");
        *self.asked_for.lock().unwrap() = Some(name.into());
        Box::pin(async { Ok(vec![IpAddr::from([11, 0, 0, 1])]) })
    }

    fn dial(&self, _: SocketAddr) -> IoFuture<'_, Box<dyn Stream>> {
        assert!(self.asked_for.lock().unwrap().is_some());
        let stream = self.stream.lock().unwrap().take().unwrap();
        Box::pin(async { Ok(Box::new(stream) as Box<dyn Stream>) })
    }

    fn own_addresses(&self) -> IoFuture<'_, Vec<IpAddr>> {
        Box::pin(async { Ok(Vec::new()) })
    }
}

fn check(bytes: &[u8]) -> bool {
    static RULES: LazyLock<Arc<Policy>> =
        LazyLock::new(|| Policy::from_toml(POLICY).unwrap().into());
    let mut input = Choices(bytes);
    let (host, port) = input.pick(&DESTINATIONS);
    let host = match input.byte().saturating_sub(224) {
        0 => host.into(),
        length => String::from_utf8_lossy(input.bytes(length.into())),
    };
    let step = input.pick(&[usize::MAX, 1, 7, 100]).max(bytes.len() / 64);
    let pause = Duration::from_millis(input.pick(&[1, 300]));

    let (guest, stream) = duplex(4096);
    let (server, dialled) = duplex(4096);
    let network = Arc::new(OneServer {
        stream: Mutex::new(Some(dialled)),
        asked_for: Mutex::default(),
    });
    let proxy = Proxy::builder("box", RULES.clone())
        .network(network.clone())
        .audit(|event| assert_safe_text(&event.to_string(), 8192))
        .build();
    let serve = async {
        let _ = proxy.serve(&host, port, stream).await;
        network.stream.lock().unwrap().take();
    };
    let all = async {
        tokio::join!(
            answer(server),
            send_slowly(guest, input.0.chunks(step), pause),
            serve
        )
        .0
    };
    let runtime = Builder::new_current_thread()
        .enable_time()
        .start_paused(true)
        .build();
    let seen = runtime
        .unwrap()
        .block_on(async { timeout(FOREVER, all).await });
    let seen = seen.expect("the connection never ends");

    for denial in proxy.denials() {
        assert_safe_text(&denial.to_string(), 8192);
    }
    let asked_for = network.asked_for.lock().unwrap().take();
    received::check(&seen, input.0, (&asked_for.unwrap_or_default(), port));
    !seen.is_empty()
}

async fn send_slowly(stream: DuplexStream, pieces: impl Iterator<Item = &[u8]>, pause: Duration) {
    let (mut from_proxy, mut to_proxy) = split(stream);
    let write = async {
        for piece in pieces {
            to_proxy.write_all(piece).await?;
            sleep(pause).await;
        }
        to_proxy.shutdown().await
    };
    let _ = tokio::join!(write, async { copy(&mut from_proxy, &mut sink()).await });
}

/// Answers each whole request, and returns all that it was sent.
async fn answer(mut stream: DuplexStream) -> Vec<u8> {
    let mut seen = Vec::new();
    let mut answered = 0;
    while let Ok(1..) = stream.read_buf(&mut seen).await {
        while let Some(length) = received::request_length(&seen[answered..]) {
            answered += length;
            let _ = stream.write_all(b"HTTP/1.1 204 No Content\r\n\r\n").await;
        }
    }
    seen
}

fn seeds() -> Vec<Vec<u8>> {
    let openings = [
        "GET /open/a?b HTTP/1.1\r\nHost: a.test\r\n\r\nGET / HTTP/1.1\r\nHost: c.test\r\n\r\n".into(),
        "GET /open/%2e/é HTTP/1.1\r\nHost: b.test:80\r\nX-Original-URL: /\r\n\r\n".into(),
        "GET http://b.test/open HTTP/1.0\r\nConnection: upgrade\r\nUpgrade: websocket\r\n\r\n".into(),
        "POST / HTTP/1.1\r\nHost: a.test\r\nContent-Length: 2\r\n\r\nhi".into(),
        "PUT / HTTP/1.1\r\nHost: a.test\r\nTransfer-Encoding: chunked\r\nTrailer: a\r\n\r\n2\r\nhi\r\n0\r\na: b\r\n\r\n".into(),
        "CONNECT c.test:443 HTTP/1.1\r\nHost: a.test\r\n\r\n".into(),
        "PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n".into(),
        "SSH-2.0-client\r\n".into(),
        client_hello(b"a.test"),
        client_hello(b"c.test"),
    ];
    let mut seeds = vec![
        [
            &[0, 224 + 8][..],
            "ａ.test".as_bytes(),
            &[0, 0],
            &openings[0],
        ]
        .concat(),
    ];
    for destination in 0..DESTINATIONS.len() as u8 {
        let start = |opening| [&[destination, 0, destination, 0][..], opening].concat();
        seeds.extend(openings.iter().map(|opening| start(opening)));
    }
    seeds
}

fn client_hello(name: &[u8]) -> Vec<u8> {
    let sized =
        |start: &[u8], body: &[u8]| [start, &(body.len() as u16).to_be_bytes(), body].concat();
    let server_name = sized(&[0, 0], &sized(&[], &sized(&[0], name)));
    let signatures = sized(&[0, 13], &sized(&[], &[4, 3]));
    let protocols = sized(&[0, 16], &sized(&[], b"\x02h2"));
    let start = [&[3, 3][..], &[7; 32], &[0, 0, 2, 0xc0, 0x2b, 1, 0]].concat();
    let hello = sized(&start, &[server_name, signatures, protocols].concat());
    sized(&[0x16, 3, 1], &sized(&[1, 0], &hello))
}
