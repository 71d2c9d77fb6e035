//! How many replicas a deployment should have, and the next step towards that.

use std::collections::VecDeque;

use runyard_proto::OnlineSettings;

/// One that has not been told to stop.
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
    /// By their places in the list.
    pub retire: Vec<usize>,
}

/// An old replica goes only once a new one is ready in its place. Where the compute has no room for that, one goes
/// first, unless it is the last that answers.
pub fn next_step(wanted: usize, replicas: &[Replica], any_is_stopping: bool) -> Step {
    let best_first = |is_current| {
        let mut places: Vec<_> = (0..replicas.len())
            .filter(|at| replicas[*at].is_current == is_current)
            .collect();
        places.sort_by_key(|at| (!replicas[*at].is_ready, !replicas[*at].is_running));
        places
    };
    let (mut current, mut old) = (best_first(true), best_first(false));
    let mut retire = current.split_off(wanted.min(current.len()));
    let ready = |places: &[usize]| places.iter().filter(|at| replicas[**at].is_ready).count();
    let running = old.iter().filter(|at| replicas[**at].is_running).count();
    retire.extend(old.split_off(running.min(wanted - ready(&current))));
    let lacks_room = current.iter().any(|at| replicas[*at].is_crowded_out)
        && !any_is_stopping
        && retire.is_empty();
    let can_spare = ready(&current) + ready(&old) > 1;
    retire.extend(old.pop_if(|at| lacks_room && (can_spare || !replicas[*at].is_ready)));
    let most = wanted + wanted.div_ceil(4);
    Step {
        start: (wanted - current.len()).min(most.saturating_sub(current.len() + old.len())),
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
        let each = f64::from(settings.max_concurrent_requests)
            * f64::from(settings.target_utilization_percent)
            / 100.0;
        let count = (load / each).ceil() as u32;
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
