//! Early termination: which running trials are too far behind.

use std::collections::BTreeMap;

use runyard_proto::{EarlyTermination, Objective, RunStatus, early_termination::Policy};
use runyard_text as text;

use crate::{Child, signed_score};

/// The trials to stop, by key and with the reason.
///
/// Each trial is judged at the last evaluation point that it has reached, against every trial that
/// has reached it too.
pub(crate) fn laggards(
    rule: &EarlyTermination,
    objective: &Objective,
    trials: &[&Child],
) -> Vec<(String, String)> {
    let Some(policy) = rule.policy else {
        return Vec::new();
    };
    let every = rule.evaluation_interval.max(1) as usize;
    let delay = rule.delay_evaluation.max(1) as usize;
    let mut thresholds = BTreeMap::new();
    let mut stop = Vec::new();
    for trial in trials {
        let interval = trial.reports.len() / every * every;
        if trial.status != RunStatus::Running || interval < delay {
            continue;
        }

        let threshold = *thresholds.entry(interval).or_insert_with(|| {
            let histories: Vec<_> = trials
                .iter()
                .filter(|other| other.reports.len() >= interval)
                .map(|other| history(objective, other, interval))
                .collect();
            threshold(policy, objective, &histories)
        });
        let history = history(objective, trial, interval);
        let (name, own) = match policy {
            Policy::TruncationPercentage(_) => ("truncation", latest(&history)),
            Policy::Median(_) => ("median", highest(&history)),
            Policy::SlackFactor(_) | Policy::SlackAmount(_) => ("bandit", highest(&history)),
        };
        if own < threshold {
            let shown = |value| text::number(signed_score(objective, value));
            let metric = &objective.primary_metric;
            let reason = format!(
                "Stopped by the {name} policy at interval {interval}: its {metric} was {}, and it needed {}.",
                shown(own),
                shown(threshold)
            );
            stop.push((trial.key.clone(), reason));
        }
    }
    stop
}

/// The trial's first `length` reports, as signed scores.
fn history(objective: &Objective, trial: &Child, length: usize) -> Vec<f64> {
    trial.reports[..length]
        .iter()
        .map(|value| signed_score(objective, *value))
        .collect()
}

/// The lowest signed score with which a trial goes on. There is at least one history, and all have
/// the same length.
fn threshold(policy: Policy, objective: &Objective, histories: &[Vec<f64>]) -> f64 {
    let sorted = |summary: fn(&[f64]) -> f64| {
        let mut summaries: Vec<_> = histories.iter().map(|history| summary(history)).collect();
        summaries.sort_by(f64::total_cmp);
        summaries
    };
    let last = histories.len() - 1;
    match policy {
        Policy::SlackAmount(amount) => sorted(highest)[last] - amount,
        Policy::SlackFactor(factor) => {
            // For a positive metric that is best / (1 + factor), or best * (1 + factor). A negative
            // one gets the same room.
            let best = sorted(highest)[last];
            let slack = if objective.minimize {
                factor
            } else {
                factor / (1.0 + factor)
            };
            best - best.abs() * slack
        }
        Policy::Median(_) => {
            let means = sorted(mean);
            means[last / 2].midpoint(means[last.div_ceil(2)])
        }
        Policy::TruncationPercentage(percent) => {
            let truncated = histories.len() * percent as usize / 100;
            sorted(latest)[truncated.min(last)]
        }
    }
}

fn latest(scores: &[f64]) -> f64 {
    scores[scores.len() - 1]
}

fn highest(scores: &[f64]) -> f64 {
    scores.iter().copied().fold(f64::NEG_INFINITY, f64::max)
}

/// Rounding must not lift the mean of a flat history above its own best value.
fn mean(scores: &[f64]) -> f64 {
    (scores.iter().sum::<f64>() / scores.len() as f64).min(highest(scores))
}
