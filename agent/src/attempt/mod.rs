//! One attempt, from its assignment until nothing of it is left on the node.

mod command;
mod folder;
mod outcome;
mod reporter;
mod sampling;
mod staging;

use std::{fs, io::Write, sync::Arc, time::Duration};

use anyhow::Context;
use prost::Message;
use runyard_proto::{Assignment, AttemptId, GetWorkRequest, LogStream, Outcome, OutcomeKind, Phase, Work};
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

pub(crate) use self::{folder::Folder, reporter::Reporter};
use crate::{
    Node, environment,
    failure::Failure,
    files,
    results::{self, Spool},
    retry::persistently,
};

const REMOVAL_TRIES: u32 = 60;

pub(crate) struct Attempt {
    pub node: Arc<Node>,
    pub folder: Folder,
    pub work: Work,
    pub reporter: Reporter,
    pub spool: Arc<Spool>,
    /// Where Runyard's own messages go: the system log, or a build's only log.
    journal: fs::File,
    assigned: watch::Receiver<Option<Assignment>>,
}

pub(crate) async fn live(
    node: Arc<Node>,
    id: AttemptId,
    assigned: watch::Receiver<Option<Assignment>>,
    reporter: Reporter,
    unwanted: CancellationToken,
) {
    let folder = Folder::new(&node.folder, &node.identity, id);
    let carry_out = async {
        let outcome = match Attempt::open(node.clone(), folder.clone(), reporter.clone(), assigned).await {
            Ok(attempt) => attempt.carry_out().await,
            Err(error) => Failure::from(error).into(),
        };
        tracing::info!(outcome = ?outcome.kind(), exit_code = outcome.exit_code, "an attempt is done");
        reporter.done(outcome);
    };
    // The folder stays until the scheduler has stored the outcome, and shows so by no longer wanting the attempt.
    unwanted.run_until_cancelled(carry_out).await;
    unwanted.cancelled().await;
    reporter.withdraw();
    for _ in 0..REMOVAL_TRIES {
        match folder.remove(node.docker.as_ref(), &node.cache).await {
            Ok(()) => return,
            Err(error) => tracing::warn!(error = format!("{error:#}"), "cannot clean up yet"),
        }
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
}

impl Attempt {
    async fn open(
        node: Arc<Node>,
        folder: Folder,
        reporter: Reporter,
        assigned: watch::Receiver<Option<Assignment>>,
    ) -> anyhow::Result<Self> {
        folder.create().context("cannot create the run's folder")?;
        let work = match fs::read(folder.work_file()) {
            Ok(bytes) => Work::decode(bytes.as_slice())?,
            Err(_) => {
                let request = GetWorkRequest { id: Some(folder.id) };
                let work =
                    persistently(|| async { node.connection.agents().get_work(request).await }).await?.into_inner();
                files::write_atomically(&folder.work_file(), &work.encode_to_vec(), 0o600)?;
                work
            }
        };
        let journal = folder.open_log(if work.command.is_some() { LogStream::System } else { LogStream::User })?;
        let spool = Arc::new(Spool::open(&folder)?);
        Ok(Self { node, folder, work, reporter, spool, journal, assigned })
    }

    /// Returns once the work has ended and all that it produced is stored.
    async fn carry_out(&self) -> Outcome {
        let ended = CancellationToken::new();
        let execute = async {
            let _ended = ended.clone().drop_guard();
            let executed = match &self.work.command {
                Some(command) => self.run_command(command).await,
                None => self.build().await,
            };
            self.reporter.enter(Phase::Finalizing);
            let collected = results::collect_outputs(self).await;
            (executed.unwrap_or_else(Outcome::from), collected)
        };
        let ((outcome, collected), user_log, system_log, records) = tokio::join!(
            execute,
            results::ship_log(self, LogStream::User, &ended),
            results::ship_log(self, LogStream::System, &ended),
            results::ship_records(self, &ended),
        );
        match collected.and(user_log).and(system_log).and(records) {
            Ok(()) => outcome,
            Err(error) => {
                // It has not succeeded, and running a long job again would most likely end the same way.
                let kind =
                    if outcome.kind() == OutcomeKind::Succeeded { OutcomeKind::UserFailure } else { outcome.kind() };
                let reason = format!("{} Not all of its results could be stored: {error:#}.", outcome.reason);
                Outcome { exit_code: outcome.exit_code, ..Outcome::new(kind, reason) }
            }
        }
    }

    async fn build(&self) -> Result<Outcome, Failure> {
        self.reporter.enter(Phase::Running);
        self.folder.mark_as_build()?;
        // An earlier agent may have left a step running.
        self.folder.end_processes(self.node.docker.as_ref()).await?;
        let built = tokio::select! {
            biased;
            () = self.stop_requested() => Ok(Outcome::new(OutcomeKind::Stopped, "")),
            built = environment::build(self) => built.map(|how| Outcome::new(OutcomeKind::Succeeded, how)),
        };
        self.folder.end_processes(self.node.docker.as_ref()).await?;
        built
    }

    /// Waits until the scheduler's word on the attempt is one that `accept`s.
    async fn assignment(&self, accept: fn(&Assignment) -> bool) -> Assignment {
        let mut assigned = self.assigned.clone();
        let accepted = assigned
            .wait_for(|assignment| assignment.as_ref().is_some_and(accept))
            .await
            .ok()
            .and_then(|it| it.clone());
        match accepted {
            Some(assignment) => assignment,
            // The agent is exiting.
            None => std::future::pending().await,
        }
    }

    async fn stop_requested(&self) {
        self.assignment(|assignment| assignment.stop).await;
    }

    /// Tells the user something, apart from the command's output.
    pub fn say(&self, message: impl AsRef<str>) {
        self.write_to_journal(format!("{}\n", message.as_ref()).as_bytes());
    }

    pub fn write_to_journal(&self, bytes: &[u8]) {
        if let Err(error) = (&self.journal).write_all(bytes) {
            tracing::warn!(%error, "cannot write to a run's log");
        }
    }
}
