//! `git clone` from a server that demands a token, which only the proxy has.

use std::fs;
use std::io::Write;
use std::path::Path;
use std::process::Command;

use hyper::body::Bytes;
use hyper::{Request, Response};
use spacelet_vmm::Status;
use spacelet_vmm::proxy::Secret;

use super::internet::{Internet, SITE};
use super::web::{Web, empty};
use crate::processes::Running;
use crate::support::*;

const TOKEN: &str = "test-token-5f1c9e";
/// `git:` and the token, in Base64.
const CREDENTIALS: &str = "Z2l0OnRlc3QtdG9rZW4tNWYxYzll";

/// Git, without this machine's configuration.
fn git(repository: &Path) -> Command {
    let mut command = Command::new("git");
    command.current_dir(repository).env_clear();
    command.env("PATH", std::env::var_os("PATH").unwrap());
    command.env("GIT_CONFIG_NOSYSTEM", "1");
    command
}

fn make_repository(folder: &Path) {
    fs::write(folder.join("README"), "private\n").unwrap();
    let commit = "-c user.name=test -c user.email=test@example.com commit -q -m Start";
    for arguments in ["init -q -b main", "add README", commit] {
        let status = git(folder).args(arguments.split(' ')).status();
        assert!(status.unwrap().success());
    }
}

/// Runs `git http-backend` as a CGI program.
fn smart_http(repository: &Path, request: &Request<Bytes>) -> Response<Bytes> {
    let header = |name| {
        request
            .headers()
            .get(name)
            .map_or("", |value| value.to_str().unwrap())
    };
    if header("authorization") != format!("Basic {CREDENTIALS}") {
        return empty(401);
    }
    let mut command = git(repository);
    command.arg("http-backend").envs([
        ("GIT_HTTP_EXPORT_ALL", "1"),
        ("GIT_PROJECT_ROOT", repository.to_str().unwrap()),
        ("REQUEST_METHOD", request.method().as_str()),
        ("PATH_INFO", request.uri().path()),
        ("QUERY_STRING", request.uri().query().unwrap_or("")),
        ("CONTENT_TYPE", header("content-type")),
        ("HTTP_CONTENT_ENCODING", header("content-encoding")),
        ("HTTP_GIT_PROTOCOL", header("git-protocol")),
    ]);
    let mut backend = Running::start(&mut command);
    backend
        .0
        .stdin
        .take()
        .unwrap()
        .write_all(request.body())
        .unwrap();
    let mut reply = Vec::new();
    std::io::copy(&mut backend.0.stdout.take().unwrap(), &mut reply).unwrap();

    let head_length = find(&reply, "\r\n\r\n").unwrap();
    let mut response = Response::builder();
    for line in text(&reply[..head_length]).lines() {
        let (name, value) = line.split_once(": ").unwrap();
        response = response.header(name, value);
    }
    response
        .body(reply[head_length + 4..].to_vec().into())
        .unwrap()
}

fn find(bytes: &[u8], part: &str) -> Option<usize> {
    bytes
        .windows(part.len())
        .position(|window| window == part.as_bytes())
}

#[test]
fn git_clones_with_a_token_that_the_guest_never_holds() {
    let repository = tempfile::tempdir().unwrap();
    make_repository(repository.path());
    let internet = Internet::new();
    let web = Web::start(&internet, SITE, move |request| {
        smart_http(repository.path(), &request)
    });
    let mut policy = web.allowed();
    let secret = Secret::new(TOKEN).with_basic_user("git");
    policy.secret(SITE.name, "Authorization", &secret).unwrap();
    policy.trust(&web.certificate_pem).unwrap();
    let sandbox = internet.sandbox(policy);

    let clone = "GIT_TRACE_CURL=~/trace GIT_TRACE_REDACT=0 git clone -q https://site.test/.git copy
        cat copy/README";
    assert_eq!(stdout(&sandbox, bash(clone)), "private\n");
    let fetch = "POST /.git/git-upload-pack HTTP/2.0";
    assert!(web.requests().contains(&fetch.into()));

    // The search runs on the host, since a search in the guest would put the token there.
    let dump = "sudo sh -c 'cat /proc/[0-9]*/environ; tar -c /etc /home /root /run /tmp /var/tmp'";
    let guest = sandbox.run(&bash(dump)).unwrap();
    assert_eq!(
        (guest.outcome.status, guest.outcome.truncated),
        (Status::Exited(0), false)
    );
    let log = String::from_iter(internet.log().events.iter().map(ToString::to_string));
    for (place, bytes) in [("guest", &guest.stdout[..]), ("log", log.as_bytes())] {
        assert!(find(bytes, "POST /.git/git-upload-pack").is_some());
        let leaks = [TOKEN, CREDENTIALS].map(|secret| find(bytes, secret));
        assert_eq!(leaks, [None; 2], "the token is in the {place}");
    }
}
