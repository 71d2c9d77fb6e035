//! From a point in the unit cube to the values that it stands for.

use std::collections::BTreeMap;

use runyard_proto::{Alternative, Distribution, SweepJob, distribution::Kind};
use serde_json::Value;
use statrs::distribution::{ContinuousCDF, Normal};

/// By name. A field of a chosen mapping is `name.field`, and the mapping itself is JSON.
pub type Values = BTreeMap<String, String>;

type Fields = BTreeMap<String, Distribution>;

pub(super) struct Space<'a> {
    fields: &'a Fields,
    /// One for each dimension. A choice comes before the fields of its alternatives.
    distributions: Vec<&'a Distribution>,
    log_base: f64,
}

/// Every name that a trial has, with empty values. A field that its choice lacks stays empty.
pub fn names(sweep: &SweepJob) -> Values {
    empty_values(&sweep.search_space)
}

fn empty_values(fields: &Fields) -> Values {
    flatten(fields, "")
        .into_iter()
        .map(|(name, _)| (name, String::new()))
        .collect()
}

fn flatten<'a>(fields: &'a Fields, prefix: &str) -> Vec<(String, &'a Distribution)> {
    let mut flat = Vec::new();
    for (name, distribution) in fields {
        flat.push((format!("{prefix}{name}"), distribution));
        for alternative in alternatives(distribution) {
            flat.extend(flatten(&alternative.fields, &format!("{prefix}{name}.")));
        }
    }
    flat
}

fn alternatives(distribution: &Distribution) -> &[Alternative] {
    match &distribution.kind {
        Some(Kind::Choice(choice)) => &choice.values,
        _ => &[],
    }
}

/// Which of `count` equal parts of the unit interval `position` lies in.
fn part(position: f64, count: u64) -> u64 {
    ((position * count as f64) as u64).min(count.saturating_sub(1))
}

impl<'a> Space<'a> {
    pub fn of(sweep: &'a SweepJob) -> Self {
        let log_base = sweep
            .sampling
            .map(|sampling| sampling.log_base)
            .filter(|base| *base > 0.0);
        Self {
            fields: &sweep.search_space,
            distributions: flatten(&sweep.search_space, "")
                .into_iter()
                .map(|(_, distribution)| distribution)
                .collect(),
            log_base: log_base.unwrap_or(std::f64::consts::E),
        }
    }

    pub fn dimensions(&self) -> usize {
        self.distributions.len()
    }

    pub fn values(&self, point: &[f64]) -> Values {
        let mut values = empty_values(self.fields);
        self.draw(self.fields, "", &mut point.iter().copied(), &mut values);
        values
    }

    /// Returns the fields as JSON.
    fn draw(
        &self,
        fields: &Fields,
        prefix: &str,
        point: &mut dyn Iterator<Item = f64>,
        values: &mut Values,
    ) -> Value {
        let mut mapping = serde_json::Map::new();
        for (name, distribution) in fields {
            let position = point.next().unwrap_or(0.5);
            let path = format!("{prefix}{name}");
            let mut text = self
                .number(distribution, position)
                .map(|number| number.to_string())
                .unwrap_or_default();
            let chosen = part(position, alternatives(distribution).len() as u64);
            for (alternative, index) in alternatives(distribution).iter().zip(0..) {
                let prefix = format!("{path}.");
                if index != chosen {
                    // An alternative that is not chosen uses up its dimensions too.
                    self.draw(&alternative.fields, &prefix, point, &mut Values::new());
                    continue;
                }
                let nested = self.draw(&alternative.fields, &prefix, point, values);
                text = if alternative.fields.is_empty() {
                    alternative.text.clone()
                } else {
                    nested.to_string()
                };
            }
            let json = serde_json::from_str(&text).unwrap_or_else(|_| text.clone().into());
            mapping.insert(name.clone(), json);
            values.insert(path, text);
        }
        mapping.into()
    }

    /// `None` for a choice. A whole number prints with no point, so that a script can read it as
    /// either.
    fn number(&self, distribution: &Distribution, position: f64) -> Option<f64> {
        let drawn = match distribution.kind.as_ref()? {
            Kind::Choice(_) => return None,
            Kind::RandintUpper(upper) => return Some(part(position, *upper) as f64),
            Kind::Uniform(range) => range.min + position * (range.max - range.min),
            Kind::Normal(bell) => {
                bell.mu
                    + bell.sigma * Normal::standard().inverse_cdf(position.clamp(1e-9, 1.0 - 1e-9))
            }
        };
        let drawn = if distribution.log {
            self.log_base.powf(drawn)
        } else {
            drawn
        };
        match distribution.q {
            0.0 => Some(drawn),
            // 3 × 0.1 must be 0.3, and there is no -0.
            q => format!("{:.14e}", (drawn / q).round() * q + 0.0)
                .parse()
                .ok(),
        }
    }

    /// Coordinates in which points with like values lie close together.
    pub fn features(&self, point: &[f64]) -> Vec<f64> {
        let mut features = Vec::new();
        for (distribution, &position) in self.distributions.iter().zip(point) {
            let choices = alternatives(distribution);
            if let Some(Kind::Uniform(range)) = &distribution.kind
                && distribution.q > 0.0
                && !distribution.log
                && range.max > range.min
            {
                if let Some(drawn) = self.number(distribution, position) {
                    features.push((drawn - range.min) / (range.max - range.min));
                }
            } else if choices.is_empty() {
                features.push(position);
            } else {
                push_choice_features(choices, position, &mut features);
            }
        }
        features
    }

    pub fn grid_size(&self) -> u64 {
        combinations(self.fields)
    }

    pub fn grid_point(&self, number: u64) -> Vec<f64> {
        let mut point = Vec::new();
        enumerate(self.fields, number, &mut point);
        point
    }
}

/// A choice among numbers is one coordinate, the number's rank. Any other choice is one-hot.
fn push_choice_features(choices: &[Alternative], position: f64, features: &mut Vec<f64>) {
    let chosen = part(position, choices.len() as u64) as usize;
    let numbers: Option<Vec<f64>> = choices
        .iter()
        .map(|choice| choice.text.parse().ok())
        .collect();
    if let Some(numbers) = numbers {
        let rank = numbers
            .iter()
            .filter(|number| **number < numbers[chosen])
            .count();
        features.push(rank as f64 / (numbers.len() - 1).max(1) as f64);
    } else {
        features.extend((0..choices.len()).map(|index| if index == chosen { 0.5 } else { 0.0 }));
    }
}

/// How many values a distribution has in a grid.
fn value_count(distribution: &Distribution) -> u64 {
    alternatives(distribution)
        .iter()
        .map(|alternative| combinations(&alternative.fields))
        .fold(0, u64::saturating_add)
        .max(1)
}

fn combinations(fields: &Fields) -> u64 {
    fields
        .values()
        .map(value_count)
        .fold(1, u64::saturating_mul)
}

/// Appends the coordinates of the combination with this number.
fn enumerate(fields: &Fields, mut number: u64, point: &mut Vec<f64>) {
    for distribution in fields.values() {
        // Counts from the current alternative's first combination. `None` once past the chosen
        // alternative.
        let mut offset = Some(number % value_count(distribution));
        number /= value_count(distribution);

        let dimension = point.len();
        point.push(0.5);
        let alternatives = alternatives(distribution);
        for (index, alternative) in alternatives.iter().enumerate() {
            let size = combinations(&alternative.fields);
            let within = offset.filter(|offset| *offset < size);
            if within.is_some() {
                point[dimension] = (index as f64 + 0.5) / alternatives.len() as f64;
            }
            enumerate(&alternative.fields, within.unwrap_or(0), point);
            offset = offset.and_then(|offset| offset.checked_sub(size));
        }
    }
}
