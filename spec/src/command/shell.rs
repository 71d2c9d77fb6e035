//! Putting values into a shell script so that they stay text.
//!
//! A value that the shell could misread is put in a variable, and the script gets a reference to it, written to
//! suit the quotes around that place. The shell does not parse what a variable expands to, so even where this
//! scanner misjudges the quoting, the value is not run.

use std::collections::VecDeque;

use runyard_proto::piece::Piece;

use super::{
    Error,
    expression::{Part, Value},
};

#[derive(Default)]
pub(super) struct Script {
    pub pieces: Vec<Piece>,
    pub variables: Vec<(String, Value)>,
}

#[derive(Clone, Debug, PartialEq)]
enum Context {
    /// Unquoted, within `( )` or `$( )`. The top level is the same, with nothing on the stack.
    Parentheses,
    Backticks,
    /// Holds the count of open parentheses.
    Arithmetic(usize),
    Double,
    Single,
    /// `$'…'`
    Escapes,
    Comment,
    HereDocument(HereDocument),
}

#[derive(Clone, Debug, PartialEq)]
struct HereDocument {
    delimiter: String,
    expands: bool,
}

#[derive(Default)]
struct Scanner {
    script: Script,
    stack: Vec<Context>,
    /// Announced by `<<`, and starting after the line's end.
    pending: VecDeque<HereDocument>,
    previous: Option<char>,
    /// The text so far ends in a `\` or `$` that would change the meaning of what is put after it.
    dangling: Option<char>,
}

pub(super) fn substitute(parts: &[Part]) -> Result<Script, Error> {
    let mut scanner = Scanner::default();
    for part in parts {
        match part {
            Part::Text(text) => scanner.scan(text),
            Part::Value(value, expression) => scanner.insert(value, expression)?,
        }
    }
    Ok(scanner.script)
}

/// Whether the shell reads the text the same way in every context.
fn is_inert(text: &str) -> bool {
    text.chars()
        .all(|c| c.is_ascii_alphanumeric() || "_-+.,:/=@%".contains(c))
}

impl Scanner {
    fn scan(&mut self, text: &str) {
        let mut rest = text;
        while let Some(first) = rest.chars().next() {
            self.dangling = None;
            let length = self.step(rest).unwrap_or(first.len_utf8());
            self.previous = rest[..length].chars().next_back();
            rest = &rest[length..];
        }
        self.emit(text);
    }

    /// Follows the syntax at the start of `rest`. Returns its length, if that is not one character.
    fn step(&mut self, rest: &str) -> Option<usize> {
        use Context::*;
        let mut characters = rest.chars();
        let first = characters.next()?;
        let second = characters.next();
        if let Some(HereDocument(document)) = self.stack.last()
            && self.previous == Some('\n')
            && let Some(line) = rest
                .lines()
                .next()
                .filter(|line| line.trim_start_matches('\t') == document.delimiter)
        {
            self.stack.pop();
            return Some(line.len());
        }
        match (self.stack.last_mut(), first) {
            (Some(Single | Escapes), '\'')
            | (Some(Double), '"')
            | (Some(Backticks), '`')
            | (Some(Parentheses), ')') => {
                self.stack.pop();
            }
            (Some(Comment), '\n') => {
                self.stack.pop();
                if let Some(document) = self.pending.pop_front() {
                    self.stack.push(HereDocument(document));
                }
            }
            (
                Some(Single | Comment | HereDocument(self::HereDocument { expands: false, .. })),
                _,
            ) => {}
            (_, '\\') if let Some(escaped) = second => return Some(1 + escaped.len_utf8()),
            (_, '\\') => self.dangling = Some('\\'),
            (Some(Escapes), _) => {}
            (Some(Arithmetic(open)), '(') => *open += 1,
            (Some(Arithmetic(1)), ')') => {
                self.stack.pop();
            }
            (Some(Arithmetic(open)), ')') => *open -= 1,
            (_, '$') if rest.starts_with("$((") => return self.enter(Arithmetic(2), 3),
            (_, '$') if second == Some('(') => return self.enter(Parentheses, 2),
            (_, '$') if second == Some('$') => return Some(2),
            (_, '$') if second.is_none() => self.dangling = Some('$'),
            (_, '`') => self.stack.push(Backticks),
            (Some(Double | HereDocument(_) | Arithmetic(_)), _) => {}
            _ => return self.step_unquoted(rest),
        }
        None
    }

    fn step_unquoted(&mut self, rest: &str) -> Option<usize> {
        let starts_word = self
            .previous
            .is_none_or(|c| c.is_whitespace() || ";&|(".contains(c));
        match rest.as_bytes() {
            [b'$', b'\'', ..] => self.enter(Context::Escapes, 2),
            [b'\'', ..] => self.enter(Context::Single, 1),
            [b'"', ..] => self.enter(Context::Double, 1),
            [b'(', b'(', ..] => self.enter(Context::Arithmetic(2), 2),
            [b'(', ..] => self.enter(Context::Parentheses, 1),
            [b'#', ..] if starts_word => self.enter(Context::Comment, 1),
            [b'<', b'<', b'<', ..] => Some(3),
            [b'<', b'<', ..] => {
                let word = rest[2..]
                    .trim_start_matches('-')
                    .trim_start_matches([' ', '\t']);
                let end = word
                    .find(|c: char| c.is_whitespace() || ";&|<>()".contains(c))
                    .unwrap_or(word.len());
                let delimiter = word[..end].replace(['\'', '"', '\\'], "");
                self.pending.push_back(HereDocument {
                    expands: delimiter.len() == end,
                    delimiter,
                });
                Some(rest.len() - word.len() + end)
            }
            [b'\n', ..] => {
                let document = self.pending.pop_front()?;
                self.enter(Context::HereDocument(document), 1)
            }
            _ => None,
        }
    }

    fn enter(&mut self, context: Context, length: usize) -> Option<usize> {
        self.stack.push(context);
        Some(length)
    }

    fn insert(&mut self, value: &Value, expression: &str) -> Result<(), Error> {
        let refuse = |why: &str, hint: &str| {
            Err(Error::new(
                expression,
                format!("the value of {expression} {why}"),
                hint,
            ))
        };
        self.escape_dangling();
        self.previous = Some('x');
        match (self.stack.last().cloned(), value) {
            (Some(Context::HereDocument(document)), Value::Literal(text))
                if text
                    .lines()
                    .any(|line| line.trim_start_matches('\t') == document.delimiter) =>
            {
                return refuse(
                    "would end the here-document that it is in",
                    "choose another delimiter",
                );
            }
            (_, Value::Literal(text)) if is_inert(text) => self.emit(text),
            (Some(Context::Comment), _) => {}
            (Some(Context::Arithmetic(_)), _) => {
                return refuse("is not a number", "only a number can go in `(( ))`");
            }
            (Some(Context::HereDocument(HereDocument { expands: false, .. })), _) => {
                self.script.pieces.push(value.clone().into_piece());
            }
            (Some(Context::Double | Context::HereDocument(_)), _) => {
                self.emit_variable("", value.clone(), "")
            }
            (Some(Context::Single), _) => self.emit_variable("'\"", value.clone(), "\"'"),
            (Some(Context::Escapes), _) => self.emit_variable("'\"", value.clone(), "\"$'"),
            (_, Value::Path(_)) => self.emit_variable("\"", value.clone(), "\""),
            // Unquoted, it splits into words as it does in Azure, but no word is a pattern or an operator.
            (_, Value::Literal(text)) => {
                for (index, word) in text.split([' ', '\t', '\n']).enumerate() {
                    self.emit(if index == 0 { "" } else { " " });
                    if is_inert(word) {
                        self.emit(word)
                    } else {
                        self.emit_variable("\"", Value::Literal(word.into()), "\"")
                    }
                }
            }
        }
        Ok(())
    }

    /// Makes a `\` or `$` just before a value an ordinary character.
    fn escape_dangling(&mut self) {
        if let (Some(character), Some(Piece::Text(text))) =
            (self.dangling.take(), self.script.pieces.last_mut())
        {
            text.pop();
            text.extend(['\\', character]);
        }
    }

    fn emit_variable(&mut self, before: &str, value: Value, after: &str) {
        let name = format!("RUNYARD_VALUE_{}", self.script.variables.len());
        self.emit(&format!("{before}${{{name}}}{after}"));
        self.script.variables.push((name, value));
    }

    fn emit(&mut self, text: &str) {
        match self.script.pieces.last_mut() {
            Some(Piece::Text(last)) => last.push_str(text),
            _ => self.script.pieces.push(Piece::Text(text.into())),
        }
    }
}
