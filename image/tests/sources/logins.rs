//! Tokens and redirects.

use std::fs;
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use serde_json::json;

use crate::Importer;
use crate::sample::Sample;
use crate::server::{Request, Server, redirect, relay, reply};

/// `user:secret`
const BASIC: &str = "Basic dXNlcjpzZWNyZXQ=";

fn bearer_challenge(realm: &str) -> Vec<u8> {
    let challenge =
        format!(r#"Bearer scope="repository:x:pull,push", Realm="{realm}",service="a \"b\"""#);
    reply("401 Unauthorized", &[("WWW-Authenticate", &challenge)], "")
}

fn logged_in() -> Importer {
    let mut importer = Importer::new();
    importer.options.credentials = Some(("user".into(), "secret".into()));
    importer
}

/// A token service, and a registry that takes each of its tokens only once.
fn with_tokens(is_granted: fn(&Request) -> bool) -> (Server, Server) {
    let uses = Arc::new(AtomicU32::new(0));
    let seen = uses.clone();
    let tokens = Server::start(move |request| {
        let key = if request.body.is_empty() {
            "token"
        } else {
            "access_token"
        };
        if !is_granted(request) {
            return reply("401 Unauthorized", &[], "");
        }
        reply(
            "200 OK",
            &[],
            json!({key: format!("t{}", seen.load(SeqCst))}).to_string(),
        )
    });
    let realm = format!("http://{}/token", tokens.address);
    let sample = Sample::new();
    let registry = Server::start(move |request| {
        if request.header("authorization") != format!("Bearer t{}", uses.load(SeqCst)) {
            return bearer_challenge(&realm);
        }
        uses.fetch_add(1, SeqCst);
        sample.answer(request)
    });
    (tokens, registry)
}

#[test]
fn tokens_are_fetched_anonymously_and_again_when_they_expire() {
    let (tokens, registry) = with_tokens(|request| request.header("authorization").is_empty());
    let importer = Importer::new();
    fs::write(
        importer.path().join("config.json"),
        r#"{"credsStore": "absent"}"#,
    )
    .unwrap();
    importer.import(&registry.reference()).unwrap();
    let paths: Vec<_> = tokens
        .requests()
        .into_iter()
        .map(|request| request.path)
        .collect();
    assert_eq!(
        paths,
        ["/token?scope=repository%3Ateam%2Fapp%3Apull&service=a%20%22b%22"; 4]
    );
}

#[test]
fn a_password_or_an_identity_token_is_exchanged_for_a_token() {
    let (_, registry) = with_tokens(|request| {
        let has = |field| request.body.split('&').any(|pair| pair == field);
        request.header("authorization") == BASIC
            || has("grant_type=refresh_token") && has("refresh_token=identity")
    });
    logged_in().import(&registry.reference()).unwrap();

    let importer = Importer::new();
    importer.refuses(&registry.reference(), "needs a login");
    let config =
        json!({"auths": {&registry.address: {"auth": "dXNlcjo=", "identitytoken": "identity"}}});
    fs::write(importer.path().join("config.json"), config.to_string()).unwrap();
    importer.import(&registry.reference()).unwrap();
}

/// A registry that wants a password, and sends blobs on to `storage` by way of a path of its own.
fn redirecting(storage: String) -> Server {
    let sample = Sample::new();
    Server::start(
        move |request| match request.path.rsplit_once('/').unwrap() {
            _ if request.header("authorization") != BASIC => reply(
                "401 Unauthorized",
                &[("WWW-Authenticate", "Basic realm=x")],
                "",
            ),
            ("/v2/team/app/blobs", digest) => redirect(&format!("/moved/{digest}")),
            ("/moved", digest) => redirect(&format!("{storage}/signed?key=s3cret/{digest}")),
            _ => sample.answer(request),
        },
    )
}

#[test]
fn credentials_do_not_follow_a_redirect_to_another_server() {
    let storage = Server::start(|request| Sample::new().answer(request));
    let registry = redirecting(format!("http://{}", storage.address));
    logged_in().import(&registry.reference()).unwrap();
    let requests = storage.requests();
    assert_eq!(
        requests
            .iter()
            .map(|request| request.header("authorization"))
            .collect::<Vec<_>>(),
        ["", ""]
    );

    let challenger = Server::start(|request| {
        bearer_challenge(&format!("http://{}/token", request.header("host")))
    });
    let registry = redirecting(format!("//{}", challenger.address));
    assert!(
        !logged_in()
            .refuses(&registry.reference(), "401 Unauthorized")
            .contains("s3cret")
    );
    assert_eq!(challenger.requests().len(), 1);
}

#[test]
fn dial_replaces_the_network_and_plain_http_stays_on_loopback() {
    let through = |server: Server| {
        let mut importer = logged_in();
        let dialed = Arc::new(Mutex::new(Vec::new()));
        let record = dialed.clone();
        importer.options.dial = Some(Arc::new(move |host, port| {
            record.lock().unwrap().push(format!("{host}:{port}"));
            let (ours, theirs) = UnixStream::pair()?;
            relay(ours, &server.address);
            Ok(theirs)
        }));
        (importer, dialed)
    };
    let (importer, dialed) = through(Server::start(|request| Sample::new().answer(request)));
    importer.import("localhost:5000/app").unwrap();
    assert_eq!(*dialed.lock().unwrap(), ["localhost:5000"; 5]);

    for server in [
        redirecting("http://plain.test".into()),
        Server::start(|_| bearer_challenge("http://plain.test/token")),
    ] {
        let (importer, dialed) = through(server);
        importer.refuses(
            "localhost:5000/team/app",
            "\"plain.test\", but not over https",
        );
        assert!(
            dialed
                .lock()
                .unwrap()
                .iter()
                .all(|address| address == "localhost:5000")
        );
    }
}
