//! What is generated from the commands' own descriptions.

use std::{fs, io::Write, path::Path};

use anyhow::Context;
use clap::CommandFactory;

use super::{DONE, Exit};
use crate::Arguments;

pub fn completions(shell: clap_complete::Shell) -> Exit {
    // `generate` would panic if it wrote straight to a closed pipe.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Arguments::command(), "runyard", &mut script);
    std::io::stdout().write_all(&script)?;
    DONE
}

pub fn man_pages(folder: &Path) -> Exit {
    let written = fs::create_dir_all(folder)
        .and_then(|()| clap_mangen::generate_to(Arguments::command(), folder));
    written
        .with_context(|| format!("cannot write in {}", folder.display()))
        .and(DONE)
}
