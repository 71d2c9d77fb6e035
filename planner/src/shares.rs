//! What ranks hold of their nodes. A share is given back only on word that nothing runs in it any more.

use runyard_proto::Phase;

use crate::{
    Abandoned, GpuId, NodeName, Planner, Rank, Request, RunId, Timestamp, node::NodeEntry,
};

impl Planner {
    /// Of the last attempt.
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
        let shares = attempt
            .present()
            .map(|(_, rank)| (rank.node.clone(), rank.share(self.runs[&id].request())));
        for (name, (request, gpus)) in shares.collect::<Vec<_>>() {
            let Some(node) = self.nodes.get_mut(&name) else {
                continue;
            };
            node.runs.insert(id);
            node.note_use(&self.runs[&id]);
            if node.record.idle_since.take().is_some() {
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
            node.room.book(request, gpus);
        }
        if let Some(machine) = node.machine_id() {
            self.taken_gpus.extend(
                gpus.iter()
                    .map(|gpu| ((machine.clone(), gpu.clone()), name.clone())),
            );
        }
    }

    /// Takes a rank off its node. Unless its agent has said that it is done, it keeps its share.
    pub(crate) fn leave(&mut self, now: Timestamp, id: RunId, number: usize) {
        self.bring_account_to(now, id);
        let run = self.run_mut(id);
        let (request, attempt) = (run.request(), run.attempts.len() as u32);
        let Some(rank) = run
            .live_attempt_mut()
            .map(|attempt| &mut attempt.ranks[number])
        else {
            return;
        };
        rank.left_at = Some(now);
        let (name, is_done) = (rank.node.clone(), rank.phase == Phase::Done);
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
        let (run, rank) = (&self.runs[&id], self.rank(id, number));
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
        self.bring_account_to(now, id);
        self.note_left(id, &name);
        if let Some(attempt) = self.run_mut(id).live_attempt_mut() {
            attempt.ranks[number].has_freed_share = true;
        }
        self.note_held(id, &name);
        self.node_mut(&name).record.abandoned.push(share.clone());
        self.free_abandoned(&name, |other| *other == share);
        self.tell_ranks(id);
    }

    /// Sends the live attempt's agents their desired sets again.
    pub(crate) fn tell_ranks(&mut self, id: RunId) {
        let ranks = self.runs[&id]
            .live_attempt()
            .into_iter()
            .flat_map(|attempt| attempt.present());
        self.dirty
            .desired
            .extend(ranks.map(|(_, rank)| rank.node.clone()));
    }

    /// Gives back the shares of the node's abandoned attempts that `is_gone` picks.
    pub(crate) fn free_abandoned(&mut self, name: &NodeName, is_gone: impl Fn(&Abandoned) -> bool) {
        let Some(NodeEntry { record, room, .. }) = self.nodes.get_mut(name) else {
            return;
        };
        for gone in record
            .abandoned
            .extract_if(.., |attempt| is_gone(attempt))
            .collect::<Vec<_>>()
        {
            self.dirty.node(record);
            if let Some(request) = gone.request {
                room.give_back(request, &gone.gpus);
            }
            let Some(machine) = record.machine.as_ref().filter(|_| !gone.gpus.is_empty()) else {
                continue;
            };
            // A node of any compute may be on this machine.
            self.dirty.to_schedule.extend(self.computes.keys().cloned());
            for gpu in gone
                .gpus
                .into_iter()
                .filter(|gpu| !room.shared.contains_key(gpu))
            {
                self.taken_gpus.remove(&(machine.id.clone(), gpu));
            }
        }
    }
}
