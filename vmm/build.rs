//! Builds guest-init, the zygote and the mounts' server as static programs, for the library to embed.
//! Embedders then have nothing to install, and workers start from a clean process that holds none of
//! their memory.

use std::error::Error;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use sha2::{Digest, Sha256};

const TARGET: &str = "x86_64-unknown-linux-gnu";
const PROFILE: &str = "embedded";
const SOURCES: [&str; 9] = [
    "Cargo.lock",
    "Cargo.toml",
    "devices",
    "guest-init",
    "store",
    "vmm/error",
    "vmm/machine",
    "vmm/mount",
    "vmm/worker",
];

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=build.rs");
    let workspace = Path::new(&env::var("CARGO_MANIFEST_DIR")?).join("..");
    if !workspace.join("guest-init/Cargo.toml").exists() {
        return Err("spacelet-vmm needs its whole workspace; depend on it by git URL or by path, not vendored".into());
    }
    let out = PathBuf::from(env::var("OUT_DIR")?);
    for source in SOURCES {
        println!("cargo::rerun-if-changed=../{source}");
    }

    let target_dir = nested_target_dir(&out);
    // Built separately, so that neither gets the features of the other's dependencies.
    let builds = [
        ("spacelet-guest-init", "spacelet-guest-init"),
        ("spacelet-zygote", "spacelet-worker"),
        ("spacelet-mount-server", "spacelet-worker"),
    ];
    for (program, package) in builds {
        let status = nested_cargo(&workspace, &target_dir)?
            .args(["--package", package, "--bin", program])
            .status()?;
        if !status.success() {
            return Err(format!(
                "cannot build {program}; it needs a C compiler and glibc's libc.a"
            )
            .into());
        }
        fs::copy(
            target_dir.join(TARGET).join(PROFILE).join(program),
            out.join(program),
        )?;
    }

    // Snapshots are keyed on this: they hold guest-init, and the zygote decides what they mean.
    let mut digest = Sha256::new();
    for program in ["spacelet-guest-init", "spacelet-zygote"] {
        digest.update(fs::read(out.join(program))?);
    }
    println!("cargo::rustc-env=EMBEDDED_DIGEST={:x}", digest.finalize());
    Ok(())
}

/// A folder in the outer build's target folder, if that can be found, so that all its profiles
/// share one nested build.
fn nested_target_dir(out: &Path) -> PathBuf {
    let outer = out
        .ancestors()
        .take(6)
        .find(|folder| folder.join(".rustc_info.json").exists());
    outer.unwrap_or(out).join("spacelet-embedded")
}

fn nested_cargo(workspace: &Path, target_dir: &Path) -> Result<Command, env::VarError> {
    let mut cargo = Command::new(env::var("CARGO")?);
    cargo.current_dir(workspace);
    cargo
        .args([
            "build",
            // The sources may be in Cargo's own checkout, which a build must not change.
            "--locked",
            "--profile",
            PROFILE,
            "--target",
            TARGET,
            "--target-dir",
        ])
        .arg(target_dir);
    // Flags for the outer build, such as clippy's or a coverage tool's, must not reach this build.
    for (name, _) in env::vars_os() {
        let outer = [
            "CARGO_FEATURE_",
            "CARGO_CFG_",
            "RUSTC_WORKSPACE_WRAPPER",
            "RUSTFLAGS",
        ];
        if outer
            .iter()
            .any(|prefix| name.to_string_lossy().starts_with(prefix))
        {
            cargo.env_remove(name);
        }
    }
    cargo.env("CARGO_ENCODED_RUSTFLAGS", "-Ctarget-feature=+crt-static");
    // A build folder shared with the outer build would wait for its lock for ever.
    cargo.env("CARGO_BUILD_BUILD_DIR", target_dir);
    Ok(cargo)
}
