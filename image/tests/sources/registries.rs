//! Images from umoci and skopeo, served by docker-registry.

use std::cell::RefCell;
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;
use std::process::Command;
use std::sync::Arc;
use std::{env, fs};

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::json;
use spacelet_image::cache::Progress;
use spacelet_image::source::import;

use crate::server::{Server, relay};
use crate::support::images::{self, busybox_layout, layout};
use crate::support::layer::{file, tar};
use crate::support::listing::{assert_as_unpacked, of_folder, umoci_unpack};
use crate::support::registry::{Access, PASSWORD, Registry, USER};
use crate::support::run;
use crate::{Importer, layers_of};

#[test]
fn a_pulled_image_equals_what_umoci_unpacks() {
    let importer = Importer::new();
    let layout = busybox_layout(importer.path());
    let registry = Registry::start(importer.path(), Access::Open);
    let reference = registry.push(&layout, "team/app:1", &[]);

    let steps = RefCell::new(Vec::new());
    let report = |step| steps.borrow_mut().push(step);
    let image = import(
        &reference,
        importer.path(),
        &importer.cache(),
        &importer.options,
        &report,
    )
    .unwrap();
    let listing = importer.listing(&image);
    assert_as_unpacked(
        &listing,
        &of_folder(&umoci_unpack(&layout, importer.path())),
    );
    assert_eq!(listing["opt/app/setuid"].owner, (3_000_000, 4_000_000_000));
    assert_eq!(
        image.env,
        images::ENV.map(|(name, value)| (name.into(), value.into()))
    );
    assert_eq!(
        (image.user.as_deref(), image.workdir.as_deref()),
        (Some(images::USER), Some(images::WORKDIR))
    );

    let largest = registry.blobs().remove(0);
    let mut bytes = fs::read(&largest).unwrap();
    let steps = steps.take();
    let name = "downloading layer 1 of 3".into();
    let size = bytes.len() as u64;
    assert!(
        steps.contains(&Progress::Step {
            name,
            count: Some((size, size))
        }),
        "{steps:?}"
    );
    assert!(
        steps
            .iter()
            .all(|step| matches!(step, Progress::Step { .. }))
    );

    bytes[size as usize / 2] ^= 1;
    fs::write(&largest, bytes).unwrap();
    assert_eq!(importer.import(&reference).unwrap(), image);
    Importer::new().refuses(&reference, "layer 1 of 127.0.0.1");
    Importer::new().refuses(
        &format!("{}/team/app:2", registry.address),
        "404 Not Found: \"manifest unknown\"",
    );
}

#[test]
fn docker_manifests_zstd_layers_and_pinned_digests_work() {
    let importer = Importer::new();
    let members = vec![file("a", "text")];
    let layout = layout(importer.path(), std::slice::from_ref(&members), &[]);
    let registry = Registry::start(importer.path(), Access::Open);
    let digest_file = importer.path().join("digest");
    let digest_option = format!("--digestfile={}", digest_file.display());
    let zstd = ["--dest-compress", "--dest-compress-format=zstd"];
    for (name, options) in [
        ("zstd", &zstd[..]),
        ("docker", &["--format=v2s2", &digest_option]),
    ] {
        assert_eq!(
            layers_of(&registry.push(&layout, name, options)),
            [tar(&members)]
        );
    }
    let is_zstd = |path| {
        fs::read(path)
            .unwrap()
            .starts_with(&[0x28, 0xb5, 0x2f, 0xfd])
    };
    assert!(registry.blobs().into_iter().any(is_zstd));
    let digest = fs::read_to_string(digest_file).unwrap();
    let pinned = format!("docker://{}/docker:ignored@{digest}", registry.address);
    assert_eq!(layers_of(&pinned), [tar(&members)]);
}

#[test]
fn a_password_comes_from_dockers_file_or_the_options() {
    let home = Importer::new();
    let registry = Registry::start(home.path(), Access::Password);
    let reference = registry.push(
        &layout(home.path(), &[vec![file("a", "")]], &[]),
        "app",
        &[],
    );
    let with_file = |text: String| {
        let importer = Importer::new();
        fs::write(importer.path().join("config.json"), text).unwrap();
        importer
    };
    let host = &registry.address;
    let url = format!("http://{}/v2/", registry.address);
    let auth = json!({"auth": BASE64_STANDARD.encode(format!("{USER}:{PASSWORD}"))});
    for text in [
        json!({"auths": {host: auth}}).to_string(),
        format!(
            "\u{feff}{}",
            json!({"auths": {url: auth}, "credsStore": "absent"})
        ),
        json!({"auths": {host: {"username": USER, "password": PASSWORD}}}).to_string(),
    ] {
        assert_eq!(with_file(text).import(&reference).unwrap().layers.len(), 1);
    }

    home.refuses(&reference, "config.json has no credentials for 127.0.0.1");
    for (config, expected) in [
        (json!({"auths": {"other.test": auth}}), "has no credentials"),
        (
            json!({"auths": {host: {}}, "credsStore": "absent"}),
            "\"docker-credential-absent\" is not installed",
        ),
        (
            json!({"auths": {host: {"auth": "s3cret"}}}),
            "not USER:PASSWORD",
        ),
        (json!({"auths": {host: "s3cret"}}), "malformed at line 1"),
    ] {
        assert!(
            !with_file(config.to_string())
                .refuses(&reference, expected)
                .contains("s3cret")
        );
    }
    let mut wrong =
        with_file(json!({"auths": {host: {"username": USER, "password": "x"}}}).to_string());
    wrong.refuses(&reference, "access is denied");
    wrong.options.credentials = Some((USER.into(), PASSWORD.into()));
    wrong.import(&reference).unwrap();
}

/// The environment can be set only for a new process, so this test runs itself again.
#[test]
fn the_environment_gives_roots_a_proxy_and_credential_helpers() {
    if let Ok(addresses) = env::var("TEST_REGISTRIES") {
        let (with_tls, with_password) = addresses.split_once(' ').unwrap();
        return pull_with_the_environment(with_tls, with_password);
    }
    let home = Importer::new();
    let openssl = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test -keyout key.pem \
        -out certificate.pem -addext basicConstraints=CA:FALSE -addext subjectAltName=IP:127.0.0.1,DNS:registry.test";
    run(Command::new("openssl")
        .args(openssl.split(' '))
        .current_dir(home.path()));
    let [with_tls, with_password] =
        [Access::Tls, Access::Password].map(|access| Registry::start(home.path(), access));
    let reference = with_tls.push(
        &layout(home.path(), &[vec![file("a", "")]], &[]),
        "app",
        &[],
    );
    home.refuses(&reference, "certificate");

    let address = with_tls.address.clone();
    let proxy = Server::with_stream(move |_, mut stream| {
        stream.write_all(b"HTTP/1.1 200 OK\r\n\r\n").unwrap();
        relay(stream, &address);
    });
    let helper = home.path().join("docker-credential-test");
    let host = &with_password.address;
    let login = json!({"Username": USER, "Secret": PASSWORD});
    fs::write(
        &helper,
        format!("#!/bin/sh\n[ \"$1 $(/bin/cat)\" = 'get {host}' ] && echo '{login}'\n"),
    )
    .unwrap();
    fs::set_permissions(helper, fs::Permissions::from_mode(0o755)).unwrap();
    let config = json!({"credsStore": "absent", "credHelpers": {host: "test"}});
    fs::write(home.path().join("config.json"), config.to_string()).unwrap();

    let mut again = Command::new(env::current_exe().unwrap());
    again
        .args(["--exact", std::thread::current().name().unwrap()])
        .env_clear();
    again.env("TEST_REGISTRIES", format!("{} {host}", with_tls.address));
    again.env("SSL_CERT_FILE", home.path().join("certificate.pem"));
    again.env("HTTPS_PROXY", format!("http://{}", proxy.address));
    run(again
        .env("PATH", home.path())
        .env("DOCKER_CONFIG", home.path()));
    let mut tunnels: Vec<_> = proxy
        .requests()
        .into_iter()
        .map(|request| request.path)
        .collect();
    tunnels.dedup();
    assert_eq!(
        tunnels,
        ["registry.test:443", "other.test:443", "registry.test:5000"]
    );
}

fn pull_with_the_environment(with_tls: &str, with_password: &str) {
    let expected = [tar(&[file("a", "")])];
    assert_eq!(layers_of(&format!("{with_tls}/app")), expected);
    assert_eq!(layers_of("registry.test/app"), expected);
    Importer::new().refuses("other.test/app", "certificate");

    let mut importer = Importer::new();
    importer.options.docker_config = None;
    importer.import(&format!("{with_password}/app")).unwrap();

    let mut importer = Importer::new();
    importer.options.dial = Some(Arc::new(|host, port| {
        assert_eq!(
            env::var("HTTPS_PROXY").unwrap(),
            format!("http://{host}:{port}")
        );
        let (ours, theirs) = UnixStream::pair()?;
        relay(ours, &format!("{host}:{port}"));
        Ok(theirs)
    }));
    importer.import("registry.test:5000/app").unwrap();
}
