//! Open MPI without ssh.
//!
//! `mpirun` starts its daemons by calling the shim in place of ssh, which asks the other node's shim. What MPI then
//! starts for each rank is only a stand-in, which asks its own node's shim for the real process. The real process is
//! the shim's child like any other, with a log of its own and the whole grace period.

use std::{
    env,
    ffi::OsString,
    io::{self, Read, Write},
    net::{Shutdown, TcpListener, TcpStream},
    sync::mpsc::{self, Receiver},
    thread,
    time::{Duration, Instant},
};

use runyard_shim_protocol::protocol::Launch;
use rustix::process::Signal;

use crate::{
    command, signals,
    sockets::{RETRY_PAUSE, serve},
};

/// Long enough for the other node's container to start.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(600);
const READ_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_REQUEST_BYTES: u64 = 1 << 20;
/// MPI's variables, by which a process finds its daemon and its rank, start with these.
const VARIABLE_PREFIXES: [&str; 4] = ["OMPI_", "PMIX_", "PRTE_", "OPAL_"];

#[derive(Debug, PartialEq)]
pub enum Request {
    Daemon {
        script: String,
    },
    Process {
        rank: u32,
        variables: Vec<(String, String)>,
    },
}

/// The variables with which MPI and its daemons call the shim.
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
    let listener = TcpListener::bind(&launch.mpi_address)?;
    let key = launch.mpi_key.clone();
    let (sender, receiver) = mpsc::channel();
    let handle = move |stream: TcpStream| {
        let Some(request) = read_request(&stream, &key) else {
            return;
        };
        if sender.send((request, stream)).is_ok() {
            signals::send_to_self(Signal::CHILD);
        }
    };
    serve(move || listener.accept(), handle);
    Ok(receiver)
}

fn read_request(stream: &TcpStream, key: &str) -> Option<Request> {
    let mut text = String::new();
    stream.set_read_timeout(Some(READ_TIMEOUT)).ok()?;
    stream
        .take(MAX_REQUEST_BYTES)
        .read_to_string(&mut text)
        .ok()?;
    parse_request(&text, key)
}

/// NUL separates the fields: the key, and then either `daemon` and a script, or a rank and its variables.
fn parse_request(text: &str, key: &str) -> Option<Request> {
    let mut fields = text.split('\0');
    if !is_right_key(fields.next()?, key) {
        return None;
    }
    match fields.next()? {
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

/// Compares in constant time.
fn is_right_key(given: &str, key: &str) -> bool {
    let differences = given
        .bytes()
        .zip(key.bytes())
        .fold(0, |all, (a, b)| all | (a ^ b));
    differences == 0 && given.len() == key.len() && !key.is_empty()
}

/// Takes ssh's arguments: options, a host and a command.
pub fn launch_daemon(arguments: &[OsString]) -> io::Result<u8> {
    let mut words = arguments
        .iter()
        .map(|word| word.to_string_lossy())
        .skip_while(|word| word.starts_with('-'));
    let host = words.next().unwrap_or_default();
    let script = words.collect::<Vec<_>>().join(" ");

    let peers = variable("RUNYARD_MPI_PEERS")?;
    let Some(address) = address_of(&host, &peers) else {
        return Err(io::Error::other(format!(
            "{host} is none of the job's nodes"
        )));
    };
    call(address, &["daemon".into(), script])
}

/// A host's name ends in its node's rank, and `peers` lists the addresses by rank.
fn address_of<'a>(host: &str, peers: &'a str) -> Option<&'a str> {
    let rank = host.rsplit('-').next()?.parse().ok()?;
    peers.split(',').nth(rank)
}

/// The stand-in for a rank: it has this node's shim start the real process, and exits with that process's code.
pub fn launch_process() -> io::Result<u8> {
    let address = variable("RUNYARD_MPI_ADDRESS")?;
    let mut fields = vec![variable("OMPI_COMM_WORLD_RANK")?];
    for (name, value) in env::vars_os() {
        let field = format!("{}={}", name.display(), value.display());
        if VARIABLE_PREFIXES
            .iter()
            .any(|prefix| field.starts_with(prefix))
        {
            fields.push(field);
        }
    }
    call(&address, &fields)
}

fn variable(name: &str) -> io::Result<String> {
    env::var(name).map_err(|_| io::Error::other(format!("{name} is not set")))
}

/// Sends a request, and waits for the exit code of the process that it starts.
fn call(address: &str, fields: &[String]) -> io::Result<u8> {
    let mut stream = connect(address)?;
    let request = format!("{}\0{}", variable("RUNYARD_MPI_KEY")?, fields.join("\0"));
    stream.write_all(request.as_bytes())?;
    stream.shutdown(Shutdown::Write)?;

    let mut code = [0];
    stream
        .read_exact(&mut code)
        .map_err(|_| io::Error::other(format!("the node at {address} has gone")))?;
    Ok(code[0])
}

fn connect(address: &str) -> io::Result<TcpStream> {
    let began = Instant::now();
    loop {
        let error = match TcpStream::connect(address) {
            Ok(stream) => return Ok(stream),
            Err(error) => error,
        };
        if error.kind() != io::ErrorKind::ConnectionRefused || began.elapsed() >= CONNECT_TIMEOUT {
            let remedy =
                "nodes must reach each other's ports; see the compute's `network_interface`";
            return Err(io::Error::other(format!(
                "cannot reach {address}: {error}; {remedy}"
            )));
        }
        thread::sleep(RETRY_PAUSE);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The nodes of one job may run different releases.
    #[test]
    fn requests_of_release_0_1_0_are_understood() {
        let daemon = Request::Daemon {
            script: "orted -mca a b".into(),
        };
        assert_eq!(
            parse_request("key\0daemon\0orted -mca a b", "key"),
            Some(daemon)
        );

        let process = Request::Process {
            rank: 3,
            variables: vec![("PMIX_A".into(), "b=c".into())],
        };
        assert_eq!(parse_request("key\x003\0PMIX_A=b=c", "key"), Some(process));
    }

    #[test]
    fn a_request_needs_the_whole_key() {
        assert_eq!(parse_request("kez\0daemon\0true", "key"), None);
        assert_eq!(parse_request("ke\0daemon\0true", "key"), None);
        assert_eq!(parse_request("\0daemon\0true", ""), None);
    }
}
