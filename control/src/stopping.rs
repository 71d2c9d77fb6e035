//! Early termination: which running trials are too far behind.

use std::collections::BTreeMap;

use runyard_proto::{EarlyTermination, Objective, RunStatus, early_termination::Policy, text};

use crate::{Child, signed_score};

/// Each is judged at the last evaluation point that it has reached, against every trial that has reached it too.
pub(crate) fn laggards(
    rule: &EarlyTermination,
    objective: &Objective,
    trials: &[&Child],
) -> Vec<(String, String)> {
    let Some(policy) = rule.policy else {
        return Vec::new();
    };
    let (every, mut bars) = (rule.evaluation_interval.max(1) as usize, BTreeMap::new());
    let judge = |trial: &&Child| {
        let interval = trial.reports.len() / every * every;
        if trial.status != RunStatus::Running || interval < rule.delay_evaluation.max(1) as usize {
            return None;
        }
        let merits = |trial: &Child| {
            Some(
                trial
                    .reports
                    .get(..interval)?
                    .iter()
                    .map(|value| signed_score(objective, *value))
                    .collect::<Vec<_>>(),
            )
        };
        let bar = *bars.entry(interval).or_insert_with(|| {
            bar(
                policy,
                objective,
                &trials
                    .iter()
                    .filter_map(|trial| merits(trial))
                    .collect::<Vec<_>>(),
            )
        });
        let (name, own) = match policy {
            Policy::TruncationPercentage(_) => ("truncation", *merits(trial)?.last()?),
            Policy::Median(_) => ("median", highest(&merits(trial)?)),
            Policy::SlackFactor(_) | Policy::SlackAmount(_) => ("bandit", highest(&merits(trial)?)),
        };
        let shown = |value| text::number(signed_score(objective, value));
        let metric = &objective.primary_metric;
        let reason = || {
            format!(
                "Stopped by the {name} policy at interval {interval}: its {metric} was {}, and it needed {}.",
                shown(own),
                shown(bar)
            )
        };
        (own < bar).then(|| (trial.key.clone(), reason()))
    };
    trials.iter().filter_map(judge).collect()
}

/// The least merit with which a trial goes on. There is at least one history, and all have the same length.
fn bar(policy: Policy, objective: &Objective, histories: &[Vec<f64>]) -> f64 {
    let sorted = |summary: fn(&[f64]) -> f64| {
        let mut summaries: Vec<_> = histories.iter().map(|history| summary(history)).collect();
        summaries.sort_by(f64::total_cmp);
        summaries
    };
    let last = histories.len() - 1;
    match policy {
        Policy::SlackAmount(amount) => sorted(highest)[last] - amount,
        Policy::SlackFactor(factor) => {
            // For a positive metric that is best / (1 + factor), or best * (1 + factor). A negative one gets the same room.
            let best = sorted(highest)[last];
            best - best.abs()
                * if objective.minimize {
                    factor
                } else {
                    factor / (1.0 + factor)
                }
        }
        Policy::Median(_) => {
            let means = sorted(mean);
            means[last / 2].midpoint(means[last.div_ceil(2)])
        }
        Policy::TruncationPercentage(percent) => sorted(|history| history[history.len() - 1])
            [(histories.len() * percent as usize / 100).min(last)],
    }
}

fn highest(merits: &[f64]) -> f64 {
    merits.iter().copied().fold(f64::NEG_INFINITY, f64::max)
}

/// Rounding must not lift the mean of a flat history above its own best value.
fn mean(merits: &[f64]) -> f64 {
    (merits.iter().sum::<f64>() / merits.len() as f64).min(highest(merits))
}
