//! The format of the launch, the exit and the lists of open files: `key=value` records that each end in NUL.
//!
//! A list repeats its key. A reader ignores unknown keys and has defaults for missing ones, because the writer may be of
//! another release.

use std::fmt::Display;

#[derive(Default)]
pub struct Writer(String);

impl Writer {
    /// Any NUL in the value is left out.
    pub fn push(&mut self, key: &str, value: impl Display) {
        self.0.push_str(key);
        self.0.push('=');
        self.0.extend(value.to_string().split('\0'));
        self.0.push('\0');
    }

    pub fn push_all(&mut self, key: &str, values: &[impl Display]) {
        for value in values {
            self.push(key, value);
        }
    }

    pub fn finish(self) -> String {
        self.0
    }
}

/// The keys and values, in order.
pub fn read(text: &str) -> impl Iterator<Item = (&str, &str)> {
    text.split('\0').filter_map(|record| record.split_once('='))
}
