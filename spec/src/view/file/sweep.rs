//! Sweeps.

use std::collections::BTreeMap;

use runyard_proto::{
    self as proto, SamplingAlgorithm, distribution::Kind, early_termination::Policy,
};
use serde::Serialize;
use serde_json::Value;

use super::{
    MAX_SAFE_INTEGER,
    command::{Program, Scheduling},
    inputs_outputs::Ports,
};
use crate::view::shared::{NO_COMMAND, Objective, non_zero};

#[derive(Serialize)]
pub(super) struct Sweep<'a> {
    trial: Program<'a>,
    #[serde(flatten)]
    ports: Ports<'a>,
    search_space: SearchSpace<'a>,
    sampling_algorithm: Sampling,
    objective: Option<Objective<'a>>,
    early_termination: Option<EarlyTermination>,
    #[serde(flatten)]
    scheduling: Scheduling,
    limits: Limits,
}

#[derive(Serialize)]
struct Limits {
    max_total_trials: Option<u32>,
    max_concurrent_trials: Option<u32>,
    timeout: Option<u64>,
    trial_timeout: Option<u64>,
}

impl<'a> Sweep<'a> {
    pub fn new(job: &'a proto::SweepJob) -> Self {
        let trial = job.trial.as_ref().unwrap_or(&NO_COMMAND);
        let limits = job.limits.unwrap_or_default();
        Self {
            trial: Program::new(trial),
            ports: Ports::new(&trial.inputs, &trial.outputs),
            search_space: search_space(&job.search_space),
            sampling_algorithm: Sampling::new(job.sampling.unwrap_or_default()),
            objective: job.objective.as_ref().map(Objective::new),
            early_termination: job.early_termination.map(EarlyTermination::new),
            scheduling: Scheduling::new(trial),
            limits: Limits {
                max_total_trials: non_zero(limits.max_total),
                max_concurrent_trials: non_zero(limits.max_concurrent),
                timeout: non_zero(limits.timeout_seconds),
                trial_timeout: non_zero(trial.timeout_seconds),
            },
        }
    }
}

type SearchSpace<'a> = BTreeMap<&'a str, Option<Parameter<'a>>>;

fn search_space(parameters: &BTreeMap<String, proto::Distribution>) -> SearchSpace<'_> {
    parameters
        .iter()
        .map(|(name, distribution)| (name.as_str(), Parameter::new(distribution)))
        .collect()
}

#[derive(Serialize)]
#[serde(untagged)]
enum Parameter<'a> {
    Choice {
        r#type: &'static str,
        values: Vec<Alternative<'a>>,
    },
    RandInt {
        r#type: &'static str,
        upper: u64,
    },
    Uniform {
        r#type: String,
        min_value: f64,
        max_value: f64,
        q: Option<f64>,
    },
    Normal {
        r#type: String,
        mu: f64,
        sigma: f64,
        q: Option<f64>,
    },
}

impl<'a> Parameter<'a> {
    fn new(distribution: &'a proto::Distribution) -> Option<Self> {
        let q = non_zero(distribution.q);
        let q_prefix = if q.is_some() { "q" } else { "" };
        let log_prefix = if distribution.log { "log" } else { "" };
        Some(match distribution.kind.as_ref()? {
            Kind::Choice(choice) => Self::Choice {
                r#type: "choice",
                values: choice.values.iter().map(Alternative::new).collect(),
            },
            Kind::RandintUpper(upper) => Self::RandInt {
                r#type: "randint",
                upper: *upper,
            },
            Kind::Uniform(uniform) => Self::Uniform {
                r#type: format!("{q_prefix}{log_prefix}uniform"),
                min_value: uniform.min,
                max_value: uniform.max,
                q,
            },
            Kind::Normal(normal) => Self::Normal {
                r#type: format!("{q_prefix}{log_prefix}normal"),
                mu: normal.mu,
                sigma: normal.sigma,
                q,
            },
        })
    }
}

#[derive(Serialize)]
#[serde(untagged)]
enum Alternative<'a> {
    Value(&'a str),
    Nested(SearchSpace<'a>),
}

impl<'a> Alternative<'a> {
    fn new(alternative: &'a proto::Alternative) -> Self {
        if alternative.fields.is_empty() {
            Self::Value(&alternative.text)
        } else {
            Self::Nested(search_space(&alternative.fields))
        }
    }
}

#[derive(Serialize)]
struct Sampling {
    r#type: &'static str,
    rule: Option<&'static str>,
    /// Text if JavaScript would round it, since a rounded seed gives other trials.
    seed: Option<Value>,
}

impl Sampling {
    fn new(sampling: proto::Sampling) -> Self {
        let (type_name, rule) = match sampling.algorithm() {
            SamplingAlgorithm::Unspecified | SamplingAlgorithm::Random => ("random", None),
            SamplingAlgorithm::Sobol => ("random", Some("sobol")),
            SamplingAlgorithm::Grid => ("grid", None),
            SamplingAlgorithm::Bayesian => ("bayesian", None),
        };
        let seed = sampling.seed.map(|seed| {
            if seed > MAX_SAFE_INTEGER {
                Value::from(seed.to_string())
            } else {
                Value::from(seed)
            }
        });
        Self {
            r#type: type_name,
            rule,
            seed,
        }
    }
}

#[derive(Default, Serialize)]
struct EarlyTermination {
    r#type: &'static str,
    slack_factor: Option<f64>,
    slack_amount: Option<f64>,
    truncation_percentage: Option<u32>,
    delay_evaluation: Option<u32>,
    evaluation_interval: Option<u32>,
}

impl EarlyTermination {
    fn new(termination: proto::EarlyTermination) -> Self {
        let mut keys = Self {
            r#type: "bandit",
            delay_evaluation: non_zero(termination.delay_evaluation),
            evaluation_interval: non_zero(termination.evaluation_interval),
            ..Self::default()
        };
        match termination.policy {
            Some(Policy::SlackFactor(factor)) => keys.slack_factor = non_zero(factor),
            Some(Policy::SlackAmount(amount)) => keys.slack_amount = non_zero(amount),
            Some(Policy::Median(true)) => keys.r#type = "median_stopping",
            Some(Policy::TruncationPercentage(percentage @ 1..)) => {
                keys.r#type = "truncation_selection";
                keys.truncation_percentage = Some(percentage);
            }
            _ => {}
        }
        keys
    }
}
