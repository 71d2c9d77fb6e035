//! Filtering, ordering and paging, the same for runs, experiments and models.

mod syntax;

use std::cmp::Ordering;

use regex::Regex;
use serde_json::{Value, json};

use self::syntax::Cursor;
use crate::{Arguments, Error};

const MAX_FILTER_BYTES: usize = 1 << 20;
/// MLflow 3 leaves prompts out of every search for models, by a test that an absent tag is meant to pass.
const PROMPT_TAG: &str = "mlflow.prompt.is_prompt";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Scope {
    Metric,
    Parameter,
    Tag,
    Attribute,
    Dataset,
}

#[derive(Debug)]
pub struct Key {
    pub scope: Scope,
    pub name: String,
    /// The index of the ordering that it belongs to. `None` for a key of the filter.
    pub ordering: Option<usize>,
}

#[derive(Clone, Debug, PartialEq, PartialOrd)]
pub enum Fact {
    Number(f64),
    Text(String),
}

enum Test {
    Compare(&'static str, Fact),
    Like(Regex),
    Among {
        values: Vec<String>,
        is_negated: bool,
    },
    Present(bool),
}

/// The names that a search may use for an attribute, with spaces between, and its JSON pointer. A name that holds
/// `time` or `number` is that of a numeric attribute.
pub type Attributes = &'static [(&'static str, &'static str)];

pub struct Search {
    attributes: Attributes,
    tests: Vec<(Key, Test)>,
    /// Each key, and whether its order is descending.
    order: Vec<(Key, bool)>,
}

/// Where something comes in a search's order.
pub struct Rank(Vec<Option<Fact>>);

impl Fact {
    pub fn of(value: &Value) -> Option<Self> {
        match value.as_f64() {
            Some(number) => Some(Self::Number(number)),
            None => Some(Self::Text(value.as_str()?.into())),
        }
    }

    /// Versions, NaN and the infinities are strings in JSON.
    pub fn number(value: &Value) -> Option<Self> {
        value
            .as_f64()
            .or_else(|| value.as_str()?.parse().ok())
            .map(Self::Number)
    }
}

impl Search {
    /// `order` ends with the orderings that break ties.
    pub fn new<'a>(
        attributes: Attributes,
        filter: &str,
        order: impl IntoIterator<Item = &'a str>,
    ) -> Result<Self, Error> {
        if filter.len() > MAX_FILTER_BYTES {
            return Err(Error::invalid(format!(
                "a filter has at most {MAX_FILTER_BYTES} bytes"
            )));
        }
        let mut search = Self {
            attributes,
            tests: Vec::new(),
            order: Vec::new(),
        };
        let invalid = |text: &str, why| {
            Error::invalid(format!("{why}, in {:?}", runyard_text::shorten(text, 300)))
        };
        search
            .read_filter(Cursor(filter))
            .map_err(|why| invalid(filter, why))?;
        for ordering in order {
            search
                .read_ordering(Cursor(ordering))
                .map_err(|why| invalid(ordering, why))?;
        }
        Ok(search)
    }

    fn read_filter(&mut self, mut cursor: Cursor) -> Result<(), String> {
        while !cursor.is_done() {
            if !self.tests.is_empty() && !cursor.keyword("AND") {
                return Err("only AND can join comparisons".into());
            }
            let key = self.check_key(cursor.key()?)?;
            let takes_lists = matches!(key.scope, Scope::Attribute | Scope::Dataset);
            let test = cursor.test(self.is_number(&key), takes_lists)?;
            self.tests.push((key, test));
        }
        Ok(())
    }

    fn read_ordering(&mut self, mut cursor: Cursor) -> Result<(), String> {
        let key = Key {
            ordering: Some(self.order.len()),
            ..self.check_key(cursor.key()?)?
        };
        let is_descending = !cursor.keyword("ASC") && cursor.keyword("DESC");
        self.order.push((key, is_descending));
        if !cursor.is_done() {
            return Err("only ASC or DESC can follow the key".into());
        }
        Ok(())
    }

    /// The entry in [`Attributes`], if the key is that of a known attribute.
    fn attribute(&self, key: &Key) -> Option<&(&str, &str)> {
        if key.scope != Scope::Attribute {
            return None;
        }
        self.attributes.iter().find(|(names, _)| {
            names
                .split(' ')
                .any(|known| known.eq_ignore_ascii_case(&key.name))
        })
    }

    fn check_key(&self, key: Key) -> Result<Key, String> {
        if key.scope == Scope::Attribute && self.attribute(&key).is_none() {
            let names: Vec<_> = self
                .attributes
                .iter()
                .flat_map(|(names, _)| names.split(' ').next())
                .collect();
            return Err(format!(
                "`{}` is none of the attributes {}",
                key.name,
                names.join(", ")
            ));
        }
        Ok(key)
    }

    fn is_number(&self, key: &Key) -> bool {
        let names = self.attribute(key).map_or("", |(names, _)| names);
        key.scope == Scope::Metric || names.contains("time") || names.contains("number")
    }

    /// `None` if the entity does not match. `others` gives the values of keys that are not attributes.
    pub fn rank(&self, entity: &Value, others: impl Fn(&Key) -> Vec<Fact>) -> Option<Rank> {
        let facts = |key: &Key| {
            let Some((_, pointer)) = self.attribute(key) else {
                return others(key);
            };
            let read = if self.is_number(key) {
                Fact::number
            } else {
                Fact::of
            };
            entity.pointer(pointer).and_then(read).into_iter().collect()
        };
        let passes = |(key, test): &(Key, Test)| match (test, &facts(key)[..]) {
            (Test::Present(is_wanted), found) => found.is_empty() != *is_wanted,
            (_, []) if key.name == PROMPT_TAG => test.passes(&Fact::Text("false".into())),
            (_, found) => found.iter().any(|fact| test.passes(fact)),
        };
        if !self.tests.iter().all(passes) {
            return None;
        }
        let sort_values = self.order.iter().map(|(key, _)| facts(key).pop());
        Some(Rank(sort_values.collect()))
    }

    /// Sorts, and keeps the page that the request asks for. Returns the next page's token, if there is one.
    pub fn page<T>(
        &self,
        mut found: Vec<(Rank, T)>,
        arguments: &Arguments,
        default_size: i64,
    ) -> Result<(Vec<T>, Option<String>), Error> {
        let (start, size) = page_bounds(arguments, default_size)?;
        found.sort_by(|(a, _), (b, _)| self.compare(a, b));
        let token = (start.saturating_add(size) < found.len()).then(|| (start + size).to_string());
        let page = found.into_iter().skip(start).take(size);
        Ok((page.map(|(_, item)| item).collect(), token))
    }

    /// In both directions, NaN comes after the numbers, and what is missing comes last.
    fn compare(&self, a: &Rank, b: &Rank) -> Ordering {
        let class = |fact: &Option<Fact>| {
            (
                fact.is_none(),
                matches!(fact, Some(Fact::Number(number)) if number.is_nan()),
            )
        };
        for ((a, b), (_, is_descending)) in a.0.iter().zip(&b.0).zip(&self.order) {
            let mut by_value = a.partial_cmp(b).unwrap_or(Ordering::Equal);
            if *is_descending {
                by_value = by_value.reverse();
            }
            let ordering = class(a).cmp(&class(b)).then(by_value);
            if ordering != Ordering::Equal {
                return ordering;
            }
        }
        Ordering::Equal
    }
}

/// Where the page starts, and its size.
pub fn page_bounds(arguments: &Arguments, default_size: i64) -> Result<(usize, usize), Error> {
    let start = match arguments.text("page_token") {
        "" => 0,
        token => token
            .parse()
            .map_err(|_| Error::invalid("`page_token` is not one that this server gave"))?,
    };
    let size = arguments
        .number("max_results")
        .filter(|size| *size > 0)
        .unwrap_or(default_size);
    Ok((start, size as usize))
}

/// A page of things under `key`, as a reply.
pub fn reply(key: &str, (items, token): (Vec<Value>, Option<String>)) -> Value {
    let mut reply = json!({key: items});
    if let Some(token) = token {
        reply["next_page_token"] = token.into();
    }
    reply
}

/// The values under `name` in a list of keys and values.
pub fn labelled(list: &Value, name: &str, read: fn(&Value) -> Option<Fact>) -> Vec<Fact> {
    list.as_array()
        .into_iter()
        .flatten()
        .filter(|label| label["key"] == name)
        .filter_map(|label| read(&label["value"]))
        .collect()
}

impl Test {
    fn passes(&self, fact: &Fact) -> bool {
        match (self, fact) {
            (Self::Compare(operator, value), _) => match *operator {
                "=" => fact == value,
                "<" => fact < value,
                "<=" => fact <= value,
                ">" => fact > value,
                ">=" => fact >= value,
                _ => fact != value,
            },
            (Self::Like(pattern), Fact::Text(text)) => pattern.is_match(text),
            (Self::Among { values, is_negated }, Fact::Text(text)) => {
                values.contains(text) != *is_negated
            }
            _ => false,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn matches(filter: &str) -> Result<bool, &'static str> {
        let search = Search::new(&[("name", "/name")], filter, []).map_err(|error| error.1)?;
        let tags = json!([{"key": "a.b c", "value": "it's\n(é)"}]);
        let entity = json!({"name": "x' OR '1"});
        let rank = search.rank(&entity, |key| labelled(&tags, &key.name, Fact::of));
        Ok(rank.is_some())
    }

    #[test]
    fn quoted_text_is_only_text() {
        assert_eq!(
            matches("name = \"x' OR '1\" and tags.`a.b c` ILIKE 'IT''S_(É%'"),
            Ok(true)
        );
        assert_eq!(matches("name LIKE '.*'"), Ok(false));
        for filter in [
            "name = 'x' OR name = 'y'",
            "name = 'x",
            "name",
            "é",
            "tags. = 'x'",
            "name IN ('a'",
            "name IN LIKE 'x'",
        ] {
            assert_eq!(matches(filter), Err("INVALID_PARAMETER_VALUE"), "{filter}");
        }
    }
}
