//! A planner with a clock, a store and obedient agents around it. Invariants are checked after every step.

use std::{collections::BTreeMap, ops::Deref};

use runyard_proto::{Assignment, AttemptId, Outcome, OutcomeKind, Phase, RunStatus};

use super::stored::Stored;
use crate::*;

pub const GIB: u64 = 1 << 30;
pub const SETTINGS: Settings = Settings {
    node_lost_after_seconds: 300,
    node_start_timeout_seconds: 600,
    build_timeout_seconds: 3600,
    finalize_timeout_seconds: 1800,
    max_attempts: 3,
    grace_seconds: 30,
    queue_patience_seconds: 4 * 3600,
    fair_share_half_life_seconds: 24 * 3600,
};

pub fn policy(min_nodes: u32, max_nodes: u32) -> Policy {
    let node_capacity = Capacity {
        cpu_millis: 4000,
        memory: 16 * GIB,
        gpus: 2,
    };
    Policy {
        provider: Some("test".into()),
        node_capacity,
        min_nodes,
        max_nodes,
        idle_seconds: 120,
        ..Policy::ATTACHED
    }
}

pub fn pooled(node_capacity: Capacity, min_nodes: u32, max_nodes: u32) -> Policy {
    Policy {
        node_capacity,
        pool: Some(Pool { of: Vec::new() }),
        ..policy(min_nodes, max_nodes)
    }
}

pub fn of_pods(max_nodes: u32) -> Policy {
    Policy {
        provider: Some("test".into()),
        pods: Some(Pods {
            gang_timeout_seconds: 200,
        }),
        max_nodes,
        ..Policy::ATTACHED
    }
}

pub fn cpus(count: u64) -> Request {
    Request::Share {
        cpu_millis: Some(count * 1000),
        memory: 0,
        gpus: 0,
        gpu_thousandths: 0,
    }
}

pub fn gpus(gpus: u32) -> Request {
    Request::Share {
        cpu_millis: None,
        memory: 0,
        gpus,
        gpu_thousandths: 0,
    }
}

pub fn by(owner: &str) -> SchedulingOptions {
    SchedulingOptions {
        owner: owner.into(),
        ..SchedulingOptions::default()
    }
}

pub fn on_nodes(nodes: u32) -> SchedulingOptions {
    SchedulingOptions {
        nodes,
        ..SchedulingOptions::default()
    }
}

pub struct World {
    pub planner: Planner,
    pub now: Timestamp,
    stored: Stored,
    pub desired: BTreeMap<NodeName, Vec<Assignment>>,
    pub effects: Vec<Effect>,
    /// Every node is on one machine, as with the local provider.
    pub one_machine: bool,
    /// What agents say when they connect.
    pub unready: Option<String>,
    sessions: BTreeMap<NodeName, SessionId>,
    last_session: u64,
}

impl Deref for World {
    type Target = Stored;

    fn deref(&self) -> &Stored {
        &self.stored
    }
}

pub fn machine(id: &str) -> Machine {
    let kind = |model: &str, gib: u64| GpuKind {
        model: model.into(),
        memory: gib * GIB,
    };
    Machine {
        id: id.into(),
        cpu_millis: 8000,
        memory: 64 * GIB,
        disk: 100 * GIB,
        gpus: vec!["gpu-a".into(), "gpu-b".into()],
        gpu_kinds: BTreeMap::from([
            ("gpu-a".into(), kind("NVIDIA A10", 22)),
            ("gpu-b".into(), kind("NVIDIA A100-SXM4-80GB", 80)),
        ]),
    }
}

impl World {
    /// With one compute, `c`.
    pub fn new(policy: Policy) -> Self {
        let mut world = Self {
            planner: Planner::restore(Timestamp(0), SETTINGS, Snapshot::default()),
            now: Timestamp(0),
            stored: Stored::default(),
            desired: BTreeMap::new(),
            effects: Vec::new(),
            one_machine: false,
            unready: None,
            sessions: BTreeMap::new(),
            last_session: 0,
        };
        world.put_compute("c", policy);
        world
    }

    pub fn put_compute(&mut self, name: &str, policy: Policy) {
        let name = name.into();
        self.apply(Input::PutCompute { name, policy }).unwrap();
    }

    pub fn apply(&mut self, input: Input) -> Result<(), Refusal> {
        let result = self.planner.apply(self.now, input);
        self.decide();
        result
    }

    fn decide(&mut self) {
        let changes = self.planner.decide(self.now);
        self.stored.commit(&changes);
        self.desired.extend(changes.desired);
        self.effects.extend(changes.effects);
        self.stored.check(&self.planner, self.now, &self.desired);
    }

    /// Wakes the planner only when it has asked to be woken.
    pub fn pass(&mut self, seconds: u64) {
        let until = self.now.after(seconds);
        while let Some(deadline) = self
            .planner
            .next_deadline()
            .filter(|deadline| *deadline <= until)
        {
            self.now = deadline;
            self.decide();
        }
        self.now = until;
    }

    /// Drops the planner, and builds another from the stored text alone.
    pub fn restart(&mut self) {
        self.planner = Planner::restore(self.now, SETTINGS, self.stored.snapshot());
        self.effects.clear();
        self.decide();
    }

    pub fn try_submit(
        &mut self,
        request: Request,
        environment: Option<&str>,
        timeout: Option<u64>,
    ) -> Result<RunId, Refusal> {
        self.submit_with(
            "c",
            (request, Constraints::default()),
            SchedulingOptions::default(),
            timeout,
            environment,
            &[],
        )
    }

    /// Its machine has the node's name.
    pub fn join(&mut self, wanted: &str) {
        let node = self.planner.free_node_name(wanted);
        self.apply(Input::Join {
            machine: machine(node.as_str()),
            node: node.clone(),
            compute: "c".into(),
        })
        .unwrap();
        self.connect(&node, Vec::new()).unwrap();
    }

    /// With `count` machines that have joined `c`.
    pub fn of_machines(count: usize) -> Self {
        let mut world = Self::new(Policy::ATTACHED);
        for number in 1..=count {
            world.join(&format!("m{number}"));
        }
        world
    }

    pub fn submit_to(&mut self, compute: &str, request: Request) -> Result<RunId, Refusal> {
        self.offer(
            compute,
            (request, Constraints::default()),
            SchedulingOptions::default(),
            None,
        )
    }

    pub fn submit_on(&mut self, request: Request, options: SchedulingOptions) -> RunId {
        self.offer("c", (request, Constraints::default()), options, None)
            .unwrap()
    }

    pub fn offer(
        &mut self,
        compute: &str,
        asked: (Request, Constraints),
        options: SchedulingOptions,
        timeout_seconds: Option<u64>,
    ) -> Result<RunId, Refusal> {
        self.submit_with(compute, asked, options, timeout_seconds, None, &[])
    }

    pub fn submit_with(
        &mut self,
        compute: &str,
        (request, constraints): (Request, Constraints),
        options: SchedulingOptions,
        timeout_seconds: Option<u64>,
        environment: Option<&str>,
        uses: &[(&str, u64)],
    ) -> Result<RunId, Refusal> {
        let id = self.planner.next_run_id();
        self.apply(Input::Submit {
            name: format!("r{}", id.0).into(),
            compute: compute.into(),
            request,
            needs: constraints,
            terms: options,
            uses: uses
                .iter()
                .map(|(key, size)| (ContentKey::from(*key), *size))
                .collect(),
            environment: environment.map(Into::into),
            timeout_seconds,
            child_of: None,
        })?;
        Ok(id)
    }

    pub fn submit(&mut self, request: Request) -> RunId {
        self.try_submit(request, None, None).unwrap()
    }

    /// Lets the provider do all that it has been asked, and new agents connect.
    pub fn provide(&mut self) {
        while !self.effects.is_empty() {
            match self.effects.remove(0) {
                Effect::CreateNode { node, .. } => {
                    // The node may have been released since it was asked for.
                    let _ = self.connect(&node, Vec::new());
                }
                Effect::DeleteNode { node, .. } => self.apply(Input::NodeDeleted(node)).unwrap(),
            }
        }
    }

    pub fn connect(&mut self, node: &NodeName, attempts: Vec<Report>) -> Result<(), Refusal> {
        self.last_session += 1;
        let session = SessionId(self.last_session);
        self.sessions.insert(node.clone(), session);
        let machine = machine(if self.one_machine {
            "machine"
        } else {
            node.as_str()
        });
        self.apply(Input::Connected {
            node: node.clone(),
            session,
            machine,
            unready: self.unready.clone(),
            withheld: BTreeMap::new(),
            attempts,
        })
    }

    pub fn session(&self, node: &NodeName) -> SessionId {
        self.sessions.get(node).copied().unwrap_or(SessionId(0))
    }

    pub fn disconnect(&mut self, node: &NodeName) {
        self.apply(Input::Disconnected {
            node: node.clone(),
            session: self.session(node),
        })
        .unwrap();
    }

    pub fn report_of(&self, run: RunId, phase: Phase) -> Report {
        Report::new(run, self.runs[&run].attempts.len() as u32, phase)
    }

    pub fn send(&mut self, node: NodeName, report: Report) {
        let node = self
            .nodes
            .get(&node)
            .and_then(|node| node.host.clone())
            .unwrap_or(node);
        self.apply(Input::Reported {
            session: self.session(&node),
            node,
            report,
        })
        .unwrap();
    }

    pub fn reach(&mut self, run: RunId, phase: Phase) {
        for (rank, node) in self.present(run) {
            let report = Report {
                rank,
                ..self.report_of(run, phase)
            };
            self.send(node, report);
        }
    }

    /// The last attempt's ranks that are still on their nodes.
    pub fn present(&self, run: RunId) -> Vec<(u32, NodeName)> {
        let ranks = self.runs[&run]
            .attempts
            .last()
            .into_iter()
            .flat_map(Attempt::present);
        ranks
            .map(|(number, rank)| (number as u32, rank.node.clone()))
            .collect()
    }

    pub fn end_rank(&mut self, run: RunId, rank: u32, outcome: Outcome) {
        let node = self.runs[&run].attempts.last().unwrap().ranks[rank as usize]
            .node
            .clone();
        let report = Report {
            rank,
            outcome: Some(outcome),
            ..self.report_of(run, Phase::Done)
        };
        self.send(node, report);
    }

    pub fn is_placed(&self, run: RunId) -> bool {
        self.runs[&run].live_attempt().is_some()
    }

    pub fn finish(&mut self, run: RunId, kind: OutcomeKind, reason: &str) {
        for (rank, _) in self.present(run) {
            self.end_rank(run, rank, Outcome::new(kind, reason));
        }
    }

    /// Lets agents remove the attempts that were given up.
    pub fn confirm_discards(&mut self) {
        let nodes: Vec<_> = self.nodes.values().cloned().collect();
        for node in nodes {
            for abandoned in node.abandoned {
                let report = Report {
                    rank: abandoned.rank,
                    ..Report::new(abandoned.run, abandoned.attempt, Phase::Done)
                };
                self.send(node.name.clone(), report);
            }
        }
    }

    pub fn succeed(&mut self, run: RunId) {
        self.finish(run, OutcomeKind::Succeeded, "");
    }

    pub fn node_of(&self, run: RunId) -> NodeName {
        self.runs[&run]
            .attempts
            .last()
            .expect("the run has been placed")
            .ranks[0]
            .node
            .clone()
    }

    pub fn assignment(&self, run: RunId) -> &Assignment {
        self.assignment_of(run, 0)
    }

    pub fn assignment_of(&self, run: RunId, rank: u32) -> &Assignment {
        let id = AttemptId {
            run: run.0,
            number: self.runs[&run].attempts.len() as u32,
            rank,
        };
        self.desired
            .iter()
            .filter(|(node, _)| self.nodes.contains_key(node))
            .flat_map(|(_, assignments)| assignments)
            .find(|assignment| assignment.id == Some(id))
            .unwrap()
    }

    pub fn status(&self, run: RunId) -> RunStatus {
        self.runs[&run].status()
    }

    pub fn reason(&self, run: RunId) -> String {
        let run = &self.runs[&run];
        match &run.end {
            Some(end) => end.reason.clone(),
            None => self.planner.explain(self.now, run),
        }
    }

    #[track_caller]
    pub fn assert_reason_contains(&self, run: RunId, text: &str) {
        let reason = self.reason(run);
        assert!(reason.contains(text), "{reason}");
    }

    pub fn builds(&self) -> Vec<RunId> {
        self.runs
            .values()
            .filter(|run| run.request().is_none())
            .map(|run| run.id)
            .collect()
    }
}
