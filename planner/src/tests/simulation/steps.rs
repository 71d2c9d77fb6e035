//! The random steps of a history, and how it settles at the end.

use rand::RngExt;
use runyard_proto::{Outcome, OutcomeKind, Priority, WithheldGpu};

use super::{LIMITED, Simulation, agent::MOUNT};
use crate::{
    ChildOf, Constraints, Input, NodeName, PendingCause, PendingReason, PodEvent, Request,
    SchedulingOptions, tests::world::GIB,
};

type Step = fn(&mut Simulation, &NodeName);

/// Each step with its weight. A step gets a random node, which it may ignore.
const STEPS: [(u32, Step); 23] = [
    (45, |simulation, _| simulation.submit()),
    (6, |simulation, _| simulation.submit_parent()),
    (60, |simulation, _| simulation.control()),
    (8, |simulation, _| simulation.cancel()),
    (4, |simulation, _| simulation.resize()),
    (4, |simulation, _| simulation.preempt()),
    (2, |simulation, node| simulation.evict(node)),
    (4, |simulation, node| simulation.withhold_or_free(node)),
    (200, |simulation, _| simulation.decide()),
    (60, |simulation, _| simulation.provide()),
    (25, |simulation, _| simulation.pass_some_time()),
    (30, |simulation, _| simulation.deliver_a_straggler()),
    (30, |simulation, _| simulation.ensure_scheduler()),
    (2, |simulation, _| {
        simulation.crash_scheduler("a crash between decisions")
    }),
    (80, |simulation, node| simulation.connect(node)),
    (200, |simulation, node| simulation.deliver_up(node)),
    (150, |simulation, node| simulation.deliver_down(node)),
    (200, |simulation, node| simulation.work_on_any(node)),
    (15, |simulation, node| simulation.break_link(node)),
    (15, |simulation, node| simulation.partition_or_heal(node)),
    (6, |simulation, node| simulation.damage_machine(node)),
    (4, |simulation, node| simulation.drain_or_resume(node)),
    (10, |simulation, _| simulation.send_pod_event()),
];

impl Simulation {
    pub(super) fn take_a_step(&mut self) {
        let total_weight: u32 = STEPS.iter().map(|(weight, _)| weight).sum();
        let mut left = self.random.random_range(0..total_weight);
        let node = self.pick(self.agents.keys().cloned().collect()).unwrap();
        for (weight, step) in STEPS {
            if left < weight {
                step(self, &node);
                return;
            }
            left -= weight;
        }
    }

    /// Lets everything take its course, with time passing only when nothing else can happen.
    pub(super) fn settle(&mut self) {
        self.ensure_scheduler();
        for node in self.agents.keys().cloned().collect::<Vec<_>>() {
            self.agents.get_mut(&node).unwrap().is_cut_off = false;
            self.set_unready(&node, None);
            self.drain_or_resume(&node);
            self.withhold_or_free(&node);
        }
        self.put_cluster(self.stored.computes[&"cluster".into()].policy.min_nodes, 3);
        for _ in 0..4000 {
            self.provide();
            self.deliver_a_straggler();
            let mut is_busy = false;
            for node in self.agents.keys().cloned().collect::<Vec<_>>() {
                self.connect(&node);
                self.deliver_up(&node);
                self.deliver_down(&node);
                self.work_on_any(&node);
                let agent = &self.agents[&node];
                let is_quiet = agent
                    .link
                    .as_ref()
                    .is_some_and(|link| link.up.is_empty() && link.down.is_empty());
                is_busy |= !is_quiet || !agent.held.is_empty();
            }
            self.control();
            is_busy |= self
                .scheduler
                .as_ref()
                .is_some_and(|scheduler| !scheduler.inbox.is_empty());
            self.decide();
            self.check_promises();
            let scheduler = self.scheduler.as_ref().unwrap();
            if !is_busy && scheduler.effects.is_empty() && scheduler.stragglers.is_empty() {
                let Some(deadline) = scheduler.planner.next_deadline() else {
                    self.check_settled();
                    return;
                };
                self.now = deadline;
            }
        }
        let planner = &self.scheduler.as_ref().unwrap().planner;
        let reasons = self
            .stored
            .live_runs()
            .map(|run| format!("{:?}: {}", run.id, planner.explain(self.now, run)));
        panic!("it never came to rest: {:#?}", reasons.collect::<Vec<_>>());
    }

    fn submit(&mut self) {
        let name = format!("r{}", self.random.random::<u32>());
        self.submit_as(name, None);
    }

    pub(super) fn submit_as(&mut self, name: String, child_of: Option<ChildOf>) {
        let compute = self
            .pick(vec![
                "cluster", "cluster", "cluster", "pool", "pool", "halves", "wholes", "pods",
            ])
            .unwrap();
        let is_pod = compute == "pods";
        let gpus = self
            .random
            .random_range(0..=if compute == "halves" { 1 } else { 2 });
        // The planner cannot know that a cluster's nodes will share one machine, and the scheduler refuses such a gang.
        let may_be_gang = !(self.one_machine && compute == "cluster");
        let options = self.draw_options(may_be_gang);
        let request = self.draw_request(gpus, is_pod);

        let mut constraints = Constraints::default();
        if self.random.random_bool(0.2) {
            constraints.folders.push(MOUNT.into());
        }
        let data = self.pick(vec!["x", "y"]).unwrap();
        let environment = self.pick(vec![None, None, Some("a"), Some("b")]).unwrap();
        let timeout_seconds = self
            .pick(vec![None, None, None, Some(100), Some(500)])
            .unwrap();
        self.send_input(Input::Submit {
            name: name.into(),
            compute: compute.into(),
            request,
            needs: constraints,
            terms: options,
            uses: vec![(data.into(), GIB)],
            environment: if is_pod {
                None
            } else {
                environment.map(Into::into)
            },
            timeout_seconds,
            child_of,
        });
    }

    fn draw_options(&mut self, may_be_gang: bool) -> SchedulingOptions {
        let owner = self.pick(vec!["one", "other", LIMITED]).unwrap();
        let is_gang = may_be_gang && self.random.random_bool(0.25);
        let priorities = vec![
            Priority::Low,
            Priority::Medium,
            Priority::Medium,
            Priority::High,
        ];
        SchedulingOptions {
            workspace: String::new(),
            owner: owner.into(),
            nodes: if is_gang { 2 } else { 1 },
            priority: self.pick(priorities).unwrap(),
            is_spot: self.random.random_bool(0.3),
            retries: self.random.random_range(0..=1),
        }
    }

    fn draw_request(&mut self, gpus: u32, is_pod: bool) -> Request {
        let cpus: u64 = self.random.random_range(1..=4);
        let gib: u64 = self.random.random_range(0..=8);
        let fraction = self.pick(vec![0, 0, 300, 500]).unwrap();
        let wants_whole_node = self.random.random_bool(0.3);
        if wants_whole_node && !is_pod {
            return Request::WholeNode;
        }
        Request::Share {
            cpu_millis: Some(cpus * 1000),
            memory: gib * GIB,
            gpus,
            gpu_thousandths: if gpus == 1 && !is_pod { fraction } else { 0 },
        }
    }

    fn cancel(&mut self) {
        if let Some(run) = self.pick(self.stored.runs.keys().copied().collect()) {
            self.send_input(Input::Cancel(run));
        }
    }

    fn preempt(&mut self) {
        if let Some(run) = self.pick(self.stored.live_runs().map(|run| run.id).collect()) {
            self.send_input(Input::Preempt(run));
        }
    }

    fn evict(&mut self, node: &NodeName) {
        if let Some(link) = &mut self.agents.get_mut(node).unwrap().link {
            link.up.push_back(Input::Evicted {
                node: node.clone(),
                session: link.session,
            });
        }
    }

    fn send_pod_event(&mut self) {
        let pods = self
            .stored
            .nodes
            .values()
            .filter(|node| node.purpose.is_some());
        let Some(node) = self.pick(pods.map(|node| node.name.clone()).collect()) else {
            return;
        };
        let ended = |kind| PodEvent::Ended(Outcome::new(kind, "Its pod has ended."));
        let events = vec![
            PodEvent::Held(PendingReason {
                why: "There is no room.".into(),
                cause: PendingCause::Room,
            }),
            PodEvent::Held(PendingReason {
                why: "It is over a quota.".into(),
                cause: PendingCause::Quota,
            }),
            PodEvent::Placed,
            PodEvent::Disrupted("because its pod was deleted".into()),
            ended(OutcomeKind::PlatformFailure),
            ended(OutcomeKind::UserFailure),
        ];
        let news = self.pick(events).unwrap();
        self.send_input(Input::Pod { node, news });
    }

    fn withhold_or_free(&mut self, node: &NodeName) {
        let why = WithheldGpu {
            reason: "is in trouble".into(),
            is_broken: self.random.random(),
        };
        let is_withheld = self.fails(0.5);
        let agent = self.agents.get_mut(node).unwrap();
        agent.withheld.clear();
        if is_withheld {
            agent.withheld.insert("gpu-a".into(), why);
        }
        if let Some(link) = &mut agent.link {
            link.up.push_back(Input::Withheld {
                node: node.clone(),
                session: link.session,
                withheld: agent.withheld.clone(),
            });
        }
    }

    fn drain_or_resume(&mut self, node: &NodeName) {
        let compute = self.stored.nodes[node].compute.clone();
        let drained = self.fails(0.5);
        self.send_input(Input::Drain {
            node: node.clone(),
            compute,
            drained,
        });
    }

    fn resize(&mut self) {
        let min_nodes = self.random.random_range(0..=1);
        let max_nodes = self.random.random_range(1..=3);
        self.put_cluster(min_nodes, max_nodes);
    }

    /// The scheduler wakes at each deadline on the way.
    fn pass_some_time(&mut self) {
        let seconds = self.pick(vec![1, 10, 100, 299, 300, 700, 2000]).unwrap();
        let until = self.now.after(seconds);
        self.decide();
        while let Some(scheduler) = &self.scheduler
            && let Some(deadline) = scheduler.planner.next_deadline()
            && deadline <= until
        {
            self.now = deadline;
            self.decide();
        }
        self.now = until;
    }

    fn ensure_scheduler(&mut self) {
        if self.scheduler.is_none() {
            self.start_scheduler();
        }
    }

    fn deliver_up(&mut self, node: &NodeName) {
        let repeats = self.fails(0.05);
        let Some(link) = &mut self.agents.get_mut(node).unwrap().link else {
            return;
        };
        let Some(message) = link.up.pop_front() else {
            return;
        };
        if repeats && matches!(message, Input::Reported { .. }) {
            link.up.push_back(message.clone());
        }
        self.send_input(message);
    }

    fn deliver_down(&mut self, node: &NodeName) {
        let agent = self.agents.get_mut(node).unwrap();
        if let Some(desired) = agent.link.as_mut().and_then(|link| link.down.pop_front()) {
            agent.receive(desired);
        }
    }

    fn deliver_a_straggler(&mut self) {
        let session_of = |input: &Input| match input {
            Input::Connected { session, .. }
            | Input::Disconnected { session, .. }
            | Input::Readiness { session, .. }
            | Input::Folders { session, .. }
            | Input::Withheld { session, .. }
            | Input::Evicted { session, .. }
            | Input::Reported { session, .. } => *session,
            _ => unreachable!("only agents' messages straggle"),
        };
        let sessions = self
            .scheduler
            .iter()
            .flat_map(|scheduler| &scheduler.stragglers)
            .map(session_of)
            .collect();
        if let (Some(session), Some(scheduler)) = (self.pick(sessions), &mut self.scheduler) {
            let first = scheduler
                .stragglers
                .iter()
                .position(|input| session_of(input) == session)
                .unwrap();
            scheduler.inbox.push(scheduler.stragglers.remove(first));
        }
    }

    fn work_on_any(&mut self, node: &NodeName) {
        if let Some(id) = self.pick(self.agents[node].held.keys().copied().collect()) {
            self.work(node, id);
        }
    }

    fn partition_or_heal(&mut self, node: &NodeName) {
        self.break_link(node);
        let is_cut_off = self.random.random_bool(0.5);
        self.agents.get_mut(node).unwrap().is_cut_off = is_cut_off;
    }

    /// Its engine goes away or returns, or the machine dies with all that it ran.
    fn damage_machine(&mut self, node: &NodeName) {
        if self.random.random() {
            let unready = self.agents[node]
                .unready
                .is_none()
                .then(|| "no engine answers".into());
            self.set_unready(node, unready);
            return;
        }
        self.trace(format_args!("{node} is wiped"));
        self.break_link(node);
        let held = std::mem::take(&mut self.agents.get_mut(node).unwrap().held);
        self.oracle.wiped.extend(held.into_keys());
    }

    fn set_unready(&mut self, node: &NodeName, unready: Option<String>) {
        let agent = self.agents.get_mut(node).unwrap();
        agent.unready.clone_from(&unready);
        if let Some(link) = &mut agent.link {
            link.up.push_back(Input::Readiness {
                node: node.clone(),
                session: link.session,
                unready,
            });
        }
    }
}
