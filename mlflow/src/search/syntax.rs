//! Reading a filter or an ordering, as in ``metrics.`val loss` < 0.5 AND tags.team LIKE 'v%'``.

use regex::Regex;

use super::{Fact, Key, Scope, Test};

const OPERATORS: [&str; 7] = ["<=", ">=", "!=", "<>", "=", "<", ">"];

pub(super) struct Cursor<'a>(pub &'a str);

impl<'a> Cursor<'a> {
    pub fn is_done(&self) -> bool {
        self.0.trim().is_empty()
    }

    fn take(&mut self, text: &str) -> bool {
        let Some(rest) = self.0.trim_start().strip_prefix(text) else {
            return false;
        };
        self.0 = rest;
        true
    }

    /// Takes the word, in any letter case, unless it is the start of a longer word.
    pub fn keyword(&mut self, word: &str) -> bool {
        match self.0.trim_start().split_at_checked(word.len()) {
            Some((start, rest))
                if start.eq_ignore_ascii_case(word) && !rest.starts_with(is_in_word) =>
            {
                self.0 = rest;
                true
            }
            _ => false,
        }
    }

    fn take_while(&mut self, accepts: impl Fn(char) -> bool) -> &'a str {
        let text = self.0.trim_start();
        let (run, rest) = text.split_at(text.find(|c| !accepts(c)).unwrap_or(text.len()));
        self.0 = rest;
        run
    }

    /// Takes the first of the texts that comes next.
    fn take_any(&mut self, texts: &[&'static str]) -> Option<&'static str> {
        texts.iter().copied().find(|text| self.take(text))
    }

    /// Within quotes, the same quote character is escaped by doubling it.
    fn quoted(&mut self) -> Result<Option<String>, String> {
        let Some(quote) = self.take_any(&["'", "\"", "`"]) else {
            return Ok(None);
        };
        let mut text = String::new();
        loop {
            let (part, rest) = self
                .0
                .split_once(quote)
                .ok_or_else(|| format!("a {quote} is never closed"))?;
            text += part;
            let Some(after_doubled) = rest.strip_prefix(quote) else {
                self.0 = rest;
                return Ok(Some(text));
            };
            self.0 = after_doubled;
            text += quote;
        }
    }

    pub fn key(&mut self) -> Result<Key, String> {
        let word = self.take_while(|c| is_in_word(c) || "./-:".contains(c));
        let (scope, name) = word.split_once('.').unwrap_or(("attributes", word));
        let scope = match scope.trim_end_matches('s') {
            "metric" => Scope::Metric,
            "param" | "parameter" => Scope::Parameter,
            "tag" => Scope::Tag,
            "attribute" | "attr" | "run" => Scope::Attribute,
            "dataset" => Scope::Dataset,
            _ => {
                return Err(format!(
                    "`{scope}` is none of metrics, params, tags, attributes and datasets"
                ));
            }
        };
        let name = if name.is_empty() {
            self.quoted()?
        } else {
            Some(name.into())
        };
        Ok(Key {
            scope,
            name: name.ok_or("a key is missing")?,
            ordering: None,
        })
    }

    pub fn test(&mut self, is_number: bool, takes_lists: bool) -> Result<Test, String> {
        if self.keyword("IS") {
            let is_present = self.keyword("NOT");
            if !self.keyword("NULL") {
                return Err("NULL must follow IS".into());
            }
            return Ok(Test::Present(is_present));
        }

        if let Some(operator) = self.take_any(&OPERATORS) {
            let value = match operator {
                _ if is_number => Fact::Number(self.number()?),
                "=" | "!=" | "<>" => Fact::Text(self.text()?),
                _ => return Err(format!("text cannot be compared with {operator}")),
            };
            return Ok(Test::Compare(operator, value));
        }

        let is_negated = self.keyword("NOT");
        if takes_lists && self.keyword("IN") {
            if !self.take("(") {
                return Err("a list in ( ) is missing after IN".into());
            }
            let mut values = vec![self.text()?];
            while self.take(",") && !self.0.trim_start().starts_with(')') {
                values.push(self.text()?);
            }
            if !self.take(")") {
                return Err("a ( is never closed".into());
            }
            return Ok(Test::Among { values, is_negated });
        }

        if !is_number && !is_negated {
            for (word, flags) in [("LIKE", "(?s)"), ("ILIKE", "(?si)")] {
                if self.keyword(word) {
                    return like(flags, &self.text()?).map(Test::Like);
                }
            }
        }
        Err("a comparison that suits the key is missing".into())
    }

    fn text(&mut self) -> Result<String, String> {
        self.quoted()?.ok_or("a value in quotes is missing".into())
    }

    fn number(&mut self) -> Result<f64, String> {
        self.take_while(|c| c.is_ascii_digit() || "+-.eE".contains(c))
            .parse()
            .map_err(|_| "a number is missing".into())
    }
}

fn is_in_word(c: char) -> bool {
    c.is_alphanumeric() || c == '_'
}

fn like(flags: &str, pattern: &str) -> Result<Regex, String> {
    let part = |c: char| match c {
        '%' => ".*".into(),
        '_' => ".".into(),
        _ => regex::escape(c.encode_utf8(&mut [0; 4])),
    };
    let expression: String = pattern.chars().map(part).collect();
    Regex::new(&format!("{flags}^{expression}$")).map_err(|_| "a pattern is too long".into())
}
