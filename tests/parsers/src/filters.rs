//! MLflow's filters and orderings.

use arbitrary::{Result, Unstructured};
use runyard_mlflow::search::{Fact, Key, Scope, Search};
use serde_json::json;

use crate::random_text;

const SYNTAX: &str = "tags.¦metrics.¦params.¦name¦a¦'¦\"¦`¦ ¦=¦!=¦<¦>=¦ AND ¦ LIKE ¦ ILIKE ¦ NOT ¦ IN ¦(¦)¦,¦ IS ¦NULL¦ DESC¦1¦-¦e¦.¦%¦_¦é";
const TEXT: &str = "a¦a¦b¦%¦_¦'¦\"¦`¦\\¦.¦*¦\n¦ AND ¦é";

fn quoted(random: &mut Unstructured, text: &str) -> Result<String> {
    let quote = random.choose(&["'", "\"", "`"])?;
    Ok(format!(
        "{quote}{}{quote}",
        text.replace(quote, &quote.repeat(2))
    ))
}

fn is_like(text: &[char], pattern: &[char]) -> bool {
    // Which beginnings of the text the pattern so far matches, by length.
    let mut matched: Vec<_> = (0..=text.len()).map(|length| length == 0).collect();
    for wanted in pattern {
        let goes_on = |length: usize| match wanted {
            '%' => matched[..=length].contains(&true),
            _ => length > 0 && matched[length - 1] && ['_', text[length - 1]].contains(wanted),
        };
        matched = (0..=text.len()).map(goes_on).collect();
    }
    matched[text.len()]
}

pub fn holds(random: &mut Unstructured) -> Result<()> {
    let key = random_text(random, TEXT, 3)?;
    let text = random_text(random, TEXT, 3)?;
    let number = f64::from(random.int_in_range(-2..=2)?);
    let passes = |filter: &str, order: &str| {
        let facts = |asked: &Key| match asked.scope {
            _ if asked.name != key => Vec::new(),
            Scope::Metric => vec![Fact::Number(number)],
            _ => vec![Fact::Text(text.clone())],
        };
        let search = Search::new(&[("name", "/name")], filter, [order]).ok()?;
        Some(search.rank(&json!({"name": text}), facts).is_some())
    };
    // No filter or ordering may cause a panic.
    passes(
        &random_text(random, SYNTAX, 12)?,
        &random_text(random, SYNTAX, 3)?,
    );

    let mut comparisons = Vec::new();
    let mut expected = true;
    for _ in 0..random.int_in_range(1..=3)? {
        let other = if random.arbitrary()? {
            text.clone()
        } else {
            random_text(random, TEXT, 3)?
        };
        let name = quoted(random, &key)?;
        let value = quoted(random, &other)?;
        let bound = random.int_in_range(-25..=25)?;
        let letters = |text: &str| text.chars().collect::<Vec<_>>();
        let choices = [
            (format!("tags.{name}={value}"), text == other),
            (format!("params.{name} != {value}"), text != other),
            (
                format!("tags.{name} like {value}"),
                is_like(&letters(&text), &letters(&other)),
            ),
            (
                format!("attributes.name NOT IN ({value}, {name})"),
                text != other && text != key,
            ),
            (format!("tags.{value} IS NULL"), key != other),
            (
                format!("metrics.{name} <= {bound}e-1"),
                number * 10.0 <= f64::from(bound),
            ),
        ];
        let (comparison, is_true) = random.choose(&choices)?;
        comparisons.push(comparison.clone());
        expected &= is_true;
    }
    let filter = comparisons.join(" and\n");
    assert_eq!(
        passes(&filter, "name DESC"),
        Some(expected),
        "{filter:?} of {key:?}, {text:?} and {number}"
    );
    Ok(())
}
