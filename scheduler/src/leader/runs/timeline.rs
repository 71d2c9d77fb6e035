//! Where a run's time went.

use prost::Message;
use runyard_planner::{Attempt, Timestamp};
use runyard_proto::{Phase, Preparation, Stage, StageKind};

use crate::store::{AttemptMetadata, Labels, StoredRun};

/// `labels` are the last attempt's, so only that one's preparation is divided.
pub(crate) fn of(run: &StoredRun, labels: &Labels) -> Vec<Stage> {
    let preparation = labels
        .notes(AttemptMetadata::Preparation)
        .next()
        .and_then(|(_, it)| Preparation::decode(it).ok());
    let (state, mut marks) = (&run.state, Vec::new());
    let mut waits_since =
        Some(run.created_at).filter(|_| state.request().is_some() || !state.attempts.is_empty());
    for (attempt, number) in state.attempts.iter().zip(1..) {
        let preparation = preparation.filter(|_| number == state.attempts.len() as u32);
        marks.extend(waits_since.map(|since| (StageKind::Queue, number, since)));
        marks.extend(beginnings(attempt, preparation).map(|(kind, at)| (kind, number, at)));
        waits_since = attempt.end.as_ref().map(|end| end.at.0);
    }
    if state.end.is_none() || state.attempts.is_empty() {
        marks.extend(
            waits_since.map(|since| (StageKind::Queue, state.attempts.len() as u32 + 1, since)),
        );
    }
    stages(marks, state.end.as_ref().map(|end| end.at.0))
}

fn beginnings(
    attempt: &Attempt,
    preparation: Option<Preparation>,
) -> impl Iterator<Item = (StageKind, i64)> {
    let time = |at: Option<Timestamp>| at.map(|at| at.0);
    let (assigned, started) = (attempt.assigned_at.0, time(attempt.started_at));
    let boot = attempt
        .ranks
        .iter()
        .filter_map(|rank| rank.node_boot)
        .max_by_key(|(_, connected)| *connected);
    // The agent's clock is not the scheduler's, so it gives lengths.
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

/// Each lasts until the next begins. What lies before the run, such as an old node's start, shrinks to nothing.
fn stages(marks: Vec<(StageKind, u32, i64)>, end: Option<i64>) -> Vec<Stage> {
    let mut stages = Vec::<Stage>::new();
    for (kind, attempt, at) in marks {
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
    stages
        .last_mut()
        .into_iter()
        .for_each(|last| last.ended_at = end.map_or(0, |end| end.max(last.began_at)));
    stages
}

#[cfg(test)]
mod tests {
    use super::{StageKind::*, *};

    fn lengths(marks: &[(StageKind, i64)]) -> Vec<(StageKind, i64)> {
        let stages = stages(
            marks.iter().map(|&(kind, at)| (kind, 1, at)).collect(),
            Some(200),
        );
        stages
            .iter()
            .map(|it| (it.kind(), it.ended_at - it.began_at))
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
