//! Values that several commands take: secrets, spans of time and moments.

use std::io::{self, IsTerminal, Read};

use anyhow::Context;

use crate::error::bad_input;

const MAX_BYTES: u64 = 1 << 20;

/// Reads a secret that is typed without echo, or piped in. As an argument, it would be in the shell's history and in process lists.
pub fn read_secret(prompt: &str) -> anyhow::Result<String> {
    let mut bytes = Vec::new();
    if io::stdin().is_terminal() {
        let terminal = console::Term::stderr();
        terminal.write_str(&format!("{prompt}: "))?;
        bytes = terminal.read_secure_line()?.into();
    } else {
        io::stdin()
            .take(MAX_BYTES)
            .read_to_end(&mut bytes)
            .context("cannot read standard input")?;
    }
    let text = String::from_utf8(bytes).map_err(|_| {
        bad_input(
            "what was given is not UTF-8 text",
            "encode it, as with base64",
        )
    })?;
    // Editors and `echo` add a byte order mark, or a newline.
    let text = text.strip_prefix('\u{feff}').unwrap_or(&text);
    let line = text.trim_end_matches(['\r', '\n']);
    let text = if line.contains('\n') { text } else { line };
    if text.is_empty() {
        return Err(bad_input(
            format!("{} is missing", prompt.to_lowercase()),
            "type it when asked, or pipe it in",
        ));
    }
    Ok(text.into())
}

/// `90d`, `12h`, `30m` or `45s`.
pub fn seconds(text: &str) -> Result<u64, String> {
    let units = [('s', 1), ('m', 60), ('h', 3600), ('d', 24 * 3600)];
    let parse = |(unit, seconds): (char, u64)| {
        text.trim()
            .strip_suffix(unit)?
            .parse::<u64>()
            .ok()?
            .checked_mul(seconds)
    };
    units
        .into_iter()
        .find_map(parse)
        .filter(|seconds| *seconds > 0)
        .ok_or("write it as in 90d, 12h, 30m or 45s".into())
}

/// Unix milliseconds, from a date in UTC, a time with its offset, or a span before now.
pub fn moment(text: &str) -> Result<i64, String> {
    let at = |text: &str| {
        text.parse::<jiff::Timestamp>()
            .ok()
            .map(|time| time.as_millisecond())
    };
    let ago = || {
        runyard_proto::unix_millis().checked_sub_unsigned(seconds(text).ok()?.checked_mul(1000)?)
    };
    at(text)
        .or_else(|| at(&format!("{text}T00:00Z")))
        .or_else(ago)
        .ok_or("write it as in 2026-03-01, 2026-03-01T08:00Z or 7d".into())
}
