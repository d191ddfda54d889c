//! What the policy doesn't allow goes nowhere, and the guest, the result and the log say why.

use std::io::{self, Write};

use spacelet_vmm::proxy::{EventKind, Policy};
use spacelet_vmm::{Output, Status};

use super::internet::{Internet, SITE, Site};
use super::web::Web;
use crate::processes::wait_until;
use crate::running::FnWriter;
use crate::support::*;

const OTHER: Site = Site {
    name: "other.test",
    address: "198.51.100.1",
};

fn denied(output: &Output) -> Vec<String> {
    Vec::from_iter(output.outcome.denied.iter().map(ToString::to_string))
}

#[test]
fn a_server_that_is_not_allowed_is_neither_looked_up_nor_dialled() {
    let internet = Internet::new();
    let site = Web::hello(&internet, SITE);
    let other = Web::hello(&internet, OTHER);
    let sandbox = internet.sandbox(site.allowed());
    let code = r"
        curl -sS -w '%{http_code}\n' http://{other.test,198.51.100.1}/ https://other.test/
        exec 3<>/dev/tcp/site.test/22 && read -r <&3";
    let output = sandbox.run(&bash(code)).unwrap();

    let denials = [
        ("other.test:80", "other.test"),
        ("198.51.100.1:80", "198.51.100.1"),
        ("other.test:443", "other.test"),
        ("site.test:22", "site.test:22"),
    ]
    .map(|(to, rule)| format!("denied {to}: no rule allows it; to allow it, add --allow {rule}"));
    assert_eq!(denied(&output), denials);
    let [by_name, by_address, ..] = &denials;
    assert_eq!(
        text(&output.stdout),
        format!("Spacelet {by_name}\n403\nSpacelet {by_address}\n403\n000\n")
    );
    let errors = text(&output.stderr);
    assert!(errors.contains("alert access denied"), "{errors}");
    assert!(errors.contains("Connection reset by peer"), "{errors}");

    let next = sandbox.run(&bash("true")).unwrap();
    assert_eq!(next.outcome.denied, []);
    assert_eq!((site.connections(), other.connections()), (0, 0));
    let log = internet.log();
    assert_eq!((log.queries.len(), log.dials.len()), (0, 0));
    let kinds = Vec::from_iter(log.events.iter().map(|event| event.kind));
    assert_eq!(kinds, [EventKind::Deny; 4]);
}

#[test]
fn another_site_on_the_allowed_address_receives_nothing() {
    let internet = Internet::new();
    let other = Web::hello(&internet, OTHER);
    let front_ends = [80, 443].map(|port| {
        internet.serve(SITE, port, |stream| {
            let mut received = Vec::new();
            // It may end with a reset.
            let _ = io::copy(&mut &stream, &mut received);
            Ok(received)
        })
    });
    let code = r"
        curl -sS -w '%{http_code}\n' -H 'Host: other.test' http://site.test/ \
            --next -sS --connect-to ::site.test: https://other.test/";
    let sandbox = internet.sandbox(SITE.allowed_on("80,443"));
    let output = sandbox.run(&bash(code)).unwrap();

    let [by_host, by_sni] = &denied(&output)[..] else {
        panic!("{output:?}");
    };
    for (denial, port) in [(by_host, 80), (by_sni, 443)] {
        let start = format!("denied site.test:{port}: ");
        assert!(
            denial.starts_with(&start) && denial.contains(OTHER.name),
            "{denial}"
        );
    }
    assert_eq!(text(&output.stdout), format!("Spacelet {by_host}\n403\n"));
    assert!(text(&output.stderr).contains("alert access denied"));
    for front_end in front_ends {
        assert_eq!(front_end.result().unwrap(), b"");
    }
    assert_eq!(other.connections(), 0);
    assert_eq!(internet.log().queries, [SITE.name; 2]);
}

#[test]
fn a_new_policy_cuts_a_live_connection_and_opens_others() {
    let internet = Internet::new();
    let other = Web::hello(&internet, OTHER);
    let server = internet.serve(SITE, 7000, |mut stream| {
        stream.write_all(b"ready\n")?;
        io::read_to_string(stream)
    });
    let sandbox = internet.sandbox(SITE.allowed_on("7000"));
    let program = bash(r#"exec </dev/tcp/site.test/7000; read -r && echo "$REPLY" && read -r"#);
    let mut replace = FnWriter(|_: &[u8]| {
        sandbox.set_policy(other.allowed());
        Ok(())
    });
    let mut errors = Vec::new();
    let outcome = sandbox
        .stream(&program, None, &mut replace, &mut errors)
        .unwrap();

    assert_eq!(outcome.status, Status::Exited(1));
    assert!(text(&errors).contains("Connection reset by peer"));
    assert_eq!(outcome.denied[0].destination, "site.test:7000");
    assert_eq!(server.result().unwrap(), "");
    assert_eq!(stdout(&sandbox, bash("curl -sS other.test")), "hello\n");
}

#[test]
fn sandboxes_keep_their_own_policy_and_their_own_audit_events() {
    let internet = Internet::new();
    let _server = internet.serve(SITE, 7000, |mut stream| {
        stream.write_all(b"ready\n")?;
        io::read_to_string(stream)
    });
    let open = internet.sandbox(SITE.allowed_on("7000"));
    let closed = internet.sandbox(Policy::default());
    let program = bash("exec 3<>/dev/tcp/site.test/7000; read -r <&3 && echo bye >&3");
    let statuses = [&closed, &open].map(|sandbox| sandbox.run(&program).unwrap().outcome.status);
    assert_eq!(statuses, [Status::Exited(1), Status::Exited(0)]);

    wait_until("the close is logged", || internet.log().events.len() >= 3);
    let events = internet.log().events.clone();
    let summary = events.iter().map(|event| (&*event.sandbox, event.kind));
    assert_eq!(
        Vec::from_iter(summary),
        [
            (closed.id(), EventKind::Deny),
            (open.id(), EventKind::Allow),
            (open.id(), EventKind::Close)
        ]
    );
    assert_ne!(closed.id(), open.id());
    let close = &events[2];
    assert_eq!(close.destination, "site.test:7000");
    assert_eq!(close.rule.as_deref(), Some("site.test:7000"));
    assert_eq!(close.address, SITE.address.parse().ok());
    assert_eq!((close.bytes_sent, close.bytes_received), (4, 6));
}
