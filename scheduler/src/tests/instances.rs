//! The instance controller.

use runyard_proto::{
    Instance, InstanceState, PowerSchedule, RunStatus, Trigger, trigger, unix_millis,
};
use runyard_store::InstanceRecord;

use super::*;
use crate::{
    controllers::instances,
    server::wiring::controllers::instance_deps,
    services::instances::{InstanceHandle, Switches},
};

const INSTANCE: &str = "desk";
const DAY: i64 = 24 * 3_600_000;

/// An instance that is off at first, with its controller.
struct TestInstance {
    fixture: Fixture,
    handle: Arc<InstanceHandle>,
    effects: mpsc::UnboundedReceiver<Effect>,
}

impl TestInstance {
    async fn new() -> Self {
        let (fixture, events) = Fixture::new().await;
        let Fixture { core, services, .. } = &fixture;
        let deps = instance_deps(core, services);
        core.term
            .spawn(instances::run(deps.into(), events.added.instances));

        let compute = ComputeSpec {
            name: INSTANCE.into(),
            r#type: ComputeType::Instance.into(),
            assigned_user: USER.into(),
            max_instances: 1,
            allow_host_environment: true,
            ..ComputeSpec::default()
        };
        let on_host = job("command: 'true'\nenvironment: host");
        let instance = Instance {
            compute: Some(services.computes.put(compute).await.unwrap()),
            environment: on_host.command().unwrap().environment.clone(),
            workspace: DEFAULT_WORKSPACE.into(),
            ..Instance::default()
        };
        let record = InstanceRecord {
            instance,
            ..InstanceRecord::default()
        };
        let handle = services.instances.add(record);
        Self {
            fixture,
            handle,
            effects: events.effects,
        }
    }

    async fn change(&self, change: impl FnOnce(&mut InstanceRecord)) {
        let instances = &self.fixture.services.instances;
        instances.change(&self.handle, change).await.unwrap();
    }

    /// Waits until the run that is wanted has been submitted.
    async fn own_run(&self) -> StoredRun {
        wait_for("the instance's run", async || {
            let record = self.handle.now();
            if record.instance.run != record.wanted_run {
                return None;
            }
            self.fixture.find_run(&record.wanted_run).await
        })
        .await
    }

    /// Connects the node that the planner has asked a provider for.
    async fn connect_node(&mut self) {
        let effect = wait_for("a request for a node", async || {
            self.effects.try_recv().ok()
        })
        .await;
        let Effect::CreateNode { node, .. } = effect else {
            panic!("no node was asked for");
        };
        let machine = Machine {
            id: INSTANCE.into(),
            cpu_millis: 8000,
            memory: 32 << 30,
            disk: 0,
            gpus: Vec::new(),
            gpu_kinds: Default::default(),
        };
        let connected = Input::Connected {
            node,
            session: SESSION,
            machine,
            unready: None,
            withheld: Default::default(),
            attempts: Vec::new(),
        };
        self.fixture.core.planner.apply(connected).await.unwrap();
    }

    async fn wait_for_status(&self, run: RunId, status: RunStatus) {
        wait_for(status.name(), async || {
            let run = self.fixture.core.store.run(run).await.unwrap();
            (run.state.status() == status).then_some(())
        })
        .await;
    }

    /// Returns the reason that the instance gives.
    async fn wait_for_state(&self, state: InstanceState) -> String {
        wait_for(state.as_str_name(), async || {
            let instance = self.handle.view();
            (instance.state() == state).then_some(instance.reason)
        })
        .await
    }
}

#[tokio::test]
async fn an_instance_gets_a_run_when_it_is_switched_on_and_loses_it_when_switched_off() {
    let instance = TestInstance::new().await;
    instance.change(Switches::switch_on).await;
    let run = instance.own_run().await;
    assert_eq!(run.owner, USER);
    assert_eq!(run.job.keeper().unwrap().instance, INSTANCE);
    assert_eq!(run.state.status(), RunStatus::Queued);

    instance
        .change(|record| record.switch_off("The test is done.".into()))
        .await;
    assert_eq!(
        instance.wait_for_state(InstanceState::Stopped).await,
        "The test is done."
    );
    instance
        .wait_for_status(run.state.id, RunStatus::Canceled)
        .await;
}

#[tokio::test]
async fn a_run_that_fails_leaves_its_instance_failed() {
    let mut instance = TestInstance::new().await;
    instance.change(Switches::switch_on).await;
    let run = instance.own_run().await.state.id;
    instance.connect_node().await;

    instance.fixture.finish(run, OutcomeKind::UserFailure).await;
    let reason = instance.wait_for_state(InstanceState::Failed).await;
    assert!(reason.contains("The test has ended it."), "{reason}");
}

/// Restarts an instance whose run then ends with `outcome`. Returns that run too.
async fn restart_with(outcome: Outcome) -> (TestInstance, RunId) {
    let mut instance = TestInstance::new().await;
    instance.change(Switches::switch_on).await;
    let run = instance.own_run().await.state.id;
    instance.connect_node().await;

    let restart = |record: &mut InstanceRecord| {
        record.switch_off(String::new());
        record.switch_on();
    };
    instance.change(restart).await;
    instance
        .wait_for_status(run, RunStatus::CancelRequested)
        .await;
    instance
        .fixture
        .report(run, Phase::Done, Some(outcome))
        .await;
    (instance, run)
}

#[tokio::test]
async fn a_restart_gets_a_new_run_unless_the_home_could_not_be_saved() {
    let stopped = Outcome::new(OutcomeKind::Stopped, "It was told to stop.");
    let (instance, first) = restart_with(stopped).await;
    assert_ne!(instance.own_run().await.state.id, first);

    let unsaved = Outcome {
        home_is_unsaved: true,
        ..Outcome::new(OutcomeKind::UserFailure, "Its home is lost.")
    };
    let (instance, _) = restart_with(unsaved).await;
    assert_eq!(
        instance.wait_for_state(InstanceState::Failed).await,
        "Its home is lost."
    );

    let of_0_1_0 = "The last changes to its home folder could not be saved: no room.";
    let (instance, _) = restart_with(Outcome::new(OutcomeKind::UserFailure, of_0_1_0)).await;
    assert_eq!(
        instance.wait_for_state(InstanceState::Failed).await,
        of_0_1_0
    );
}

#[tokio::test]
async fn schedule_times_that_have_passed_start_and_stop_an_instance() {
    let instance = TestInstance::new().await;
    let add_overdue = |stops| {
        // The schedule has ended, so that none of its times comes during the test.
        let trigger = Trigger {
            kind: Some(trigger::Kind::Cron("0 0 * * *".into())),
            end_time: "1970-01-03".into(),
            ..Trigger::default()
        };
        let schedule = PowerSchedule {
            stops,
            trigger: Some(trigger),
            disabled: false,
        };
        instance.change(|record| {
            record.instance.schedules = vec![schedule];
            record.scheduled_until = DAY;
        })
    };

    let before = unix_millis();
    add_overdue(false).await;
    let run = instance.own_run().await.state.id;
    assert!(instance.handle.now().scheduled_until >= before);

    add_overdue(true).await;
    assert_eq!(
        instance.wait_for_state(InstanceState::Stopped).await,
        "It was stopped by its schedule."
    );
    instance.wait_for_status(run, RunStatus::Canceled).await;
}
