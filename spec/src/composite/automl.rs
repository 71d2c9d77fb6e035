//! AutoML on tables.

use runyard_proto::{AutoMlJob, CommandJob, DataType, Objective, Output, TrialLimits};

use super::{binding, count, decimal, flag};
use crate::{
    component, curated, diagnostic::Result, fields::Fields, grammar::choose, job, reader::Reader,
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

/// With its data under `inputs`, as other jobs have it.
pub(super) fn with_inputs(job: &Node) -> Node {
    job.without(&DATA).with("inputs", job.only(&DATA))
}

pub(super) fn read(reader: &mut Reader, node: &Node, is_serverless: bool) -> Result<AutoMlJob> {
    let (fields, limits) = (Fields::checked(node, "an AutoML job"), node.get("limits"));
    let inputs = binding::read_inputs(reader, fields.get("inputs"))?;
    if !inputs.contains_key(DATA[0]) || inputs.values().any(|input| input.data().is_none()) {
        let error = node.error(
            "an AutoML job needs `training_data`, and its data must have a `type` and a `path`",
        );
        return Err(
            error.with_hint("write it as `training_data: {type: uri_file, path: ./train.csv}`")
        );
    }
    let mut outputs = binding::read_outputs(reader, fields.get("outputs"))?;
    let model = outputs
        .remove(runyard_control::automl::MODEL_OUTPUT)
        .unwrap_or_default();
    if let Some(other) = outputs.keys().next() {
        let error = fields
            .get("outputs")
            .unwrap_or(node)
            .error(format!("AutoML has no output `{other}`"));
        return Err(error.with_hint("its one output is `best_model`"));
    }
    let task = choose(
        fields.require("task", "classification")?,
        ["classification", "regression", "forecasting"].into_iter(),
    )?;
    let metrics = if task == "classification" {
        CLASSIFICATION_METRICS
    } else {
        REGRESSION_METRICS
    };
    let metric = fields
        .read("primary_metric", |node| {
            choose(node, metrics.iter().copied())
        })?
        .unwrap_or(metrics[0]);
    let mut settings = component::json(&node.only(SETTINGS));
    (settings["task"], settings["primary_metric"]) = (task.into(), metric.into());
    // A column may well be called `yes` or `no`, and so may a label.
    for key in ["target_column_name", "weight_column_name", "positive_label"]
        .into_iter()
        .filter(|key| node.get(key).is_some())
    {
        settings[key] = fields.text(key)?.into();
    }
    let seconds = |key| count::<u64>(limits, key).map(|minutes| minutes.saturating_mul(60));
    Ok(AutoMlJob {
        task: Some(CommandJob {
            environment: Some(curated::built_in(reader, "automl")?),
            outputs: [(
                runyard_control::automl::MODEL_OUTPUT.into(),
                Output {
                    r#type: DataType::MlflowModel.into(),
                    ..model
                },
            )]
            .into(),
            timeout_seconds: seconds("trial_timeout_minutes")?,
            inputs,
            ..job::read_settings(
                reader,
                &Fields::checked(
                    &node
                        .without(&["limits"])
                        .without_within("resources", "instance_count"),
                    "",
                ),
                is_serverless,
            )?
        }),
        settings: settings.to_string(),
        objective: Some(Objective {
            primary_metric: metric.into(),
            minimize: metric.starts_with("normalized_"),
        }),
        limits: Some(TrialLimits {
            max_total: Some(count(limits, "max_trials")?)
                .filter(|most| *most > 0)
                .unwrap_or(DEFAULT_TRIALS)
                .min(DEFAULT_TRIALS),
            max_concurrent: count::<u32>(limits, "max_concurrent_trials")?.max(1),
            timeout_seconds: Some(seconds("timeout_minutes")?)
                .filter(|seconds| *seconds > 0)
                .unwrap_or(DEFAULT_MINUTES * 60),
        }),
        exit_score: decimal(limits, "exit_score")?,
        early_termination: flag(limits, "enable_early_termination")?.unwrap_or(true),
    })
}
