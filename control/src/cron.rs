//! Reading a cron expression of five fields.

use std::str::FromStr;

use croner::Cron;

struct Field {
    name: &'static str,
    /// What the field takes, for messages.
    values: &'static str,
    /// Where a step that has only a start ends.
    last: u8,
}

const FIELDS: [Field; 5] = [
    Field::new("minute", "0 to 59", 59),
    Field::new("hour", "0 to 23", 23),
    Field::new("day of the month", "1 to 31", 31),
    Field::new("month", "1 to 12, or JAN to DEC", 12),
    Field::new("day of the week", "0 to 7, or SUN to SAT", 6),
];

impl Field {
    const fn new(name: &'static str, values: &'static str, last: u8) -> Self {
        Self { name, values, last }
    }

    /// NCrontab, whose format Azure ML follows, reads `5/15` as `5-59/15`. The parser's own option
    /// for that would run a week's steps on to 7, and so add Sunday to `1/2`.
    fn with_closed_steps(&self, text: &str) -> String {
        let close = |item: &str| match item.split_once('/') {
            Some((start, step)) if is_single_value(start) => {
                format!("{start}-{}/{step}", self.last)
            }
            _ => item.to_owned(),
        };
        let items: Vec<_> = text.split(',').map(close).collect();
        items.join(",")
    }
}

fn is_single_value(text: &str) -> bool {
    !text.is_empty() && text.chars().all(|letter| letter.is_ascii_alphanumeric())
}

/// The error names the field that is wrong.
pub(crate) fn parse(text: &str) -> Result<Cron, String> {
    let mut closed = Vec::new();
    for (place, (written, field)) in text.split_whitespace().zip(&FIELDS).enumerate() {
        let values = field.with_closed_steps(written);
        // The parser does not say which field is wrong, so each is tried alone.
        let mut alone = ["*"; 5];
        alone[place] = &values;
        if Cron::from_str(&alone.join(" ")).is_err() {
            return Err(format!(
                "its {} is `{written}`; use {}, in a list (`1,3`), a range (`1-5`) or steps of 1 or more (`*/2`)",
                field.name, field.values
            ));
        }
        closed.push(values);
    }
    Cron::from_str(&closed.join(" ")).map_err(|error| error.to_string())
}
