//! What can happen next, and how it all comes to rest.

use rand::RngExt;
use runyard_proto::{Outcome, OutcomeKind, Priority, WithheldGpu};

use super::{LIMITED, Simulation, agent::MOUNT};
use crate::{
    ChildOf, Constraints, Input, NodeName, PendingCause, PendingReason, PodEvent, Request,
    SchedulingOptions, tests::world::GIB,
};

type Step = fn(&mut Simulation, &NodeName);

/// With their weights. Each gets some node, which it may ignore.
const STEPS: [(u32, Step); 23] = [
    (45, |it, _| it.submit()),
    (6, |it, _| it.submit_parent()),
    (60, |it, _| it.control()),
    (8, |it, _| it.cancel()),
    (4, |it, _| it.resize()),
    (4, |it, _| it.preempt()),
    (2, |it, node| it.evict(node)),
    (4, |it, node| it.withhold_or_free(node)),
    (200, |it, _| it.decide()),
    (60, |it, _| it.provide()),
    (25, |it, _| it.pass_some_time()),
    (30, |it, _| it.deliver_a_straggler()),
    (30, |it, _| it.ensure_scheduler()),
    (2, |it, _| it.crash_scheduler("a crash between decisions")),
    (80, |it, node| it.connect(node)),
    (200, |it, node| it.deliver_up(node)),
    (150, |it, node| it.deliver_down(node)),
    (200, |it, node| it.work_on_any(node)),
    (15, |it, node| it.break_link(node)),
    (15, |it, node| it.cut_or_mend(node)),
    (6, |it, node| it.harm(node)),
    (4, |it, node| it.drain_or_resume(node)),
    (10, |it, _| it.hear_from_kubernetes()),
];

impl Simulation {
    pub(super) fn take_a_step(&mut self) {
        let mut left = self
            .random
            .random_range(0..STEPS.iter().map(|(weight, _)| weight).sum::<u32>());
        let chosen = STEPS
            .iter()
            .find(|(weight, _)| left.checked_sub(*weight).map(|rest| left = rest).is_none());
        let node = self.pick(self.agents.keys().cloned().collect()).unwrap();
        chosen.unwrap().1(self, &node);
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
                    return self.check_rest();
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
        let terms = SchedulingOptions {
            workspace: String::new(),
            owner: self.pick(vec!["one", "other", LIMITED]).unwrap().into(),
            nodes: if may_be_gang && self.random.random_bool(0.25) {
                2
            } else {
                1
            },
            priority: self
                .pick(vec![
                    Priority::Low,
                    Priority::Medium,
                    Priority::Medium,
                    Priority::High,
                ])
                .unwrap(),
            is_spot: self.random.random_bool(0.3),
            retries: self.random.random_range(0..=1),
        };
        let share = Request::Share {
            cpu_millis: Some(self.random.random_range(1..=4) * 1000),
            memory: self.random.random_range(0..=8) * GIB,
            gpus,
            gpu_thousandths: self
                .pick(vec![0, 0, 300, 500])
                .filter(|_| gpus == 1 && !is_pod)
                .unwrap_or(0),
        };
        let input = Input::Submit {
            terms,
            name: name.into(),
            compute: compute.into(),
            request: if self.random.random_bool(0.3) && !is_pod {
                Request::WholeNode
            } else {
                share
            },
            needs: Constraints {
                folders: self
                    .random
                    .random_bool(0.2)
                    .then(|| MOUNT.into())
                    .into_iter()
                    .collect(),
                ..<_>::default()
            },
            uses: self
                .pick(vec!["x", "y"])
                .map(|data| (data.into(), GIB))
                .into_iter()
                .collect(),
            environment: self
                .pick(vec![None, None, Some("a"), Some("b")])
                .flatten()
                .filter(|_| !is_pod)
                .map(Into::into),
            timeout_seconds: self
                .pick(vec![None, None, None, Some(100), Some(500)])
                .flatten(),
            child_of,
        };
        self.tell(input);
    }

    fn cancel(&mut self) {
        if let Some(run) = self.pick(self.stored.runs.keys().copied().collect()) {
            self.tell(Input::Cancel(run));
        }
    }

    fn preempt(&mut self) {
        if let Some(run) = self.pick(self.stored.live_runs().map(|run| run.id).collect()) {
            self.tell(Input::Preempt(run));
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

    fn hear_from_kubernetes(&mut self) {
        let pods = self
            .stored
            .nodes
            .values()
            .filter(|node| node.purpose.is_some());
        let Some(node) = self.pick(pods.map(|node| node.name.clone()).collect()) else {
            return;
        };
        let ended = |kind| PodEvent::Ended(Outcome::new(kind, "Its pod has ended."));
        let news = vec![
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
        let news = self.pick(news).unwrap();
        self.tell(Input::Pod { node, news });
    }

    fn withhold_or_free(&mut self, node: &NodeName) {
        let why = WithheldGpu {
            reason: "is in trouble".into(),
            is_broken: self.random.random(),
        };
        let withheld = self
            .fails(0.5)
            .then(|| ("gpu-a".into(), why))
            .into_iter()
            .collect();
        let agent = self.agents.get_mut(node).unwrap();
        agent.withheld = withheld;
        if let Some(link) = &mut agent.link {
            link.up.push_back(Input::Withheld {
                node: node.clone(),
                session: link.session,
                withheld: agent.withheld.clone(),
            });
        }
    }

    fn drain_or_resume(&mut self, node: &NodeName) {
        let (compute, drained) = (self.stored.nodes[node].compute.clone(), self.fails(0.5));
        self.tell(Input::Drain {
            node: node.clone(),
            compute,
            drained,
        });
    }

    fn resize(&mut self) {
        let (least, most) = (
            self.random.random_range(0..=1),
            self.random.random_range(1..=3),
        );
        self.put_cluster(least, most);
    }

    /// The scheduler wakes at each deadline on the way.
    fn pass_some_time(&mut self) {
        let seconds = self.pick(vec![1, 10, 100, 299, 300, 700, 2000]).unwrap();
        let until = self.now.after(seconds);
        self.decide();
        let deadline = |it: &Self| {
            it.scheduler
                .as_ref()?
                .planner
                .next_deadline()
                .filter(|at| *at <= until)
        };
        while let Some(deadline) = deadline(self) {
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
        self.tell(message);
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

    fn cut_or_mend(&mut self, node: &NodeName) {
        self.break_link(node);
        let is_cut_off = self.random.random_bool(0.5);
        self.agents.get_mut(node).unwrap().is_cut_off = is_cut_off;
    }

    /// Its engine goes away or returns, or the machine dies with all that it ran.
    fn harm(&mut self, node: &NodeName) {
        if self.random.random() {
            let unready = self.agents[node]
                .unready
                .is_none()
                .then(|| "no engine answers".into());
            return self.set_unready(node, unready);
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
