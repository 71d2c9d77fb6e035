//! Where a run's time went.

use prost::Message;
use runyard_planner::{Attempt, Timestamp};
use runyard_proto::{Phase, Preparation, Stage, StageKind};
use runyard_store::{AttemptMetadata, Labels, StoredRun};

/// The beginning of a stage.
struct Mark {
    kind: StageKind,
    attempt: u32,
    at: i64,
}

impl Mark {
    fn new(kind: StageKind, attempt: u32, at: i64) -> Self {
        Self { kind, attempt, at }
    }
}

/// `labels` are the last attempt's, so only that attempt's preparation is divided into stages.
pub(crate) fn of(run: &StoredRun, labels: &Labels) -> Vec<Stage> {
    let preparation = labels
        .notes(AttemptMetadata::Preparation)
        .next()
        .and_then(|(_, bytes)| Preparation::decode(bytes).ok());
    let state = &run.state;
    let last_number = state.attempts.len() as u32;
    let is_ever_queued = state.request().is_some() || !state.attempts.is_empty();

    let mut marks = Vec::new();
    let mut waits_since = is_ever_queued.then_some(run.created_at);
    for (attempt, number) in state.attempts.iter().zip(1..) {
        if let Some(since) = waits_since {
            marks.push(Mark::new(StageKind::Queue, number, since));
        }
        let preparation = if number == last_number {
            preparation
        } else {
            None
        };
        for (kind, at) in beginnings(attempt, preparation) {
            marks.push(Mark::new(kind, number, at));
        }
        waits_since = attempt.end.as_ref().map(|end| end.at.0);
    }
    if (state.end.is_none() || state.attempts.is_empty())
        && let Some(since) = waits_since
    {
        marks.push(Mark::new(StageKind::Queue, last_number + 1, since));
    }
    stages(marks, state.end.as_ref().map(|end| end.at.0))
}

fn beginnings(
    attempt: &Attempt,
    preparation: Option<Preparation>,
) -> impl Iterator<Item = (StageKind, i64)> {
    let time = |at: Option<Timestamp>| at.map(|at| at.0);
    let assigned = attempt.assigned_at.0;
    let started = time(attempt.started_at);
    let boot = attempt
        .ranks
        .iter()
        .filter_map(|rank| rank.node_boot)
        .max_by_key(|(_, connected)| *connected);
    // The agent's clock is not the scheduler's, so the agent reports durations.
    let after = |milliseconds: u64| {
        (assigned + milliseconds.min(1 << 40) as i64).min(started.unwrap_or(i64::MAX))
    };
    let waits_for_build = attempt
        .ranks
        .iter()
        .any(|rank| rank.phase == Phase::NeedsBuild || rank.build.is_some());
    let (image, data, start) = match preparation {
        Some(Preparation {
            image_milliseconds: image,
            data_milliseconds: data,
        }) => (
            Some(assigned),
            Some(after(image)),
            Some(after(image.saturating_add(data))),
        ),
        None if waits_for_build => (Some(assigned), None, None),
        None => (None, None, Some(assigned)),
    };
    let marks = [
        (StageKind::Node, time(boot.map(|(created, _)| created))),
        (StageKind::Queue, time(boot.map(|(_, connected)| connected))),
        (StageKind::Image, image),
        (StageKind::Data, data),
        (StageKind::Start, start),
        (StageKind::Script, started),
        (StageKind::Results, time(attempt.exited_at)),
    ];
    marks.into_iter().filter_map(|(kind, at)| Some((kind, at?)))
}

/// Each stage lasts until the next begins. What lies before the run, such as an old node's start,
/// shrinks to nothing.
fn stages(marks: Vec<Mark>, end: Option<i64>) -> Vec<Stage> {
    let mut stages = Vec::<Stage>::new();
    for Mark { kind, attempt, at } in marks {
        let began_at = stages.last().map_or(at, |last| at.max(last.began_at));
        stages.pop_if(|last| last.began_at == began_at);
        match stages.last_mut() {
            Some(last) if (last.kind(), last.attempt) == (kind, attempt) => continue,
            Some(last) => last.ended_at = began_at,
            None => {}
        }
        stages.push(Stage {
            kind: kind.into(),
            attempt,
            began_at,
            ended_at: 0,
        });
    }
    if let Some(last) = stages.last_mut() {
        last.ended_at = end.map_or(0, |end| end.max(last.began_at));
    }
    stages
}

#[cfg(test)]
mod tests {
    use super::{StageKind::*, *};

    fn lengths(marks: &[(StageKind, i64)]) -> Vec<(StageKind, i64)> {
        let stages = stages(
            marks
                .iter()
                .map(|&(kind, at)| Mark::new(kind, 1, at))
                .collect(),
            Some(200),
        );
        stages
            .iter()
            .map(|stage| (stage.kind(), stage.ended_at - stage.began_at))
            .collect()
    }

    #[test]
    fn only_the_part_of_a_nodes_start_that_the_run_waited_for_counts() {
        let waited = |created, connected| {
            lengths(&[
                (Queue, 100),
                (Node, created),
                (Queue, connected),
                (Script, 150),
            ])
        };
        assert_eq!(waited(10, 20), [(Queue, 50), (Script, 50)]);
        assert_eq!(waited(90, 120), [(Node, 20), (Queue, 30), (Script, 50)]);
        assert_eq!(waited(110, 150), [(Queue, 10), (Node, 40), (Script, 50)]);
    }
}
