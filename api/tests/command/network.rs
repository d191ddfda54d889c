//! The network flags of `spacelet run`, against servers on loopback.

use std::fs;
use std::io::{BufRead, BufReader, ErrorKind, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::path::Path;
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use rustls::{ServerConfig, ServerConnection, StreamOwned};
use serde_json::{Value, json};

use crate::processes::Running;
use crate::support::{BINARY, pattern, read_in_background, spacelet, spacelet_run, text};

const GUEST: &str = include_str!("network_guest.py");

fn listen() -> (TcpListener, u16) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    (listener, port)
}

/// Answers one HTTPS request, and returns its header lines. Its certificate is saved as `NAME.pem`.
fn https_server(name: &str, folder: &Path) -> (u16, JoinHandle<Vec<String>>) {
    let certified = rcgen::generate_simple_self_signed([name.into()]).unwrap();
    fs::write(folder.join(format!("{name}.pem")), certified.cert.pem()).unwrap();
    #[allow(deprecated, reason = "the proxy's own back end")]
    let crypto = Arc::new(rustls::crypto::ring::default_provider());
    let config = ServerConfig::builder_with_provider(crypto)
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_no_client_auth()
        .with_single_cert(
            vec![certified.cert.der().clone()],
            certified.signing_key.into(),
        );
    let (listener, port) = listen();
    let server = thread::spawn(move || {
        let tls = ServerConnection::new(Arc::new(config.unwrap())).unwrap();
        let mut stream = StreamOwned::new(tls, listener.accept().unwrap().0);
        let lines = BufReader::new(&mut stream).lines().map(Result::unwrap);
        let head = lines.take_while(|line| !line.is_empty());
        let head = head.map(|line| line.to_lowercase()).collect();
        let answer = b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nhi";
        stream.write_all(answer).unwrap();
        head
    });
    (port, server)
}

/// Greets one client, and sends back all that it sent once it has half-closed.
fn echo_server() -> u16 {
    let (listener, port) = listen();
    thread::spawn(move || {
        let (mut stream, _) = listener.accept().unwrap();
        stream.write_all(b"hello\n").unwrap();
        let mut bytes = Vec::new();
        stream.read_to_end(&mut bytes).unwrap();
        stream.write_all(&bytes).unwrap();
    });
    port
}

/// Sends `request`, half-closes, and returns the answer. It is empty if the connection fails.
fn exchange(address: &str, request: &[u8]) -> Vec<u8> {
    let mut stream = TcpStream::connect(address).unwrap();
    let mut answer = Vec::new();
    _ = stream
        .write_all(request)
        .and_then(|()| stream.shutdown(Shutdown::Write))
        .and_then(|()| stream.read_to_end(&mut answer));
    answer
}

fn events(log: &Path, destination: &str) -> Vec<Value> {
    let log = fs::read_to_string(log).unwrap();
    let all = log.lines().map(|line| serde_json::from_str(line).unwrap());
    all.filter(|event: &Value| event["destination"] == destination)
        .collect()
}

fn kinds(events: &[Value]) -> Vec<&Value> {
    events.iter().map(|event| &event["event"]).collect()
}

#[test]
fn the_policy_published_ports_and_the_log_work_through_the_emulated_host() {
    let folder = tempfile::tempdir().unwrap();
    let path = |name| folder.path().join(name);
    let (one, first_server) = https_server("one.test", folder.path());
    let (two, second_server) = https_server("two.test", folder.path());
    let echo = echo_server();
    let (forbidden, denied) = listen();
    let policy = format!(
        "allow = ['one.test:{one}', 'two.test:{two}']
        roots = ['one.test.pem']
        hosts = {{ 'one.test' = '127.0.0.1', 'two.test' = '127.0.0.1' }}
        secret = [
            {{ host = 'one.test:{one}', env = 'TOKEN', prefix = 'Bearer ' }},
            {{ host = 'two.test:{two}', file = 'token', header = 'X-Key' }},
        ]"
    );
    fs::write(path("policy.toml"), policy).unwrap();
    fs::write(path("token"), "s3cret-in-a-file\n").unwrap();
    fs::write(path("log"), "{}\n").unwrap();
    let options = format!(
        "--json --policy policy.toml --audit log --publish 0:8000 --allow db.test:{echo} \
         --resolve db.test=127.0.0.1 --resolve other.test=127.0.0.1 {one} {two} {echo} {denied}"
    );
    let mut command = spacelet_run(&["-c", GUEST]);
    command.args(options.split(' ')).current_dir(&folder);
    command.env("TOKEN", "s3cret-in-a-variable");
    let mut run = Running::start(command.env("SSL_CERT_FILE", "two.test.pem"));

    let mut stderr = BufReader::new(run.0.stderr.take().unwrap());
    let mut line = String::new();
    stderr.read_line(&mut line).unwrap();
    let published = line
        .strip_prefix("spacelet: listening on ")
        .and_then(|rest| rest.strip_suffix(" for the sandbox's port 8000\n"))
        .expect(&line);
    assert!(published.starts_with("127.0.0.1:"));
    let stderr = read_in_background(stderr);
    // The guest listens only after its input has ended.
    assert_eq!(exchange(published, b"early"), b"");
    drop(run.0.stdin.take());
    let sent = pattern(1 << 20);
    let mut answer = Vec::new();
    while answer.is_empty() && run.0.try_wait().unwrap().is_none() {
        thread::sleep(std::time::Duration::from_millis(300));
        answer = exchange(published, &sent);
    }
    let output = run.output();
    let stderr = text(&stderr.join().unwrap());

    let result: Value = serde_json::from_slice(&output.stdout).expect(&stderr);
    assert_eq!(result["stdout"], "hi\nhi\nechoed\nreset\n", "{result}");
    assert!(output.status.success() && answer == sent, "{result}");
    let headers = [first_server, second_server].map(|server| server.join().unwrap());
    assert!(headers[0].contains(&"authorization: bearer s3cret-in-a-variable".into()));
    assert!(headers[1].contains(&"x-key: s3cret-in-a-file".into()));

    forbidden.set_nonblocking(true).unwrap();
    assert_eq!(
        forbidden.accept().unwrap_err().kind(),
        ErrorKind::WouldBlock
    );
    let other = format!("other.test:{denied}");
    let reason = "no rule allows it";
    let flag = format!("--allow {other}");
    let denial = json!({
        "destination": other, "unreachable": false, "reason": reason, "flag": flag, "count": 1,
    });
    assert_eq!(result["denied"], json!([denial]));
    let hint = format!("spacelet: denied {other}: {reason}; to allow it, add {flag}\n");
    assert!(stderr.ends_with(&hint), "{stderr}");

    let log = fs::read_to_string(path("log")).unwrap();
    assert!(log.starts_with("{}\n") && !log.contains("s3cret"));
    assert_eq!(kinds(&events(&path("log"), &other)), ["deny"]);
    let echoed = events(&path("log"), &format!("db.test:{echo}"));
    assert_eq!(kinds(&echoed), ["allow", "close"]);
    assert_eq!(echoed[1]["bytes_sent"], 1 << 20);
}

/// The emulated host stands in for a machine with KVM, so the client is on it too.
#[test]
fn ports_are_published_and_lost_events_reported_where_kvm_is_usable() {
    // This only builds the template.
    spacelet_run(&[]);
    let script = r#"
        guest='import socket
server = socket.create_server(("127.0.0.1", 8000))
denied = socket.create_connection(("a.test", 80))
denied.sendall(b"GET / HTTP/1.0\r\n\r\n")
denied.recv(1)
print(flush=True)
server.accept()[0].sendall(bytes(1000000))'
        "$0" run --publish 8080:8000 --audit /dev/full -c "$guest" |
            { read -r && wc -c </dev/tcp/127.0.0.1/8080; }
        echo "${PIPESTATUS[0]}""#;
    let mut command = spacelet(&["with-kvm", "--", "bash", "-c", script, BINARY]);
    let output = Running::start(&mut command).output();
    let stderr = text(&output.stderr);
    assert_eq!(text(&output.stdout), "1000000\n125\n", "{stderr}");
    for words in [
        "add --allow a.test",
        "No space left",
        "lacks 1 of its events",
    ] {
        assert!(stderr.contains(words), "{stderr}");
    }
}
