//! What takes too long on the emulated host for every run. The feature `slow` turns these on.

use std::fs;
use std::sync::Arc;

use hyper::Response;
use spacelet_vmm::{Program, Sandbox, Status};

use super::internet::{Internet, SITE};
use super::web::{Web, empty};
use crate::support::*;

/// Serves a package called `greeting`. Another sandbox makes it, so that the host needs no tools.
fn registry(internet: &Internet, manager: &str) -> Arc<Web> {
    let publisher = internet.sandbox(Default::default());
    publisher.mark_files().unwrap();
    let publish = bash(include_str!("../../programs/publish.sh")).args([manager]);
    stdout(&publisher, publish);
    let folder = tempfile::tempdir().unwrap();
    publisher
        .download_changes(folder.path(), Default::default())
        .unwrap();

    Web::start(internet, SITE, move |request| {
        let path = folder.path().join(&request.uri().path()[1..]);
        let (path, kind) = if path.is_dir() {
            (path.join("index.html"), "text/html")
        } else {
            (path, "application/octet-stream")
        };
        let response = Response::builder().header("content-type", kind);
        match fs::read(path) {
            Ok(file) => response.body(file.into()).unwrap(),
            Err(_) => empty(404),
        }
    })
}

/// Package managers print on both streams, so only the status and the denials count.
#[track_caller]
fn install(sandbox: &Sandbox, program: Program) {
    let output = sandbox.run(&program.timeout(TIMEOUT * 3)).unwrap();
    assert_eq!(
        (output.outcome.status, &output.outcome.denied[..]),
        (Status::Exited(0), &[][..]),
        "{}{}",
        text(&output.stdout),
        text(&output.stderr)
    );
}

#[track_caller]
fn assert_fetched(web: &Web, path: &str) {
    let requests = web.requests();
    let line = format!("GET {path} HTTP/1.1");
    assert!(requests.contains(&line), "{requests:?}");
}

#[test]
fn pip_installs_a_package_that_python_then_imports() {
    let internet = Internet::new();
    let web = registry(&internet, "pip");
    let sandbox = internet.sandbox(web.inspected());
    let index = "https://site.test/simple/";
    let code = "import os; assert os.system('pip install greeting') == 0; import greeting";
    install(&sandbox, python(code).env("PIP_INDEX_URL", index));
    assert_fetched(&web, "/greeting-1.0-py3-none-any.whl");
    assert_eq!(stdout(&sandbox, python("import greeting")), "hello\n");
}

#[test]
fn requests_trusts_the_proxy() {
    let internet = Internet::new();
    let web = Web::hello(&internet, SITE);
    let code = "from pip._vendor import requests; print(requests.get('https://site.test/').text)";
    let sandbox = internet.sandbox(web.inspected());
    assert_eq!(stdout(&sandbox, python(code)), "hello\n\n");
    assert_fetched(&web, "/");
}

#[test]
fn npm_installs_a_package_that_node_then_requires() {
    let internet = Internet::new();
    let web = registry(&internet, "npm");
    let sandbox = internet.sandbox(web.inspected());
    let program = bash("npm install greeting").env("npm_config_registry", "https://site.test/");
    install(&sandbox, program);
    assert_fetched(&web, "/greeting-1.0.0.tgz");
    assert_eq!(
        stdout(&sandbox, javascript("require('greeting')")),
        "hello\n"
    );
}

#[test]
fn apt_get_installs_a_command() {
    let internet = Internet::new();
    let web = registry(&internet, "apt");
    let sandbox = internet.sandbox(web.inspected());
    // Sources come in both kinds, and sudo drops the environment's bundles.
    let code = r#"
        sudo rm -f /etc/apt/sources.list.d/*
        printf 'deb [trusted=yes] %s://site.test/%s ./\n' http empty https debian |
            sudo tee /etc/apt/sources.list
        sudo apt-get update --error-on=any && sudo apt-get install -y greeting"#;
    install(&sandbox, bash(code));
    assert_fetched(&web, "/empty/./Packages");
    assert_fetched(&web, "/debian/greeting.deb");
    assert_eq!(stdout(&sandbox, bash("greeting")), "hello\n");
}

#[test]
fn a_hundred_megabytes_pass_each_way_in_flat_memory() {
    super::bulk::passes_each_way_in_flat_memory(100);
}
