//! An attempt that runs the user's command.

use std::{
    net::{SocketAddr, UdpSocket},
    time::{Duration, Instant},
};

use runyard_proto::{Command, LogStream, Outcome, OutcomeKind, Phase, Preparation, record::Record};

use super::{
    Attempt, Folder, distribution,
    outcome::{ExitContext, judge},
    staging::Paths,
    strict,
};
use crate::{
    environment::{self, Ready},
    failure::Failure,
    firewall::CLOSED_ADDRESS,
    identity::Runtime,
    protocol::Launch,
    results::{self, Tracking},
    runtime::{Ending, Sandbox, SandboxSpec},
};

const LOG_CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// A preparation that is quicker is not worth a record.
const NOTABLE_PREPARATION: Duration = Duration::from_millis(100);

struct Prepared {
    ready: Ready,
    launch: Launch,
    confinement: SandboxSpec,
    /// The ports of all the job's nodes.
    peers: Vec<SocketAddr>,
}

impl Attempt {
    pub(super) async fn run_command(&self, command: &Command) -> Result<Outcome, Failure> {
        let engine = self
            .node
            .docker
            .as_ref()
            .filter(|_| self.work.environment.is_some());
        let sandbox = Sandbox::new(&self.node, &self.folder, engine);
        if !self.folder.has_started() {
            self.require_open_addresses(command).await?;
        }
        if command.only_observes {
            return tokio::select! {
                () = self.stop_requested() => Ok(Outcome::new(OutcomeKind::Stopped, "")),
                observed = self.only_observe(command, &sandbox) => observed,
            };
        }
        let (tracking, mut ports) = (Tracking::new(self)?, Vec::new());
        let home = results::Home::of(self);
        let listening = self.claim_listeners(command)?;
        if !self.folder.has_started() {
            if self.assignment(|_| true).await.has_started {
                return Err(anyhow::anyhow!("it no longer has the run's folder").into());
            }
            let starting = async {
                let Prepared {
                    ready,
                    mut launch,
                    mut confinement,
                    peers,
                } = tokio::select! {
                    biased;
                    () = self.stop_requested() => return Ok(false),
                    prepared = async {
                        let prepared = self.prepare(command, &sandbox, &mut ports).await?;
                        home.restore().await.map(|()| prepared).map_err(Failure::from)
                    } => prepared?,
                };
                self.add_services(command, &sandbox, &listening, &mut launch, &mut confinement)
                    .await?;
                self.add_firewall(&mut launch, peers).await?;
                results::watch_closings(self);
                self.start(command, &sandbox, &ready, launch, confinement)
                    .await
                    .map(|()| true)
            };
            let has_started = starting.await;
            if !matches!(has_started, Ok(true)) {
                let closed = self.close_shares(command, &sandbox).await;
                has_started.and(closed)?;
                return Ok(Outcome::new(
                    OutcomeKind::Stopped,
                    "The command had not started.",
                ));
            }
        } else {
            self.claim_ports_again(&mut ports);
            results::watch_closings(self);
            // An earlier agent may have died just short of starting it. The shim itself refuses to run twice.
            if !sandbox.shows_signs_of_life()
                && !self.assignment(|_| true).await.has_started
                && let Err(error) = sandbox.start().await
            {
                tracing::warn!(
                    error = format!("{error:#}"),
                    "cannot start an adopted command"
                );
            }
        }
        let door = self.open_door(command, &sandbox, &listening);
        self.reporter.enter(Phase::Running);
        let stop = async {
            tokio::select! {
                () = self.stop_requested() => {}
                () = self.gpu_failure() => {}
                () = async { while !self.log_is_too_long() { tokio::time::sleep(LOG_CHECK_INTERVAL).await } } => {}
            }
            sandbox.stop(self.work.grace_seconds).await
        };
        let ending = tokio::select! {
            ending = sandbox.wait() => ending,
            never = stop => match never {},
            never = tracking.serve() => match never {},
            never = self.sample(&sandbox) => match never {},
            never = self.watch_standing(command.no_progress_seconds) => match never {},
            never = results::keep_saved(self) => match never {},
            never = home.keep_saved() => match never {},
        };
        drop(door);
        if let (Ending::Killed { .. } | Ending::Missing, Some(engine)) = (&ending, engine)
            && let Err(error) = self.folder.reclaim(engine, &self.node.cache).await
        {
            self.log_system(format!(
                "The files that the command wrote as root could not be handed over: {error:#}."
            ));
        }
        self.close_shares(command, &sandbox).await?;
        let outcome = self.outcome_of(ending, command, &sandbox).await;
        home.put_away().await.map(|()| outcome)
    }

    async fn outcome_of(
        &self,
        ending: Ending,
        command: &Command,
        sandbox: &Sandbox<'_>,
    ) -> Outcome {
        let assignment = self.assignment(|_| true).await;
        let exit = if let Ending::Exited(exit) = &ending {
            exit.clone()
        } else {
            Default::default()
        };
        let failed = self
            .logs
            .iter()
            .find(|log| log.stream != LogStream::System && log.path.ends_with(&exit.failed_log));
        let circumstances = ExitContext {
            stop_requested: assignment.stop,
            passed_log_limit: self.log_is_too_long().then_some(self.work.max_log_bytes),
            memory_limit: self.memory_limit(&assignment),
            allows_oom_kills: command.allow_oom_kills,
            failed_line: strict::failed_line(&self.folder).map(|line| self.without_secrets(&line)),
            shm_size: sandbox.is_container().then_some(command.shm_size),
            log_tail: self.without_secrets(
                &failed
                    .map(|log| Folder::tail_of(&log.path, 8 << 10))
                    .unwrap_or_default(),
            ),
        };
        if command.layout().is_spark() && self.folder.id.rank > 0 && exit.from_outside {
            return Outcome::new(
                OutcomeKind::PlatformFailure,
                "Its worker was stopped from outside Runyard.",
            );
        }
        let outcome = judge(ending, &circumstances);
        if outcome.kind() == OutcomeKind::Succeeded && exit.memory_kills > Some(0) {
            self.warn(
                runyard_proto::MEMORY_KILL_WARNING,
                format!(
                    "A process on {} was killed for lack of memory.",
                    self.node_name()
                ),
            );
        }
        let is_failure = matches!(
            outcome.kind(),
            OutcomeKind::UserFailure | OutcomeKind::PlatformFailure
        );
        if !exit.refused_address.is_empty() {
            let notice = format!(
                "The command could not connect to {}: {CLOSED_ADDRESS}.",
                exit.refused_address
            );
            // Many a library asks the metadata service, and does without it.
            if is_failure {
                self.warn("closed address", notice)
            } else {
                self.log_system(notice)
            }
        }
        if is_failure && let Some(reason) = self.broken_gpu().await {
            return Outcome {
                exit_code: outcome.exit_code,
                ..Outcome::new(OutcomeKind::PlatformFailure, reason)
            };
        }
        let is_one_of_several =
            command.layout().is_distributed() && exit.failed_at > 0 && !exit.terminated;
        let Some(log) =
            failed.filter(|_| is_failure && is_one_of_several && !command.layout().is_spark())
        else {
            return outcome;
        };
        let who = if log.stream == LogStream::Mpi {
            "MPI (see user_logs/mpi_log.txt)".into()
        } else {
            format!("Rank {}", log.rank)
        };
        let reason = format!(
            "{who} failed first, on {}. {}",
            self.node_name(),
            outcome.reason
        );
        Outcome {
            reason,
            failed_at: exit.failed_at,
            ..outcome
        }
    }

    pub(super) fn output_lengths(&self) -> impl Iterator<Item = u64> {
        let logs = self
            .logs
            .iter()
            .filter(|log| log.stream != LogStream::System);
        logs.map(|log| log.path.symlink_metadata().map_or(0, |file| file.len()))
    }

    fn log_is_too_long(&self) -> bool {
        (1..self.output_lengths().sum()).contains(&self.work.max_log_bytes)
    }

    async fn prepare(
        &self,
        command: &Command,
        sandbox: &Sandbox<'_>,
        ports: &mut Vec<UdpSocket>,
    ) -> Result<Prepared, Failure> {
        let (ready, paths) = self.fetch(command, sandbox).await?;
        let (applied, assignment) = (
            self.apply_setting(command, sandbox).await?,
            self.assignment(|_| true).await,
        );
        let (mut launch, confinement) =
            self.describe_launch(command, sandbox, &assignment, &ready, &paths, applied)?;
        let (layout, rank) = (command.layout(), self.folder.id.rank);
        let mut peers = Vec::new();
        if layout.is_spark() || layout.is_distributed() {
            let rendezvous = self.meet(layout, ports).await?;
            if layout.is_spark() {
                self.join_spark(&mut launch, &rendezvous, &assignment);
            } else {
                distribution::distribute(
                    &mut launch,
                    layout,
                    rank,
                    &rendezvous,
                    &self.work.launch_key,
                );
            }
            launch
                .ports
                .extend(rendezvous.peers[rank as usize].iter().map(SocketAddr::port));
            peers = rendezvous.peers.concat();
        }
        self.check_gpus(&assignment).await?;
        Ok(Prepared {
            ready,
            launch,
            confinement,
            peers,
        })
    }

    async fn fetch(
        &self,
        command: &Command,
        sandbox: &Sandbox<'_>,
    ) -> Result<(Ready, Paths), Failure> {
        if let (Runtime::Process { why }, Some(_)) =
            (&self.node.identity.runtime, &self.work.environment)
        {
            self.log_system(format!(
                "This job runs as a plain process, and nothing isolates it: {why}."
            ));
        }
        let (began, found) = (Instant::now(), environment::find(self).await?);
        if found.is_none() {
            self.reporter.enter(Phase::NeedsBuild);
        }
        let staging_began = Instant::now();
        // Before the data is read, so that a change in between counts as one after it.
        self.observe_data(command).await?;
        let mut paths = self.stage(command, sandbox).await?;
        let staging = staging_began.elapsed();
        let ready = match found {
            Some(ready) => ready,
            None => self.built_environment().await?,
        };
        let ready = environment::make_private(self, ready).await?;
        self.observe_image(Some(&ready)).await?;
        paths.shares = self.open_shares(command, sandbox, &ready.image).await?;
        sandbox.await_container(&self.reporter).await;
        self.note_preparation(began.elapsed() - staging, staging);
        Ok((ready, paths))
    }

    fn note_preparation(&self, image: Duration, data: Duration) {
        let [image_milliseconds, data_milliseconds] =
            [image, data].map(|time| time.as_millis() as u64);
        let record = Record::Preparation(Preparation {
            image_milliseconds,
            data_milliseconds,
        });
        if image + data >= NOTABLE_PREPARATION
            && let Err(error) = self.spool.append(vec![record])
        {
            tracing::warn!(%error, "cannot record how long the preparation took");
        }
    }

    async fn built_environment(&self) -> Result<Ready, Failure> {
        self.assignment(|assignment| assignment.environment_built)
            .await;
        self.reporter.enter(Phase::Preparing);
        let vanished = || anyhow::anyhow!("the environment was built, but has been removed since");
        Ok(environment::find(self).await?.ok_or_else(vanished)?)
    }

    async fn start(
        &self,
        command: &Command,
        sandbox: &Sandbox<'_>,
        ready: &Ready,
        launch: Launch,
        confinement: SandboxSpec,
    ) -> Result<(), Failure> {
        // Trying again would meet the same limits.
        let blame = |error: anyhow::Error| match command.docker {
            Some(_) => Failure::User(format!("{error:#}. Check its `docker_args`.")),
            None => error.into(),
        };
        let create = |options| {
            sandbox.create(
                launch.clone(),
                SandboxSpec {
                    options,
                    ..confinement.clone()
                },
            )
        };
        let wants_rdma = command.layout().nodes > 1 && sandbox.is_container();
        let mut choices = if wants_rdma {
            distribution::with_rdma(&confinement.options)
        } else {
            Vec::new()
        }
        .into_iter();
        let first = choices.next().unwrap_or(confinement.options.clone());
        let (created, noted) = tokio::join!(create(first), environment::note_use(self, ready));
        created.map_err(blame)?;
        noted?;
        self.folder.mark_started()?;
        let mut started = sandbox.start().await;
        while started.is_err()
            && !sandbox.shows_signs_of_life()
            && let Some(options) = choices.next()
        {
            create(options).await.map_err(blame)?;
            started = sandbox.start().await;
            if started.is_ok() && choices.len() == 0 {
                self.log_system(
                    "It has the RDMA devices, but Docker here may not let it lock much memory.",
                );
            }
        }
        started.map_err(|error| match confinement.gpu_uuids.len() {
            0 => blame(error),
            _ => blame(anyhow::anyhow!(
                "{error:#}; for GPUs, Docker needs the NVIDIA Container Toolkit"
            )),
        })
    }
}
