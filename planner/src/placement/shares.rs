//! What ranks hold of their nodes. A share is given back only once nothing is known to run in it any more.

use runyard_proto::Phase;

use crate::{
    Abandoned, GpuId, NodeName, Planner, Rank, Request, RunId, Timestamp, model::node::NodeEntry,
};

impl Planner {
    /// A rank of the run's last attempt.
    pub(crate) fn rank(&self, id: RunId, number: usize) -> &Rank {
        &self.runs[&id]
            .attempts
            .last()
            .expect("a run that has ranks has been placed")
            .ranks[number]
    }

    /// Books the live attempt's shares of its nodes.
    pub(crate) fn occupy(&mut self, id: RunId) {
        let Some(attempt) = self.runs[&id].live_attempt() else {
            return;
        };
        let request = self.runs[&id].request();
        let shares: Vec<_> = attempt
            .present()
            .map(|(_, rank)| (rank.node.clone(), rank.share(request)))
            .collect();
        for (name, (request, gpus)) in shares {
            let Some(node) = self.nodes.get_mut(&name) else {
                continue;
            };
            node.runs.insert(id);
            node.note_use(&self.runs[&id]);
            if node.record.idle_since.is_some() {
                node.record.idle_since = None;
                self.dirty.node(&node.record);
            }
            self.book(&name, request, &gpus);
            self.note_held(id, &name);
            self.dirty.desired.insert(name);
        }
    }

    pub(crate) fn book(&mut self, name: &NodeName, request: Option<Request>, gpus: &[GpuId]) {
        let Some(node) = self.nodes.get_mut(name) else {
            return;
        };
        if let Some(request) = request {
            node.free_capacity.book(request, gpus);
        }
        if let Some(machine) = node.machine_id() {
            for gpu in gpus {
                self.taken_gpus
                    .insert((machine.clone(), gpu.clone()), name.clone());
            }
        }
    }

    /// Takes a rank off its node. Unless its agent has said that it is done, it keeps its share.
    pub(crate) fn leave(&mut self, now: Timestamp, id: RunId, number: usize) {
        self.advance_account(now, id);
        let run = self.run_mut(id);
        let request = run.request();
        let attempt = run.attempts.len() as u32;
        let Some(live) = run.live_attempt_mut() else {
            return;
        };
        let rank = &mut live.ranks[number];
        rank.left_at = Some(now);

        let name = rank.node.clone();
        let is_done = rank.phase == Phase::Done;
        let (request, gpus) = rank.share(request);
        let abandoned = Abandoned {
            run: id,
            attempt,
            rank: number as u32,
            request,
            gpus,
            may_return: false,
        };
        self.note_left(id, &name);
        let node = self.node_mut(&name);
        node.runs.remove(&id);
        if node.runs.is_empty() {
            node.record.idle_since = Some(now);
        }
        node.record.abandoned.push(abandoned.clone());
        if is_done {
            self.free_abandoned(&name, |other| *other == abandoned);
        }
    }

    /// Gives back the share of a rank whose processes have ended. It stays on its node.
    pub(crate) fn free_share(&mut self, now: Timestamp, id: RunId, number: usize) {
        let run = &self.runs[&id];
        let rank = self.rank(id, number);
        let name = rank.node.clone();
        let (request, gpus) = rank.share(run.request());
        let attempt = run.attempts.len() as u32;
        let share = Abandoned {
            run: id,
            attempt,
            rank: number as u32,
            request,
            gpus,
            may_return: false,
        };
        self.advance_account(now, id);
        self.note_left(id, &name);
        if let Some(attempt) = self.run_mut(id).live_attempt_mut() {
            attempt.ranks[number].has_freed_share = true;
        }
        self.note_held(id, &name);
        self.node_mut(&name).record.abandoned.push(share.clone());
        self.free_abandoned(&name, |other| *other == share);
        self.notify_ranks(id);
    }

    /// Sends the live attempt's agents their desired sets again.
    pub(crate) fn notify_ranks(&mut self, id: RunId) {
        let Some(attempt) = self.runs[&id].live_attempt() else {
            return;
        };
        for (_, rank) in attempt.present() {
            self.dirty.desired.insert(rank.node.clone());
        }
    }

    /// Gives back the shares of the node's abandoned attempts that `is_gone` picks.
    pub(crate) fn free_abandoned(&mut self, name: &NodeName, is_gone: impl Fn(&Abandoned) -> bool) {
        let Some(NodeEntry {
            record,
            free_capacity,
            ..
        }) = self.nodes.get_mut(name)
        else {
            return;
        };
        let removed: Vec<_> = record
            .abandoned
            .extract_if(.., |attempt| is_gone(attempt))
            .collect();
        for gone in removed {
            self.dirty.node(record);
            if let Some(request) = gone.request {
                free_capacity.give_back(request, &gone.gpus);
            }
            if gone.gpus.is_empty() {
                continue;
            }
            let Some(machine) = &record.machine else {
                continue;
            };
            // A node of any compute may be on this machine.
            self.dirty.to_schedule.extend(self.computes.keys().cloned());
            for gpu in gone.gpus {
                if !free_capacity.shared.contains_key(&gpu) {
                    self.taken_gpus.remove(&(machine.id.clone(), gpu));
                }
            }
        }
    }
}
