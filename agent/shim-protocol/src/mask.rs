//! Taking secrets out of output that comes in pieces.

/// A shorter line of a longer secret, such as the `{` of a key in JSON, is no secret by itself.
const MIN_LINE_BYTES: usize = 8;

pub struct Mask {
    secrets: Vec<Vec<u8>>,
    /// By byte: whether a secret begins with it.
    is_first_byte: [bool; 256],
    /// The end of the last piece, where a secret may have begun.
    held: Vec<u8>,
    /// How much of `held` belongs to a secret that has been masked.
    covered: usize,
}

impl Mask {
    pub fn new<'a>(values: impl IntoIterator<Item = &'a String>) -> Self {
        let mut secrets = Vec::new();
        for value in values {
            let value = value.trim();
            if value.is_empty() {
                continue;
            }
            secrets.push(value.as_bytes().to_vec());
            // Messages quote output by the line, and programs indent or escape it.
            let lines = value
                .lines()
                .map(str::trim)
                .filter(|line| line.len() >= MIN_LINE_BYTES && *line != value);
            secrets.extend(lines.map(|line| line.as_bytes().to_vec()));
        }
        secrets.sort_by_key(|secret| std::cmp::Reverse(secret.len()));

        let mut is_first_byte = [false; 256];
        for secret in &secrets {
            is_first_byte[usize::from(secret[0])] = true;
        }
        Self {
            secrets,
            is_first_byte,
            held: Vec::new(),
            covered: 0,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.secrets.is_empty()
    }

    /// What can be shown so far. Secrets that overlap become one `****`.
    pub fn pass(&mut self, piece: &[u8], is_last: bool) -> Vec<u8> {
        let bytes = [&self.held[..], piece].concat();
        let mut shown = Vec::with_capacity(bytes.len());
        // All before `done` has been shown or masked.
        let mut done = self.covered;
        let mut end = bytes.len();
        let mut next = 0;
        while let Some(skipped) = self.find_first_byte(&bytes[next..]) {
            let start = next + skipped;
            let rest = &bytes[start..];
            next = start + 1;
            if !is_last && self.may_begin_secret(rest) {
                end = start;
                break;
            }
            if let Some(secret) = self.secrets.iter().find(|secret| rest.starts_with(secret)) {
                if start >= done {
                    shown.extend_from_slice(&bytes[done..start]);
                    shown.extend_from_slice(b"****");
                }
                done = done.max(start + secret.len());
            }
        }

        shown.extend_from_slice(&bytes[done.min(end)..end]);
        self.held = bytes[end..].to_vec();
        self.covered = done.saturating_sub(end);
        shown
    }

    /// Whether more output could make `bytes` into a secret.
    fn may_begin_secret(&self, bytes: &[u8]) -> bool {
        self.secrets
            .iter()
            .any(|secret| secret.len() > bytes.len() && secret.starts_with(bytes))
    }

    fn find_first_byte(&self, bytes: &[u8]) -> Option<usize> {
        bytes
            .iter()
            .position(|byte| self.is_first_byte[usize::from(*byte)])
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_secret_is_hidden_wherever_the_output_is_cut() {
        let key = "{\n  \"key\": \"0123456789\"\n}\n";
        let cases: [(&[&str], &str, &str); 5] = [
            (
                &["hunter2", "hunter22"],
                "a hunter2 hunt hunter22 hun",
                "a **** hunt **** hun",
            ),
            (&["abcdef", "defghi"], "abcdefghi abcdefg", "**** ****g"),
            (&["aab"], "aaabaab", "a********"),
            (&[key], "{\n  \"key\": \"0123456789\"\n}\n{}", "****\n{}"),
            (&[key], "{ \"key\": \"0123456789\" }", "{ **** }"),
        ];
        for (secrets, output, expected) in cases {
            let secrets: Vec<_> = secrets.iter().map(ToString::to_string).collect();
            for size in 1..=output.len() {
                let mut mask = super::Mask::new(&secrets);
                let mut shown: Vec<_> = output
                    .as_bytes()
                    .chunks(size)
                    .flat_map(|piece| mask.pass(piece, false))
                    .collect();
                shown.extend(mask.pass(&[], true));
                assert_eq!(
                    String::from_utf8(shown).unwrap(),
                    expected,
                    "in pieces of {size}"
                );
            }
        }
    }
}
