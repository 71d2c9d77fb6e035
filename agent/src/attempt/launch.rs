//! What the command is started with: its variables, its mounts and its limits.

use std::{collections::BTreeMap, path::Path};

use runyard_proto::{Assignment, Command};

use super::{
    Attempt,
    compute_config::Applied,
    staging::{INPUTS_MOUNT, Paths},
    strict,
};
use crate::{
    docker::Mount,
    environment::{CA_MOUNT, Ready},
    failure::Failure,
    protocol::Launch,
    runtime::{Sandbox, SandboxSpec},
};

const PYTHON_MOUNT: &str = "/runyard/python";

impl Attempt {
    pub(super) fn describe_launch(
        &self,
        command: &Command,
        sandbox: &Sandbox<'_>,
        assignment: &Assignment,
        ready: &Ready,
        paths: &Paths,
        applied: Applied,
    ) -> Result<(Launch, SandboxSpec), Failure> {
        let (mut variables, mut mounts) = (BTreeMap::new(), applied.mounts);
        if sandbox.is_container() {
            let ca_bundle = self.node.site.ca_bundle.clone();
            variables.extend(
                self.node
                    .site
                    .variables_for_jobs(ca_bundle.as_ref().map(|_| Path::new(CA_MOUNT))),
            );
            mounts.extend(ca_bundle.map(|source| Mount {
                source,
                target: CA_MOUNT.into(),
                writable: false,
            }));
            let inputs = Mount {
                source: self.folder.inputs(),
                target: INPUTS_MOUNT.into(),
                writable: false,
            };
            mounts.extend(
                self.folder
                    .inputs()
                    .exists()
                    .then_some(inputs)
                    .into_iter()
                    .chain(paths.mounts()),
            );
        }
        // A job that names its own MLflow server must not be sent there with Runyard's run id and token.
        let tracking = !command.variables.contains_key("MLFLOW_TRACKING_URI")
            && !applied.variables.contains_key("MLFLOW_TRACKING_URI");
        // Libraries that find `azureml.core` log through it, which works only with Runyard's tracking.
        let python = tracking.then(|| self.node.cache.sdk_v1()).transpose()?;
        mounts.extend(python.clone().map(|source| Mount {
            source,
            target: PYTHON_MOUNT.into(),
            writable: false,
        }));
        let standard = self
            .standard_variables(command)?
            .into_iter()
            .filter(|(name, _)| tracking || !name.starts_with("MLFLOW_"));
        variables.extend(standard.map(|(name, value)| (name.to_owned(), value)));
        variables.extend(applied.variables);
        variables.extend(
            self.work
                .environment
                .iter()
                .flat_map(|spec| &spec.conda)
                .flat_map(|conda| conda.variables.clone()),
        );
        variables.extend(
            command
                .variables
                .iter()
                .map(|(name, value)| (name.clone(), paths.fill(value))),
        );
        // The tracking port must not be sought through a proxy.
        let inherited = std::env::var("no_proxy").or(std::env::var("NO_PROXY")).ok();
        let direct = variables
            .get("no_proxy")
            .or(variables.get("NO_PROXY"))
            .cloned()
            .or(inherited)
            .filter(|hosts| !hosts.is_empty());
        let direct = direct.map_or("127.0.0.1".into(), |hosts| {
            if hosts == "*" {
                hosts
            } else {
                hosts + ",127.0.0.1"
            }
        });
        variables.extend(["no_proxy", "NO_PROXY"].map(|name| (name.into(), direct.clone())));

        let mut script = command
            .script
            .as_ref()
            .map(|script| paths.fill(script))
            .unwrap_or_default();
        if command.stops_on_error {
            script = strict::prepare(&self.folder, script, &sandbox.job_folder())?;
        }
        let named = command
            .outputs
            .iter()
            .map(|output| format!("outputs/{}", output.name));
        let outputs = ["work/outputs".into(), "work/logs".into()]
            .into_iter()
            .chain(named);
        let launch = Launch {
            script,
            outputs: outputs
                .map(|folder| sandbox.job_folder().join(folder).display().to_string())
                .collect(),
            inputs: sandbox
                .seen(&self.folder.inputs(), INPUTS_MOUNT)
                .display()
                .to_string(),
            ends_on_memory_kill: !command.allow_oom_kills,
            folder: sandbox.job_folder().join("work").display().to_string(),
            variables: variables.into_iter().collect(),
            prefix: ready.prefix.clone(),
            python_path: python
                .map(|folder| sandbox.seen(&folder, PYTHON_MOUNT).display().to_string())
                .unwrap_or_default(),
            grace_seconds: self.work.grace_seconds.into(),
            tracking,
            account: applied.account,
            handed_over: [applied.handed_over, paths.shares.handed_over.clone()].concat(),
            hidden: self
                .hidden()
                .into_iter()
                .chain([self.folder.token()?])
                .collect(),
            ..Launch::default()
        };
        let confinement = SandboxSpec {
            image: ready.image.clone(),
            overlay: ready.overlay.clone(),
            run_name: self.work.run_name.clone(),
            // Docker refuses two mounts at one place. The last counts.
            mounts: mounts
                .into_iter()
                .map(|it| (it.target.clone(), it))
                .collect::<BTreeMap<_, _>>()
                .into_values()
                .collect(),
            options: command.docker.clone().unwrap_or_default(),
            cpus: Some(assignment.cpu_limit)
                .filter(|cpus| *cpus > 0.0 && *cpus < self.node.machine.host_cpus),
            memory: self.memory_limit(assignment),
            shm_size: Some(command.shm_size),
            gpu_uuids: assignment.gpu_uuids.clone(),
            has_own_network: command.runs_image,
        };
        Ok((launch, confinement))
    }

    /// What scripts written for Azure ML and MLflow expect. The job's own variables override these.
    fn standard_variables(
        &self,
        command: &Command,
    ) -> std::io::Result<[(&'static str, String); 16]> {
        let (run, experiment) = (&self.work.run_name, &self.work.experiment_name);
        Ok([
            ("PYTHONUNBUFFERED", "1".into()),
            ("AZUREML_RUN_ID", run.clone()),
            ("AZUREML_ROOT_RUN_ID", run.clone()),
            ("AZUREML_ARM_SUBSCRIPTION", "runyard".into()),
            ("AZUREML_ARM_RESOURCEGROUP", "runyard".into()),
            ("AZUREML_CR_NODE_RANK", self.folder.id.rank.to_string()),
            ("AZUREML_NODE_COUNT", command.layout().nodes.to_string()),
            ("MLFLOW_RUN_ID", run.clone()),
            ("MLFLOW_EXPERIMENT_NAME", experiment.clone()),
            (
                "MLFLOW_EXPERIMENT_ID",
                runyard_mlflow::experiment_id(experiment),
            ),
            ("MLFLOW_TRACKING_TOKEN", self.folder.token()?),
            // The shim holds a call while the agent is away, and the client must wait that out.
            ("MLFLOW_HTTP_REQUEST_TIMEOUT", "900".into()),
            ("MLFLOW_DISABLE_TELEMETRY", "true".into()),
            // The client would print links to the job's own loopback port.
            ("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true".into()),
            ("RUNYARD_NODE", self.node_name()),
            ("RUNYARD_ATTEMPT_NUMBER", self.folder.id.number.to_string()),
        ])
    }

    pub(super) fn memory_limit(&self, assignment: &Assignment) -> Option<u64> {
        Some(assignment.memory_limit)
            .filter(|bytes| (1..self.node.machine.host_memory).contains(bytes))
    }
}
