//! Machines that users bring. They are never released, so one that was lost can come back with its work.

use runyard_proto::Phase;

use crate::{
    Abandoned, ComputeName, Machine, Node, NodeName, NodeState, Planner, Refusal, Report, Timestamp,
};

impl Planner {
    /// `wanted`, with a number after it if a node has that name.
    pub fn free_node_name(&self, wanted: &str) -> NodeName {
        let mut name = NodeName::from(wanted);
        for number in 2.. {
            if !self.nodes.contains_key(&name) {
                break;
            }
            name = format!("{wanted}-{number}").into();
        }
        name
    }

    /// Whether machines can join the compute.
    pub fn check_join(&self, compute: ComputeName) -> Result<(), Refusal> {
        match self.computes.get(&compute).map(|entry| &entry.record) {
            None => Err(Refusal::UnknownCompute(compute)),
            Some(record) if !record.policy.is_attached() => Err(Refusal::NotAttached(compute)),
            Some(record) if record.deleting => Err(Refusal::ComputeBeingDeleted(compute)),
            Some(_) => Ok(()),
        }
    }

    pub(crate) fn join(
        &mut self,
        now: Timestamp,
        name: NodeName,
        compute: ComputeName,
        machine: Machine,
    ) -> Result<(), Refusal> {
        self.check_join(compute.clone())?;
        let node = Node::new(
            now,
            name,
            &self.computes[&compute].record,
            NodeState::Unreachable { since: now },
        );
        let capacity = machine.capacity_within(node.capacity);
        self.restore_node(
            now,
            Node {
                capacity,
                machine: Some(machine),
                idle_since: Some(now),
                ..node
            },
        );
        Ok(())
    }

    pub(crate) fn remove_node(
        &mut self,
        now: Timestamp,
        name: NodeName,
        compute: ComputeName,
        force: bool,
    ) -> Result<(), Refusal> {
        self.check_join(compute.clone())?;
        let Some(node) = self
            .nodes
            .get(&name)
            .filter(|node| node.record.compute == compute)
        else {
            return Err(Refusal::UnknownNode {
                node: name,
                compute,
            });
        };
        if node.session.is_some() && !force {
            self.refuse_if_any(self.runs_on_machine_of(&name))?;
        }
        for part in self.with_slices(&name) {
            let runs = self.nodes[&part].runs.iter().copied().collect();
            self.lose_attempts(now, &part, runs, &format!("Node {name} was removed."));
        }
        self.release(&name, "it was removed");
        Ok(())
    }

    /// Takes back each attempt that was given up for the node's silence, if its command had started and no other
    /// attempt has been placed since. One on several nodes cannot come back, since its other ranks have been stopped.
    pub(crate) fn revive_attempts(&mut self, now: Timestamp, name: &NodeName, held: &[Report]) {
        let node = self.node_mut(name);
        let mut returned = Vec::new();
        for abandoned in &mut node.record.abandoned {
            if std::mem::take(&mut abandoned.may_return) {
                returned.extend(held.iter().filter(|report| report.is_of(abandoned)));
            }
        }
        for report in returned {
            let run = self
                .runs
                .get(&report.run)
                .filter(|run| run.attempts.len() == report.attempt as usize);
            let last = run
                .and_then(|run| run.attempts.last())
                .map(|attempt| &attempt.ranks[..]);
            if matches!(last, Some([rank]) if rank.phase.max(report.phase) >= Phase::Running) {
                self.dequeue(report.run);
                self.bring_account_to(now, report.run);
                let attempt = &mut self.run_mut(report.run).attempts[report.attempt as usize - 1];
                (attempt.end, attempt.blame) = (None, None);
                (attempt.ranks[0].left_at, attempt.ranks[0].outcome) = (None, None);
                self.free_abandoned(name, |abandoned| report.is_of(abandoned));
                self.occupy(report.run);
            }
        }
    }
}

impl Report {
    pub(crate) fn is_of(&self, abandoned: &Abandoned) -> bool {
        (self.run, self.attempt, self.rank) == (abandoned.run, abandoned.attempt, abandoned.rank)
    }
}
