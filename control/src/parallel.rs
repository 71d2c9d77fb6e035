//! Parallel steps: workers lease [mini-batches](crate::batches), and then one child puts their
//! results together.

use runyard_proto::{CommandJob, DataInput, DataType, Input, Output, ParallelJob, RunStatus};
use serde_json::{Value, json};

use crate::{Decision, ParentState, batches::Tally};

pub const COLLECT: &str = "collect";

const DEFAULT_TIMEOUT_SECONDS: u64 = 60;
const RUNNER: &str =
    "\"$(command -v python || echo python3)\" \"${{inputs.runyard_programs}}/parallel.py\"";

pub(crate) fn decide(parallel: &ParallelJob, parent: ParentState) -> Decision {
    let workers = parent.numbered();
    let tally = parent.batches.cloned().unwrap_or_default();
    if let Some(excess) = excess_failures(parallel, &tally) {
        let reason = format!("{excess} The first was: {}", tally.first_error);
        return Decision::end(RunStatus::Failed, reason);
    }

    let is_broken = |status| {
        status == RunStatus::Failed || (status == RunStatus::Canceled && !tally.is_complete())
    };
    let broken = workers.iter().filter(|worker| is_broken(worker.status));
    if let Some(first) = broken.min_by_key(|worker| worker.ended_at) {
        let reason = format!("The worker {}", first.describe_failure());
        return Decision::end(RunStatus::Failed, reason);
    }

    let is_working = workers.iter().any(|worker| !worker.status.is_final());
    if !tally.is_complete() {
        let decision = Decision::start(workers.len()..parallel.instance_count.max(1) as usize);
        if is_working || !decision.start.is_empty() {
            return decision;
        }
        return Decision::end(
            RunStatus::Failed,
            "The workers ended while mini-batches were left. Their logs say why.",
        );
    }
    if is_working {
        let late = workers
            .iter()
            .copied()
            .filter(|worker| matches!(worker.status, RunStatus::Queued | RunStatus::Preparing));
        return Decision::stop(
            late,
            "Canceled, since the other workers have done everything.",
        );
    }
    if let Some(decision) = Decision::awaiting(COLLECT, parent) {
        return decision;
    }

    let mut reason = format!(
        "{} of {} mini-batches succeeded.",
        tally.succeeded, tally.total
    );
    if tally.failed > 0 {
        reason += &format!(
            " {} failed. The first was: {}",
            tally.failed, tally.first_error
        );
    }
    Decision::end(RunStatus::Completed, reason)
}

/// Why the failures so far fail the whole step, if they do.
fn excess_failures(parallel: &ParallelJob, tally: &Tally) -> Option<String> {
    let has_threshold = parallel.mini_batch_error_threshold.is_some()
        || parallel.error_threshold.is_some()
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
    let above = |count: u64, of: &str, limit: Option<u64>, key: &str| {
        let limit = limit?;
        (count > limit).then(|| format!("Failed {of}: {count}, where {key} allows {limit}."))
    };
    let exceeded = [
        above(
            tally.failed,
            "mini-batches",
            parallel.mini_batch_error_threshold,
            "mini_batch_error_threshold",
        ),
        above(
            tally.failed_items,
            "files or rows",
            parallel.error_threshold,
            "error_threshold",
        ),
        above(
            tally.failed,
            "mini-batches",
            share,
            "--allowed_failed_percent",
        ),
    ];
    if let Some(reason) = exceeded.into_iter().flatten().next() {
        return Some(reason);
    }

    if tally.is_complete() && tally.succeeded == 0 {
        return Some(format!("Every mini-batch failed, of {}.", tally.total));
    }
    None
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

/// `parallel` has its outputs placed. `results` is given for the child that collects, and not for a
/// worker.
pub fn child(
    parallel: &ParallelJob,
    programs: DataInput,
    results: Option<DataInput>,
    has_gpus: bool,
) -> CommandJob {
    let mut job = parallel.task.clone().unwrap_or_default();
    let settings = runner_settings(parallel, &job, has_gpus);
    job.environment_variables.insert(
        "RUNYARD_PARALLEL".into(),
        unexpandable(&settings.to_string()),
    );
    match results {
        Some(results) => make_collector(&mut job, parallel, results),
        None => make_worker(&mut job, parallel),
    }
    job.inputs
        .insert("runyard_programs".into(), programs.into());
    job
}

/// Only the script can write to a URL that it is given as such.
fn is_written_in_place(output: &Output) -> bool {
    output.direct
        && output
            .external
            .as_ref()
            .is_some_and(|external| !external.url.is_empty())
}

/// What `parallel.py` is told about the step.
fn runner_settings(parallel: &ParallelJob, job: &CommandJob, has_gpus: bool) -> Value {
    let input = job.inputs.get(&parallel.input).and_then(Input::data);
    let is_table = input.is_some_and(|data| data.r#type() == DataType::Mltable);
    let processes = match parallel.processes {
        0 => has_gpus.into(),
        processes => processes,
    };
    let timeout_seconds = match parallel.timeout_seconds {
        0 => DEFAULT_TIMEOUT_SECONDS,
        seconds => seconds,
    };
    let logging_level = match parallel.logging_level.as_str() {
        "" => "info",
        level => level,
    };
    let captured = || {
        job.outputs
            .iter()
            .filter(|(_, output)| !is_written_in_place(output))
    };
    let outputs: Vec<_> = captured().map(|(name, _)| name).collect();
    let file_outputs: Vec<_> = captured()
        .filter(|(_, output)| output.r#type() == DataType::UriFile)
        .map(|(name, _)| name)
        .collect();
    json!({
        "entry_script": parallel.entry_script,
        "input": parallel.input,
        "is_table": is_table,
        "mini_batch_size": parallel.mini_batch_size,
        "partition_keys": parallel.partition_keys,
        "processes": processes,
        "timeout_seconds": timeout_seconds,
        "logging_level": logging_level,
        "keeps_rows": !parallel.append_row_to.is_empty(),
        "returns_any_number": parallel.returns_any_number,
        "outputs": outputs,
        "file_outputs": file_outputs,
    })
}

fn make_collector(job: &mut CommandJob, parallel: &ParallelJob, results: DataInput) {
    // The collector needs neither the data nor the variables that name it.
    job.inputs.retain(|_, input| input.data().is_none());
    job.environment_variables
        .retain(|_, value| !value.contains("${{"));
    job.inputs.insert("runyard_results".into(), results.into());

    job.command = format!("{RUNNER} collect \"${{{{inputs.runyard_results}}}}\"");
    if !parallel.append_row_to.is_empty() {
        job.command += &format!(" \"{}\"", parallel.append_row_to);
    }
}

fn make_worker(job: &mut CommandJob, parallel: &ParallelJob) {
    for output in job.outputs.values_mut() {
        if !is_written_in_place(output) {
            output.path.clear();
        }
    }

    // A try that loses its process is counted. A try that loses a subprocess may not notice, and
    // have a short result.
    let thresholds = [
        parallel.error_threshold,
        parallel.mini_batch_error_threshold,
    ];
    job.allow_oom_kills |= thresholds
        .into_iter()
        .flatten()
        .any(|threshold| threshold != 0);

    let arguments = parallel
        .program_arguments
        .replace("\\\n", " ")
        .replace('\n', " ");
    job.command = format!("{RUNNER} work {arguments}");
}

/// JSON that a variable's `${{…}}` and `$[[…]]` leave alone, whatever its columns are called.
pub(crate) fn unexpandable(json: &str) -> String {
    json.replace('$', "\\u0024")
}

/// As in "3 of 20 mini-batches are done".
pub fn summary(tally: &Tally) -> String {
    let failed = if tally.failed > 0 {
        format!(", of which {} failed", tally.failed)
    } else {
        String::new()
    };
    match tally.total {
        0 => "No worker has split the input yet".into(),
        total => format!(
            "{} of {total} mini-batches are done{failed}",
            tally.succeeded + tally.failed
        ),
    }
}
