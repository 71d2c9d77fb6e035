//! Runyard's own messages to the user of a run, kept apart from the command's output.

use std::{fs, io::Write};

use runyard_shim_protocol::mask::Mask;

/// The system log of a command, or a build's only log.
pub(crate) struct RunLog {
    file: fs::File,
    secrets: Vec<String>,
}

impl RunLog {
    pub fn new(file: fs::File, secrets: Vec<String>) -> Self {
        Self { file, secrets }
    }

    /// Every credential that the attempt is given.
    pub fn secrets(&self) -> &[String] {
        &self.secrets
    }

    pub fn without_secrets(&self, text: &str) -> String {
        String::from_utf8_lossy(&Mask::new(&self.secrets).pass(text.as_bytes(), true)).into_owned()
    }

    /// Masks the secrets in the message.
    pub fn write_line(&self, message: impl AsRef<str>) {
        self.write(format!("{}\n", self.without_secrets(message.as_ref())).as_bytes());
    }

    /// The caller must have masked the secrets.
    pub fn write(&self, bytes: &[u8]) {
        if let Err(error) = (&self.file).write_all(bytes) {
            tracing::warn!(%error, "cannot write to a run's log");
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_message_is_written_without_the_attempts_secrets() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let log = RunLog::new(file.reopen().unwrap(), vec!["correct-horse".into()]);
        log.write_line("The password correct-horse was refused.");

        let written = fs::read_to_string(file.path()).unwrap();
        assert!(written.starts_with("The password ") && written.ends_with(" was refused.\n"));
        assert!(!written.contains("correct-horse"), "{written}");
    }
}
