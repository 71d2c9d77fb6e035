//! A planner with a clock, a store and obedient agents around it. Invariants are checked after every step.

use std::collections::{BTreeMap, BTreeSet};

use runyard_proto::{Assignment, Outcome, OutcomeKind, Phase, RunStatus};

use crate::{fit::Room, *};

pub const GIB: u64 = 1 << 30;
pub const SETTINGS: Settings = Settings {
    node_lost_after_seconds: 300,
    node_start_timeout_seconds: 600,
    build_timeout_seconds: 3600,
    max_attempts: 3,
};

pub fn policy(min_nodes: u32, max_nodes: u32) -> Policy {
    let node_capacity = Capacity { cpu_millis: 4000, memory: 16 * GIB, gpus: 2 };
    Policy { provider: "test".into(), node_capacity, min_nodes, max_nodes, idle_seconds: 120 }
}

pub fn cpus(count: u64) -> Request {
    Request::Share { cpu_millis: Some(count * 1000), memory: 0, gpus: 0 }
}

pub struct World {
    pub planner: Planner,
    pub now: Timestamp,
    pub runs: BTreeMap<RunId, Run>,
    pub nodes: BTreeMap<NodeName, Node>,
    pub desired: BTreeMap<NodeName, Vec<Assignment>>,
    pub effects: Vec<Effect>,
    /// Every node is on one machine, as with the local provider.
    pub one_machine: bool,
    computes: BTreeMap<ComputeName, Compute>,
    counters: Counters,
    sessions: BTreeMap<NodeName, SessionId>,
    last_session: u64,
}

impl World {
    /// With one compute, `c`.
    pub fn new(policy: Policy) -> Self {
        let mut world = Self {
            planner: Planner::restore(Timestamp(0), SETTINGS, Snapshot::default()),
            now: Timestamp(0),
            runs: BTreeMap::new(),
            nodes: BTreeMap::new(),
            desired: BTreeMap::new(),
            effects: Vec::new(),
            one_machine: false,
            computes: BTreeMap::new(),
            counters: Counters::default(),
            sessions: BTreeMap::new(),
            last_session: 0,
        };
        world.apply(Input::PutCompute { name: "c".into(), policy }).unwrap();
        world
    }

    pub fn apply(&mut self, input: Input) -> Result<(), Refusal> {
        let result = self.planner.apply(self.now, input);
        self.decide();
        result
    }

    fn decide(&mut self) {
        let changes = self.planner.decide(self.now);
        for run in changes.runs {
            let was_final = self.runs.get(&run.id).is_some_and(|old| old.end.is_some());
            assert!(!was_final, "{} changed after it was final", run.name);
            self.runs.insert(run.id, run);
        }
        self.nodes.extend(changes.nodes.into_iter().map(|node| (node.name.clone(), node)));
        self.nodes.retain(|name, _| !changes.removed_nodes.contains(name));
        self.computes.extend(changes.computes.into_iter().map(|compute| (compute.name.clone(), compute)));
        self.computes.retain(|name, _| !changes.removed_computes.contains(name));
        self.counters = changes.counters;
        self.desired.extend(changes.desired);
        self.effects.extend(changes.effects);
        self.check_invariants();
    }

    /// Wakes the planner only when it has asked to be woken.
    pub fn pass(&mut self, seconds: u64) {
        let until = self.now.after(seconds);
        while let Some(deadline) = self.planner.next_deadline().filter(|deadline| *deadline <= until) {
            self.now = deadline;
            self.decide();
        }
        self.now = until;
    }

    /// Drops the planner, and builds another from the stored text alone.
    pub fn restart(&mut self) {
        fn stored<'a, T>(records: impl Iterator<Item = &'a T>) -> Vec<T>
        where
            T: serde::Serialize + serde::de::DeserializeOwned + 'a,
        {
            records.map(|record| serde_json::from_str(&serde_json::to_string(record).unwrap()).unwrap()).collect()
        }
        let snapshot = Snapshot {
            counters: self.counters,
            computes: stored(self.computes.values()),
            nodes: stored(self.nodes.values()),
            runs: stored(self.runs.values().filter(|run| run.end.is_none())),
        };
        self.planner = Planner::restore(self.now, SETTINGS, snapshot);
        self.effects.clear();
        self.decide();
    }

    pub fn try_submit(
        &mut self,
        request: Request,
        environment: Option<&str>,
        timeout: Option<u64>,
    ) -> Result<RunId, Refusal> {
        let id = self.planner.next_run_id();
        let (name, environment) = (format!("r{}", id.0).into(), environment.map(Into::into));
        self.apply(Input::Submit { name, compute: "c".into(), request, environment, timeout_seconds: timeout })?;
        Ok(id)
    }

    pub fn submit(&mut self, request: Request) -> RunId {
        self.try_submit(request, None, None).unwrap()
    }

    /// Lets the provider do all that it has been asked, and new agents connect.
    pub fn provide(&mut self) {
        while !self.effects.is_empty() {
            match self.effects.remove(0) {
                Effect::CreateNode { node, .. } => drop(self.connect(&node, Vec::new())),
                Effect::DeleteNode { node, .. } => self.apply(Input::NodeDeleted(node)).unwrap(),
            }
        }
    }

    pub fn connect(&mut self, node: &NodeName, attempts: Vec<Report>) -> Result<(), Refusal> {
        self.last_session += 1;
        let session = SessionId(self.last_session);
        self.sessions.insert(node.clone(), session);
        let id = if self.one_machine { "machine" } else { node.as_str() }.into();
        let machine = Machine { id, cpu_millis: 64_000, memory: 64 * GIB, gpus: vec!["gpu-a".into(), "gpu-b".into()] };
        self.apply(Input::Connected { node: node.clone(), session, machine, unready: None, attempts })
    }

    pub fn session(&self, node: &NodeName) -> SessionId {
        self.sessions.get(node).copied().unwrap_or(SessionId(0))
    }

    pub fn disconnect(&mut self, node: &NodeName) {
        self.apply(Input::Disconnected { node: node.clone(), session: self.session(node) }).unwrap();
    }

    pub fn report_of(&self, run: RunId, phase: Phase) -> Report {
        Report { run, attempt: self.runs[&run].attempts.len() as u32, phase, outcome: None }
    }

    pub fn send(&mut self, node: NodeName, report: Report) {
        self.apply(Input::Reported { session: self.session(&node), node, report }).unwrap();
    }

    pub fn reach(&mut self, run: RunId, phase: Phase) {
        self.send(self.node_of(run), self.report_of(run, phase));
    }

    pub fn finish(&mut self, run: RunId, kind: OutcomeKind, reason: &str) {
        let report = Report { outcome: Some(Outcome::new(kind, reason)), ..self.report_of(run, Phase::Done) };
        self.send(self.node_of(run), report);
    }

    pub fn succeed(&mut self, run: RunId) {
        self.finish(run, OutcomeKind::Succeeded, "");
    }

    pub fn node_of(&self, run: RunId) -> NodeName {
        self.runs[&run].attempts.last().expect("the run has been placed").node.clone()
    }

    pub fn assignment(&self, run: RunId) -> &Assignment {
        self.desired[&self.node_of(run)].iter().find(|assignment| assignment.id.unwrap().run == run.0).unwrap()
    }

    pub fn status(&self, run: RunId) -> RunStatus {
        self.runs[&run].status()
    }

    pub fn reason(&self, run: RunId) -> String {
        let run = &self.runs[&run];
        run.end.as_ref().map_or_else(|| self.planner.explain(self.now, run), |end| end.reason.clone())
    }

    pub fn builds(&self) -> Vec<RunId> {
        self.runs.values().filter(|run| run.request().is_none()).map(|run| run.id).collect()
    }

    fn check_invariants(&self) {
        let planner = &self.planner;
        let live: BTreeMap<_, _> = self.runs.clone().into_iter().filter(|(_, run)| run.end.is_none()).collect();
        assert_eq!(planner.runs, live, "the store holds what the planner does");
        assert!(planner.nodes.values().map(|node| &node.record).eq(self.nodes.values()));
        assert!(planner.computes.values().map(|compute| &compute.record).eq(self.computes.values()));
        assert!(planner.next_deadline().is_none_or(|deadline| deadline > self.now));

        let mut gpus = BTreeSet::new();
        for (name, node) in &planner.nodes {
            let here = || live.values().filter(|run| run.live_attempt().is_some_and(|attempt| attempt.node == *name));
            assert!(here().map(|run| &run.id).eq(&node.runs));
            assert!(here().map(|run| run.id.0).eq(self.desired[name].iter().map(|wanted| wanted.id.unwrap().run)));
            assert!(!node.is_releasing() || node.runs.is_empty());
            let mut room = Room::empty(node.record.capacity);
            for request in here().filter_map(Run::request) {
                assert_eq!(room.fit(request), Ok(()), "{name} is overbooked");
                room.take(request);
            }
            assert_eq!(room, node.room);
            for gpu in here().flat_map(|run| &run.live_attempt().unwrap().gpus) {
                assert!(gpus.insert((node.machine_id().unwrap().clone(), gpu.clone())), "{gpu} is given out twice");
            }
        }
        assert_eq!(gpus, planner.taken_gpus);

        let queued: BTreeSet<_> = planner.computes.values().flat_map(|compute| compute.queue.runs()).collect();
        assert!(live.values().filter(|run| run.live_attempt().is_none()).map(|run| &run.id).eq(&queued));
        for run in live.values() {
            assert!(planner.explain(self.now, run).ends_with('.'), "{} has a reason", run.name);
            let awaits_build = run.stop.is_none()
                && run.environment.is_some()
                && run
                    .live_attempt()
                    .is_some_and(|attempt| attempt.phase == Phase::NeedsBuild && !attempt.environment_built);
            if awaits_build && run.request().is_some() {
                let machine = planner.nodes[&self.node_of(run.id)].machine_id().unwrap().clone();
                let build = planner.builds.get(&(machine, run.environment.clone().unwrap()));
                assert!(build.is_some_and(|build| live.contains_key(build)), "{} waits for no build", run.name);
            }
        }
    }
}
