//! One attempt, from its assignment until nothing of it is left on the node.

mod command;
mod compute_config;
mod distribution;
mod folder;
mod isolation;
mod launch;
mod observing;
mod outcome;
mod refuge;
mod rendezvous;
mod reporter;
mod sampling;
mod serving;
mod shares;
mod spark;
mod staging;
mod strict;
mod watchdog;

use std::{fs, io::Write, sync::Arc, time::Duration};

use anyhow::Context;
use prost::Message;
use runyard_proto::{
    Assignment, AttemptId, Command, GetWorkRequest, KeyValue, LogStream, Outcome, OutcomeKind,
    Phase, Port, Work, record::Record,
};
use tokio::sync::{oneshot, watch};
use tokio_util::sync::CancellationToken;

pub(crate) use self::{
    folder::{Folder, Log},
    isolation::allows_url,
    reporter::Reporter,
    shares::on_shares,
};
use crate::{
    Node, environment,
    failure::Failure,
    files, housekeeping,
    results::{self, Closings, Spool},
    retry::retry_forever,
};

const OPENING_TRIES: u32 = 60;
const RETRY_PAUSE: Duration = Duration::from_secs(1);
/// An attempt whose results are stored sooner goes straight to its end, which spares the scheduler a commit.
const FINALIZING_DELAY: Duration = Duration::from_millis(20);

pub(crate) struct Attempt {
    pub node: Arc<Node>,
    pub folder: Folder,
    pub work: Work,
    pub reporter: Reporter,
    pub spool: Arc<Spool>,
    pub closings: Arc<Closings>,
    logs: Vec<Log>,
    /// Where Runyard's own messages go: the system log, or a build's only log.
    log_file: fs::File,
    assigned: watch::Receiver<Option<Assignment>>,
}

pub(crate) async fn run(
    node: Arc<Node>,
    id: AttemptId,
    assigned: watch::Receiver<Option<Assignment>>,
    reporter: Reporter,
    unwanted: CancellationToken,
) {
    let folder = Folder::new(&node.folder, &node.identity, id);
    let docker = node.docker.as_ref();
    let carry_out = async {
        let outcome = match Attempt::open_with_retries(&node, &folder, &reporter, &assigned).await {
            Ok(attempt) => attempt.carry_out().await,
            Err(error) => Failure::from(error).into(),
        };
        if outcome.kind() == OutcomeKind::PlatformFailure {
            // The attempt's resources are about to be given out again, and the retry must not meet the same trouble
            // here.
            if folder.has_started() {
                retry_cleanup(|| folder.end_processes(docker)).await;
            }
            housekeeping::check_readiness(&node).await;
        }
        tracing::info!(outcome = ?outcome.kind(), exit_code = outcome.exit_code, "an attempt is done");
        reporter.done(outcome);
    };
    // The folder stays until the scheduler has stored the outcome, and shows so by no longer wanting the attempt.
    unwanted.run_until_cancelled(carry_out).await;
    unwanted.cancelled().await;
    retry_cleanup(|| folder.end_processes(docker)).await;
    reporter.done(Outcome::new(
        OutcomeKind::PlatformFailure,
        "The attempt was given up.",
    ));
    refuge::keep_unstored_files(&node, &folder).await;
    retry_cleanup(|| folder.remove(docker, &node.cache)).await;
    node.cache.note_attempt_gone();
}

async fn retry_cleanup<F: Future<Output = anyhow::Result<()>>>(clean_up: impl Fn() -> F) {
    let mut pause = RETRY_PAUSE;
    while let Err(error) = clean_up().await {
        tracing::warn!(error = format!("{error:#}"), "cannot clean up yet");
        tokio::time::sleep(pause).await;
        pause = (pause * 2).min(RETRY_PAUSE * 10);
    }
}

impl Attempt {
    /// A command that is running must not be given up for a passing fault.
    async fn open_with_retries(
        node: &Arc<Node>,
        folder: &Folder,
        reporter: &Reporter,
        assigned: &watch::Receiver<Option<Assignment>>,
    ) -> anyhow::Result<Self> {
        let mut tries = 1;
        loop {
            match Self::open(
                node.clone(),
                folder.clone(),
                reporter.clone(),
                assigned.clone(),
            )
            .await
            {
                Err(_) if folder.has_started() && tries < OPENING_TRIES => tries += 1,
                opened => return opened,
            }
            tokio::time::sleep(RETRY_PAUSE).await;
        }
    }

    async fn open(
        node: Arc<Node>,
        folder: Folder,
        reporter: Reporter,
        assigned: watch::Receiver<Option<Assignment>>,
    ) -> anyhow::Result<Self> {
        folder.create().context("cannot create the run's folder")?;
        node.cache
            .pin(&folder)
            .context("cannot write in the cache folder")?;

        let work = match fs::read(folder.work_file()) {
            Ok(bytes) => Work::decode(bytes.as_slice())?,
            Err(_) => {
                let request = GetWorkRequest {
                    id: Some(folder.id),
                };
                let work =
                    retry_forever(|| async { node.connection.agents().get_work(request).await })
                        .await?
                        .into_inner();
                files::write_atomically(&folder.work_file(), &work.encode_to_vec(), 0o600)?;
                work
            }
        };

        let log_file = folder.open_log(if work.command.is_some() {
            LogStream::System
        } else {
            LogStream::User
        })?;
        let spool = Arc::new(Spool::open(&folder)?);
        let layout = work
            .command
            .as_ref()
            .map(Command::layout)
            .unwrap_or_default();
        let logs = folder.logs(layout)?;
        Ok(Self {
            node,
            folder,
            work,
            reporter,
            spool,
            closings: Arc::default(),
            logs,
            log_file,
            assigned,
        })
    }

    /// Returns once the work has ended and all that it produced is stored.
    async fn carry_out(&self) -> Outcome {
        let ended = CancellationToken::new();
        let (outcome_sender, outcome_receiver) = oneshot::channel();
        self.name_refuge();
        let execute = async {
            let _ended = ended.clone().drop_guard();
            let outcome = self.execute().await;
            let _ = outcome_sender.send(outcome.clone());
            self.note_unstored(true);
            let collected = results::collect_outputs(self, &outcome).await;
            (outcome, collected)
        };
        let report_finalizing = async {
            if let Ok(outcome) = outcome_receiver.await {
                tokio::time::sleep(FINALIZING_DELAY).await;
                self.reporter.finalize(outcome);
            }
            std::future::pending().await
        };
        let ship_logs = futures::future::join_all(
            self.logs
                .iter()
                .map(|log| results::ship_log(self, log, &ended)),
        );
        let ((outcome, collected), logs, records) = tokio::select! {
            all = async { tokio::join!(execute, ship_logs, results::ship_records(self, &ended)) } => all,
            never = report_finalizing => never,
        };

        let shipped = logs
            .into_iter()
            .collect::<anyhow::Result<()>>()
            .and(records);
        self.note_unstored(shipped.is_err());
        let shipped = shipped.map_err(|error| {
            Failure::User(format!(
                "Not all of its results could be stored: {error:#}."
            ))
        });
        match shipped.and(collected) {
            Ok(()) => outcome,
            Err(failure) => self.with_storage_failure(outcome, &failure),
        }
    }

    /// Runs the command or the build.
    async fn execute(&self) -> Outcome {
        let executed = if !self.work.refusal.is_empty() {
            Err(Failure::User(self.work.refusal.clone()))
        } else if let Some(command) = &self.work.command {
            self.run_command(command).await
        } else {
            self.build().await
        };
        let mut outcome = executed.unwrap_or_else(Outcome::from);
        outcome.reason = self.without_secrets(&outcome.reason);
        if outcome.kind() == OutcomeKind::PlatformFailure {
            // The other ranks end when this is reported, and the retry must not meet the same trouble here.
            housekeeping::check_readiness(&self.node).await;
        }
        outcome
    }

    fn with_storage_failure(&self, outcome: Outcome, failure: &Failure) -> Outcome {
        let kind = match (outcome.kind(), failure) {
            (OutcomeKind::Succeeded, Failure::Canceled) => OutcomeKind::Stopped,
            // Running a long job again would most likely end the same way.
            (OutcomeKind::Succeeded, _) => OutcomeKind::UserFailure,
            (kind, _) => kind,
        };
        let reason = format!(
            "{} {}",
            outcome.reason,
            self.without_secrets(&failure.to_string())
        );
        Outcome {
            kind: kind.into(),
            reason,
            ..outcome
        }
    }

    async fn build(&self) -> Result<Outcome, Failure> {
        self.reporter.enter(Phase::Running);
        self.folder.mark_as_build()?;
        fs::create_dir_all(self.folder.working_folder())?;
        // An earlier agent may have left a step running.
        self.folder.end_processes(self.node.docker.as_ref()).await?;
        let build = async {
            if self.work.publishes {
                environment::publish(self).await
            } else {
                environment::build(self).await
            }
        };
        let built = tokio::select! {
            biased;
            () = self.stop_requested() => Ok(Outcome::new(OutcomeKind::Stopped, "")),
            built = build => built.map(|how| Outcome::new(OutcomeKind::Succeeded, how)),
        };
        self.folder.end_processes(self.node.docker.as_ref()).await?;
        built.map_err(|failure| match failure {
            Failure::DiskFull(why) => Failure::Platform(anyhow::anyhow!(
                "its disk filled up during the build. {}",
                why.trim_end_matches('.')
            )),
            other => other,
        })
    }

    /// Waits for an assignment that `accept` returns true for.
    async fn assignment(&self, accept: fn(&Assignment) -> bool) -> Assignment {
        let mut assigned = self.assigned.clone();
        let accepted = assigned
            .wait_for(|assignment| assignment.as_ref().is_some_and(accept))
            .await
            .ok()
            .and_then(|assignment| assignment.clone());
        match accepted {
            Some(assignment) => assignment,
            // The agent is exiting.
            None => std::future::pending().await,
        }
    }

    /// Waits only in an adopted attempt, until the first desired set.
    async fn current_assignment(&self) -> Assignment {
        self.assignment(|_| true).await
    }

    /// Whether another attempt may resume from this one's outputs. In a pod, TERM comes before the notice of a preemption.
    pub fn may_be_resumed(&self, outcome: &Outcome) -> bool {
        let may_be_evicted =
            self.folder.is_in_pod && outcome.kind() == OutcomeKind::PlatformFailure;
        may_be_evicted
            || self.work.save_seconds > 0
            || self
                .assigned
                .borrow()
                .as_ref()
                .is_some_and(|assignment| assignment.is_preempted)
    }

    pub fn outputs(&self) -> &[Port] {
        self.work
            .command
            .as_ref()
            .map_or(&[], |command| &command.outputs)
    }

    pub fn nodes(&self) -> u32 {
        self.work
            .command
            .as_ref()
            .map_or(1, |command| command.layout().nodes)
    }

    fn node_name(&self) -> String {
        let assigned = self
            .assigned
            .borrow()
            .as_ref()
            .map(|assignment| assignment.node.clone())
            .filter(|name| !name.is_empty());
        assigned.unwrap_or_else(|| self.node.identity.token.node.clone())
    }

    pub fn gpu_uuids(&self) -> Vec<String> {
        self.assigned
            .borrow()
            .as_ref()
            .map(|assignment| assignment.gpu_uuids.clone())
            .unwrap_or_default()
    }

    pub async fn stop_requested(&self) {
        self.assignment(|assignment| assignment.stop).await;
    }

    pub async fn cancellation(&self) {
        self.assignment(|assignment| assignment.is_canceled).await;
    }

    /// Adds to the run's warnings. A later warning with the same key replaces this one.
    pub fn warn(&self, key: &str, warning: String) {
        self.log_system(&warning);
        let warning = KeyValue {
            key: key.into(),
            value: self.without_secrets(&warning),
        };
        if let Err(error) = self.spool.append(vec![Record::Warning(warning)]) {
            tracing::warn!(%error, "cannot record a warning");
        }
    }

    /// Tells the user something, apart from the command's output.
    pub fn log_system(&self, message: impl AsRef<str>) {
        self.write_to_log(format!("{}\n", self.without_secrets(message.as_ref())).as_bytes());
    }

    pub fn write_to_log(&self, bytes: &[u8]) {
        if let Err(error) = (&self.log_file).write_all(bytes) {
            tracing::warn!(%error, "cannot write to a run's log");
        }
    }
}
