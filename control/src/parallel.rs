//! Parallel steps: workers lease [mini-batches](crate::batches), and then one child puts their results together.

use runyard_proto::{CommandJob, DataInput, DataType, Input, ParallelJob, RunStatus};
use serde_json::json;

use crate::{Decision, ParentState, batches::Tally};

pub const COLLECT: &str = "collect";

const DEFAULT_TIMEOUT_SECONDS: u64 = 60;
const RUNNER: &str =
    "\"$(command -v python || echo python3)\" \"${{inputs.runyard_programs}}/parallel.py\"";

pub(crate) fn decide(parallel: &ParallelJob, situation: ParentState) -> Decision {
    let (workers, tally) = (
        situation.numbered(),
        situation.batches.cloned().unwrap_or_default(),
    );
    if let Some(excess) = excess(parallel, &tally) {
        return Decision::end(
            RunStatus::Failed,
            format!("{excess} The first was: {}", tally.first_error),
        );
    }
    let is_broken = |status| {
        status == RunStatus::Failed || (status == RunStatus::Canceled && !tally.is_complete())
    };
    if let Some(worker) = workers
        .iter()
        .filter(|worker| is_broken(worker.status))
        .min_by_key(|worker| worker.ended_at)
    {
        return Decision::end(RunStatus::Failed, format!("The worker {}", worker.blame()));
    }
    let is_working = workers.iter().any(|worker| !worker.status.is_final());
    if !tally.is_complete() {
        let decision = Decision::start(workers.len()..parallel.instance_count.max(1) as usize);
        return match is_working || !decision.start.is_empty() {
            true => decision,
            false => Decision::end(
                RunStatus::Failed,
                "The workers ended while mini-batches were left. Their logs say why.",
            ),
        };
    }
    if is_working {
        let late = workers
            .iter()
            .filter(|worker| matches!(worker.status, RunStatus::Queued | RunStatus::Preparing));
        let stop = late.map(|worker| {
            (
                worker.key.clone(),
                "Canceled, since the other workers have done everything.".into(),
            )
        });
        return Decision {
            stop: stop.collect(),
            ..Decision::default()
        };
    }
    Decision::awaiting(COLLECT, situation).unwrap_or_else(|| {
        let failed = Some(format!(
            " {} failed. The first was: {}",
            tally.failed, tally.first_error
        ))
        .filter(|_| tally.failed > 0);
        let reason = format!(
            "{} of {} mini-batches succeeded.",
            tally.succeeded, tally.total
        );
        Decision::end(RunStatus::Completed, reason + &failed.unwrap_or_default())
    })
}

fn excess(parallel: &ParallelJob, tally: &Tally) -> Option<String> {
    let above = |count: u64, of: &str, limit: Option<u64>, key: &str| {
        limit
            .filter(|limit| count > *limit)
            .map(|limit| format!("Failed {of}: {count}, where {key} allows {limit}."))
    };
    let has_threshold = parallel
        .mini_batch_error_threshold
        .or(parallel.error_threshold)
        .is_some()
        || parallel.allowed_failed_percent.is_some();
    if tally.failed > 0 && !has_threshold {
        return Some(format!(
            "Failed mini-batches: {}, and the file allows none. To go on without them, set `error_threshold: -1`.",
            tally.failed
        ));
    }
    let share = parallel
        .allowed_failed_percent
        .map(|percent| (percent * tally.total as f64 / 100.0) as u64);
    above(
        tally.failed,
        "mini-batches",
        parallel.mini_batch_error_threshold,
        "mini_batch_error_threshold",
    )
    .or(above(
        tally.failed_items,
        "files or rows",
        parallel.error_threshold,
        "error_threshold",
    ))
    .or(above(
        tally.failed,
        "mini-batches",
        share,
        "--allowed_failed_percent",
    ))
    .or((tally.is_complete() && tally.succeeded == 0)
        .then(|| format!("Every mini-batch failed, of {}.", tally.total)))
}

pub(crate) fn shortfall(tally: &Tally) -> Option<String> {
    let first = tally.first_error.trim_end_matches('.');
    (tally.failed > 0).then(|| {
        format!(
            "{} of {} mini-batches failed, first with: {first}",
            tally.failed, tally.total
        )
    })
}

/// `parallel` has its outputs placed. `results` is given for the child that collects, and not for a worker.
pub fn child(
    parallel: &ParallelJob,
    programs: DataInput,
    results: Option<DataInput>,
    has_gpus: bool,
) -> CommandJob {
    let mut job = parallel.task.clone().unwrap_or_default();
    // Only the script can write to a URL that it is given as such.
    let is_in_place = |output: &runyard_proto::Output| {
        output.direct
            && output
                .external
                .as_ref()
                .is_some_and(|place| !place.url.is_empty())
    };
    let captured = || {
        job.outputs
            .iter()
            .filter(|(_, output)| !is_in_place(output))
    };
    let settings = json!({
        "entry_script": parallel.entry_script,
        "input": parallel.input,
        "is_table": job.inputs.get(&parallel.input).and_then(Input::data).is_some_and(|data| data.r#type() == DataType::Mltable),
        "mini_batch_size": parallel.mini_batch_size,
        "partition_keys": parallel.partition_keys,
        "processes": if parallel.processes == 0 { has_gpus.into() } else { parallel.processes },
        "timeout_seconds": if parallel.timeout_seconds == 0 { DEFAULT_TIMEOUT_SECONDS } else { parallel.timeout_seconds },
        "logging_level": if parallel.logging_level.is_empty() { "info" } else { &parallel.logging_level },
        "keeps_rows": !parallel.append_row_to.is_empty(),
        "returns_any_number": parallel.returns_any_number,
        "outputs": captured().map(|(name, _)| name).collect::<Vec<_>>(),
        "file_outputs": captured().filter(|(_, output)| output.r#type() == DataType::UriFile).map(|(name, _)| name).collect::<Vec<_>>(),
    });
    job.environment_variables.insert(
        "RUNYARD_PARALLEL".into(),
        unexpandable(&settings.to_string()),
    );
    if let Some(results) = results {
        // It needs neither the data nor the variables that name it.
        job.inputs.retain(|_, input| input.data().is_none());
        job.environment_variables
            .retain(|_, value| !value.contains("${{"));
        job.inputs.insert("runyard_results".into(), results.into());
        let rows = Some(format!(" \"{}\"", parallel.append_row_to))
            .filter(|_| !parallel.append_row_to.is_empty());
        job.command = format!(
            "{RUNNER} collect \"${{{{inputs.runyard_results}}}}\"{}",
            rows.unwrap_or_default()
        );
    } else {
        job.outputs
            .values_mut()
            .filter(|output| !is_in_place(output))
            .for_each(|output| output.path.clear());
        // A try that loses its process is counted. One that loses a subprocess may not notice, and have a short result.
        let thresholds = [
            parallel.error_threshold,
            parallel.mini_batch_error_threshold,
        ];
        job.allow_oom_kills |= thresholds
            .into_iter()
            .flatten()
            .any(|threshold| threshold != 0);
        job.command = format!(
            "{RUNNER} work {}",
            parallel
                .program_arguments
                .replace("\\\n", " ")
                .replace('\n', " ")
        );
    }
    job.inputs
        .insert("runyard_programs".into(), programs.into());
    job
}

/// JSON that a variable's `${{…}}` and `$[[…]]` leave alone, whatever its columns are called.
pub(crate) fn unexpandable(json: &str) -> String {
    json.replace('$', "\\u0024")
}

/// As in "3 of 20 mini-batches are done".
pub fn summary(tally: &Tally) -> String {
    let failed = Some(format!(", of which {} failed", tally.failed))
        .filter(|_| tally.failed > 0)
        .unwrap_or_default();
    match tally.total {
        0 => "No worker has split the input yet".into(),
        total => format!(
            "{} of {total} mini-batches are done{failed}",
            tally.succeeded + tally.failed
        ),
    }
}
