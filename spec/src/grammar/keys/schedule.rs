//! Schedules.

use super::{common::*, pipeline};
use crate::{
    diagnostic::{DiagnosticKind, Result},
    grammar::{
        Context, ValueKind, reference,
        shape::{
            Keys, Object,
            Shape::{self, *},
            require,
        },
    },
    names::{self, WEEK_DAYS},
    yaml::Node,
};

const PERIOD: Keys = &[
    ("start_time", Text),
    ("end_time", Text),
    ("time_zone", Text),
];
const HOUR: Shape = Between(0, 23);
const MINUTE: Shape = Between(0, 59);
const MONTH_DAY: Shape = Between(-31, 31);
const WEEK_DAY: Shape = Choice(&WEEK_DAYS);

const TIMES: Shape = Is(Object::new(
    "a recurrence's `schedule`",
    &[&[
        ("hours", Either(&[HOUR, List(&HOUR)])),
        ("minutes", Either(&[MINUTE, List(&MINUTE)])),
        ("week_days", Either(&[WEEK_DAY, List(&WEEK_DAY)])),
        ("month_days", Either(&[MONTH_DAY, List(&MONTH_DAY)])),
    ]],
));

pub(super) const TRIGGER: Shape = Typed(&[
    (
        "cron",
        Object::new(
            "a cron trigger",
            &[
                &[("expression*", By("five fields, as for cron", check_cron))],
                PERIOD,
            ],
        ),
    ),
    (
        "recurrence",
        Object::new(
            "a recurrence",
            &[
                &[
                    (
                        "frequency*",
                        Choice(&["minute", "hour", "day", "week", "month"]),
                    ),
                    ("interval", Between(1, i64::MAX)),
                    ("schedule", TIMES),
                ],
                PERIOD,
            ],
        ),
    ),
]);

const CREATED_JOB: Shape = By(
    "a job, written out or in a file, a run, or [one with changes](#create_job)",
    check_created_job,
);

pub(crate) const SCHEDULE: Object = Object::new(
    "a schedule",
    &[
        &[
            ("name*", Name(names::asset)),
            ("trigger*", TRIGGER),
            ("display_name", Text),
            ("is_enabled", Boolean),
        ],
        &[
            ("create_job", CREATED_JOB),
            ("import_data", Unsupported),
            ("create_monitor", Unsupported),
        ],
        DESCRIBED,
    ],
);

/// What a schedule may change in the job that it names.
pub(crate) const CHANGED_JOB: Object = Object::new(
    "`create_job`",
    &[
        &[
            ("job*", CREATED_JOB),
            ("inputs", INPUTS),
            ("settings", pipeline::SETTINGS),
            ("limits", Map(&Any)),
        ],
        &[("command", Text), ("code", CODE), ("conf", Map(&Any))],
        RUN_SETTINGS,
        ANY_JOB,
        DESCRIBED,
    ],
);

fn check_cron(_: &mut Context, node: &Node) -> Result<()> {
    let has_five = node.text()?.split_whitespace().count() == 5;
    require(
        has_five,
        node,
        "",
        "a cron expression has five fields",
        "give minute, hour, day, month and weekday, as in \"0 4 * * *\"",
    )
}

fn check_created_job(context: &mut Context, node: &Node) -> Result<()> {
    if node.get("job").is_some() {
        return CHANGED_JOB.check(context, node);
    }
    if reference::run_name(node).is_some() {
        return Ok(());
    }
    // The job need be complete only with the schedule's changes, so refusals wait until it is read with those.
    let check_job =
        |context: &mut Context, job: &Node| context.check_by_reading(ValueKind::Job, job);
    context.tentatively(|context| check_included(context, node, check_job))
}

/// Returns its type.
pub(crate) fn check(context: &mut Context, root: &Node) -> Result<&'static str> {
    SCHEDULE.check(context, root)?;
    for (key, type_name) in [
        ("import_data", "data_import"),
        ("create_monitor", "monitor"),
    ] {
        if root.get(key).is_some() {
            return Ok(type_name);
        }
    }
    require(
        root.get("create_job").is_some(),
        root,
        "",
        "a schedule needs `create_job`",
        "add a line such as `create_job: ./job.yml`",
    )
    .map_err(|error| error.with_kind(DiagnosticKind::MissingKey))?;
    Ok("job")
}
