//! How connections end: nothing sent is lost, and nothing cut short looks complete.

use spacelet_proxy::Stream;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::task::yield_now;

use crate::support::{Bench, Identity, passes, read_head};

const POLICY: &str =
    "allow = ['a.test:9,80,443', 'tcp://b.test:9']\n[[inspect]]\nhost = 'a.test:443'";
const GET: &str = "GET / HTTP/1.1\r\nHost: a.test\r\n";

/// The guest's and the server's ends of a plain or an inspected HTTP/1 connection.
async fn http_ends(is_inspected: bool) -> (Box<dyn Stream>, Box<dyn Stream>) {
    let identity = Identity::new(&["a.test"]);
    let bench = Bench::trusting(POLICY, &identity).await;
    if !is_inspected {
        return (
            Box::new(bench.open("a.test", 80).0),
            Box::new(bench.accept().await),
        );
    }
    let accepting = async {
        identity
            .acceptor
            .accept(bench.accept().await)
            .await
            .unwrap()
    };
    let (guest, server) = tokio::join!(bench.inspected_tls("a.test", "http/1.1"), accepting);
    (Box::new(guest), Box::new(server))
}

/// Counts the bytes up to the end, letting the proxy run ahead between small reads.
async fn read_slowly(stream: &mut impl Stream) -> usize {
    let mut total = 0;
    while let Ok(length @ 1..) = stream.read(&mut [0; 2048]).await {
        total += length;
        yield_now().await;
    }
    total
}

#[tokio::test]
async fn a_slow_reader_gets_all_of_a_response_whose_server_has_closed() {
    const LENGTH: usize = 1_000_000;
    let closing = "HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: 1000000\r\n\r\n";
    let kept = "HTTP/1.1 200 OK\r\nContent-Length: 1000000\r\n\r\n";
    let unmeasured = "HTTP/1.0 200 OK\r\n\r\n";
    let options = [
        "",
        "Connection: close\r\n",
        "Upgrade: websocket\r\nConnection: Upgrade\r\n",
    ];
    for is_inspected in [false, true] {
        for (option, head) in options
            .into_iter()
            .flat_map(|it| [(it, closing), (it, kept), (it, unmeasured)])
        {
            let (mut guest, mut server) = http_ends(is_inspected).await;
            passes(
                &mut guest,
                &mut server,
                format!("{GET}{option}\r\n").as_bytes(),
            )
            .await;
            tokio::spawn(async move {
                server.write_all(head.as_bytes()).await.unwrap();
                server.write_all(&vec![0; LENGTH]).await.unwrap();
                server.shutdown().await.unwrap();
            });
            read_head(&mut guest).await;
            assert_eq!(
                read_slowly(&mut guest).await,
                LENGTH,
                "{is_inspected} {option:?} {head:?}"
            );
        }
    }
}
