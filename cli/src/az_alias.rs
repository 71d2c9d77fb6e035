//! Answering to the name `az`, for scripts that cannot be edited.

use std::{
    env,
    ffi::OsString,
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::Context;

use crate::{
    error::{bad_input, refused},
    terminal,
};

const NAME: &str = "az";
/// Commands that templates run before `az ml`. Runyard needs none of them.
const SETUP_COMMANDS: [&str; 7] = [
    "login",
    "logout",
    "account set",
    "extension",
    "upgrade",
    "group create",
    "provider register",
];

pub fn install(folder: &Path) -> anyhow::Result<()> {
    let link = folder.join(NAME);
    let program = env::current_exe()?;
    if link.canonicalize().ok() != Some(program.canonicalize()?) {
        if link.symlink_metadata().is_ok() {
            return Err(refused(
                format!("{} exists", link.display()),
                "name another folder, and put that first in PATH",
            ));
        }
        let linked = std::fs::create_dir_all(folder)
            .and_then(|()| std::os::unix::fs::symlink(program, &link));
        linked.with_context(|| format!("cannot create {}", link.display()))?;
    }
    terminal::step(
        "Linked",
        format!(
            "{}; with its folder first in PATH, `az ml` is Runyard",
            link.display()
        ),
    );
    Ok(())
}

/// The arguments for Runyard, or `None` if there is nothing left to do.
pub fn arguments() -> anyhow::Result<Option<Vec<OsString>>> {
    let all: Vec<_> = env::args_os().collect();
    let program_name = all
        .first()
        .and_then(|program| Path::new(program).file_name());
    if program_name.is_none_or(|name| name != NAME) {
        return Ok(Some(all));
    }

    let words: Vec<_> = all[1..]
        .iter()
        .take(2)
        .map(|word| word.to_string_lossy())
        .collect();
    match (words.first().map(AsRef::as_ref), real_az()) {
        (Some("ml"), _) => Ok(Some([&["runyard".into()], &all[2..]].concat())),
        (Some("configure" | "config"), real)
            if words[0] == "configure" || words.get(1).is_some_and(|verb| verb == "set") =>
        {
            // The real az's other commands may count on the defaults too.
            if let Some(real) = real {
                Command::new(real).args(&all[1..]).status()?;
            }
            Ok(configure_arguments(&all[2..]))
        }
        (_, Some(real)) => Err(Command::new(&real).args(&all[1..]).exec())
            .with_context(|| format!("cannot run {}", real.display())),
        (Some(first), None)
            if SETUP_COMMANDS.contains(&first)
                || SETUP_COMMANDS.contains(&words.join(" ").as_str()) =>
        {
            terminal::step(
                "Skipped",
                format!("az {first}, which Runyard does not need"),
            );
            Ok(None)
        }
        (first, None) => Err(bad_input(
            format!(
                "this az is Runyard's stand-in, and has no `{}`",
                first.unwrap_or_default()
            ),
            "it serves `az ml`, and passes other commands to Azure's own az if that comes later in PATH",
        )),
    }
}

/// The `runyard configure` call for the settings among `words`, if there are any.
fn configure_arguments(words: &[OsString]) -> Option<Vec<OsString>> {
    let settings: Vec<OsString> = words
        .iter()
        .filter_map(|word| word.to_str())
        .filter(|word| word.contains('=') && !word.starts_with('-'))
        .map(|setting| setting.trim_start_matches("defaults.").into())
        .collect();
    if settings.is_empty() {
        return None;
    }
    let mut arguments = vec!["runyard".into(), "configure".into(), "--defaults".into()];
    arguments.extend(settings);
    Some(arguments)
}

/// The next `az` in PATH after this program, so that two aliases cannot call each other for ever.
fn real_az() -> Option<PathBuf> {
    let own = env::current_exe().ok()?.canonicalize().ok()?;
    let all: Vec<_> = env::split_paths(&env::var_os("PATH")?)
        .map(|folder| folder.join(NAME))
        .filter(|az| az.is_file())
        .collect();
    let after = all
        .iter()
        .rposition(|az| az.canonicalize().is_ok_and(|az| az == own))
        .map_or(0, |index| index + 1);
    all.into_iter().nth(after)
}
