//! Quantities and quotations as messages show them.

use std::borrow::Cow;

/// `1.5 GiB`.
pub fn bytes(count: u64) -> String {
    const UNITS: [&str; 5] = ["B", "KiB", "MiB", "GiB", "TiB"];
    let power = (count.max(1).ilog(1024) as usize).min(UNITS.len() - 1);
    let amount = count as f64 / 1024f64.powi(power as i32);
    format!("{} {}", (amount * 10.0).round() / 10.0, UNITS[power])
}

/// Every unit is base 1024, however it is spelt.
pub fn parse_bytes(text: &str) -> Option<u64> {
    let text = text.trim().to_lowercase();
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let power = ["", "k", "m", "g", "t"].iter().position(|prefix| {
        unit.strip_prefix(prefix).is_some_and(|rest| {
            matches!(rest, "" | "b") || (!prefix.is_empty() && matches!(rest, "i" | "ib"))
        })
    })?;
    let bytes = number.trim().parse::<f64>().ok()? * 1024f64.powi(power as i32);
    (bytes >= 0.0).then_some(bytes as u64)
}

/// `2 min 5 s`.
pub fn seconds(count: u64) -> String {
    match (count / 3600, count / 60 % 60, count % 60) {
        (0, 0, seconds) => format!("{seconds} s"),
        (0, minutes, 0) => format!("{minutes} min"),
        (0, minutes, seconds) => format!("{minutes} min {seconds} s"),
        (hours, 0, _) => format!("{hours} h"),
        (hours, minutes, _) => format!("{hours} h {minutes} min"),
    }
}

/// The name by which JSON carries a value that it has no number for.
pub fn non_finite(value: f64) -> Option<&'static str> {
    match value {
        f64::INFINITY => Some("Infinity"),
        f64::NEG_INFINITY => Some("-Infinity"),
        _ => value.is_nan().then_some("NaN"),
    }
}

/// `1 node`, `2 nodes`.
pub fn counted(count: impl std::fmt::Display, noun: &str) -> String {
    let count = count.to_string();
    format!("{count} {noun}{}", if count == "1" { "" } else { "s" })
}

pub const MAX_NAMED: usize = 3;

/// `a, b, c and 4 more`.
pub fn some_of<S: AsRef<str>>(items: impl IntoIterator<Item = S>) -> String {
    let mut items = items.into_iter();
    let named: Vec<_> = items
        .by_ref()
        .take(MAX_NAMED)
        .map(|item| item.as_ref().to_owned())
        .collect();
    and_more(&named, items.count())
}

pub fn and_more(named: &[String], more: usize) -> String {
    if more == 0 {
        named.join(", ")
    } else {
        format!("{} and {more} more", named.join(", "))
    }
}

pub fn shorten(text: &str, max_characters: usize) -> Cow<'_, str> {
    match text.char_indices().nth(max_characters) {
        Some((end, _)) => format!("{}…", &text[..end]).into(),
        None => text.into(),
    }
}

/// Without colour codes and other control characters, except tabs and newlines.
pub fn printable(text: &str) -> String {
    let mut pieces = text.split("\x1b[");
    let first = pieces.next().unwrap_or_default();
    let after_codes = pieces.map(|piece| {
        piece
            .split_once(|c: char| c.is_ascii_alphabetic())
            .map_or("", |(_, rest)| rest)
    });
    [first]
        .into_iter()
        .chain(after_codes)
        .flat_map(str::chars)
        .filter(|c| !c.is_control() || "\t\n".contains(*c))
        .collect()
}

/// `name=version=build`, from the URL of a conda package.
pub fn conda_package(url: &str) -> String {
    let file = url
        .split('#')
        .next()
        .and_then(|url| url.rsplit('/').next())
        .unwrap_or_default();
    let mut parts: Vec<_> = file
        .trim_end_matches(".conda")
        .trim_end_matches(".tar.bz2")
        .rsplitn(3, '-')
        .collect();
    parts.reverse();
    parts.join("=")
}

/// Hides what may be a secret in each URL: a user and password, a conda token, and the query. It is only for messages,
/// so unlike the protocol's `credentials::in_urls` it can err on the side of hiding.
pub fn without_secrets(text: &str) -> String {
    let mut shown = String::new();
    let mut rest = text;
    while let Some(scheme_end) = rest.find("://") {
        let (before, after) = rest.split_at(scheme_end + 3);
        let mut end = after
            .find(|c: char| c.is_whitespace() || "\"'".contains(c))
            .unwrap_or(after.len());
        let (mut url, mut query) = match after[..end].split_once('?') {
            Some((url, _)) => (url, "?****"),
            None => (&after[..end], ""),
        };
        // A URL inside a query is hidden with the query. A URL inside a path has secrets of its own, and is handled next.
        if let Some(inner) = url.find("://") {
            url = &url[..inner];
            query = "";
            end = inner;
        }

        let (host, path) = url.split_at(url.find('/').unwrap_or(url.len()));
        let host = without_user(before, host);
        let path = without_conda_token(path);
        shown += &format!("{before}{host}{path}{query}");
        rest = &after[end..];
    }
    shown + rest
}

/// `before` ends with the URL's scheme.
fn without_user(before: &str, host: &str) -> String {
    // In Azure's schemes, what comes before the `@` is a container.
    let is_azure = ["wasb://", "wasbs://", "abfs://", "abfss://"]
        .iter()
        .any(|scheme| before.ends_with(scheme));
    match host.rsplit_once('@') {
        Some((user, host)) if !is_azure || user.contains(':') => format!("****@{host}"),
        _ => host.into(),
    }
}

fn without_conda_token(path: &str) -> String {
    match path
        .strip_prefix("/t/")
        .and_then(|path| path.split_once('/'))
    {
        Some((_, path)) => format!("/t/****/{path}"),
        None => path.into(),
    }
}

/// One word to a POSIX shell, whatever it holds.
pub fn shell_word(text: &str) -> String {
    let quoted = shlex::Quoter::new().allow_nul(true).quote(text);
    quoted.expect("only a NUL can be refused").into_owned()
}

/// To six significant digits.
pub fn number(value: f64) -> String {
    let rounded: f64 = format!("{value:.5e}").parse().unwrap_or(value);
    if rounded == 0.0 || (1e-5..1e9).contains(&rounded.abs()) {
        rounded.to_string()
    } else {
        format!("{rounded:e}")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quantities_read_naturally() {
        assert_eq!(
            [0, 1023, 64 << 20, 3 << 29].map(bytes),
            ["0 B", "1023 B", "64 MiB", "1.5 GiB"]
        );
        assert_eq!(
            [5, 120, 125, 3600, 3725].map(seconds),
            ["5 s", "2 min", "2 min 5 s", "1 h", "1 h 2 min"]
        );
        assert_eq!(
            [counted(1.0, "CPU"), counted(0.5, "CPU")],
            ["1 CPU", "0.5 CPUs"]
        );
        assert_eq!(some_of(["a", "b", "c", "d", "e"]), "a, b, c and 2 more");
        assert_eq!(shorten("ééé", 2), "éé…");
    }

    #[test]
    fn every_spelling_of_a_unit_is_base_1024() {
        for text in [
            "64m", "64Mi", "64MB", "64 MiB", "65536k", "0.0625g", "67108864",
        ] {
            assert_eq!(parse_bytes(text), Some(64 << 20), "{text}");
        }
        for text in ["", "m", "64x", "-1g", "1,5g", "64i"] {
            assert_eq!(parse_bytes(text), None, "{text}");
        }
    }

    #[test]
    fn secrets_in_urls_are_hidden_and_the_rest_is_kept() {
        let shown = without_secrets(
            "me@home https://u:p@ss@host/a@1 git://h/x@v 'https://h/f?sig=1' https://h/t/k/c why?",
        );
        assert_eq!(
            shown,
            "me@home https://****@host/a@1 git://h/x@v 'https://h/f?****' https://h/t/****/c why?"
        );
        assert_eq!(
            without_secrets("wasbs://data@a.blob/x?sig=1"),
            "wasbs://data@a.blob/x?****"
        );
        let nested = without_secrets(
            "s3://b?endpoint=http://h&key=secret, https://h/via/https://u:p@far/a?b",
        );
        assert_eq!(nested, "s3://b?**** https://h/via/https://****@far/a?****");
    }
}
