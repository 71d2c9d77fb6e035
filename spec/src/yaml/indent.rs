//! Azure's parser lets quoted text and brackets go on at any indentation, which the YAML standard forbids.
//!
//! Space at the start of such a line means nothing, so adding some changes no value and no line's number.

use saphyr_parser::{Parser, ScanError};

/// Each repair reads the text again.
const MAX_BYTES_READ: usize = 32 << 20;

/// `None` if that is not all that is wrong with it.
pub(super) fn repaired(text: &str) -> Option<String> {
    let (mut lines, mut bytes_read) = (text.split('\n').map(str::to_owned).collect::<Vec<_>>(), 0);
    let deepest = lines
        .iter()
        .map(|line| line.len() - line.trim_start_matches([' ', '-']).len())
        .max()?;
    while bytes_read < MAX_BYTES_READ {
        let text = lines.join("\n");
        bytes_read += text.len();
        let Some(error) = first_error(&text) else {
            return Some(text);
        };
        let first = error.marker().line().checked_sub(1)?;
        let shifted = match error.info() {
            "invalid indentation in quoted scalar" => {
                first + 1..=first + lines_until_closed(lines.get(first..)?, error.marker().col())?
            }
            "invalid indentation" | "invalid indentation in flow construct" => first..=first,
            _ => return None,
        };
        lines
            .get_mut(shifted)?
            .iter_mut()
            .for_each(|line| line.insert_str(0, &" ".repeat(deepest.min(256) + 2)));
    }
    None
}

fn first_error(text: &str) -> Option<ScanError> {
    Parser::new_from_str(text).find_map(Result::err)
}

/// How many lines further on the quote that opens at `column` of the first is closed.
fn lines_until_closed(lines: &[String], column: usize) -> Option<usize> {
    let mut characters = lines
        .iter()
        .flat_map(|line| line.chars().chain(['\n']))
        .skip(column)
        .peekable();
    let (quote, mut count) = (characters.next()?, 0);
    loop {
        match characters.next()? {
            '\n' => count += 1,
            '\\' if quote == '"' => drop(characters.next_if(|next| *next != '\n')),
            '\'' if quote == '\'' && characters.next_if_eq(&'\'').is_some() => {}
            character if character == quote => return Some(count).filter(|count| *count > 0),
            _ => {}
        }
    }
}
