//! Odd, damaged and hostile answers from a registry.

use std::io::{Read, Write};
use std::time::Duration;

use serde_json::{Value, json};

use crate::sample::{Sample, digest, gzip, plain_layer, zstd};
use crate::server::{Server, redirect, reply};
use crate::support::layer::{file, tar};
use crate::{Importer, layers_of};

fn serve(sample: Sample) -> Server {
    Server::start(move |request| sample.answer(request))
}

fn changed(change: impl FnOnce(&mut Sample)) -> Sample {
    let mut sample = Sample::new();
    change(&mut sample);
    sample
}

fn configured(change: impl FnOnce(&mut Value)) -> Sample {
    Sample::with(&plain_layer(), &plain_layer(), change)
}

fn with_blob(blob: &[u8]) -> Sample {
    Sample::with(&plain_layer(), blob, |_| {})
}

#[test]
fn a_second_import_only_looks_up_the_tag() {
    let importer = Importer::new();
    let server = serve(Sample::new());
    let image = importer.import(&server.reference()).unwrap();
    assert_eq!(image.layers[0].digest, digest(&plain_layer()));
    server.requests();
    assert_eq!(importer.import(&server.reference()).unwrap(), image);
    let paths: Vec<_> = server
        .requests()
        .into_iter()
        .map(|request| format!("{} {}", request.method, request.path))
        .collect();
    assert_eq!(paths, ["GET /v2/", "HEAD /v2/team/app/manifests/latest"]);
}

#[test]
fn several_frames_nested_indexes_and_odd_settings_work() {
    let layer = plain_layer();
    let skippable = b"\x5a\x2a\x4d\x18\x03\0\0\0abc".to_vec();
    let (start, end) = layer.split_at(700);
    let platforms = [
        "unknown/unknown",
        "linux/arm64/v8",
        "windows/amd64",
        "linux/amd64/v3",
        "linux/amd64",
    ];
    for sample in [
        with_blob(&[gzip(start), gzip(end)].concat()),
        with_blob(
            &[
                &skippable[..],
                &zstd(start),
                &skippable,
                &zstd(end),
                &skippable,
            ]
            .concat(),
        ),
        Sample::new().indexed(&platforms).indexed(&[""]),
    ] {
        assert_eq!(layers_of(&serve(sample).reference()), [plain_layer()]);
    }

    let unclosed = &layer[..512 + 3000];
    let settings =
        json!({"Env": ["A=1", "bare", "=x", "B=", "A=2=3"], "User": "", "WorkingDir": null});
    let server = serve(Sample::with(unclosed, unclosed, |config| {
        config["config"] = settings
    }));
    let importer = Importer::new();
    let image = importer.import(&server.reference()).unwrap();
    assert!(
        importer.listing(&image)["hello"]
            .content
            .starts_with("file of 3000 bytes")
    );
    assert_eq!(
        image.env,
        [("A".into(), "2=3".into()), ("B".into(), String::new())]
    );
    assert_eq!((image.user, image.workdir), (None, None));
}

#[test]
fn every_digest_size_and_platform_is_checked() {
    let layer = plain_layer();
    let other = tar(&[file("other", "")]);
    let flipped = |mut sample: Sample, pointer: &str| {
        let digest = sample.top.pointer(pointer).unwrap().as_str().unwrap();
        *sample.blobs.get_mut(digest).unwrap().last_mut().unwrap() ^= 1;
        sample
    };
    let cases = [
        (
            flipped(Sample::new(), "/layers/0/digest"),
            "/team/app: it is corrupt",
        ),
        (flipped(Sample::new(), "/config/digest"), "it is corrupt"),
        (
            flipped(Sample::new().indexed(&[""]), "/manifests/0/digest"),
            "it is corrupt",
        ),
        (with_blob(&gzip(&other)), "once unpacked, it is corrupt"),
        (with_blob(&gzip(&layer)[..40]), "cut short"),
        (with_blob(&zstd(&layer)[..40]), "cut short"),
        (with_blob(b"\xfd7zXZ\0"), "cut short"),
        (Sample::with(b"text", b"text", |_| {}), "not a tar archive"),
        (
            Sample::with(&layer[..2000], &layer[..2000], |_| {}),
            "cut short",
        ),
        (
            changed(|sample| sample.top["layers"][0]["size"] = json!(100)),
            "longer than the 100 bytes",
        ),
        (
            changed(|sample| sample.top["layers"][0]["size"] = json!(9999)),
            "of 9999 bytes",
        ),
        (
            changed(|sample| sample.top["layers"][0]["size"] = json!(1u64 << 40)),
            "limit of 34359738368 bytes",
        ),
        (
            changed(|sample| sample.top["config"]["size"] = json!(1)),
            "bytes, not 1",
        ),
        (
            changed(|sample| sample.top["config"]["digest"] = json!("sha256:../\n")),
            "\"sha256:../\\n\" is not a sha256",
        ),
        (
            changed(|sample| sample.top["layers"] = json!([])),
            "has 0 layers, but its configuration lists 1",
        ),
        (
            changed(|sample| sample.top["layers"] = json!(vec![&sample.top["layers"][0]; 257])),
            "limit of 256 layers",
        ),
        (
            changed(|sample| sample.top["padding"] = json!(" ".repeat(4 << 20))),
            "limit of 4 MiB",
        ),
        (
            changed(|sample| sample.top["layers"] = json!("\x1b".repeat(9000))),
            "malformed",
        ),
        (
            changed(|sample| sample.top = json!({"schemaVersion": 1})),
            "schema 1",
        ),
        (
            configured(|config| config["architecture"] = json!("arm64")),
            "is for linux/arm64, not linux/amd64",
        ),
        (
            configured(|config| config["config"] = json!({"Env": ["A=\0"]})),
            "NUL",
        ),
        (
            Sample::new().indexed(&["linux/arm/v7", "unknown/unknown", "linux/s390x"]),
            "only for linux/arm/v7, linux/s390x",
        ),
        (
            (0..5).fold(Sample::new(), |sample, _| sample.indexed(&[""])),
            "nested too deeply",
        ),
    ];
    for (sample, expected) in cases {
        Importer::new().refuses(&serve(sample).reference(), expected);
    }

    let manifest = Sample::new().top.to_string();
    let wrong_manifest = Server::start(move |_| reply("200 OK", &[], &manifest));
    Importer::new().refuses(
        &format!("{}@{}", wrong_manifest.reference(), digest(b"pinned")),
        "the manifest: it is corrupt",
    );
    Importer::new().refuses(
        &Server::start(|_| redirect("again")).reference(),
        "redirects too often",
    );
}

#[test]
fn a_cut_or_stalled_download_leaves_nothing() {
    for (stalls, expected) in [
        (false, "cut short after"),
        (true, "the connection has stalled"),
    ] {
        let blob = gzip(&plain_layer());
        let sample = with_blob(&blob);
        let server = Server::with_stream(move |request, mut stream| {
            let mut answer = sample.answer(request);
            let is_layer = request.path.ends_with(&digest(&blob));
            answer.truncate(answer.len() - if is_layer { 20 } else { 0 });
            stream.write_all(&answer).unwrap();
            if is_layer && stalls {
                stream
                    .set_read_timeout(Some(Duration::from_secs(30)))
                    .unwrap();
                let _ = stream.read(&mut [0]);
            }
        });
        let mut importer = Importer::new();
        importer.options.stall_timeout = stalls.then_some(Duration::from_millis(500));
        importer.refuses(&server.reference(), expected);
    }
}

#[test]
fn a_decompression_bomb_is_refused_while_it_streams() {
    // 128 GiB of zeros, in 4 MiB: each block is one byte that is repeated.
    let zeros = [
        &b"\x28\xb5\x2f\xfd\0\x38"[..],
        &b"\x02\0\x10\0".repeat(1 << 20),
    ]
    .concat();
    let after = |start: Vec<u8>| serve(with_blob(&[zstd(&start), zeros.clone()].concat()));
    let mut importer = Importer::new();
    importer.refuses(
        &after(file("bomb", "").size(128 << 30).blocks()).reference(),
        "limit of 34359738368 bytes",
    );

    importer.options.limits.bytes = 5 << 20;
    importer.options.limits.entries = 10;
    importer.refuses(&after(plain_layer()).reference(), "limit of 5242880 bytes");
    importer.refuses(
        &after(file("a", "").blocks().repeat(11)).reference(),
        "limit of 10 files",
    );
}
