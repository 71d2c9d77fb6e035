//! Why a run is as it is. Reasons are worked out when read, so that keeping them true costs nothing.

use runyard_proto::{Explanation, NodeVerdict, Phase, Priority, RunStatus, text};

use crate::{
    Attempt, Interruption, NodeState, Planner, Rank, Request, Run, RunKind, Stop, Timestamp,
    node::NodeEntry,
    order::{Claim, Class},
    queue::Group,
    quotas::QuotaViolation,
    reservation::Reservation,
};

impl Planner {
    /// What a live run is doing or waiting for.
    pub fn explain(&self, now: Timestamp, run: &Run) -> String {
        if run.is_controlled() {
            return self.explain_controlled(now, run);
        }
        if let Some(attempt) = run.live_attempt() {
            return self.explain_attempt(now, run, attempt);
        }
        let waiting = run
            .group()
            .map(|group| self.explain_wait(now, run, &group))
            .unwrap_or_default();
        match run.attempts.last().and_then(|attempt| attempt.end.as_ref()) {
            Some(end) => format!("{waiting} This is a retry: {}", end.reason),
            None => waiting,
        }
    }

    fn explain_attempt(&self, now: Timestamp, run: &Run, attempt: &Attempt) -> String {
        let ranks = || attempt.present().map(|(_, rank)| rank);
        let mut records = ranks().map(|rank| &self.nodes[&rank.node].record);
        if let Some(node) = records.find(|node| matches!(node.state, NodeState::Unreachable { .. }))
        {
            let (name, left) = (&node.name, self.time_left(now, node));
            let is_spare = ranks().any(|rank| rank.node == *name && rank.is_optional());
            let fate = if is_spare {
                "goes on without it"
            } else {
                "is lost"
            };
            return format!(
                "Node {name} is unreachable. Unless it returns within {left}, this attempt {fate}."
            );
        }
        let names = |wanted: fn(&Rank) -> bool| {
            text::some_of(ranks().filter(|it| wanted(it)).map(|it| it.node.as_str()))
        };
        let (nodes, building) = (
            names(|_| true),
            ranks().find(|rank| rank.build.is_some() && rank.may_need_build()),
        );
        let failed = attempt.ranks.iter().find(|rank| {
            rank.has_ended_by_itself() && !rank.has_succeeded() && !rank.is_optional()
        });
        match (run.stop, attempt.phase(), &attempt.interruption) {
            (_, Phase::Finalizing, _) if attempt.ranks.iter().any(|rank| rank.has_freed_share) => {
                format!(
                    "Storing its results from {nodes} is stuck. They stay there, and other runs may use the node."
                )
            }
            (_, Phase::Finalizing | Phase::Done, _) => format!("Storing its results from {nodes}."),
            (Some(Stop::Timeout), ..) => {
                format!("Stopping on {nodes}, since its time limit has passed.")
            }
            (Some(_), ..) => {
                format!("Stopping on {nodes}: it gets TERM, and KILL after the grace period.")
            }
            (.., Some(Interruption::Preempted(why))) => {
                format!(
                    "Being preempted on {nodes} {why}: it gets TERM, and is queued again once its outputs are saved."
                )
            }
            (.., Some(Interruption::Hung)) => {
                format!("Stopping on {nodes}, since it makes no progress.")
            }
            _ if let Some(rank) = failed => {
                format!("Stopping on {nodes}, since it has failed on {}.", rank.node)
            }
            _ if matches!(run.kind, RunKind::Build { .. }) => format!("Building on {nodes}."),
            (_, Phase::Running, _) => format!("Running on {nodes}."),
            _ if let Some(Rank {
                node,
                build: Some((_, build)),
                ..
            }) = building =>
            {
                format!("Waiting on {node} for {build} to build its environment.")
            }
            _ if ranks().all(|rank| rank.contact.is_some()) => format!("Preparing on {nodes}."),
            _ => format!("Preparing on {}.", names(|rank| rank.contact.is_none())),
        }
    }

    fn explain_wait(&self, now: Timestamp, run: &Run, group: &Group) -> String {
        let compute = &run.compute;
        let (entry, policy) = (
            &self.computes[compute],
            &self.computes[compute].record.policy,
        );
        if self.halting {
            return "The scheduler is stopping. The run stays queued until it is started again."
                .into();
        }
        if let Some(of_pods) = self.explain_pods(now, run) {
            return of_pods;
        }
        let mut place = format!(
            "Place {} of {} in the queue of {compute}",
            self.place_of(now, run, group),
            entry.queue.len()
        );
        if let Some(over_quota) = self.explain_quota(now, run, group) {
            return format!("{place}. {over_quota}");
        }
        if group.demand.nodes > 1 {
            place = format!("It needs {} nodes at once. {place}", group.demand.nodes);
        }
        if policy.pods.is_some() {
            return place + &self.explain_pod_limit(now, compute);
        }
        let obstacles = || {
            let (first, more) = self.verdicts(now, run, group, text::MAX_NAMED);
            text::and_more(
                &first
                    .iter()
                    .map(|it| format!("{} {}", it.node, it.obstacle))
                    .collect::<Vec<_>>(),
                more,
            )
        };
        if policy.pool.is_some() && self.may_carve(compute) {
            return match obstacles() {
                none if none.is_empty() => {
                    format!(
                        "{place}, whose pool has no machine. `runyard compute attach` adds one."
                    )
                }
                obstacles => format!("{place}, whose pool has no room for a node: {obstacles}."),
            };
        }
        let places = if policy.is_attached() {
            Vec::new()
        } else {
            self.forecast(now, compute).places
        };
        let forecast = places.into_iter().find(|(id, _)| *id == run.id);
        match (forecast.map(|(_, node)| node), &entry.record.failure) {
            (Some(Some(node)), failure) if self.nodes[&node].is_starting() => {
                let last = failure.as_ref().map(|it| {
                    format!(
                        " The last could not be started: {}.",
                        it.error.trim_end_matches('.')
                    )
                });
                format!(
                    "Waiting for node {node} to start.{}",
                    last.unwrap_or_default()
                )
            }
            (None, Some(failure)) if self.nodes_of(compute).any(NodeEntry::is_releasing) => {
                format!(
                    "{place}. A node could not be started: {}. The next try is in {}, once the provider has cleared that away.",
                    failure.error.trim_end_matches('.'),
                    text::seconds(now.seconds_until(failure.retry_at)),
                )
            }
            (Some(None), Some(failure)) => format!(
                "{place}. A node could not be started: {}. The next try is in {}.",
                failure.error.trim_end_matches('.'),
                text::seconds(now.seconds_until(failure.retry_at)),
            ),
            _ if policy.is_attached() && entry.nodes.is_empty() => {
                format!(
                    "{place}, which no machine has joined. `runyard compute join-token -n {compute}` says how."
                )
            }
            _ if policy.is_attached() => format!("{place}: {}.", obstacles()),
            _ if entry.nodes.is_empty() => {
                format!("{place}, which has max_instances {}.", policy.max_nodes)
            }
            _ => format!(
                "{place}, which has {} of at most {}: {}.",
                entry.nodes.len(),
                text::counted(policy.max_nodes, "node"),
                obstacles(),
            ),
        }
    }

    fn explain_quota(&self, now: Timestamp, run: &Run, group: &Group) -> Option<String> {
        let (owner, allowance) = (&group.owner, self.allowance(&run.compute, &group.owner));
        if let Some(QuotaViolation {
            limit,
            held,
            wanted,
        }) = self.excess(&run.compute, &group.demand, allowance)
        {
            return Some(format!(
                "The quota of {owner} there is {limit}. Their runs hold {held}, and this needs {wanted}."
            ));
        }
        let own = self.turn(now, &run.compute, group, run.id);
        let groups = self.computes[&run.compute]
            .queue
            .groups()
            .filter(|_| !allowance.is_unlimited());
        let mut earlier = groups.filter(|(it, runs)| {
            it.owner == *owner && self.turn(now, &run.compute, it, runs[0]) < own
        });
        let (_, runs) = earlier.find(|(other, _)| {
            let wanted = self.least_holding(&run.compute, &other.demand);
            !allowance.allows(wanted)
                && allowance.untouched().allows(wanted)
                && self
                    .excess(&run.compute, &group.demand, allowance.less(wanted))
                    .is_some()
        })?;
        Some(format!(
            "What is left of the quota of {owner} is kept for {}, which is ahead.",
            self.runs[&runs[0]].name_in_reason_of(run)
        ))
    }

    /// For a run that makes children, it is about the first of them that waits.
    pub fn explain_fully(&self, now: Timestamp, run: &Run) -> Explanation {
        let run = self.first_queued(run).unwrap_or(run);
        let brief = Explanation {
            name: run.name.to_string(),
            status: run.status().into(),
            reason: self.explain(now, run),
            request: run
                .demand()
                .map(|demand| demand.describe())
                .unwrap_or_default(),
            ..Explanation::default()
        };
        let Some(group) = run.group().filter(|_| run.status() == RunStatus::Queued) else {
            return brief;
        };
        // Other runs' pods are no obstacles that the planner knows of.
        let (nodes, _) = self.verdicts(
            now,
            run,
            &group,
            if self.has_pods(&run.compute) {
                0
            } else {
                usize::MAX
            },
        );
        Explanation {
            place: self.place_of(now, run, &group) as u64,
            standing: self.explain_standing(now, run, &group),
            remedies: self.remedies(now, run, &group, &nodes),
            starts_by: self
                .own_reservation(run)
                .and_then(|kept| kept.starts_by)
                .map_or(0, |at| at.0),
            nodes,
            ..brief
        }
    }

    fn own_reservation(&self, run: &Run) -> Option<&Reservation> {
        self.computes[&run.compute]
            .reservations
            .iter()
            .find(|kept| kept.run == run.id)
    }

    fn explain_standing(&self, now: Timestamp, run: &Run, group: &Group) -> String {
        let (turn, owner, priority) = (
            self.turn(now, &run.compute, group, run.id),
            &group.owner,
            group.priority.name(),
        );
        let class = match turn.class {
            Class::Overdue => {
                return "It has waited so long that it goes ahead of every priority.".into();
            }
            Class::Ordinary(_) => format!("Its priority is {priority}."),
            Class::Spot(_) => {
                format!("It is a spot run of {priority} priority, and waits behind all others.")
            }
        };
        let claim = match turn.claim {
            Claim::Head => "Within that it is first, since nodes are being kept for it.".into(),
            Claim::Age => format!(
                "Within that it goes by its age, since {owner} had nothing else on the compute."
            ),
            Claim::FairShare { score } => format!(
                "Within that, whoever uses least goes first, and {owner} is at {:.1} (GPUs held now, plus their recent mean).",
                score as f64 / 1000.0
            ),
        };
        let overdue = self.overdue_at(&run.compute, group, run.id);
        let overdue = overdue.map(|at| {
            format!(
                " In {} it goes ahead of all.",
                text::seconds(now.seconds_until(at))
            )
        });
        format!("{class} {claim}{}", overdue.unwrap_or_default())
    }

    fn remedies(
        &self,
        now: Timestamp,
        run: &Run,
        group: &Group,
        nodes: &[NodeVerdict],
    ) -> Vec<String> {
        let (compute, policy) = (&run.compute, &self.computes[&run.compute].record.policy);
        if self.explain_quota(now, run, group).is_some() {
            let end = format!(
                "Let other runs of {} on {compute} end, or cancel them.",
                group.owner
            );
            return vec![
                end,
                format!("An admin can raise `quotas` with `runyard compute update -n {compute}`."),
            ];
        }
        if policy.pods.is_some() && self.pods_of(run).next().is_some() {
            let smaller = "With less in `resources`, or another `instance_type`, Kubernetes may find room sooner.";
            return self
                .lacks_room_for_pods(run)
                .then(|| smaller.into())
                .into_iter()
                .collect();
        }
        let is_behind = self.place_of(now, run, group) > 1;
        let headroom = if policy.pool.is_some() {
            self.slices_allowed(compute, 0)
        } else {
            self.headroom(compute)
        };
        let is_full = headroom < group.demand.nodes as usize;
        let remedies = [
            (
                group.is_spot && !nodes.is_empty(),
                "Without `job_tier: spot` it would not wait behind other runs.".into(),
            ),
            (
                is_behind && group.priority != Priority::High,
                "With `queue_settings.priority: high` it would go ahead of runs of lower priority."
                    .into(),
            ),
            (
                group.demand.request == Request::WholeNode && !nodes.is_empty(),
                "With `resources: {gpu: N}` or `{cpu: N}` it would need only a part of a node."
                    .into(),
            ),
            (
                !policy.is_attached() && is_full,
                format!(
                    "`runyard compute update -n {compute} --max-instances N` allows more than {}.",
                    text::counted(policy.max_nodes, "node")
                ),
            ),
            (
                policy.is_attached() || (policy.pool.is_some() && !is_full),
                "`runyard compute attach` adds a machine.".into(),
            ),
        ];
        remedies
            .into_iter()
            .filter_map(|(applies, remedy)| applies.then_some(remedy))
            .collect()
    }
}
