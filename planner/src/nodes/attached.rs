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
        let node = Node {
            capacity,
            machine: Some(machine),
            idle_since: Some(now),
            ..node
        };
        self.restore_node(now, node);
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
    /// attempt has been placed since. A multi-node attempt cannot come back, since its other ranks have been stopped.
    pub(crate) fn revive_attempts(&mut self, now: Timestamp, name: &NodeName, held: &[Report]) {
        let mut returned = Vec::new();
        for abandoned in &mut self.node_mut(name).record.abandoned {
            if abandoned.may_return {
                abandoned.may_return = false;
                returned.extend(held.iter().filter(|report| report.is_of(abandoned)));
            }
        }

        for report in returned {
            if !self.can_revive(report) {
                continue;
            }
            self.dequeue(report.run);
            self.advance_account(now, report.run);
            let attempt = &mut self.run_mut(report.run).attempts[report.attempt as usize - 1];
            attempt.end = None;
            attempt.blame = None;
            attempt.ranks[0].left_at = None;
            attempt.ranks[0].outcome = None;
            self.free_abandoned(name, |abandoned| report.is_of(abandoned));
            self.occupy(report.run);
        }
    }

    fn can_revive(&self, report: &Report) -> bool {
        if let Some(run) = self.run(report.run)
            && run.attempts.len() == report.attempt as usize
            && let Some(attempt) = run.attempts.last()
            && let [rank] = &attempt.ranks[..]
        {
            rank.phase.max(report.phase) >= Phase::Running
        } else {
            false
        }
    }
}

impl Report {
    pub(crate) fn is_of(&self, abandoned: &Abandoned) -> bool {
        (self.run, self.attempt, self.rank) == (abandoned.run, abandoned.attempt, abandoned.rank)
    }
}
