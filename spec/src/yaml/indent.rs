//! Azure's parser lets quoted text and brackets go on at any indentation, which the YAML standard forbids.
//!
//! Space at the start of such a line means nothing, so adding some changes no value and no line's number.

use saphyr_parser::{Parser, ScanError};

/// Each repair reads the text again.
const MAX_BYTES_READ: usize = 32 << 20;

/// Indents such lines further. Returns `None` if the text has any other error.
pub(super) fn repaired(text: &str) -> Option<String> {
    let mut lines: Vec<_> = text.split('\n').map(str::to_owned).collect();
    let deepest = lines
        .iter()
        .map(|line| line.len() - line.trim_start_matches([' ', '-']).len())
        .max()?;
    let padding = " ".repeat(deepest.min(256) + 2);

    let mut bytes_read = 0;
    while bytes_read < MAX_BYTES_READ {
        let text = lines.join("\n");
        bytes_read += text.len();
        let Some(error) = first_error(&text) else {
            return Some(text);
        };
        let first = error.marker().line().checked_sub(1)?;
        let shifted = match error.info() {
            "invalid indentation in quoted scalar" => {
                let count = lines_until_closed(lines.get(first..)?, error.marker().col())?;
                first + 1..=first + count
            }
            "invalid indentation" | "invalid indentation in flow construct" => first..=first,
            _ => return None,
        };
        for line in lines.get_mut(shifted)? {
            line.insert_str(0, &padding);
        }
    }
    None
}

fn first_error(text: &str) -> Option<ScanError> {
    Parser::new_from_str(text).find_map(Result::err)
}

/// A quote opens at `column` of the first line. Returns how many lines later it is closed.
fn lines_until_closed(lines: &[String], column: usize) -> Option<usize> {
    let mut characters = lines
        .iter()
        .flat_map(|line| line.chars().chain(['\n']))
        .skip(column)
        .peekable();
    let quote = characters.next()?;
    let mut count = 0;
    loop {
        match characters.next()? {
            '\n' => count += 1,
            '\\' if quote == '"' => {
                characters.next_if(|next| *next != '\n');
            }
            '\'' if quote == '\'' && characters.peek() == Some(&'\'') => {
                characters.next();
            }
            character if character == quote => return (count > 0).then_some(count),
            _ => {}
        }
    }
}
