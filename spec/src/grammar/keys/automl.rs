//! AutoML, as a job and as a step.

use super::common::*;
use crate::{
    diagnostic::Result,
    grammar::{
        Context,
        shape::{
            Keys, Object,
            Shape::{self, *},
            check_tagged,
        },
    },
    yaml::Node,
};

/// Its keys depend on its `task`.
pub(super) const JOB: Object = Object::open(check_task);

const ANY_TASK: Keys = &[
    (
        "task*",
        Read("`classification`, `regression` or `forecasting`"),
    ),
    ("training_data", INPUT),
    ("validation_data", INPUT),
    ("validation_data_size", Number),
    ("test_data", INPUT),
    ("test_data_size", Number),
    (
        "log_verbosity",
        Choice(&["not_set", "debug", "info", "warning", "error", "critical"]),
    ),
    ("environment_id", AzureOnly),
    ("environment_variables", VARIABLES),
    ("resources", RESOURCES),
    ("queue_settings", QUEUE_SETTINGS),
];

const COUNT_OR_AUTO: Shape = Either(&[Count, Choice(&["auto"])]);

const TABULAR: Keys = &[
    ("target_column_name*", Text),
    ("weight_column_name", Text),
    ("n_cross_validations", COUNT_OR_AUTO),
    ("cv_split_column_names", TEXTS),
    ("limits", SEARCH_LIMITS),
    ("featurization", FEATURIZATION),
    ("training", TRAINING),
];

const SEARCH_LIMITS: Shape = Is(Object::new(
    "AutoML's `limits`",
    &[
        &[
            ("max_trials", Count),
            ("max_concurrent_trials", Count),
            ("max_nodes", Count),
            ("max_cores_per_trial", Between(-1, i64::MAX)),
        ],
        &[
            ("timeout_minutes", Count),
            ("trial_timeout_minutes", Count),
            ("exit_score", Number),
            ("enable_early_termination", Boolean),
        ],
    ],
));

const TRANSFORMERS: &[&str] = &[
    "text_target_encoder",
    "one_hot_encoder",
    "cat_target_encoder",
    "tf_idf",
    "wo_e_target_encoder",
    "label_encoder",
    "word_embedding",
    "naive_bayes",
    "count_vectorizer",
    "hash_one_hot_encoder",
];

const FEATURIZATION: Shape = Is(Object::new(
    "`featurization`",
    &[&[
        ("mode", Choice(&["auto", "off", "custom"])),
        ("blocked_transformers", List(&Choice(TRANSFORMERS))),
        ("column_name_and_types", Map(&Text)),
        (
            "transformer_params",
            Map(&List(&Is(Object::new(
                "a transformer",
                &[&[("fields", TEXTS), ("parameters", Map(&Text))]],
            )))),
        ),
        ("dataset_language", Text),
        ("enable_dnn_featurization", Boolean),
    ]],
));

const ALGORITHMS: Shape = List(&Choice(&[
    "sgd",
    "knn",
    "decision_tree",
    "random_forest",
    "extreme_random_trees",
    "light_gbm",
    "gradient_boosting",
    "logistic_regression",
    "multinomial_naive_bayes",
    "bernoulli_naive_bayes",
    "svm",
    "linear_svm",
    "xg_boost_classifier",
    "elastic_net",
    "lasso_lars",
    "xg_boost_regressor",
    "auto_arima",
    "arimax",
    "prophet",
    "naive",
    "seasonal_naive",
    "average",
    "seasonal_average",
    "exponential_smoothing",
    "tcn_forecaster",
]));

const TRAINING: Shape = Is(Object::new(
    "`training`",
    &[&[
        ("allowed_training_algorithms", ALGORITHMS),
        ("blocked_training_algorithms", ALGORITHMS),
        ("enable_vote_ensemble", Boolean),
        ("enable_stack_ensemble", Boolean),
        ("stack_ensemble_settings", Map(&Any)),
        ("ensemble_model_download_timeout_minutes", Count),
        ("enable_model_explainability", Boolean),
        ("enable_onnx_compatible_models", Boolean),
        ("enable_dnn_training", Boolean),
        (
            "training_mode",
            Choice(&["auto", "distributed", "non_distributed"]),
        ),
    ]],
));

const CLASSIFICATION: Keys = &[
    (
        "primary_metric",
        Choice(&[
            "auc_weighted",
            "accuracy",
            "norm_macro_recall",
            "average_precision_score_weighted",
            "precision_score_weighted",
        ]),
    ),
    ("positive_label", Text),
];

const REGRESSION: Keys = &[(
    "primary_metric",
    Choice(&[
        "normalized_root_mean_squared_error",
        "r2_score",
        "normalized_mean_absolute_error",
        "spearman_correlation",
    ]),
)];

const FORECASTING: Keys = &[(
    "forecasting",
    Is(Object::new(
        "`forecasting`",
        &[&[
            ("time_column_name", Text),
            ("time_series_id_column_names", ONE_OR_MORE),
            ("features_unknown_at_forecast_time", ONE_OR_MORE),
            ("frequency", Text),
            ("forecast_horizon", COUNT_OR_AUTO),
            ("seasonality", COUNT_OR_AUTO),
            ("target_rolling_window_size", COUNT_OR_AUTO),
            ("target_lags", Either(&[COUNT_OR_AUTO, List(&Count)])),
            ("feature_lags", Choice(&["none", "auto"])),
            ("use_stl", Choice(&["none", "season", "season_trend"])),
            ("cv_step_size", Count),
            (
                "short_series_handling_config",
                Choice(&["none", "auto", "pad", "drop"]),
            ),
            (
                "target_aggregate_function",
                Choice(&["none", "sum", "max", "min", "mean"]),
            ),
            ("country_or_region_for_holidays", Text),
        ]],
    )),
)];

/// These tasks are unsupported, so their own settings are not checked.
const IMAGE_OR_TEXT: Object = Object::new(
    "an AutoML job for images or text",
    &[
        &[
            ("target_column_name", Text),
            ("primary_metric", Text),
            ("limits", Map(&Any)),
            ("featurization", Map(&Any)),
        ],
        &[
            ("sweep", Map(&Any)),
            ("training_parameters", Map(&Any)),
            ("search_space", List(&Any)),
        ],
        ANY_TASK,
        ANY_JOB,
        DESCRIBED,
    ],
)
.then(|context, job| {
    let task = job.get("task").unwrap_or(job);
    context.unsupported(
        &task.span,
        &format!("the AutoML task `{}`", task.text()?),
        "train such a model in a command job",
    );
    Ok(())
});

pub(crate) const CLASSIFICATION_JOB: Object = Object::new(
    "an AutoML classification job",
    &[CLASSIFICATION, TABULAR, ANY_TASK, ANY_JOB, DESCRIBED],
);
pub(crate) const REGRESSION_JOB: Object = Object::new(
    "an AutoML regression job",
    &[REGRESSION, TABULAR, ANY_TASK, ANY_JOB, DESCRIBED],
);
pub(crate) const FORECASTING_JOB: Object = Object::new(
    "an AutoML forecasting job",
    &[
        FORECASTING,
        REGRESSION,
        TABULAR,
        ANY_TASK,
        ANY_JOB,
        DESCRIBED,
    ],
);

const TASKS: &[(&str, Object)] = &[
    ("classification", CLASSIFICATION_JOB),
    ("regression", REGRESSION_JOB),
    ("forecasting", FORECASTING_JOB),
    ("image_classification", IMAGE_OR_TEXT),
    ("image_classification_multilabel", IMAGE_OR_TEXT),
    ("image_object_detection", IMAGE_OR_TEXT),
    ("image_instance_segmentation", IMAGE_OR_TEXT),
    ("text_classification", IMAGE_OR_TEXT),
    ("text_classification_multilabel", IMAGE_OR_TEXT),
    ("text_ner", IMAGE_OR_TEXT),
];

fn check_task(context: &mut Context, job: &Node) -> Result<()> {
    check_tagged(context, job, "task", None, TASKS)?;
    Ok(())
}
