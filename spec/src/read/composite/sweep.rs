//! Sweeps.

use std::collections::BTreeMap;

use runyard_proto::{distribution::Kind, early_termination::Policy, *};

use super::{count, decimal};
use crate::{
    check,
    diagnostic::Result,
    grammar::{Context, choose, number},
    read::{fields::Fields, job, scheduling},
    yaml::Node,
};

const DISTRIBUTIONS: [&str; 10] = [
    "choice",
    "randint",
    "uniform",
    "loguniform",
    "quniform",
    "qloguniform",
    "normal",
    "lognormal",
    "qnormal",
    "qlognormal",
];

pub(super) fn read_job(
    context: &mut Context,
    root: &Node,
    is_serverless: bool,
) -> Result<SweepJob> {
    let trial = Fields::checked(root, "a sweep").require("trial", "{command: …}")?;
    let trial = root
        .only(&["inputs", "outputs", "resources", "queue_settings"])
        .overlaid(trial);
    let fields = Fields::checked(&trial, "a trial");
    let command = job::read_command(context, &fields, is_serverless)?;
    read(context, root, &fields, command)
}

/// `trial` is what `command` was read from.
pub(super) fn read(
    context: &mut Context,
    node: &Node,
    trial: &Fields,
    command: CommandJob,
) -> Result<SweepJob> {
    let fields = Fields::checked(node, "a sweep");
    let objective = fields.require("objective", "{goal: maximize, primary_metric: accuracy}")?;
    let limits = fields.get("limits");
    let mut sweep = SweepJob {
        trial: None,
        search_space: fields
            .read("search_space", read_fields)?
            .unwrap_or_default(),
        sampling: fields.read("sampling_algorithm", read_sampling)?,
        objective: Some(read_objective(objective)?),
        early_termination: fields.read("early_termination", read_policy)?,
        limits: Some(TrialLimits {
            max_total: count(limits, "max_total_trials")?,
            max_concurrent: count(limits, "max_concurrent_trials")?,
            timeout_seconds: count(limits, "timeout")?,
        }),
    };
    let search_space = runyard_control::sampling::names(&sweep);
    let command = CommandJob {
        timeout_seconds: count(limits, "trial_timeout")?,
        no_progress_seconds: count(limits, "no_progress_timeout")?,
        queue_settings: fields
            .read("queue_settings", scheduling::read_queue_settings)?
            .or(command.queue_settings),
        search_space,
        ..command
    };
    job::check_command(context, trial, &command)?;
    sweep.trial = Some(command);
    let space = fields.get("search_space").unwrap_or(node);
    check::sweep(&sweep).map_err(|why| space.error(why))?;
    for (name, distribution) in &sweep.search_space {
        refuse_plain_bounds(context, space.get(name).unwrap_or(space), distribution);
    }
    Ok(sweep)
}

fn read_objective(node: &Node) -> Result<Objective> {
    let fields = Fields::checked(node, "`objective`");
    let primary_metric = fields.text("primary_metric")?;
    let goal = fields
        .require("goal", "maximize")?
        .choice(&["maximize", "minimize"])?;
    Ok(Objective {
        primary_metric,
        minimize: goal == "minimize",
    })
}

/// Other tools take the bounds themselves, where Azure takes their logarithms.
fn refuse_plain_bounds(context: &mut Context, node: &Node, distribution: &Distribution) {
    if let Some(Kind::Uniform(Uniform { min, max })) = distribution.kind
        && distribution.log
        && 0.0 < min
        && min <= 0.01
        && max <= 1.0
    {
        let error = node.error(format!(
            "the bounds are logarithms, so this draws from {:.3} to {:.3}",
            min.exp(),
            max.exp()
        ));
        context.refuse_at_submit(error.with_hint(format!(
            "for {min} to {max}, write {:.2} and {:.2}",
            min.ln(),
            max.ln()
        )));
    }
}

fn read_fields(node: &Node) -> Result<BTreeMap<String, Distribution>> {
    node.entries()?
        .iter()
        .map(|entry| Ok((entry.key.clone(), read_distribution(&entry.node)?)))
        .collect()
}

/// A plain value is a choice of one.
fn read_distribution(node: &Node) -> Result<Distribution> {
    let fields = Fields::checked(node, "a distribution");
    let name = if node.is_mapping() {
        choose(fields.require("type", "choice")?, DISTRIBUTIONS.into_iter())?
    } else {
        ""
    };
    let value = |key| number(fields.require(key, "1")?);
    let alternatives = |nodes: &[Node]| {
        Ok(Kind::Choice(Choice {
            values: nodes.iter().map(read_alternative).collect::<Result<_>>()?,
        }))
    };
    let kind = match name {
        "" => alternatives(std::slice::from_ref(node))?,
        "choice" => alternatives(fields.require("values", "[1, 2]")?.items()?)?,
        "randint" => Kind::RandintUpper(count(Some(node), "upper")?),
        _ if name.ends_with("uniform") => Kind::Uniform(Uniform {
            min: value("min_value")?,
            max: value("max_value")?,
        }),
        _ => Kind::Normal(Normal {
            mu: value("mu")?,
            sigma: value("sigma")?,
        }),
    };
    let q = if name.starts_with('q') {
        value("q")?
    } else {
        0.0
    };
    let distribution = Distribution {
        kind: Some(kind),
        log: name.contains("log"),
        q,
    };
    check::distribution(&distribution).map_err(|why| node.error(why))?;
    Ok(distribution)
}

fn read_alternative(node: &Node) -> Result<Alternative> {
    if node.is_mapping() {
        return Ok(Alternative {
            fields: read_fields(node)?,
            text: "{}".into(),
        });
    }
    Ok(Alternative {
        text: node.scalar()?.for_script(),
        ..Alternative::default()
    })
}

fn read_sampling(node: &Node) -> Result<Sampling> {
    let rule = node
        .get("rule")
        .map(|rule| rule.choice(&["random", "sobol"]))
        .transpose()?;
    let type_node = node.get("type").unwrap_or(node);
    let algorithm = match type_node.choice(&["random", "grid", "bayesian"])? {
        "grid" => SamplingAlgorithm::Grid,
        "bayesian" => SamplingAlgorithm::Bayesian,
        _ if rule == Some("sobol") => SamplingAlgorithm::Sobol,
        _ => SamplingAlgorithm::Random,
    };
    let base = node
        .get("logbase")
        .filter(|base| base.text().is_ok_and(|text| text.trim() != "e"));
    let positive = |base: &Node| {
        number(base)
            .ok()
            .filter(|base| *base > 0.0)
            .ok_or_else(|| base.mismatch("`e` or a positive number"))
    };
    Ok(Sampling {
        algorithm: algorithm.into(),
        seed: node.get("seed").map(Node::whole_number).transpose()?,
        log_base: base.map(positive).transpose()?.unwrap_or(0.0),
    })
}

fn read_policy(node: &Node) -> Result<EarlyTermination> {
    let named = Fields::checked(node, "a policy").require("type", "bandit")?;
    let policies = ["bandit", "median_stopping", "truncation_selection"];
    let policy = match choose(named, policies.into_iter())? {
        "median_stopping" => Policy::Median(true),
        "truncation_selection" => {
            Policy::TruncationPercentage(count(Some(node), "truncation_percentage")?)
        }
        _ => read_bandit(node)?,
    };
    Ok(EarlyTermination {
        evaluation_interval: count(Some(node), "evaluation_interval")?,
        delay_evaluation: count(Some(node), "delay_evaluation")?,
        policy: Some(policy),
    })
}

fn read_bandit(node: &Node) -> Result<Policy> {
    let factor = decimal(Some(node), "slack_factor")?;
    let amount = decimal(Some(node), "slack_amount")?;
    // Azure's SDK writes the unused key as 0.
    match (factor, amount) {
        (Some(factor @ 0.0..), None | Some(0.0)) => Ok(Policy::SlackFactor(factor)),
        (None | Some(0.0), Some(amount @ 0.0..)) => Ok(Policy::SlackAmount(amount)),
        _ => {
            let error = node.error(
                "a bandit policy needs either `slack_factor` or `slack_amount`, and not below 0",
            );
            Err(error.with_hint("give one, as in `slack_factor: 0.1`"))
        }
    }
}
