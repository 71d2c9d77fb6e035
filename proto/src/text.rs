//! Quantities and quotations as messages show them.

use std::borrow::Cow;

/// `1.5 GiB`.
pub fn bytes(count: u64) -> String {
    const UNITS: [&str; 5] = ["B", "KiB", "MiB", "GiB", "TiB"];
    let power = (count.max(1).ilog(1024) as usize).min(UNITS.len() - 1);
    let amount = count as f64 / 1024f64.powi(power as i32);
    format!("{} {}", (amount * 10.0).round() / 10.0, UNITS[power])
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

/// `a, b, c and 4 more`.
pub fn some_of<S: AsRef<str>>(items: impl IntoIterator<Item = S>) -> String {
    let mut items = items.into_iter();
    let shown: Vec<_> = items.by_ref().take(3).map(|item| item.as_ref().to_owned()).collect();
    match items.count() {
        0 => shown.join(", "),
        rest => format!("{} and {rest} more", shown.join(", ")),
    }
}

pub fn shorten(text: &str, max_characters: usize) -> Cow<'_, str> {
    match text.char_indices().nth(max_characters) {
        Some((end, _)) => format!("{}…", &text[..end]).into(),
        None => text.into(),
    }
}

/// Without colour codes and other control characters, but for tabs and newlines.
pub fn printable(text: &str) -> String {
    let mut pieces = text.split("\x1b[");
    let first = pieces.next().unwrap_or_default();
    let after_codes =
        pieces.map(|piece| piece.split_once(|c: char| c.is_ascii_alphabetic()).map_or("", |(_, rest)| rest));
    [first]
        .into_iter()
        .chain(after_codes)
        .flat_map(str::chars)
        .filter(|c| !c.is_control() || "\t\n".contains(*c))
        .collect()
}

/// Hides what may be a secret in each URL: a user and password, a conda token, and the query.
pub fn without_secrets(text: &str) -> String {
    let hide = |piece: &str| {
        let (url, rest) =
            piece.split_at(piece.find(|c: char| c.is_whitespace() || "\"'".contains(c)).unwrap_or(piece.len()));
        let (url, query) = url.split_once('?').map_or((url, ""), |(url, _)| (url, "?****"));
        let (host, path) = url.split_at(url.find('/').unwrap_or(url.len()));
        let host = host.rsplit_once('@').map_or(host.into(), |(_, host)| format!("****@{host}"));
        let after_token = path.strip_prefix("/t/").and_then(|path| path.split_once('/'));
        format!("{host}{}{query}{rest}", after_token.map_or(path.into(), |(_, path)| format!("/t/****/{path}")))
    };
    let mut pieces = text.split("://");
    pieces.next().map(str::to_owned).into_iter().chain(pieces.map(hide)).collect::<Vec<_>>().join("://")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quantities_read_naturally() {
        assert_eq!([0, 1023, 64 << 20, 3 << 29].map(bytes), ["0 B", "1023 B", "64 MiB", "1.5 GiB"]);
        assert_eq!([5, 120, 125, 3600, 3725].map(seconds), ["5 s", "2 min", "2 min 5 s", "1 h", "1 h 2 min"]);
        assert_eq!([counted(1.0, "CPU"), counted(0.5, "CPU")], ["1 CPU", "0.5 CPUs"]);
        assert_eq!(some_of(["a", "b", "c", "d", "e"]), "a, b, c and 2 more");
        assert_eq!(shorten("ééé", 2), "éé…");
    }

    #[test]
    fn secrets_in_urls_are_hidden_and_the_rest_is_kept() {
        let shown =
            without_secrets("me@home https://u:p@ss@host/a@1 git://h/x@v 'https://h/f?sig=1' https://h/t/k/c why?");
        assert_eq!(shown, "me@home https://****@host/a@1 git://h/x@v 'https://h/f?****' https://h/t/****/c why?");
    }
}
