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
        self.0
            .trim_start()
            .strip_prefix(text)
            .map(|rest| self.0 = rest)
            .is_some()
    }

    /// In any letter case, and not as the start of a longer word.
    pub fn keyword(&mut self, word: &str) -> bool {
        let split = self.0.trim_start().split_at_checked(word.len());
        let found = split.filter(|(start, rest)| {
            start.eq_ignore_ascii_case(word) && !rest.starts_with(is_in_word)
        });
        found.map(|(_, rest)| self.0 = rest).is_some()
    }

    fn run_of(&mut self, holds: impl Fn(char) -> bool) -> &'a str {
        let text = self.0.trim_start();
        let (run, rest) = text.split_at(text.find(|c| !holds(c)).unwrap_or(text.len()));
        self.0 = rest;
        run
    }

    /// A quote is written twice within its own kind.
    fn quoted(&mut self) -> Result<Option<String>, String> {
        let Some(quote) = ["'", "\"", "`"].into_iter().find(|quote| self.take(quote)) else {
            return Ok(None);
        };
        let mut text = String::new();
        loop {
            let (part, rest) = self
                .0
                .split_once(quote)
                .ok_or_else(|| format!("a {quote} is never closed"))?;
            text += part;
            self.0 = rest.strip_prefix(quote).unwrap_or(rest);
            if self.0.len() == rest.len() {
                return Ok(Some(text));
            }
            text += quote;
        }
    }

    pub fn key(&mut self) -> Result<Key, String> {
        let word = self.run_of(|c| is_in_word(c) || "./-:".contains(c));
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
            return self
                .keyword("NULL")
                .then_some(Test::Present(is_present))
                .ok_or("NULL must follow IS".into());
        }
        if let Some(operator) = OPERATORS.into_iter().find(|operator| self.take(operator)) {
            let value = match (is_number, operator) {
                (true, _) => Fact::Number(self.number()?),
                (false, "=" | "!=" | "<>") => Fact::Text(self.text()?),
                (false, _) => return Err(format!("text cannot be compared with {operator}")),
            };
            return Ok(Test::Compare(operator, value));
        }
        let is_negated = self.keyword("NOT");
        if takes_lists && self.keyword("IN") && self.take("(") {
            let mut values = vec![self.text()?];
            while self.take(",") && !self.0.trim_start().starts_with(')') {
                values.push(self.text()?);
            }
            return self
                .take(")")
                .then_some(Test::Among(values, !is_negated))
                .ok_or("a ( is never closed".into());
        }
        match [("LIKE", "(?s)"), ("ILIKE", "(?si)")]
            .into_iter()
            .find(|(word, _)| !is_number && !is_negated && self.keyword(word))
        {
            Some((_, flags)) => like(flags, &self.text()?).map(Test::Like),
            None => Err("a comparison that suits the key is missing".into()),
        }
    }

    fn text(&mut self) -> Result<String, String> {
        self.quoted()?.ok_or("a value in quotes is missing".into())
    }

    fn number(&mut self) -> Result<f64, String> {
        self.run_of(|c| c.is_ascii_digit() || "+-.eE".contains(c))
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
    Regex::new(&format!(
        "{flags}^{}$",
        pattern.chars().map(part).collect::<String>()
    ))
    .map_err(|_| "a pattern is too long".into())
}
