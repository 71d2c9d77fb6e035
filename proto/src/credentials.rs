//! Finding the credentials in URLs.

use std::ops::Range;

/// What stands in a credential's place begins with this.
pub const MASK: &str = "****";
/// A parameter whose name ends in one of these is a credential, unless it is too short for one.
const SECRET_PARAMETERS: [&str; 11] = [
    "sig",
    "signature",
    "token",
    "key",
    "secret",
    "password",
    "pwd",
    "auth",
    "authorization",
    "credential",
    "code",
];
const MIN_PARAMETER_BYTES: usize = 8;
/// A shorter part of a credential could be any word of a log.
const MIN_MASKED_BYTES: usize = 4;
/// Some hosts take a token as the user's name. A shorter name is only a name.
const MIN_TOKEN_NAME_BYTES: usize = 16;

/// The ranges of the credentials in the text, in order. A credential is
/// a URL's user and password, a conda token, or the value of a parameter such as `sig`.
pub fn in_urls(text: &str) -> Vec<Range<usize>> {
    let mut found: Vec<Range<usize>> = Vec::new();
    for (scheme_end, _) in text.match_indices("://") {
        let start = scheme_end + "://".len();
        let url = text[start..]
            .split(|c: char| c.is_whitespace() || "\"'`<>".contains(c))
            .next()
            .unwrap_or_default();
        let (host, path) = url.split_at(url.find(['/', '?']).unwrap_or(url.len()));
        let user = host
            .rsplit_once('@')
            .map(|(user, _)| user)
            .filter(|user| is_secret_user(&text[..scheme_end], user));
        let query = path.split_once('?').map_or("", |(_, query)| query);
        let values = query.split(['&', ';', '#']).filter_map(secret_value);
        for part in user.into_iter().chain(conda_token(path)).chain(values) {
            let start = part.as_ptr().addr() - text.as_ptr().addr();
            let end = start + part.len();
            // A variable or an expression only stands for a credential.
            let is_literal =
                !part.contains("${") && !part.split(':').any(|piece| piece.starts_with('$'));
            let is_new = found
                .iter()
                .all(|other| other.end <= start || end <= other.start);
            if is_literal && !part.is_empty() && is_new {
                found.push(start..end);
            }
        }
    }
    found.sort_by_key(|range| range.start);
    found
}

/// In Azure's schemes, what comes before the `@` is a container, and in SSH's a plain name.
fn is_secret_user(before: &str, user: &str) -> bool {
    let takes_token = !["wasb", "wasbs", "abfs", "abfss", "ssh"]
        .iter()
        .any(|scheme| before.ends_with(scheme));
    user.contains(':')
        || user.starts_with(MASK)
        || (takes_token && user.len() >= MIN_TOKEN_NAME_BYTES)
}

/// A channel follows a conda token, whereas a forum's `/t/TOPIC/` is followed by a number.
fn conda_token(path: &str) -> Option<&str> {
    let (token, rest) = path.strip_prefix("/t/")?.split_once('/')?;
    let next = rest
        .split(|c: char| !c.is_alphanumeric() && !"-_".contains(c))
        .next()?;
    next.parse::<u64>().is_err().then_some(token)
}

fn secret_value(parameter: &str) -> Option<&str> {
    let (name, value) = parameter.split_once('=')?;
    let name = name.to_lowercase();
    // An object's name in a bucket is a key too.
    let is_file = name.ends_with("key")
        && value
            .rsplit_once('.')
            .is_some_and(|(_, end)| (1..=11).contains(&end.len()));
    let is_secret = SECRET_PARAMETERS.iter().any(|word| name.ends_with(word)) && !is_file;
    (is_secret && value.len() >= MIN_PARAMETER_BYTES).then_some(value)
}

/// The texts by which a credential from [`in_urls`] shows in a log: as written, and decoded.
pub fn to_mask(credential: &str) -> Vec<String> {
    let secret = match credential.split_once(':') {
        Some((user, password)) if user.len() >= MIN_TOKEN_NAME_BYTES => vec![user, password],
        Some((_, password)) => vec![password],
        None => vec![credential],
    };
    let decoded = secret.iter().map(|part| {
        percent_encoding::percent_decode_str(part)
            .decode_utf8_lossy()
            .into_owned()
    });
    let all = decoded
        .chain(secret.iter().map(ToString::to_string))
        .chain([credential.into()]);
    all.filter(|text| text.len() >= MIN_MASKED_BYTES).collect()
}

/// What [`to_mask`] gives for each of the text's credentials.
pub fn to_mask_in(text: &str) -> Vec<String> {
    in_urls(text)
        .into_iter()
        .flat_map(|range| to_mask(&text[range]))
        .collect()
}

/// The same URLs, with no user, password or token.
pub fn removed_from(text: &str) -> String {
    let mut rest = text.to_owned();
    for range in in_urls(text).into_iter().rev() {
        let at_sign = usize::from(text[range.end..].starts_with('@'));
        rest.replace_range(range.start..range.end + at_sign, "");
    }
    rest
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn credentials_are_found_and_the_rest_of_a_url_is_not() {
        let cases: [(&str, &[&str]); 13] = [
            (
                "--extra-index-url https://me:p@ss@host/simple",
                &["me:p@ss"],
            ),
            (
                "git+https://ghp_0123456789abcdef@host/a.git@v1 git+ssh://git@host/a",
                &["ghp_0123456789abcdef"],
            ),
            (
                "git+https://git@host/a https://contoso@dev.azure.com/a postgresql://analyst@db",
                &[],
            ),
            (
                "(see https://forum/t/some-topic/123) and https://forum/t/other/4/5.",
                &[],
            ),
            (
                "https://h/get?key=datasets/train.csv&api_key=0123456789",
                &["0123456789"],
            ),
            ("https://host/t/tk-1/channel", &["tk-1"]),
            (
                "wasbs://data@a.blob/x?sv=2&sig=a%2Bbcdef&se=3",
                &["a%2Bbcdef"],
            ),
            (
                "curl 'https://h/f?X-Amz-SignedHeaders=host-and-more&X-Amz-Signature=01234567'; ls",
                &["01234567"],
            ),
            (
                "postgresql://u:pw@db:5432/x,redis://:p2@r",
                &["u:pw", ":p2"],
            ),
            ("https://h/via/https://u:p@far/a", &["u:p"]),
            ("https://h/a?raw=true&v=1 me@home https://h?to=a@b", &[]),
            ("https://u:$PASSWORD@h/?token=${{secrets.T}}", &[]),
            ("https://u:pa$$word@h/é?key=é", &["u:pa$$word"]),
        ];
        for (text, expected) in cases {
            let found: Vec<_> = in_urls(text)
                .into_iter()
                .map(|range| &text[range])
                .collect();
            assert_eq!(found, expected, "{text}");
        }
        assert_eq!(
            removed_from("http://u:p@a/simple http://b"),
            "http://a/simple http://b"
        );
        assert_eq!(to_mask("me:p%40ss"), ["p@ss", "p%40ss", "me:p%40ss"]);
    }
}
