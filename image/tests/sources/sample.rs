//! Images that are written by hand, for what real tools will not make.

use std::collections::BTreeMap;
use std::fs;
use std::io::Write;
use std::path::Path;

use ruzstd::encoding::{CompressionLevel, compress_to_vec};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::server::{Request, reply};
use crate::support::layer::{file, tar};

pub fn digest(bytes: &[u8]) -> String {
    format!("sha256:{:x}", Sha256::digest(bytes))
}

pub fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

pub fn zstd(bytes: &[u8]) -> Vec<u8> {
    compress_to_vec(bytes, CompressionLevel::Fastest)
}

pub fn plain_layer() -> Vec<u8> {
    tar(&[file("hello", "hello ".repeat(500))])
}

/// An image with one layer.
#[derive(Clone)]
pub struct Sample {
    pub blobs: BTreeMap<String, Vec<u8>>,
    /// What the tag names: a manifest or an index.
    pub top: Value,
}

impl Sample {
    pub fn new() -> Self {
        Self::with(&plain_layer(), &plain_layer(), |_| {})
    }

    pub fn with(tar: &[u8], blob: &[u8], change_config: impl FnOnce(&mut Value)) -> Self {
        let mut config =
            json!({"os": "linux", "architecture": "amd64", "rootfs": {"diff_ids": [digest(tar)]}});
        change_config(&mut config);
        let mut sample = Self {
            blobs: BTreeMap::new(),
            top: Value::Null,
        };
        let config = sample.add(config.to_string().as_bytes());
        let layer = sample.add(blob);
        sample.top = json!({"schemaVersion": 2, "config": config, "layers": [layer]});
        sample
    }

    fn add(&mut self, blob: &[u8]) -> Value {
        self.blobs.insert(digest(blob), blob.into());
        json!({"digest": digest(blob), "size": blob.len()})
    }

    /// Puts an index on top. Its entry for linux/amd64, or with no platform, is the image.
    pub fn indexed(mut self, platforms: &[&str]) -> Self {
        let real = self.add(self.top.to_string().as_bytes());
        let entry = |platform: &&str| {
            let mut entry = match *platform {
                "" | "linux/amd64" => real.clone(),
                _ => json!({"digest": digest(b"absent"), "size": 6}),
            };
            if let [os, architecture, variant @ ..] = &platform.split('/').collect::<Vec<_>>()[..] {
                entry["platform"] =
                    json!({"os": os, "architecture": architecture, "variant": variant.first()});
            }
            entry
        };
        self.top = json!({"schemaVersion": 2, "manifests": platforms.iter().map(entry).collect::<Vec<_>>()});
        self
    }

    /// What a registry would answer.
    pub fn answer(&self, request: &Request) -> Vec<u8> {
        match request.path.rsplit('/').next().unwrap() {
            "" | "latest" => {
                let manifest = self.top.to_string();
                let stated = digest(manifest.as_bytes());
                let mut response =
                    reply("200 OK", &[("Docker-Content-Digest", &stated)], &manifest);
                if request.method == "HEAD" {
                    response.truncate(response.len() - manifest.len());
                }
                response
            }
            name if self.blobs.contains_key(name) => reply("200 OK", &[], &self.blobs[name]),
            _ => reply("404 Not Found", &[], ""),
        }
    }

    pub fn write_layout(self, folder: &Path) {
        let indexed = self.indexed(&[""]);
        fs::create_dir_all(folder.join("blobs/sha256")).unwrap();
        fs::write(folder.join("oci-layout"), "{}").unwrap();
        fs::write(folder.join("index.json"), indexed.top.to_string()).unwrap();
        for (digest, blob) in indexed.blobs {
            fs::write(folder.join("blobs").join(digest.replace(':', "/")), blob).unwrap();
        }
    }
}
