//! `runyard init`.

use std::{fs, path::PathBuf};

use anyhow::Context;
use clap::Args;

use super::{DONE, Exit};
use crate::{error::bad_input, terminal};

macro_rules! example {
    ($($path:literal),*) => {
        [$(($path, include_str!(concat!("../../../examples/diabetes/", $path)))),*]
    };
}

const FILES: [(&str, &str); 8] = example!(
    "README.md",
    "compute.yml",
    "conda.yml",
    "data.yml",
    "data/diabetes.csv",
    "environment.yml",
    "job.yml",
    "src/train.py"
);

#[derive(Args)]
pub struct Arguments {
    #[arg(value_name = "DIR")]
    folder: PathBuf,
}

pub fn run(Arguments { folder }: &Arguments) -> Exit {
    let files = FILES.map(|(path, content)| (folder.join(path), content));
    let conflict = files.iter().find(|(path, content)| {
        path.exists() && fs::read(path).ok().as_deref() != Some(content.as_bytes())
    });
    if let Some((path, _)) = conflict {
        return Err(bad_input(
            format!("{} exists, and nothing was written", path.display()),
            "choose another folder",
        ));
    }
    for (path, content) in files {
        let written = fs::create_dir_all(path.parent().unwrap_or(folder))
            .and_then(|()| fs::write(&path, content));
        written.with_context(|| format!("cannot write {}", path.display()))?;
    }
    terminal::step(
        "Wrote",
        format!(
            "the diabetes example; start it with `runyard run {}`",
            folder.display()
        ),
    );
    DONE
}
