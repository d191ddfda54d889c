//! Layouts, archives and tarballs.

use std::fs;
use std::os::unix::fs::symlink;
use std::process::Command;

use serde_json::json;
use spacelet_image::source::Source;

use crate::sample::{Sample, digest, gzip, plain_layer, zstd};
use crate::support::images::{TAG, layout, umoci};
use crate::support::layer::{self, file, tar};
use crate::support::{run, skopeo_copy};
use crate::{Importer, layers_of};

#[test]
fn text_is_a_path_or_a_reference_and_never_a_guess() {
    let importer = Importer::new();
    let parse = |text| Source::parse(text, importer.path()).unwrap();
    let path = |name, tag: Option<&str>| Source::Path {
        path: importer.path().join(name),
        tag: tag.map(Into::into),
    };
    for name in ["here", "a:b c"] {
        fs::write(importer.path().join(name), "").unwrap();
    }
    assert_eq!(parse("here"), path("here", None));
    assert_eq!(parse("oci:a:b c"), path("a:b c", None));
    assert_eq!(parse("oci-archive:a:b c:v1"), path("a:b c", Some("v1")));
    assert_eq!(
        parse("docker-archive:here:app:1"),
        path("here", Some("app:1"))
    );
    assert_eq!(parse("docker://here"), Source::Registry("here".into()));
    fs::create_dir(importer.path().join("nginx")).unwrap();
    for text in ["nginx", "python:3.12", "team/app", "example.com:5000/a/b:c"] {
        assert_eq!(parse(text), Source::Registry(text.into()));
    }
    let refusal = |text| {
        Source::parse(text, importer.path())
            .unwrap_err()
            .to_string()
    };
    for text in [
        "./x",
        "../x",
        "/no/x",
        "~/x",
        "x/",
        "x.tar",
        "a/x.tar.gz",
        "x.tar:v1",
        "oci:x",
        "oci:",
        "oci::v1",
    ] {
        assert!(refusal(text).contains("no such file"), "{text}");
    }
    for text in [
        "",
        "Upper",
        "a b",
        "a:é",
        "https://example.com/a",
        "docker://",
        "a@sha256:12",
    ] {
        assert!(refusal(text).contains("[HOST/]name"), "{text}");
    }
}

#[test]
fn every_form_that_skopeo_writes_gives_the_same_layers() {
    let home = Importer::new();
    let layers = [vec![file("a", "1")], vec![file("b", "2")]];
    let from = format!("oci:{}:{TAG}", layout(home.path(), &layers, &[]).display());
    let at = |name: &str| format!("{}/{name}", home.path().display());
    let oci = format!("oci-archive:{}:v2", at("oci"));
    let docker = format!("docker-archive:{}:app:1", at("docker"));
    skopeo_copy(&[&from, &oci]);
    skopeo_copy(&[&from, &docker]);
    fs::write(at("gzipped"), gzip(&fs::read(at("docker")).unwrap())).unwrap();
    for text in [
        &from,
        &at("layout"),
        &oci,
        &at("oci"),
        &docker,
        &at("docker"),
        &at("gzipped"),
    ] {
        assert_eq!(
            layers_of(text),
            layers.each_ref().map(|members| tar(members)),
            "{text}"
        );
    }

    umoci(&["new", "--image", &at("layout:empty")]);
    home.refuses(
        "layout",
        "several images, so name one, as in oci:PATH:TAG; its tags are v1, empty",
    );
    home.refuses("docker-archive:docker:app:2", "no tag \"app:2\"");
    assert_eq!(home.import("oci:layout:empty").unwrap().layers, []);
    assert_eq!(
        home.import("oci:layout:v1").unwrap(),
        home.import("docker").unwrap()
    );
}

/// As `docker save` writes it since version 25, with the given name for the layer.
fn saved(layer_name: &str, more: &[layer::Member]) -> Vec<u8> {
    let sample = Sample::new();
    let blob = |digest: &str| format!("blobs/{}", digest.replace(':', "/"));
    let config = blob(sample.top["config"]["digest"].as_str().unwrap());
    let manifest = json!([{"Config": config, "RepoTags": null, "Layers": [layer_name]}]);
    let mut members: Vec<_> = sample
        .blobs
        .iter()
        .map(|(digest, bytes)| file(blob(digest), bytes))
        .collect();
    members.extend([
        file("oci-layout", "{}"),
        file("index.json", "{}"),
        file("manifest.json", manifest.to_string()),
    ]);
    tar(&[&members, more].concat())
}

#[test]
fn names_and_links_work_inside_an_archive_and_never_outside() {
    let importer = Importer::new();
    let archive = importer.path().join("archive");
    let outside = importer.path().join("outside");
    let inside = format!("blobs/{}", digest(&plain_layer()).replace(':', "/"));
    fs::write(
        &archive,
        saved(
            "a/layer.tar",
            &[layer::symlink("a/layer.tar", format!("../{inside}"))],
        ),
    )
    .unwrap();
    assert_eq!(layers_of(archive.to_str().unwrap()), [plain_layer()]);

    fs::write(&outside, plain_layer()).unwrap();
    let outside = outside.to_str().unwrap();
    for name in [outside, "../outside", "link"] {
        fs::write(&archive, saved(name, &[layer::symlink("link", outside)])).unwrap();
        importer.refuses("archive", "is missing");
        let folder = tempfile::tempdir_in(importer.path()).unwrap();
        run(Command::new("tar")
            .arg("-xmf")
            .arg(&archive)
            .current_dir(folder.path()));
        importer.refuses(folder.path().to_str().unwrap(), "leads outside");
    }

    let blob = importer.path().join("layout").join(inside);
    Sample::new().write_layout(&importer.path().join("layout"));
    fs::remove_file(&blob).unwrap();
    importer.refuses("layout", "is missing");
    symlink("../../../outside", &blob).unwrap();
    importer.refuses("layout", "leads outside");
    fs::remove_file(&blob).unwrap();
    run(Command::new("mkfifo").arg(&blob));
    importer.refuses("layout", "not a regular file");
    importer.refuses(
        blob.to_str().unwrap(),
        "neither a regular file nor a folder",
    );
    importer.refuses("./layout/blobs", "not an OCI layout");
}

#[test]
fn a_root_tarball_is_one_layer_if_it_is_whole() {
    let root = tar(&[
        file("manifest.json", r#"{"name": "a web app"}"#),
        file("index.json", "{}"),
    ]);
    for bytes in [root.clone(), gzip(&root), zstd(&root)] {
        let importer = Importer::new();
        let write = |bytes: &[u8]| fs::write(importer.path().join("root"), bytes).unwrap();
        write(&bytes[..bytes.len() / 2]);
        importer.refuses("root", "cut short");
        if bytes != root {
            let mut damaged = bytes.clone();
            *damaged.last_mut().unwrap() ^= 1;
            write(&damaged);
            importer.refuses("root", "checksum");
        }
        write(&bytes);
        let image = importer.import("root").unwrap();
        assert_eq!((image.digest, image.layers.len()), (digest(&bytes), 1));
        assert_eq!(fs::read(&image.layers[0].path).unwrap(), root);
    }

    let importer = Importer::new();
    for (bytes, expected) in [
        (gzip(&root[..1024]), "cut short"),
        (b"FROM x".into(), "not a tar"),
        (b"BZh9".into(), "cut short"),
    ] {
        fs::write(importer.path().join("root"), bytes).unwrap();
        importer.refuses("root", expected);
    }
}
