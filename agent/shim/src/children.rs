//! The processes that the shim starts itself: one, or a node's part of a distributed job.

use std::{
    collections::BTreeMap,
    io::{self, Write},
    net::TcpStream,
    os::{fd::OwnedFd, unix::net::UnixStream},
    path::Path,
    process::{Command, Stdio},
    sync::mpsc::Receiver,
};

use crate::{
    command, control_socket,
    mask::Mask,
    mpi::{self, Request},
    output::Copier,
    protocol::{Launch, MPI_LOG_FILE, Process, log_file},
    relay,
    shell::Message,
};

pub struct Children<'a> {
    control: &'a Path,
    launch: &'a Launch,
    tracking_port: Option<u16>,
    members: BTreeMap<u32, ChildProcess>,
    /// The processes that MPI has not asked for yet, by their places.
    unstarted: BTreeMap<usize, Process>,
    requests: Option<Receiver<(Request, TcpStream)>>,
    /// Connections that ask for a shell.
    visitors: Option<Receiver<UnixStream>>,
    pub copiers: Vec<Copier>,
}

struct ChildProcess {
    log: String,
    /// The node has done its part only once this has ended.
    is_awaited: bool,
    /// Whoever has asked for it waits for its exit code.
    caller: Option<TcpStream>,
}

impl<'a> Children<'a> {
    pub fn start(control: &'a Path, launch: &'a Launch) -> io::Result<Self> {
        let processes = if launch.processes.is_empty() {
            vec![Process::default()]
        } else {
            launch.processes.clone()
        };
        let mut children = Self {
            control,
            launch,
            tracking_port: launch.tracking.then(|| relay::start(control)).transpose()?,
            members: BTreeMap::new(),
            unstarted: processes.into_iter().enumerate().collect(),
            requests: (!launch.mpi_address.is_empty())
                .then(|| mpi::listen(launch))
                .transpose()?,
            // Some file systems hold no sockets, and the command matters more.
            visitors: control_socket::open(control).ok(),
            copiers: Vec::new(),
        };
        if children.requests.is_none() {
            for (place, process) in std::mem::take(&mut children.unstarted) {
                let member = ChildProcess {
                    log: log_file(place),
                    is_awaited: !process.is_server,
                    caller: None,
                };
                children.spawn(&launch.script, &process.variables, member)?;
            }
        } else if !launch.mpi_script.is_empty() {
            let member = ChildProcess {
                log: MPI_LOG_FILE.into(),
                is_awaited: true,
                caller: None,
            };
            children.spawn(&launch.mpi_script, &mpi::variables(launch)?, member)?;
        }
        for script in &launch.helpers {
            children
                .prepare(script, &[])?
                .stdout(Stdio::null())
                .stderr(Stdio::null())
                .spawn()?;
        }
        Ok(children)
    }

    /// It is done on the thread that reaps, since a failed start waits for its child.
    pub fn attend_visitors(&self) {
        for mut client in self.visitors.iter().flat_map(Receiver::try_iter) {
            let start = || {
                let mut command = self.prepare(
                    &format!("exec {} attend", command::own_path(self.launch)?),
                    &[],
                )?;
                command
                    .stdin(OwnedFd::from(client.try_clone()?))
                    .stdout(Stdio::null())
                    .stderr(Stdio::null())
                    .spawn()
            };
            if let Err(error) = start() {
                let said = [
                    Message::Errors(format!("cannot start a shell: {error}\r\n").into()),
                    Message::Exit(127),
                ];
                let _ = client.write_all(&said.map(|message| message.encode()).concat());
            }
        }
    }

    /// Starts what MPI has asked for meanwhile.
    pub fn serve_requests(&mut self) -> io::Result<()> {
        while let Some((request, caller)) = self
            .requests
            .as_ref()
            .and_then(|requests| requests.try_recv().ok())
        {
            let (launch, caller) = (self.launch, Some(caller));
            match request {
                Request::Daemon { script } => {
                    self.spawn(
                        &script,
                        &mpi::variables(launch)?,
                        ChildProcess {
                            log: MPI_LOG_FILE.into(),
                            is_awaited: false,
                            caller,
                        },
                    )?;
                }
                Request::Process { rank, variables } => {
                    let asked = self
                        .unstarted
                        .extract_if(.., |_, process| process.rank == rank)
                        .next();
                    let (place, process) = asked.ok_or_else(|| {
                        io::Error::other(format!("MPI put rank {rank} on the wrong node"))
                    })?;
                    let member = ChildProcess {
                        log: log_file(place),
                        is_awaited: true,
                        caller,
                    };
                    self.spawn(
                        &launch.script,
                        &[variables, process.variables].concat(),
                        member,
                    )?;
                }
            }
        }
        Ok(())
    }

    fn prepare(&self, script: &str, variables: &[(String, String)]) -> io::Result<Command> {
        let mut command = command::prepare(self.control, self.launch, script, variables)?;
        command.envs(
            self.tracking_port
                .map(|port| ("MLFLOW_TRACKING_URI", format!("http://127.0.0.1:{port}"))),
        );
        Ok(command)
    }

    fn spawn(
        &mut self,
        script: &str,
        variables: &[(String, String)],
        member: ChildProcess,
    ) -> io::Result<()> {
        let mut command = self.prepare(script, variables)?;
        let (copier, pipe) = Copier::start(
            &self.control.join(&member.log),
            Mask::new(&self.launch.hidden),
        )?;
        self.copiers.push(copier);
        // Otherwise its user could not open /dev/stderr.
        self.launch
            .account
            .first()
            .iter()
            .try_for_each(|uid| std::os::unix::fs::fchown(&pipe, Some(**uid), None))?;
        let pid = command.stdout(pipe.try_clone()?).stderr(pipe).spawn()?.id();
        // Where memory runs out, the kernel should choose the job and not the shim or the agent.
        let _ = std::fs::write(format!("/proc/{pid}/oom_score_adj"), "500");
        self.members.insert(pid, member);
        Ok(())
    }

    /// Returns the name of its log, if the shim had started it.
    pub fn note_exit(&mut self, pid: u32, code: i32) -> Option<String> {
        let ChildProcess { log, caller, .. } = self.members.remove(&pid)?;
        let _ = caller.map(|mut caller| caller.write_all(&[code as u8]));
        Some(log)
    }

    pub fn is_at_work(&self) -> bool {
        !self.unstarted.is_empty() || self.members.values().any(|member| member.is_awaited)
    }

    pub fn is_empty(&self) -> bool {
        self.members.is_empty()
    }
}
