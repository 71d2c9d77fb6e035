//! What a command needs to be reached: ports, the programs that listen on them, and an instance's sign-in.

use std::{collections::BTreeMap, fs, net::UdpSocket, path::Path};

use runyard_proto::{Command, INSTANCE_TOKEN, SERVICE_KEY, text::shell_word};

use super::Attempt;
use crate::{
    docker::Mount,
    failure::Failure,
    files,
    machine::network,
    protocol::{Launch, SHELL_FOLDER},
    runtime::{JOB_MOUNT, Sandbox, SandboxSpec},
    tunnels::{TunnelRegistration, TunnelTarget},
};

const PORTS_FILE: &str = "ports.json";
const PROGRAMS_MOUNT: &str = "/runyard/programs";
const TOOLS_MOUNT: &str = "/runyard/tools";
/// In an instance these would tie every notebook to the instance's own run.
const OF_ONE_RUN: [&str; 5] = [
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
            .filter(|it| it.on_all_nodes || self.folder.id.rank == 0)
            .collect();
        let path = self.folder.root.join(PORTS_FILE);
        if own.is_empty() {
            return Ok(Listening::default());
        }
        if self.folder.has_started() {
            let ports: BTreeMap<String, u16> = serde_json::from_slice(&fs::read(path)?)?;
            return Ok(Listening {
                _claims: ports
                    .values()
                    .copied()
                    .flat_map(network::claim_port)
                    .collect(),
                ports,
            });
        }
        let (claims, mut ports) = (network::claim_free_ports(own.len())?, BTreeMap::new());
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

    pub(super) fn open_door(
        &self,
        command: &Command,
        sandbox: &Sandbox<'_>,
        listening: &Listening,
    ) -> TunnelRegistration<'_> {
        self.node.tunnels.open(TunnelTarget {
            folder: self.folder.clone(),
            is_container: sandbox.is_container(),
            has_own_network: command.runs_image,
            has_firewall: self.work.firewall.is_some(),
            gpu_uuids: self.gpu_uuids(),
            ports: listening.ports.clone(),
        })
    }

    pub(super) async fn add_services(
        &self,
        command: &Command,
        sandbox: &Sandbox<'_>,
        listening: &Listening,
        launch: &mut Launch,
        confinement: &mut SandboxSpec,
    ) -> Result<(), Failure> {
        launch.ports.extend(listening.ports.values());
        launch.ports.sort();
        launch.ports.dedup();
        for (listener, port) in command
            .listeners
            .iter()
            .filter_map(|it| Some((it, listening.ports.get(&it.name)?)))
        {
            launch
                .variables
                .push((format!("RUNYARD_PORT_{}", listener.name), port.to_string()));
            let log = shell_word(&format!("logs/{}.log", listener.name));
            let helper = format!(
                "export RUNYARD_PORT={port}; exec >{log} 2>&1; {}",
                listener.script
            );
            launch
                .helpers
                .extend((!listener.script.is_empty()).then_some(helper));
        }
        if !launch.helpers.is_empty() || command.layout().is_spark() {
            let source = self.node.cache.programs()?;
            launch.variables.push((
                "RUNYARD_PROGRAMS".into(),
                shown(&sandbox.seen(&source, PROGRAMS_MOUNT)),
            ));
            confinement.mounts.push(Mount {
                source,
                target: PROGRAMS_MOUNT.into(),
                writable: false,
            });
        }
        for name in [SERVICE_KEY, INSTANCE_TOKEN]
            .into_iter()
            .filter(|name| *name == SERVICE_KEY || self.work.home.is_some())
        {
            launch.variables.extend(
                self.work
                    .secrets
                    .get(name)
                    .map(|value| (name.into(), value.clone())),
            );
        }
        if command.runs_image {
            (launch.arguments, launch.folder) = match (&self.work.pod_image, &self.node.docker) {
                (Some(image), _) => (image.command.clone(), image.folder.clone()),
                (_, Some(engine)) if sandbox.is_container() => {
                    engine.image_command(&confinement.image).await?
                }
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
        }
        if let Some(home) = &self.work.home {
            self.furnish_instance(&home.folder, sandbox, launch, confinement)?;
        }
        Ok(())
    }

    fn furnish_instance(
        &self,
        lasting_home: &str,
        sandbox: &Sandbox<'_>,
        launch: &mut Launch,
        confinement: &mut SandboxSpec,
    ) -> std::io::Result<()> {
        let mut home = sandbox.job_folder().join("home");
        fs::create_dir_all(self.folder.job().join("home"))?;
        if !lasting_home.is_empty() {
            files::create_private_folder(lasting_home.as_ref())?;
            home = sandbox.seen(lasting_home.as_ref(), &format!("{JOB_MOUNT}/home"));
            confinement.mounts.push(Mount {
                source: lasting_home.into(),
                target: home.clone(),
                writable: true,
            });
            launch
                .handed_over
                .extend(sandbox.is_container().then(|| shown(&home)));
        }
        // After an upgrade, the new version is at its path.
        let program = shown(&std::env::current_exe()?)
            .trim_end_matches(" (deleted)")
            .to_owned();
        let tools = self.folder.root.join("tools");
        files::remove_tree(&tools).and(fs::create_dir(&tools))?;
        std::os::unix::fs::symlink(&program, tools.join("runyard"))?;
        let target = Path::new(TOOLS_MOUNT).join("runyard");
        confinement.mounts.push(Mount {
            source: program.into(),
            target,
            writable: false,
        });
        launch.tools = shown(&sandbox.seen(&tools, TOOLS_MOUNT));
        launch
            .variables
            .retain(|(name, _)| !OF_ONE_RUN.contains(&name.as_str()));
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

fn shown(path: &Path) -> String {
    path.display().to_string()
}
