//! `runyard configure`, which takes what `az configure` does.

use std::{env, fs};

use anyhow::Context;
use clap::Args;

use super::{DONE, Exit};
use crate::{error::bad_input, home::Home, terminal};

const WORKSPACE_FILE: &str = "workspace";

#[derive(Args)]
pub struct Arguments {
    /// As in workspace=dev. An empty value removes it, and Azure's other keys are ignored
    #[arg(short, long, value_name = "KEY=VALUE", num_args = 1.., required = true)]
    defaults: Vec<String>,
}

/// The workspace for commands that name none. Empty stands for `default`.
pub fn default_workspace() -> String {
    let from_variable = ["RUNYARD_WORKSPACE", "AZURE_DEFAULTS_WORKSPACE"]
        .into_iter()
        .filter_map(|name| env::var(name).ok())
        .find(|name| !name.is_empty());
    from_variable
        .or_else(|| fs::read_to_string(Home::locate().ok()?.path().join(WORKSPACE_FILE)).ok())
        .unwrap_or_default()
        .trim()
        .into()
}

pub fn run(arguments: &Arguments) -> Exit {
    for setting in &arguments.defaults {
        let Some((key, name)) = setting.split_once('=') else {
            return Err(bad_input(
                format!("`{setting}` has no `=`"),
                "write it as in `--defaults workspace=dev`",
            ));
        };
        if key != "workspace" {
            continue;
        }
        if !name.is_empty() {
            runyard_spec::names::workspace(name)
                .map_err(|rule| bad_input(rule, "see `runyard workspace list`"))?;
        }
        let home = Home::locate()?;
        home.create()?;
        fs::write(home.path().join(WORKSPACE_FILE), name)
            .with_context(|| format!("cannot write in {}", home.path().display()))?;
        let shown = if name.is_empty() { "default" } else { name };
        terminal::step(
            "Set",
            format!("the workspace for later commands to {shown}"),
        );
    }
    DONE
}
