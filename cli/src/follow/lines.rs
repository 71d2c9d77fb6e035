//! Whole lines out of a stream of bytes, for output that shares the screen with other output.

/// A line longer than this is shown in pieces, so that memory stays flat.
const MAX_LINE_LENGTH: usize = 64 << 10;

#[derive(Default)]
pub struct Lines {
    partial: Vec<u8>,
}

impl Lines {
    /// The lines that `bytes` completes. Of a line that was redrawn with `\r`, only its last state is kept.
    pub fn push(&mut self, bytes: &[u8]) -> Vec<String> {
        let mut lines = Vec::new();
        for &byte in bytes {
            match byte {
                b'\n' => lines.push(self.take()),
                _ if self.partial.last() == Some(&b'\r') && byte != b'\r' => {
                    self.partial = vec![byte]
                }
                _ => {
                    let starts_character = byte & 0xc0 != 0x80;
                    if self.partial.len() >= MAX_LINE_LENGTH + 3
                        || (self.partial.len() >= MAX_LINE_LENGTH && starts_character)
                    {
                        lines.push(self.take());
                    }
                    self.partial.push(byte);
                }
            }
        }
        lines
    }

    /// What is left of a last line with no newline.
    pub fn finish(&mut self) -> Option<String> {
        (!self.partial.is_empty()).then(|| self.take())
    }

    fn take(&mut self) -> String {
        String::from_utf8_lossy(&std::mem::take(&mut self.partial))
            .trim_end_matches('\r')
            .into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_character_split_between_chunks_is_shown_whole() {
        let mut lines = Lines::default();
        assert_eq!(lines.push(b"a\x80b\r\n\xc3"), ["a\u{fffd}b"]);
        assert_eq!(lines.push(b"\xa9\n10%\r20%\r"), ["é"]);
        assert_eq!(lines.finish().unwrap(), "20%");
    }

    #[test]
    fn an_endless_line_is_cut_between_characters() {
        let text = "€".repeat(MAX_LINE_LENGTH);
        let mut lines = Lines::default();
        let pieces = lines.push(text.as_bytes());
        assert_eq!(pieces.len(), 2);
        assert!(pieces.concat() + &lines.finish().unwrap() == text);
    }
}
