//! Why a run is as it is. Reasons are worked out when read, so that keeping them true costs nothing.

use runyard_proto::{Explanation, NodeVerdict, Phase, Priority, RunStatus};
use runyard_text as text;

use crate::{
    Attempt, Interruption, NodeState, Planner, Rank, Request, Run, RunKind, Stop, Timestamp,
    model::{compute::ComputeEntry, node::NodeEntry},
    placement::reservation::Reservation,
    queue::{
        groups::Group,
        order::{Claim, Class},
        quotas::QuotaViolation,
    },
};

impl ComputeEntry {
    /// A sentence to add to a reason, or an empty string if the provider has not failed.
    pub fn describe_last_failure(&self) -> String {
        let Some(failure) = &self.record.failure else {
            return String::new();
        };
        let error = failure.error.trim_end_matches('.');
        format!(" The last could not be started: {error}.")
    }
}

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
        if let Some(reason) = self.explain_unreachable(now, attempt) {
            return reason;
        }

        let ranks = || attempt.present().map(|(_, rank)| rank);
        let names = |wanted: fn(&Rank) -> bool| {
            text::some_of(
                ranks()
                    .filter(|rank| wanted(rank))
                    .map(|rank| rank.node.as_str()),
            )
        };
        let nodes = names(|_| true);
        let building = ranks().find(|rank| rank.build.is_some() && rank.may_need_build());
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

    /// `None` unless a rank of the attempt is on an unreachable node.
    fn explain_unreachable(&self, now: Timestamp, attempt: &Attempt) -> Option<String> {
        let (rank, node) = attempt
            .present()
            .map(|(_, rank)| (rank, &self.nodes[&rank.node].record))
            .find(|(_, node)| matches!(node.state, NodeState::Unreachable { .. }))?;
        let name = &node.name;
        let left = self.time_left(now, node);
        let fate = if rank.is_optional() {
            "goes on without it"
        } else {
            "is lost"
        };
        Some(format!(
            "Node {name} is unreachable. Unless it returns within {left}, this attempt {fate}."
        ))
    }

    fn explain_wait(&self, now: Timestamp, run: &Run, group: &Group) -> String {
        let compute = &run.compute;
        let entry = &self.computes[compute];
        let policy = &entry.record.policy;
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
        if policy.pool.is_some() && self.may_carve(compute) {
            let reasons = self.summarize_nodes(now, run, group);
            return if reasons.is_empty() {
                format!("{place}, whose pool has no machine. `runyard compute attach` adds one.")
            } else {
                format!("{place}, whose pool has no room for a node: {reasons}.")
            };
        }
        if let Some(reason) = self.explain_scale_up(now, run, &place) {
            return reason;
        }

        match (policy.is_attached(), entry.nodes.len()) {
            (true, 0) => format!(
                "{place}, which no machine has joined. `runyard compute join-token -n {compute}` says how."
            ),
            (true, _) => format!("{place}: {}.", self.summarize_nodes(now, run, group)),
            (false, 0) => format!("{place}, which has max_instances {}.", policy.max_nodes),
            (false, count) => format!(
                "{place}, which has {count} of at most {}: {}.",
                text::counted(policy.max_nodes, "node"),
                self.summarize_nodes(now, run, group)
            ),
        }
    }

    /// `None` unless the run waits for a node that is starting, or that the provider has failed to start.
    fn explain_scale_up(&self, now: Timestamp, run: &Run, place: &str) -> Option<String> {
        let compute = &run.compute;
        let entry = &self.computes[compute];
        let places = if entry.record.policy.is_attached() {
            Vec::new()
        } else {
            self.forecast(now, compute).places
        };
        let forecast = places.into_iter().find(|(id, _)| *id == run.id);
        if let Some((_, Some(node))) = &forecast {
            if !self.nodes[node].is_starting() {
                return None;
            }
            let last_failure = entry.describe_last_failure();
            return Some(format!("Waiting for node {node} to start.{last_failure}"));
        }

        let failure = entry.record.failure.as_ref()?;
        let error = failure.error.trim_end_matches('.');
        let wait = text::seconds(now.seconds_until(failure.retry_at));
        if forecast.is_some() {
            Some(format!(
                "{place}. A node could not be started: {error}. The next try is in {wait}."
            ))
        } else if self.nodes_of(compute).any(NodeEntry::is_releasing) {
            Some(format!(
                "{place}. A node could not be started: {error}. The next try is in {wait}, once the provider has cleared that away."
            ))
        } else {
            None
        }
    }

    /// As in "node-1 is held by train-3, node-2 is drained".
    fn summarize_nodes(&self, now: Timestamp, run: &Run, group: &Group) -> String {
        let (first, more) = self.unschedulable_reasons(now, run, group, text::MAX_NAMED);
        let first: Vec<_> = first
            .iter()
            .map(|reason| format!("{} {}", reason.node, reason.obstacle))
            .collect();
        text::and_more(&first, more)
    }

    fn explain_quota(&self, now: Timestamp, run: &Run, group: &Group) -> Option<String> {
        let owner = &group.owner;
        let remaining_quota = self.remaining_quota(&run.compute, owner);
        if let Some(QuotaViolation {
            limit,
            held,
            wanted,
        }) = self.quota_violation(&run.compute, &group.demand, remaining_quota)
        {
            return Some(format!(
                "The quota of {owner} there is {limit}. Their runs hold {held}, and this needs {wanted}."
            ));
        }
        if remaining_quota.is_unlimited() {
            return None;
        }

        let own = self.queue_key(now, &run.compute, group, run.id);
        let groups = self.computes[&run.compute].queue.groups();
        let mut earlier = groups.filter(|(other, runs)| {
            other.owner == *owner && self.queue_key(now, &run.compute, other, runs[0]) < own
        });
        let (_, runs) = earlier.find(|(other, _)| {
            let wanted = self.least_holding(&run.compute, &other.demand);
            !remaining_quota.allows(wanted)
                && remaining_quota.unused().allows(wanted)
                && self
                    .quota_violation(&run.compute, &group.demand, remaining_quota.less(wanted))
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
        if run.status() != RunStatus::Queued {
            return brief;
        }
        let Some(group) = run.group() else {
            return brief;
        };

        // Other runs' pods say nothing about why this run waits.
        let limit = if self.has_pods(&run.compute) {
            0
        } else {
            usize::MAX
        };
        let (nodes, _) = self.unschedulable_reasons(now, run, &group, limit);
        Explanation {
            place: self.place_of(now, run, &group) as u64,
            standing: self.explain_standing(now, run, &group),
            remedies: self.remedies(now, run, &group, &nodes),
            starts_by: self
                .own_reservation(run)
                .and_then(|reservation| reservation.starts_by)
                .map_or(0, |at| at.0),
            nodes,
            ..brief
        }
    }

    fn own_reservation(&self, run: &Run) -> Option<&Reservation> {
        self.computes[&run.compute]
            .reservations
            .iter()
            .find(|reservation| reservation.run == run.id)
    }

    fn explain_standing(&self, now: Timestamp, run: &Run, group: &Group) -> String {
        let key = self.queue_key(now, &run.compute, group, run.id);
        let owner = &group.owner;
        let priority = group.priority.name();
        let class = match key.class {
            Class::Overdue => {
                return "It has waited so long that it goes ahead of every priority.".into();
            }
            Class::Ordinary(_) => format!("Its priority is {priority}."),
            Class::Spot(_) => {
                format!("It is a spot run of {priority} priority, and waits behind all others.")
            }
        };
        let claim = match key.claim {
            Claim::Head => "Within that it is first, since nodes are being kept for it.".into(),
            Claim::Age => format!(
                "Within that it goes by its age, since {owner} had nothing else on the compute."
            ),
            Claim::FairShare { score } => format!(
                "Within that, whoever uses least goes first, and {owner} is at {:.1} (GPUs held now, plus their recent mean).",
                score as f64 / 1000.0
            ),
        };
        let overdue = match self.overdue_at(&run.compute, group, run.id) {
            Some(at) => format!(
                " In {} it goes ahead of all.",
                text::seconds(now.seconds_until(at))
            ),
            None => String::new(),
        };
        format!("{class} {claim}{overdue}")
    }

    fn remedies(
        &self,
        now: Timestamp,
        run: &Run,
        group: &Group,
        nodes: &[NodeVerdict],
    ) -> Vec<String> {
        let compute = &run.compute;
        let policy = &self.computes[compute].record.policy;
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
            return if self.lacks_capacity_for_pods(run) {
                vec![smaller.into()]
            } else {
                Vec::new()
            };
        }

        let is_behind = self.place_of(now, run, group) > 1;
        let headroom = if policy.pool.is_some() {
            self.slices_allowed(compute, 0)
        } else {
            self.headroom(compute)
        };
        let is_full = headroom < group.demand.nodes as usize;

        let mut remedies = Vec::new();
        if group.is_spot && !nodes.is_empty() {
            remedies.push("Without `job_tier: spot` it would not wait behind other runs.".into());
        }
        if is_behind && group.priority != Priority::High {
            let remedy =
                "With `queue_settings.priority: high` it would go ahead of runs of lower priority.";
            remedies.push(remedy.into());
        }
        if group.demand.request == Request::WholeNode && !nodes.is_empty() {
            let remedy =
                "With `resources: {gpu: N}` or `{cpu: N}` it would need only a part of a node.";
            remedies.push(remedy.into());
        }
        if !policy.is_attached() && is_full {
            remedies.push(format!(
                "`runyard compute update -n {compute} --max-instances N` allows more than {}.",
                text::counted(policy.max_nodes, "node")
            ));
        }
        if policy.is_attached() || (policy.pool.is_some() && !is_full) {
            remedies.push("`runyard compute attach` adds a machine.".into());
        }
        remedies
    }
}
