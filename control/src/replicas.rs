//! How many replicas a deployment should have, and the next step towards that.

use std::collections::VecDeque;

use runyard_proto::OnlineSettings;

/// A replica that has not been told to stop.
#[derive(Clone, Copy, Debug, Default)]
pub struct Replica {
    /// It runs what the deployment should, and has not stopped answering.
    pub is_current: bool,
    pub is_running: bool,
    pub is_ready: bool,
    /// It cannot start before some other run has ended.
    pub is_crowded_out: bool,
}

#[derive(Debug, Default, PartialEq)]
pub struct Step {
    pub start: usize,
    /// Indices into the list of replicas.
    pub retire: Vec<usize>,
}

/// An old replica goes only once a new one is ready in its place. Where the compute has no room for
/// that, an old one goes first, unless it is the last that answers.
pub fn next_step(wanted: usize, replicas: &[Replica], any_is_stopping: bool) -> Step {
    let best_first = |is_current| {
        let mut indices: Vec<_> = (0..replicas.len())
            .filter(|&index| replicas[index].is_current == is_current)
            .collect();
        indices.sort_by_key(|&index| (!replicas[index].is_ready, !replicas[index].is_running));
        indices
    };
    let count_ready = |indices: &[usize]| {
        indices
            .iter()
            .filter(|&&index| replicas[index].is_ready)
            .count()
    };
    let mut current = best_first(true);
    let mut old = best_first(false);

    let mut retire = current.split_off(wanted.min(current.len()));
    let old_running = old
        .iter()
        .filter(|&&index| replicas[index].is_running)
        .count();
    let old_needed = old_running.min(wanted - count_ready(&current));
    retire.extend(old.split_off(old_needed));

    let lacks_room = current.iter().any(|&index| replicas[index].is_crowded_out)
        && !any_is_stopping
        && retire.is_empty();
    let can_spare = count_ready(&current) + count_ready(&old) > 1;
    if lacks_room && let Some(worst) = old.pop_if(|index| can_spare || !replicas[*index].is_ready) {
        retire.push(worst);
    }

    let max_with_surge = wanted + wanted.div_ceil(4);
    let room = max_with_surge.saturating_sub(current.len() + old.len());
    Step {
        start: (wanted - current.len()).min(room),
        retire,
    }
}

/// Scales up at once, and down to the most that was needed within `scale_down_seconds`.
#[derive(Default)]
pub struct Scaler {
    /// When each count was last needed. The counts fall, as the times rise.
    needed: VecDeque<(i64, u32)>,
}

impl Scaler {
    pub fn starting_with(now: i64, count: u32) -> Self {
        Self {
            needed: [(now, count)].into(),
        }
    }

    /// `load` is the mean number of requests that were being answered or waiting.
    pub fn observe(&mut self, settings: &OnlineSettings, now: i64, load: f64) {
        let load_per_replica = f64::from(settings.max_concurrent_requests)
            * f64::from(settings.target_utilization_percent)
            / 100.0;
        let count = (load / load_per_replica).ceil() as u32;
        let is_recent = |at: i64| now < crate::after(at, settings.scale_down_seconds.into());
        self.needed
            .retain(|(at, earlier)| *earlier > count && is_recent(*at));
        self.needed.push_back((now, count));
    }

    pub fn wanted(&self, settings: &OnlineSettings) -> u32 {
        self.needed
            .front()
            .map_or(0, |(_, count)| *count)
            .clamp(settings.min_instances, settings.max_instances)
    }
}
