//! Tests of single parts of the scheduler. Each builds its part on a [`Fixture`], which has a real
//! store and planner, and no port, provider, agent or controller.

mod deployments;
mod gateway;
mod gc;
mod instances;
mod nodes;
mod parent_runs;
mod pods;
mod schedules;
mod submission;
mod webhooks;

use std::{path::Path, sync::Arc, time::Duration};

use runyard_planner::{Effect, Input, Machine, NodeName, Planner, Report, Run, RunId, SessionId};
use runyard_proto::{Capacity, ComputeSpec, ComputeType, JobSpec, Outcome, OutcomeKind, Phase};
use runyard_spec::{Definition, Draft, Kind, Paths};
use runyard_store::{DEFAULT_WORKSPACE, Store, StoredRun, new_secret};
use tempfile::TempDir;
use tokio::sync::mpsc;

use crate::{
    Config, Options,
    cluster::{planner_handle::JoiningMachine, planner_task::Observer},
    error::Error,
    server::{
        process::ProcessState,
        wiring::{Added, Core, Services},
    },
    services::submit::request::{Job, RunRequest},
};

/// The server's admin.
const USER: &str = "ana";
/// An attached compute. It has no node until [`Fixture::add_node`].
const COMPUTE: &str = "pool";

const WAIT_TIMEOUT: Duration = Duration::from_secs(30);
const SESSION: SessionId = SessionId(0);

struct Fixture {
    core: Core,
    services: Services,
    _home: TempDir,
}

/// What a scheduler would hand to its controllers. A test takes what its own controller needs.
struct Events {
    added: Added,
    /// Each run as a commit has left it.
    runs: mpsc::UnboundedReceiver<Run>,
    effects: mpsc::UnboundedReceiver<Effect>,
}

struct Recorder {
    runs: mpsc::UnboundedSender<Run>,
    effects: mpsc::UnboundedSender<Effect>,
}

impl Observer for Recorder {
    fn node_removed(&mut self, _: &NodeName) {}

    fn run_changed(&mut self, run: &Run) {
        let _ = self.runs.send(run.clone());
    }

    fn carry_out(&mut self, effect: Effect) {
        let _ = self.effects.send(effect);
    }
}

impl Fixture {
    async fn new() -> (Self, Events) {
        Self::with_config("").await
    }

    /// `config` is the text of config.toml.
    async fn with_config(config: &str) -> (Self, Events) {
        let home = tempfile::tempdir().unwrap();
        let process = open_process(home.path(), config).await;
        let store = Store::connect(&process.location).unwrap();
        let store = store.take_lease_at_once().await.unwrap();
        let (core, inbox) = Core::load(&process, store).await.unwrap();
        let (services, added) = Services::new(&core);

        let (run_sender, runs) = mpsc::unbounded_channel();
        let (effect_sender, effects) = mpsc::unbounded_channel();
        let recorder = Recorder {
            runs: run_sender,
            effects: effect_sender,
        };
        let snapshot = core.load_snapshot().await.unwrap();
        core.start_planner(snapshot, Vec::new(), recorder, inbox)
            .unwrap();

        let pool = ComputeSpec {
            name: COMPUTE.into(),
            r#type: ComputeType::Attached.into(),
            allow_host_environment: true,
            ..ComputeSpec::default()
        };
        services.computes.put(pool).await.unwrap();
        let fixture = Self {
            core,
            services,
            _home: home,
        };
        (
            fixture,
            Events {
                added,
                runs,
                effects,
            },
        )
    }

    /// Submits a job file's text, as [`USER`].
    async fn submit(&self, file: &str) -> Result<RunId, Error> {
        let request = RunRequest::new("", USER, Job::requested(job(file)));
        let submitted = self.services.submissions.submit(request, None).await?;
        Ok(submitted.id)
    }

    async fn find_run(&self, name: &str) -> Option<StoredRun> {
        self.core
            .store
            .find_run(DEFAULT_WORKSPACE, name)
            .await
            .unwrap()
    }

    async fn read<T: Send + 'static>(
        &self,
        read: impl FnOnce(&Planner) -> T + Send + 'static,
    ) -> T {
        self.core.planner.read(read).await.unwrap()
    }

    /// A connected node of [`COMPUTE`], whose agent the test plays with [`Self::report`].
    async fn add_node(&self, name: &str) -> NodeName {
        let joining = JoiningMachine {
            compute: COMPUTE.into(),
            name: name.into(),
            machine: machine(name),
            credential_hash: new_secret(),
        };
        let node = self.core.planner.join(joining).await.unwrap();
        self.connect(&node).await;
        node
    }

    async fn connect(&self, node: &NodeName) {
        let connected = Input::Connected {
            node: node.clone(),
            session: SESSION,
            machine: machine(node.as_str()),
            unready: None,
            withheld: Default::default(),
            attempts: Vec::new(),
        };
        self.core.planner.apply(connected).await.unwrap();
    }

    /// Waits for the run to be placed, and reports on its attempt as its node's agent would.
    async fn report(&self, run: RunId, phase: Phase, outcome: Option<Outcome>) {
        let placed = move |planner: &Planner| {
            let run = planner.run(run)?;
            let node = run.live_attempt()?.ranks[0].node.clone();
            Some((node, run.attempts.len() as u32))
        };
        let (node, attempt) =
            wait_for("a run to be placed", async || self.read(placed).await).await;
        let report = Report {
            outcome,
            ..Report::new(run, attempt, phase)
        };
        let input = Input::Reported {
            node,
            session: SESSION,
            report,
        };
        self.core.planner.apply(input).await.unwrap();
    }

    async fn finish(&self, run: RunId, kind: OutcomeKind) {
        self.report(
            run,
            Phase::Done,
            Some(Outcome::new(kind, "The test has ended it.")),
        )
        .await;
    }
}

impl Drop for Fixture {
    fn drop(&mut self) {
        self.core.term.shutdown.cancel();
    }
}

async fn open_process(home: &Path, config: &str) -> Arc<ProcessState> {
    let options = Options {
        home: home.into(),
        config: Config::parse(config).unwrap(),
        user: USER.into(),
        token: new_secret(),
        personal: true,
        machine: Capacity {
            cpus: 8.0,
            memory: 32 << 30,
            gpus: 0,
        },
    };
    // Nothing listens there.
    let address = ([127, 0, 0, 1], 1).into();
    ProcessState::open(options, address).await.unwrap().into()
}

fn machine(id: &str) -> Machine {
    Machine {
        id: id.into(),
        cpu_millis: 8000,
        memory: 32 << 30,
        disk: 0,
        gpus: Vec::new(),
        gpu_kinds: Default::default(),
    }
}

/// Reads a job file's text, which can name no local file.
fn job(file: &str) -> JobSpec {
    let draft = Draft::from_reader("the test's job", file.as_bytes()).unwrap();
    match draft
        .validate(Kind::Job, Paths::Refused)
        .unwrap()
        .definition
    {
        Definition::Job(job) => *job,
        _ => panic!("it is no job"),
    }
}

async fn wait_for<T>(what: &str, mut find: impl AsyncFnMut() -> Option<T>) -> T {
    let poll = async {
        loop {
            match find().await {
                Some(found) => return found,
                None => tokio::time::sleep(Duration::from_millis(5)).await,
            }
        }
    };
    let found = tokio::time::timeout(WAIT_TIMEOUT, poll).await;
    found.unwrap_or_else(|_| panic!("gave up waiting for {what}"))
}
