//! An attempt that runs the user's command.

use std::{collections::BTreeMap, path::Path};

use runyard_proto::{Assignment, Command, Outcome, OutcomeKind, Phase};

use super::{
    Attempt,
    outcome::{Circumstances, judge},
    staging::{INPUTS_MOUNT, Paths},
};
use crate::{
    docker::Mount,
    environment::{self, CA_MOUNT, Ready},
    failure::Failure,
    handoff::Launch,
    identity::Runtime,
    results::{self, Tracking},
    runtime::{Confinement, Ending, Sandbox},
};

impl Attempt {
    pub(super) async fn run_command(&self, command: &Command) -> Result<Outcome, Failure> {
        let engine = self.node.docker.as_ref().filter(|_| self.work.environment.is_some());
        let sandbox = Sandbox::new(&self.node, &self.folder, engine);
        let tracking = Tracking::listen(self)?;
        if !self.folder.has_started() {
            let assignment = self.assignment(|_| true).await;
            let (ready, paths) = tokio::select! {
                biased;
                () = self.stop_requested() => return Ok(Outcome::new(OutcomeKind::Stopped, "The command had not started.")),
                prepared = self.prepare(command, &sandbox) => prepared?,
            };
            let (launch, confinement) = self.describe_launch(command, &sandbox, &assignment, ready, &paths)?;
            sandbox.create(launch, confinement).await?;
            self.folder.mark_started()?;
            sandbox.start().await.map_err(|error| match assignment.gpu_uuids.len() {
                0 => error,
                _ => anyhow::anyhow!("{error:#}; for GPUs, Docker needs the NVIDIA Container Toolkit"),
            })?;
        }
        self.reporter.enter(Phase::Running);
        let stop = async {
            self.stop_requested().await;
            sandbox.stop(self.work.grace_seconds).await
        };
        let ending = tokio::select! {
            ending = sandbox.wait() => ending,
            never = stop => match never {},
            never = tracking.serve() => match never {},
            never = self.sample(&sandbox) => match never {},
            never = results::sync_logs_folder(self) => match never {},
        };
        if let (Ending::Killed { .. } | Ending::Missing, Some(engine)) = (&ending, engine)
            && let Err(error) = self.folder.reclaim(engine, &self.node.cache).await
        {
            self.say(format!("Files that the command wrote as root may be left out: {error:#}."));
        }
        let assignment = self.assignment(|_| true).await;
        let circumstances = Circumstances {
            stop_requested: assignment.stop,
            memory_limit: self.memory_limit(&assignment),
            shm_size: sandbox.is_container().then_some(command.shm_size),
            log_tail: self.folder.log_tail(8 << 10),
        };
        Ok(judge(ending, &circumstances))
    }

    async fn prepare(&self, command: &Command, sandbox: &Sandbox<'_>) -> Result<(Ready, Paths), Failure> {
        if let (Runtime::Process { why }, Some(_)) = (&self.node.identity.runtime, &self.work.environment) {
            self.say(format!("This job runs as a plain process, and nothing isolates it: {why}."));
        }
        if let Some(ready) = environment::find(self).await? {
            return Ok((ready, self.stage(command, sandbox).await?));
        }
        self.reporter.enter(Phase::NeedsBuild);
        let paths = self.stage(command, sandbox).await?;
        self.assignment(|assignment| assignment.environment_built).await;
        self.reporter.enter(Phase::Preparing);
        let vanished = || anyhow::anyhow!("the environment was built, but has been removed since");
        Ok((environment::find(self).await?.ok_or_else(vanished)?, paths))
    }

    fn describe_launch(
        &self,
        command: &Command,
        sandbox: &Sandbox<'_>,
        assignment: &Assignment,
        ready: Ready,
        paths: &Paths,
    ) -> Result<(Launch, Confinement), Failure> {
        let (mut variables, mut mounts) = (BTreeMap::new(), Vec::new());
        if sandbox.is_container() {
            let ca_bundle = self.node.site.ca_bundle.clone();
            variables.extend(self.node.site.variables(ca_bundle.as_ref().map(|_| Path::new(CA_MOUNT))));
            mounts.extend(ca_bundle.map(|source| Mount { source, target: CA_MOUNT, writable: false }));
            let inputs = Mount { source: self.folder.inputs(), target: INPUTS_MOUNT, writable: false };
            mounts.extend((!command.inputs.is_empty()).then_some(inputs));
        }
        // A job that names its own MLflow server must not be sent there with Runyard's run id and token.
        let tracking = !command.variables.contains_key("MLFLOW_TRACKING_URI");
        let standard =
            self.standard_variables()?.into_iter().filter(|(name, _)| tracking || !name.starts_with("MLFLOW_"));
        variables.extend(standard.map(|(name, value)| (name.to_owned(), value)));
        variables.extend(
            self.work.environment.iter().flat_map(|spec| &spec.conda).flat_map(|conda| conda.variables.clone()),
        );
        variables.extend(command.variables.iter().map(|(name, value)| (name.clone(), paths.fill(value))));
        // The tracking port must not be sought through a proxy.
        let inherited = std::env::var("no_proxy").or(std::env::var("NO_PROXY")).ok();
        let direct = variables
            .get("no_proxy")
            .or(variables.get("NO_PROXY"))
            .cloned()
            .or(inherited)
            .filter(|hosts| !hosts.is_empty());
        let direct = direct.map_or("127.0.0.1".into(), |hosts| if hosts == "*" { hosts } else { hosts + ",127.0.0.1" });
        variables.extend(["no_proxy", "NO_PROXY"].map(|name| (name.into(), direct.clone())));

        let launch = Launch {
            script: command.script.as_ref().map(|script| paths.fill(script)).unwrap_or_default(),
            folder: sandbox.job_folder().join("work").display().to_string(),
            variables: variables.into_iter().collect(),
            prefix: ready.prefix,
            grace_seconds: self.work.grace_seconds.into(),
            tracking,
            ..Launch::default()
        };
        let confinement = Confinement {
            image: ready.image,
            run_name: self.work.run_name.clone(),
            mounts,
            cpus: Some(assignment.cpu_limit).filter(|cpus| *cpus > 0.0 && *cpus < self.node.machine.host_cpus),
            memory: self.memory_limit(assignment),
            shm_size: Some(command.shm_size),
            gpu_uuids: assignment.gpu_uuids.clone(),
        };
        Ok((launch, confinement))
    }

    /// What scripts written for Azure ML and MLflow expect. The job's own variables override these.
    fn standard_variables(&self) -> std::io::Result<[(&'static str, String); 16]> {
        let (run, experiment) = (&self.work.run_name, &self.work.experiment_name);
        Ok([
            ("PYTHONUNBUFFERED", "1".into()),
            ("AZUREML_RUN_ID", run.clone()),
            ("AZUREML_ROOT_RUN_ID", run.clone()),
            ("AZUREML_ARM_SUBSCRIPTION", "runyard".into()),
            ("AZUREML_ARM_RESOURCEGROUP", "runyard".into()),
            ("AZUREML_CR_NODE_RANK", "0".into()),
            ("AZUREML_NODE_COUNT", "1".into()),
            ("MLFLOW_RUN_ID", run.clone()),
            ("MLFLOW_EXPERIMENT_NAME", experiment.clone()),
            ("MLFLOW_EXPERIMENT_ID", results::experiment_id(experiment)),
            ("MLFLOW_TRACKING_TOKEN", self.folder.token()?),
            // The shim holds a call while the agent is away, and the client must wait that out.
            ("MLFLOW_HTTP_REQUEST_TIMEOUT", "900".into()),
            ("MLFLOW_DISABLE_TELEMETRY", "true".into()),
            // The client would print links to the job's own loopback port.
            ("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true".into()),
            ("RUNYARD_NODE", self.node.identity.token.node.clone()),
            ("RUNYARD_ATTEMPT_NUMBER", self.folder.id.number.to_string()),
        ])
    }

    fn memory_limit(&self, assignment: &Assignment) -> Option<u64> {
        Some(assignment.memory_limit).filter(|bytes| (1..self.node.machine.host_memory).contains(bytes))
    }
}
