//! Open MPI without ssh.
//!
//! `mpirun` starts its daemons by calling the shim in place of ssh, which asks the other node's shim. What MPI then
//! starts for each rank is only a stand-in, which asks its own node's shim for the real process. That one is the
//! shim's child like any other, with a log of its own and the whole grace period.

use std::{
    env,
    ffi::OsString,
    io::{self, Read, Write},
    net::{Shutdown, TcpListener, TcpStream},
    sync::mpsc::{self, Receiver},
    thread,
    time::{Duration, Instant},
};

use crate::{
    command,
    protocol::Launch,
    sockets::{RETRY_PAUSE, serve},
    sys,
};

/// For the other node's container to start.
const TIMEOUT: Duration = Duration::from_secs(600);
const READ_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_REQUEST: u64 = 1 << 20;
/// Of the variables by which a process finds its daemon and its place.
const PREFIXES: [&str; 4] = ["OMPI_", "PMIX_", "PRTE_", "OPAL_"];

pub enum Request {
    Daemon {
        script: String,
    },
    Process {
        rank: u32,
        variables: Vec<(String, String)>,
    },
}

/// What everything that MPI starts needs, to call the shim.
pub fn variables(launch: &Launch) -> io::Result<Vec<(String, String)>> {
    // MPI splits this at spaces, which a path on the node may have.
    let shim = command::own_path(launch)?;
    let variables = [
        ("OMPI_MCA_plm_rsh_agent", format!("{shim} mpi-launch")),
        ("PRTE_MCA_plm_ssh_agent", format!("{shim} mpi-launch")),
        ("RUNYARD_SHIM", shim),
        ("RUNYARD_MPI_ADDRESS", launch.mpi_address.clone()),
        ("RUNYARD_MPI_KEY", launch.mpi_key.clone()),
    ];
    Ok(variables.map(|(name, value)| (name.into(), value)).into())
}

/// Each request comes with the connection that waits for its exit code, and with a SIGCHLD to wake the shim.
pub fn listen(launch: &Launch) -> io::Result<Receiver<(Request, TcpStream)>> {
    let (listener, key, (sender, receiver)) = (
        TcpListener::bind(&launch.mpi_address)?,
        launch.mpi_key.clone(),
        mpsc::channel(),
    );
    let take = move |stream: TcpStream| {
        sender
            .send((read_request(&stream, &key)?, stream))
            .ok()
            .map(|()| sys::send(std::process::id(), sys::SIGCHLD))
    };
    serve(move || listener.accept(), take);
    Ok(receiver)
}

fn read_request(stream: &TcpStream, key: &str) -> Option<Request> {
    let mut text = String::new();
    stream.set_read_timeout(Some(READ_TIMEOUT)).ok()?;
    stream.take(MAX_REQUEST).read_to_string(&mut text).ok()?;
    let mut fields = text.split('\0');
    let shown = fields.next()?;
    // Every byte is compared, so that the time tells nothing.
    let differences = shown
        .bytes()
        .zip(key.bytes())
        .fold(0, |all, (a, b)| all | (a ^ b));
    match fields
        .next()
        .filter(|_| differences == 0 && shown.len() == key.len() && !key.is_empty())?
    {
        "daemon" => Some(Request::Daemon {
            script: fields.next()?.into(),
        }),
        rank => {
            let variables = fields
                .filter_map(|field| field.split_once('='))
                .map(|(name, value)| (name.into(), value.into()));
            Some(Request::Process {
                rank: rank.parse().ok()?,
                variables: variables.collect(),
            })
        }
    }
}

/// As ssh would be called. A host's name ends in its node's rank.
pub fn launch_daemon(arguments: &[OsString]) -> io::Result<u8> {
    let mut words = arguments
        .iter()
        .map(|word| word.to_string_lossy())
        .skip_while(|word| word.starts_with('-'));
    let (host, peers) = (
        words.next().unwrap_or_default(),
        variable("RUNYARD_MPI_PEERS")?,
    );
    let address = host
        .rsplit('-')
        .next()
        .and_then(|rank| peers.split(',').nth(rank.parse().ok()?));
    let address =
        address.ok_or_else(|| io::Error::other(format!("{host} is none of the job's nodes")))?;
    call(
        address,
        vec!["daemon".into(), words.collect::<Vec<_>>().join(" ")],
    )
}

pub fn stand_in_for_process() -> io::Result<u8> {
    let all = env::vars_os().map(|(name, value)| format!("{}={}", name.display(), value.display()));
    let of_mpi = all.filter(|variable| PREFIXES.iter().any(|prefix| variable.starts_with(prefix)));
    call(
        &variable("RUNYARD_MPI_ADDRESS")?,
        [variable("OMPI_COMM_WORLD_RANK")?]
            .into_iter()
            .chain(of_mpi)
            .collect(),
    )
}

fn variable(name: &str) -> io::Result<String> {
    env::var(name).map_err(|_| io::Error::other(format!("{name} is not set")))
}

fn call(address: &str, fields: Vec<String>) -> io::Result<u8> {
    let began = Instant::now();
    let mut stream = loop {
        match TcpStream::connect(address) {
            Ok(stream) => break stream,
            Err(error)
                if error.kind() == io::ErrorKind::ConnectionRefused
                    && began.elapsed() < TIMEOUT => {}
            Err(error) => {
                let remedy =
                    "nodes must reach each other's ports; see the compute's `network_interface`";
                return Err(io::Error::other(format!(
                    "cannot reach {address}: {error}; {remedy}"
                )));
            }
        }
        thread::sleep(RETRY_PAUSE);
    };
    stream
        .write_all(format!("{}\0{}", variable("RUNYARD_MPI_KEY")?, fields.join("\0")).as_bytes())?;
    stream.shutdown(Shutdown::Write)?;
    let mut code = [0];
    stream
        .read_exact(&mut code)
        .map(|()| code[0])
        .map_err(|_| io::Error::other(format!("the node at {address} has gone")))
}
