//! Compiles the shim as a static program, for the agent to embed. Being static, it runs in any image.

use std::{env, error::Error, path::PathBuf, process::Command};

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=shim/src");
    let mut rustc = Command::new(env::var("RUSTC")?);
    rustc.args(["shim/src/main.rs", "--crate-name=shim", "--edition=2024", "--target", &env::var("TARGET")?]);
    for option in ["target-feature=+crt-static", "opt-level=s", "panic=abort", "lto", "strip=symbols"] {
        rustc.args(["-C", option]);
    }
    if let Ok(linker) = env::var("RUSTC_LINKER") {
        rustc.args(["-C", &format!("linker={linker}")]);
    }
    if !rustc.arg("-o").arg(PathBuf::from(env::var("OUT_DIR")?).join("shim")).status()?.success() {
        return Err("cannot build the shim; it needs the static C library (libc6-dev or glibc-static)".into());
    }
    Ok(())
}
