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
    flatten(&sweep.search_space, "")
        .into_iter()
        .map(|(name, _)| (name, String::new()))
        .collect()
}

fn flatten<'a>(fields: &'a Fields, prefix: &str) -> Vec<(String, &'a Distribution)> {
    let with_nested = |(name, distribution): (&String, &'a Distribution)| {
        let nested = alternatives(distribution)
            .iter()
            .flat_map(|it| flatten(&it.fields, &format!("{prefix}{name}.")));
        [(format!("{prefix}{name}"), distribution)]
            .into_iter()
            .chain(nested)
            .collect::<Vec<_>>()
    };
    fields.iter().flat_map(with_nested).collect()
}

fn alternatives(distribution: &Distribution) -> &[Alternative] {
    match &distribution.kind {
        Some(Kind::Choice(choice)) => &choice.values,
        _ => &[],
    }
}

/// Which of `count` equal parts of the unit interval it lies in.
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
        let mut values: Values = flatten(self.fields, "")
            .into_iter()
            .map(|(name, _)| (name, String::new()))
            .collect();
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
            let (position, path) = (point.next().unwrap_or(0.5), format!("{prefix}{name}"));
            let mut text = self
                .number(distribution, position)
                .map(|number| number.to_string())
                .unwrap_or_default();
            let chosen = part(position, alternatives(distribution).len() as u64);
            for (alternative, index) in alternatives(distribution).iter().zip(0..) {
                // The others have their dimensions too.
                let mut unused = Values::new();
                let nested = self.draw(
                    &alternative.fields,
                    &format!("{path}."),
                    point,
                    if index == chosen { values } else { &mut unused },
                );
                if index == chosen {
                    text = if alternative.fields.is_empty() {
                        alternative.text.clone()
                    } else {
                        nested.to_string()
                    };
                }
            }
            mapping.insert(
                name.clone(),
                serde_json::from_str(&text).unwrap_or_else(|_| text.clone().into()),
            );
            values.insert(path, text);
        }
        mapping.into()
    }

    /// `None` for a choice. A whole number prints with no point, so that a script can read it as either.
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
            let chosen = part(position, choices.len() as u64) as usize;
            let numbers: Option<Vec<f64>> = choices
                .iter()
                .map(|choice| choice.text.parse().ok())
                .collect();
            match (&distribution.kind, numbers) {
                (Some(Kind::Uniform(range)), _)
                    if distribution.q > 0.0 && !distribution.log && range.max > range.min =>
                {
                    features.extend(
                        self.number(distribution, position)
                            .map(|drawn| (drawn - range.min) / (range.max - range.min)),
                    );
                }
                _ if choices.is_empty() => features.push(position),
                (_, Some(numbers)) => {
                    let rank = numbers
                        .iter()
                        .filter(|number| **number < numbers[chosen])
                        .count();
                    features.push(rank as f64 / (numbers.len() - 1).max(1) as f64);
                }
                (_, None) => features.extend(
                    (0..choices.len()).map(|index| if index == chosen { 0.5 } else { 0.0 }),
                ),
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

fn ways(distribution: &Distribution) -> u64 {
    alternatives(distribution)
        .iter()
        .map(|it| combinations(&it.fields))
        .fold(0, u64::saturating_add)
        .max(1)
}

fn combinations(fields: &Fields) -> u64 {
    fields.values().map(ways).fold(1, u64::saturating_mul)
}

fn enumerate(fields: &Fields, mut number: u64, point: &mut Vec<f64>) {
    for distribution in fields.values() {
        let (mut way, own, count) = (
            Some(number % ways(distribution)),
            point.len(),
            alternatives(distribution).len(),
        );
        number /= ways(distribution);
        point.push(0.5);
        for (index, alternative) in alternatives(distribution).iter().enumerate() {
            let within = way.filter(|way| *way < combinations(&alternative.fields));
            if within.is_some() {
                point[own] = (index as f64 + 0.5) / count as f64;
            }
            enumerate(&alternative.fields, within.unwrap_or(0), point);
            way = way.and_then(|way| way.checked_sub(combinations(&alternative.fields)));
        }
    }
}
