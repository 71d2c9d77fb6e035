//! What a command needs to be reached: ports, the programs that listen on them, and an instance's sign-in.

use std::{collections::BTreeMap, fs, net::UdpSocket, path::Path};

use runyard_proto::{Command, INSTANCE_TOKEN, SERVICE_KEY};
use runyard_shim_protocol::protocol::{Launch, SHELL_FOLDER};
use runyard_text::shell_word;

use super::Attempt;
use crate::{
    docker::Mount,
    failure::Failure,
    files,
    machine::network,
    node::tunnels::{TunnelRegistration, TunnelTarget},
    runtime::{JOB_MOUNT, Sandbox, SandboxSpec},
};

const PORTS_FILE: &str = "ports.json";
const PROGRAMS_MOUNT: &str = "/runyard/programs";
const TOOLS_MOUNT: &str = "/runyard/tools";
/// In an instance these would tie every notebook to the instance's own run.
const PER_RUN_VARIABLES: [&str; 5] = [
    "MLFLOW_RUN_ID",
    "MLFLOW_EXPERIMENT_NAME",
    "MLFLOW_EXPERIMENT_ID",
    "AZUREML_RUN_ID",
    "AZUREML_ROOT_RUN_ID",
];

#[derive(Default)]
pub(super) struct Listening {
    /// By service.
    ports: BTreeMap<String, u16>,
    _claims: Vec<UdpSocket>,
}

impl Attempt {
    /// An agent that adopts the attempt gets the same ports.
    pub(super) fn claim_listeners(&self, command: &Command) -> anyhow::Result<Listening> {
        let own: Vec<_> = command
            .listeners
            .iter()
            .filter(|listener| listener.on_all_nodes || self.folder.id.rank == 0)
            .collect();
        let path = self.folder.root.join(PORTS_FILE);
        if own.is_empty() {
            return Ok(Listening::default());
        }
        if self.folder.has_started() {
            let ports: BTreeMap<String, u16> = serde_json::from_slice(&fs::read(path)?)?;
            let claims = ports
                .values()
                .copied()
                .flat_map(network::claim_port)
                .collect();
            return Ok(Listening {
                ports,
                _claims: claims,
            });
        }

        let claims = network::claim_free_ports(own.len())?;
        let mut ports = BTreeMap::new();
        for (listener, claim) in own.into_iter().zip(&claims) {
            let port = if listener.port == 0 {
                claim.local_addr()?.port()
            } else {
                listener.port as u16
            };
            ports.insert(listener.name.clone(), port);
        }
        files::write_atomically(&path, &serde_json::to_vec(&ports)?, 0o600)?;
        Ok(Listening {
            ports,
            _claims: claims,
        })
    }

    pub(super) fn register_tunnels(
        &self,
        command: &Command,
        sandbox: &Sandbox<'_>,
        listening: &Listening,
    ) -> TunnelRegistration<'_> {
        self.node.tunnels.register(TunnelTarget {
            folder: self.folder.clone(),
            is_container: sandbox.is_container(),
            has_own_network: command.runs_image,
            has_firewall: self.work.firewall.is_some(),
            gpu_uuids: self.assigned.gpu_uuids(),
            ports: listening.ports.clone(),
        })
    }

    pub(super) async fn add_services(
        &self,
        command: &Command,
        sandbox: &Sandbox<'_>,
        listening: &Listening,
        launch: &mut Launch,
        sandbox_spec: &mut SandboxSpec,
    ) -> Result<(), Failure> {
        add_listeners(command, listening, launch);
        if !launch.helpers.is_empty() || command.layout().is_spark() {
            let source = self.node.cache.programs()?;
            launch.variables.push((
                "RUNYARD_PROGRAMS".into(),
                shown(&sandbox.seen(&source, PROGRAMS_MOUNT)),
            ));
            sandbox_spec
                .mounts
                .push(Mount::read_only(source, PROGRAMS_MOUNT));
        }
        self.pass_secret(SERVICE_KEY, launch);
        if self.work.home.is_some() {
            self.pass_secret(INSTANCE_TOKEN, launch);
        }
        if command.runs_image {
            self.use_image_command(sandbox, &sandbox_spec.image, launch)
                .await?;
        }
        if let Some(home) = &self.work.home {
            self.set_up_instance(&home.folder, sandbox, launch, sandbox_spec)?;
        }
        Ok(())
    }

    fn pass_secret(&self, name: &str, launch: &mut Launch) {
        if let Some(value) = self.work.secrets.get(name) {
            launch.variables.push((name.into(), value.clone()));
        }
    }

    /// Makes `launch` run the image's ENTRYPOINT and CMD in place of a script.
    async fn use_image_command(
        &self,
        sandbox: &Sandbox<'_>,
        image: &str,
        launch: &mut Launch,
    ) -> Result<(), Failure> {
        (launch.arguments, launch.folder) = match (&self.work.pod_image, &self.node.docker) {
            (Some(pod_image), _) => (pod_image.command.clone(), pod_image.folder.clone()),
            (_, Some(docker)) if sandbox.is_container() => docker.image_command(image).await?,
            _ => {
                let why = "A custom container needs Docker, and its node runs plain processes.";
                return Err(Failure::User(why.into()));
            }
        };
        launch.script.clear();
        if launch.arguments.is_empty() {
            return Err(Failure::User(
                "Its image has no ENTRYPOINT or CMD to start a server with. Add one.".into(),
            ));
        }
        Ok(())
    }

    fn set_up_instance(
        &self,
        persistent_home: &str,
        sandbox: &Sandbox<'_>,
        launch: &mut Launch,
        sandbox_spec: &mut SandboxSpec,
    ) -> std::io::Result<()> {
        let mut home = sandbox.job_folder().join("home");
        fs::create_dir_all(self.folder.job().join("home"))?;
        if !persistent_home.is_empty() {
            files::create_private_folder(persistent_home.as_ref())?;
            home = sandbox.seen(persistent_home.as_ref(), &format!("{JOB_MOUNT}/home"));
            sandbox_spec
                .mounts
                .push(Mount::writable(persistent_home, home.clone()));
            if sandbox.is_container() {
                launch.handed_over.push(shown(&home));
            }
        }

        // After an upgrade, the new version is at its path.
        let program = shown(&std::env::current_exe()?)
            .trim_end_matches(" (deleted)")
            .to_owned();
        let tools = self.folder.root.join("tools");
        files::remove_tree(&tools).and(fs::create_dir(&tools))?;
        std::os::unix::fs::symlink(&program, tools.join("runyard"))?;
        let target = Path::new(TOOLS_MOUNT).join("runyard");
        sandbox_spec.mounts.push(Mount::read_only(program, target));
        launch.tools = shown(&sandbox.seen(&tools, TOOLS_MOUNT));

        launch
            .variables
            .retain(|(name, _)| !PER_RUN_VARIABLES.contains(&name.as_str()));
        launch.variables.extend([
            ("HOME".into(), shown(&home)),
            (SHELL_FOLDER.into(), shown(&home)),
            (
                "RUNYARD_HOME".into(),
                shown(&sandbox.job_folder().join("runyard")),
            ),
            (
                "RUNYARD_SERVER".into(),
                self.node.identity.addresses().join(","),
            ),
            (
                "RUNYARD_FINGERPRINT".into(),
                self.node.identity.token.fingerprint.clone(),
            ),
        ]);
        Ok(())
    }
}

/// Tells the command its ports, and has the shim start the programs that listen on them.
fn add_listeners(command: &Command, listening: &Listening, launch: &mut Launch) {
    launch.ports.extend(listening.ports.values());
    launch.ports.sort();
    launch.ports.dedup();
    for listener in &command.listeners {
        let Some(port) = listening.ports.get(&listener.name) else {
            continue;
        };
        let variable = format!("RUNYARD_PORT_{}", listener.name);
        launch.variables.push((variable, port.to_string()));
        if !listener.script.is_empty() {
            let log = shell_word(&format!("logs/{}.log", listener.name));
            launch.helpers.push(format!(
                "export RUNYARD_PORT={port}; exec >{log} 2>&1; {}",
                listener.script
            ));
        }
    }
}

fn shown(path: &Path) -> String {
    path.display().to_string()
}
