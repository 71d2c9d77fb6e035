//! Taking secrets out of output that comes in pieces.

pub struct Mask {
    secrets: Vec<Vec<u8>>,
    /// The end of the last piece, where a secret may have begun.
    held: Vec<u8>,
}

impl Mask {
    pub fn new<'a>(secrets: impl IntoIterator<Item = &'a String>) -> Self {
        // Messages quote output by the line.
        let lines =
            secrets.into_iter().flat_map(|secret| secret.lines()).map(str::trim).filter(|line| !line.is_empty());
        let mut secrets: Vec<_> = lines.map(|line| line.as_bytes().to_vec()).collect();
        secrets.sort_by_key(|secret| std::cmp::Reverse(secret.len()));
        Self { secrets, held: Vec::new() }
    }

    pub fn is_empty(&self) -> bool {
        self.secrets.is_empty()
    }

    /// What can be shown so far.
    pub fn pass(&mut self, piece: &[u8], is_last: bool) -> Vec<u8> {
        let (bytes, mut shown) = ([&self.held[..], piece].concat(), Vec::new());
        let mut rest = &bytes[..];
        while let Some(first) = rest.first() {
            if !is_last && self.secrets.iter().any(|secret| secret.len() > rest.len() && secret.starts_with(rest)) {
                break;
            }
            let secret = self.secrets.iter().find(|secret| rest.starts_with(secret));
            shown.extend(secret.map_or(std::slice::from_ref(first), |_| b"****"));
            rest = &rest[secret.map_or(1, Vec::len)..];
        }
        self.held = rest.to_vec();
        shown
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_secret_is_hidden_wherever_the_output_is_cut() {
        let output = b"a hunter2 hunt hunter22 hun";
        for cut in 0..output.len() {
            let mut mask = super::Mask::new(&["hunter2".into(), "hunter22".into()]);
            assert_eq!(
                [mask.pass(&output[..cut], false), mask.pass(&output[cut..], true)].concat(),
                b"a **** hunt **** hun"
            );
        }
    }
}
