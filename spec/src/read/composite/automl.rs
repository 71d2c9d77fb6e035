//! AutoML on tables.

use std::collections::BTreeMap;

use runyard_control::automl::MODEL_OUTPUT;
use runyard_proto::{AutoMlJob, CommandJob, DataType, Input, Objective, Output, TrialLimits};

use super::{binding, count, decimal, flag};
use crate::{
    diagnostic::{DiagnosticKind, Result},
    grammar::{Context, choose},
    read::{curated, fields::Fields, job},
    yaml::Node,
};

const DATA: [&str; 3] = ["training_data", "validation_data", "test_data"];
/// What the trials' own program reads.
const SETTINGS: &[&str] = &[
    "target_column_name",
    "weight_column_name",
    "positive_label",
    "n_cross_validations",
    "cv_split_column_names",
    "validation_data_size",
    "test_data_size",
    "log_verbosity",
    "limits",
    "featurization",
    "training",
    "forecasting",
];
/// The first of each is the default.
const CLASSIFICATION_METRICS: &[&str] = &[
    "auc_weighted",
    "accuracy",
    "norm_macro_recall",
    "average_precision_score_weighted",
    "precision_score_weighted",
];
const REGRESSION_METRICS: &[&str] = &[
    "normalized_root_mean_squared_error",
    "r2_score",
    "normalized_mean_absolute_error",
    "spearman_correlation",
];
const DEFAULT_TRIALS: u32 = 1000;
const DEFAULT_MINUTES: u64 = 360;

/// Moves the job's data under `inputs`, where other jobs have theirs.
pub(super) fn with_inputs(job: &Node) -> Node {
    job.without(&DATA).with("inputs", job.only(&DATA))
}

pub(super) fn read(context: &mut Context, node: &Node, is_serverless: bool) -> Result<AutoMlJob> {
    let fields = Fields::checked(node, "an AutoML job");
    let inputs = read_inputs(context, node)?;
    let model = read_model_output(context, node)?;

    let tasks = ["classification", "regression", "forecasting"];
    let task = choose(fields.require("task", "classification")?, tasks.into_iter())?;
    let metrics = if task == "classification" {
        CLASSIFICATION_METRICS
    } else {
        REGRESSION_METRICS
    };
    let metric = match fields.get("primary_metric") {
        Some(node) => choose(node, metrics.iter().copied())?,
        None => metrics[0],
    };
    let settings = trial_settings(node, task, metric)?;

    let limits = node.get("limits");
    let of_trial = node
        .without(&["limits"])
        .without_within("resources", "instance_count");
    let trial = CommandJob {
        environment: Some(curated::built_in(context, "automl")?),
        inputs,
        outputs: [(MODEL_OUTPUT.into(), model)].into(),
        timeout_seconds: minutes_as_seconds(limits, "trial_timeout_minutes")?,
        ..job::read_settings(context, &Fields::checked(&of_trial, ""), is_serverless)?
    };
    Ok(AutoMlJob {
        task: Some(trial),
        settings,
        objective: Some(Objective {
            primary_metric: metric.into(),
            minimize: metric.starts_with("normalized_"),
        }),
        limits: Some(read_limits(limits)?),
        exit_score: decimal(limits, "exit_score")?,
        early_termination: flag(limits, "enable_early_termination")?.unwrap_or(true),
    })
}

fn read_inputs(context: &mut Context, job: &Node) -> Result<BTreeMap<String, Input>> {
    let inputs = binding::read_inputs(context, job)?;
    if !inputs.contains_key(DATA[0]) || inputs.values().any(|input| input.data().is_none()) {
        let error = job
            .error(
                "an AutoML job needs `training_data`, and its data must have a `type` and a `path`",
            )
            .with_kind(DiagnosticKind::MissingKey);
        return Err(
            error.with_hint("write it as `training_data: {type: uri_file, path: ./train.csv}`")
        );
    }
    Ok(inputs)
}

fn read_model_output(context: &mut Context, job: &Node) -> Result<Output> {
    let mut outputs = binding::read_outputs(context, job)?;
    let model = outputs.remove(MODEL_OUTPUT).unwrap_or_default();
    if let Some(other) = outputs.keys().next() {
        let blamed = job.get("outputs").unwrap_or(job);
        let error = blamed.error(format!("AutoML has no output `{other}`"));
        return Err(error.with_hint("its one output is `best_model`"));
    }
    Ok(Output {
        r#type: DataType::MlflowModel.into(),
        ..model
    })
}

/// The JSON that the trials' program reads.
fn trial_settings(job: &Node, task: &str, metric: &str) -> Result<String> {
    let mut settings = job.only(SETTINGS).to_json();
    settings["task"] = task.into();
    settings["primary_metric"] = metric.into();
    // A column may well be called `yes` or `no`, and so may a label.
    for key in ["target_column_name", "weight_column_name", "positive_label"] {
        if let Some(node) = job.get(key) {
            settings[key] = node.text()?.into();
        }
    }
    Ok(settings.to_string())
}

fn read_limits(limits: Option<&Node>) -> Result<TrialLimits> {
    Ok(TrialLimits {
        max_total: match count::<u32>(limits, "max_trials")? {
            0 => DEFAULT_TRIALS,
            trials => trials.min(DEFAULT_TRIALS),
        },
        max_concurrent: count::<u32>(limits, "max_concurrent_trials")?.max(1),
        timeout_seconds: match minutes_as_seconds(limits, "timeout_minutes")? {
            0 => DEFAULT_MINUTES * 60,
            seconds => seconds,
        },
    })
}

fn minutes_as_seconds(limits: Option<&Node>, key: &str) -> Result<u64> {
    Ok(count::<u64>(limits, key)?.saturating_mul(60))
}
