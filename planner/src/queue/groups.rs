//! A compute's waiting runs, in groups of equals, so that a decision looks at groups and not at every run.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
};

use runyard_proto::Priority;

use crate::{Run, RunId, Timestamp, UserName, placement::constraints::Demand};

/// Everything that decides whether a run can start, except its age.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Group {
    pub owner: UserName,
    pub priority: Priority,
    pub is_spot: bool,
    pub is_lone: bool,
    pub demand: Demand,
    pub timeout_seconds: Option<u64>,
}

#[derive(Default)]
pub(crate) struct Queue {
    /// Each group's runs are sorted, and no group is empty.
    groups: BTreeMap<Arc<Group>, VecDeque<RunId>>,
    /// Each user's oldest run, and since when it has waited with nothing moving.
    pub fronts: BTreeMap<UserName, (RunId, Timestamp)>,
    /// The run whose reservation has blocked other runs. It stays first, or they would have waited for nothing.
    pub head: Option<RunId>,
}

impl Run {
    pub(crate) fn group(&self) -> Option<Group> {
        Some(Group {
            owner: self.terms.owner.clone(),
            priority: self.terms.priority,
            is_spot: self.terms.is_spot,
            is_lone: self.is_lone,
            demand: self.demand()?,
            timeout_seconds: self.timeout_seconds,
        })
    }
}

impl Queue {
    /// A retried run gets its old place back.
    pub fn insert(&mut self, group: Group, run: RunId) {
        let runs = self.groups.entry(group.into()).or_default();
        runs.insert(runs.partition_point(|other| *other < run), run);
    }

    pub fn remove(&mut self, group: &Group, run: RunId) {
        let Some(runs) = self.groups.get_mut(group) else {
            return;
        };
        if let Ok(index) = runs.binary_search(&run) {
            runs.remove(index);
        }
        if runs.is_empty() {
            self.groups.remove(group);
        }
        if self.head == Some(run) {
            self.head = None;
        }
    }

    pub fn is_empty(&self) -> bool {
        self.groups.is_empty()
    }

    pub fn len(&self) -> usize {
        self.groups.values().map(VecDeque::len).sum()
    }

    pub fn groups(&self) -> impl Iterator<Item = (&Arc<Group>, &VecDeque<RunId>)> {
        self.groups.iter()
    }

    pub fn runs(&self) -> impl Iterator<Item = RunId> {
        self.groups.values().flatten().copied()
    }

    /// `run` itself may have left the group.
    pub fn next_in(&self, group: &Group, run: RunId) -> Option<RunId> {
        let runs = self.groups.get(group)?;
        runs.get(runs.partition_point(|other| *other <= run))
            .copied()
    }

    pub fn refresh_fronts(&mut self, now: Timestamp) {
        let mut fronts = BTreeMap::new();
        for (group, runs) in &self.groups {
            let (oldest, _) = fronts.entry(group.owner.clone()).or_insert((runs[0], now));
            *oldest = runs[0].min(*oldest);
        }
        for (user, front) in &mut fronts {
            if let Some(&(run, since)) = self.fronts.get(user)
                && run == front.0
            {
                front.1 = since;
            }
        }
        self.fronts = fronts;
    }
}
