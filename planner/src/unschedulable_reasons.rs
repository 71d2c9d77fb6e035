//! What keeps a waiting run off each node, and what would change that.

use runyard_proto::{NodeVerdict, text};

use crate::{
    Capacity, NodeName, NodeState, Planner, Run, Timestamp, availability::When, fit::FreeCapacity,
    needs::Demand, node::NodeEntry, queue::Group, quotas::Holding, targets::Target,
};

/// A node, or the slice that would be carved out of it.
struct Place<'a> {
    node: &'a NodeEntry,
    slice: Option<Capacity>,
}

impl Planner {
    /// The first few, and how many more there are. For a pool that may grow, they are about the pool's machines.
    pub(crate) fn verdicts(
        &self,
        now: Timestamp,
        run: &Run,
        group: &Group,
        most: usize,
    ) -> (Vec<NodeVerdict>, usize) {
        let compute = &run.compute;
        let may_carve =
            self.computes[compute].record.policy.pool.is_some() && self.may_carve(compute);
        let (nodes, count): (Vec<_>, _) = match may_carve {
            true => (
                self.machines_for(compute).take(most).collect(),
                self.machines_for(compute).count(),
            ),
            false => (
                self.nodes_of(compute).take(most).collect(),
                self.computes[compute].nodes.len(),
            ),
        };
        let verdict = |node: &NodeEntry| {
            let slice = may_carve.then(|| self.slice_for(compute, node, group.demand.request));
            let place = Place {
                node,
                slice: slice.flatten(),
            };
            let (obstacle, remedy) = match slice {
                Some(None) => ("is too small".into(), String::new()),
                _ => self
                    .unfitness(now, &place, &group.demand)
                    .unwrap_or_else(|| self.occupation(now, &place, run, group)),
            };
            NodeVerdict {
                node: node.record.name.to_string(),
                obstacle,
                remedy,
            }
        };
        (
            nodes.into_iter().map(verdict).collect(),
            count.saturating_sub(most),
        )
    }

    /// What would keep the run off it even if it were empty.
    fn unfitness(
        &self,
        now: Timestamp,
        &Place { node, slice }: &Place,
        demand: &Demand,
    ) -> Option<(String, String)> {
        let resume = || {
            format!(
                "runyard compute resume -n {} --node {}",
                node.record.compute, node.record.name
            )
        };
        let (size, needs) = (slice.unwrap_or(node.record.capacity), &demand.needs);
        let gpus = demand.request.need(size).gpus;
        let (obstacle, remedy) = match (&node.record.state, &node.unready, &node.record.machine) {
            (NodeState::Starting { .. }, ..) => ("is starting".into(), ""),
            (NodeState::Unreachable { .. } | NodeState::Lost, ..) => {
                ("is unreachable".into(), "start its agent")
            }
            (NodeState::Releasing { .. }, ..) => ("is being released".into(), ""),
            _ if node.record.drained => return Some(("is drained".into(), resume())),
            (_, Some(why), _) => (
                format!("takes no work ({why})"),
                "see `runyard doctor` on its machine",
            ),
            _ if let Some(rest) = self.explain_rest(now, node) => return Some((rest, resume())),
            _ if let Some(lack) = node.lack(needs) => (lack, ""),
            _ if let Err(shortfall) = FreeCapacity::empty(size).fit(demand.request) => (
                format!("has only {}", shortfall.describe().1),
                "ask for less in `resources`",
            ),
            (.., Some(machine)) if !machine.has_gpus(gpus, needs) => (
                format!("has {}", machine.describe_gpus()),
                "ask for another `gpu_model` or `gpu_memory`",
            ),
            _ if !self.has_sound_gpus(node, gpus, needs) => (
                self.explain_withheld(node, true)?,
                "reset that GPU, or ask for fewer",
            ),
            _ if slice.is_none() && !self.could_hold(node, demand) => {
                ("was carved for a smaller run".into(), "")
            }
            _ => return None,
        };
        Some((obstacle, remedy.into()))
    }

    fn occupation(
        &self,
        now: Timestamp,
        &Place { node, slice }: &Place,
        run: &Run,
        group: &Group,
    ) -> (String, String) {
        let (demand, name) = (&group.demand, &node.record.name);
        // One of its own idle slices would do in place of a new one.
        let is_free = |it: &NodeEntry| {
            self.is_spare(it, &run.compute, demand)
                || (it.record.compute == run.compute && !it.is_used())
        };
        let room = self.room_without(node, is_free);
        if room
            .fit(slice.map_or(demand.request, Capacity::as_share))
            .is_err()
        {
            return self.explain_holders(now, node, group, run, slice);
        }
        let room = slice.map_or(room, FreeCapacity::empty);
        let Some(gpus) = self.pick_gpus(node, &room, (demand.request, &demand.needs), &[]) else {
            return match self.explain_withheld(node, false) {
                Some(foreign) => (foreign, "end that process".into()),
                None => (
                    "shares its machine's GPUs, which other runs hold".into(),
                    String::new(),
                ),
            };
        };
        let (target, reservations) = (
            Target {
                node: name.clone(),
                slice,
                gpus,
            },
            self.computes.values(),
        );
        let mut reservations = reservations
            .flat_map(|entry| &entry.reservations)
            .filter(|kept| kept.run != run.id);
        let holding = Holding::of(demand.request, room.capacity, demand.nodes);
        match reservations
            .find(|kept| self.is_hindered(kept, run, demand, std::slice::from_ref(&target)))
        {
            Some(kept) => (
                "is kept for a larger run ahead of it".into(),
                match (self.runs.get(&kept.run), self.longest_backfill(now, kept)) {
                    (None, _) => String::new(),
                    (Some(head), 0) => format!("wait for {} to start", head.name_in_reason_of(run)),
                    (Some(head), most) => {
                        format!(
                            "a `limits.timeout` of at most {most} would let it pass {}",
                            head.name_in_reason_of(run)
                        )
                    }
                },
            ),
            None if !self.allowance(&run.compute, &group.owner).allows(holding) => (
                format!(
                    "is larger than what is left of the quota of {}",
                    group.owner
                ),
                String::new(),
            ),
            None if demand.nodes > 1 => ("is free".into(), String::new()),
            None => (
                "is free, but its quota is kept for a run ahead of it".into(),
                String::new(),
            ),
        }
    }

    fn explain_holders(
        &self,
        now: Timestamp,
        node: &NodeEntry,
        group: &Group,
        run: &Run,
        slice: Option<Capacity>,
    ) -> (String, String) {
        let holders = self
            .runs_on_machine_of(&node.record.name)
            .map(|run| &*self.runs[&run]);
        let holders = holders
            .filter(|holder| holder.request().is_some())
            .map(|holder| holder.name_in_reason_of(run));
        let idle_slices = node
            .slices
            .iter()
            .filter(|slice| self.nodes[*slice].runs.is_empty());
        let obstacle = match text::some_of(holders.chain(idle_slices.map(NodeName::as_str))) {
            _ if !node.record.abandoned.is_empty() => {
                "is ending an attempt that was given up".into()
            }
            holders => format!("is held by {holders}"),
        };
        let remedy = match self
            .vacancies(now, (&run.compute, group), node, slice)
            .first()
            .map(|it| it.when)
        {
            Some(When::Now) => "it has room once spot runs there have been preempted".into(),
            Some(When::By(at)) if at > now => format!(
                "it has room within {}",
                text::seconds(now.seconds_until(at))
            ),
            Some(When::By(_)) => "it has room once what is ending there has ended".into(),
            Some(When::Unknown) => "wait for runs there that have no time limit".into(),
            None => String::new(),
        };
        (obstacle, remedy)
    }

    fn explain_withheld(&self, node: &NodeEntry, is_broken: bool) -> Option<String> {
        let gpus = node
            .record
            .machine
            .iter()
            .flat_map(|machine| &machine.gpus)
            .enumerate();
        let mut withheld = gpus.filter_map(|(index, gpu)| Some((index, self.withheld(node, gpu)?)));
        let (index, withheld) = withheld.find(|(_, it)| it.is_broken == is_broken)?;
        Some(format!("withholds GPU {index}, which {}", withheld.reason))
    }

    pub(crate) fn explain_rest(&self, now: Timestamp, node: &NodeEntry) -> Option<String> {
        let (left, failures) = (
            now.seconds_until(node.quarantined_until?),
            self.nodes[node.agent()].health.failures,
        );
        Some(format!(
            "has failed {failures} runs in a row, and gets no more for {}",
            text::seconds(left)
        ))
    }
}
