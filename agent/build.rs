//! Builds the shim that the agent embeds, as a static program so that it runs in any image.

use std::{env, error::Error, fs, path::PathBuf, process::Command};

const PACKAGE: &str = "runyard-shim";
const PROFILE: &str = "shim";

fn main() -> Result<(), Box<dyn Error>> {
    for path in ["shim", "shim-protocol", "../Cargo.toml", "../Cargo.lock"] {
        println!("cargo::rerun-if-changed={path}");
    }
    let target = env::var("TARGET")?;
    let out_folder = PathBuf::from(env::var("OUT_DIR")?);
    // The outer build holds the lock on its own target folder.
    let target_folder = out_folder.join("target");

    // This cargo finds the outer build's jobserver in CARGO_MAKEFLAGS, so the two share one limit on jobs.
    let mut cargo = Command::new(env::var("CARGO")?);
    cargo
        .args(["build", "--package", PACKAGE, "--profile", PROFILE])
        // The outer build has downloaded every crate that the shim needs, and does not say whether it may use the network.
        .args(["--locked", "--offline"])
        // With an explicit target, the flags below do not apply to proc macros, which cannot be static.
        .args(["--target", &target])
        .env("CARGO_TARGET_DIR", &target_folder)
        .env("CARGO_BUILD_BUILD_DIR", &target_folder)
        // The outer build's flags and wrappers, such as clippy or a tool for coverage, are not meant for the shim.
        .env("CARGO_ENCODED_RUSTFLAGS", "-Ctarget-feature=+crt-static")
        .env("RUSTC_WRAPPER", "")
        .env("RUSTC_WORKSPACE_WRAPPER", "");
    if let Some(linker) = linker() {
        let target = target.to_uppercase().replace(['-', '.'], "_");
        cargo.env(format!("CARGO_TARGET_{target}_LINKER"), linker);
    }
    if !cargo.status()?.success() {
        return Err(
            "cannot build the shim; it needs the static C library (libc6-dev or glibc-static)"
                .into(),
        );
    }

    let built = target_folder.join(target).join(PROFILE).join(PACKAGE);
    fs::copy(built, out_folder.join("shim"))?;
    Ok(())
}

/// The outer build's linker, if it has chosen one.
fn linker() -> Option<String> {
    let linker = env::var("RUSTC_LINKER").ok()?;
    // A release is linked with zig, which has no static glibc. The machine's own linker does for the shim.
    if linker.contains("zigcc") {
        return Some("cc".into());
    }
    Some(linker)
}
