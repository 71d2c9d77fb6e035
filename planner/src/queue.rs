//! A compute's waiting runs, grouped by request, so that a decision looks at groups and not at every run.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BinaryHeap, VecDeque},
};

use crate::{Request, RunId};

#[derive(Default)]
pub(crate) struct Queue {
    /// Each group is sorted, and none is empty.
    groups: BTreeMap<Request, VecDeque<RunId>>,
}

impl Queue {
    /// A retried run gets its old place back.
    pub fn insert(&mut self, request: Request, run: RunId) {
        let group = self.groups.entry(request).or_default();
        group.insert(group.partition_point(|other| *other < run), run);
    }

    pub fn remove(&mut self, request: Request, run: RunId) {
        let Some(group) = self.groups.get_mut(&request) else { return };
        if let Ok(index) = group.binary_search(&run) {
            group.remove(index);
        }
        if group.is_empty() {
            self.groups.remove(&request);
        }
    }

    pub fn is_empty(&self) -> bool {
        self.groups.is_empty()
    }

    pub fn len(&self) -> usize {
        self.groups.values().map(VecDeque::len).sum()
    }

    /// From 1.
    pub fn place_of(&self, run: RunId) -> usize {
        1 + self.groups.values().map(|group| group.partition_point(|other| *other < run)).sum::<usize>()
    }

    pub fn requests(&self) -> impl Iterator<Item = Request> {
        self.groups.keys().copied()
    }

    pub fn runs(&self) -> impl Iterator<Item = RunId> {
        self.groups.values().flatten().copied()
    }

    /// Offers runs oldest first. Once one is declined, the rest of its group is passed over.
    pub fn offer(&self, mut accept: impl FnMut(RunId, Request) -> bool) {
        let mut heads: BinaryHeap<_> =
            self.groups.iter().map(|(request, group)| Reverse((group[0], *request, 0))).collect();
        while let Some(Reverse((run, request, index))) = heads.pop() {
            if accept(run, request)
                && let Some(next) = self.groups[&request].get(index + 1)
            {
                heads.push(Reverse((*next, request, index + 1)));
            }
        }
    }
}
