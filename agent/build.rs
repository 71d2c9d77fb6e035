//! Compiles the shim that the agent embeds, as a static program so that it runs in any image.

use std::{env, error::Error, path::PathBuf, process::Command};

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=shim/src");
    println!("cargo::rerun-if-changed=../proto/src/shell.rs");
    let mut rustc = Command::new(env::var("RUSTC")?);
    rustc.args([
        "shim/src/main.rs",
        "--crate-name=shim",
        "--edition=2024",
        "--target",
        &env::var("TARGET")?,
    ]);
    for option in [
        "target-feature=+crt-static",
        "opt-level=s",
        "panic=abort",
        "lto",
        "strip=symbols",
    ] {
        rustc.args(["-C", option]);
    }
    // A release is linked with zig, which has no static glibc. The machine's own linker does for the shim.
    if let Some(linker) = env::var("RUSTC_LINKER")
        .ok()
        .filter(|linker| !linker.contains("zigcc"))
    {
        rustc.args(["-C", &format!("linker={linker}")]);
    }
    if !rustc
        .arg("-o")
        .arg(PathBuf::from(env::var("OUT_DIR")?).join("shim"))
        .status()?
        .success()
    {
        return Err(
            "cannot build the shim; it needs the static C library (libc6-dev or glibc-static)"
                .into(),
        );
    }
    Ok(())
}
