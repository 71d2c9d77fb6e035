//! One client's shell. It runs with the command's user and variables, and has the connection as its standard input.

use std::{
    env,
    fs::File,
    io::{self, Read, Write},
    os::{
        fd::{AsFd, OwnedFd},
        unix::net::UnixStream,
    },
    process::{Child, Command, Stdio},
    sync::{
        Mutex, PoisonError,
        atomic::{AtomicBool, Ordering},
    },
    thread,
    time::{Duration, Instant},
};

use runyard_shim_protocol::{protocol::SHELL_FOLDER, shell::Message};
use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    process::Signal,
};

use crate::{command::find_shell, processes, signals, terminal};

/// A process that the shell has left behind may keep its terminal open for ever, and go on writing. So once the shell has
/// ended, reading stops after this much waiting in all, or after more than a terminal can hold.
const DRAIN_TIMEOUT: Duration = Duration::from_millis(250);
const MAX_DRAIN_BYTES: usize = 256 << 10;

struct ShellClient(Mutex<UnixStream>);

impl ShellClient {
    fn send(&self, message: &Message) -> io::Result<()> {
        self.0
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .write_all(&message.encode())
    }

    fn forward_output(
        &self,
        mut output: File,
        wrap: fn(Vec<u8>) -> Message,
        is_closing: &AtomicBool,
    ) {
        let mut buffer = vec![0; 64 << 10];
        let mut drained_bytes = 0;
        let mut drain_time = Duration::ZERO;
        while drained_bytes < MAX_DRAIN_BYTES {
            let is_draining = is_closing.load(Ordering::SeqCst);
            let began = Instant::now();
            if !wait_for_input(&output, DRAIN_TIMEOUT.saturating_sub(drain_time)) {
                if is_draining {
                    return;
                }
                continue;
            }

            let Ok(length @ 1..) = output.read(&mut buffer) else {
                return;
            };
            if is_draining {
                drained_bytes += length;
                drain_time += began.elapsed();
            }
            if self.send(&wrap(buffer[..length].into())).is_err() {
                return;
            }
        }
    }
}

/// Returns `false` if the time passes first.
fn wait_for_input(file: &File, timeout: Duration) -> bool {
    let timeout = Timespec::try_from(timeout).ok();
    let mut files = [PollFd::new(file, PollFlags::IN)];
    poll(&mut files, timeout.as_ref()) != Ok(0)
}

/// What the client sends before the shell starts.
struct ShellRequest {
    /// Empty for an interactive shell.
    script: String,
    /// `None` for pipes in place of a terminal.
    terminal_type: Option<String>,
    rows: u16,
    columns: u16,
}

impl ShellRequest {
    fn read(connection: &mut UnixStream) -> io::Result<Self> {
        let mut request = Self {
            script: String::new(),
            terminal_type: None,
            rows: 24,
            columns: 80,
        };
        loop {
            match Message::read(connection)? {
                Message::Terminal(name) => request.terminal_type = Some(name),
                Message::Size { rows, columns } => {
                    request.rows = rows;
                    request.columns = columns;
                }
                Message::Command(script) => return Ok(Self { script, ..request }),
                _ => {}
            }
        }
    }
}

/// A running shell, with the shim's ends of its standard streams.
struct Shell {
    child: Child,
    input: Option<File>,
    output: Option<File>,
    /// `None` on a terminal, which has one stream for both.
    errors: Option<File>,
}

impl Shell {
    fn start(request: &ShellRequest) -> io::Result<Self> {
        let program = find_shell(&env::var("PATH").unwrap_or_default())?;
        let mut command = Command::new(&program);
        command.env("SHELL", program);
        if !request.script.is_empty() {
            command.args(["-c", &request.script]);
        }
        if let Some(folder) = env::var_os(SHELL_FOLDER) {
            command.current_dir(&folder).env("PWD", folder);
        }
        terminal::lead_session(&mut command);

        match &request.terminal_type {
            Some(name) => {
                command.env("TERM", name);
                Self::on_terminal(command, request.rows, request.columns)
            }
            None => Self::on_pipes(command),
        }
    }

    /// Consumes `command`, which holds the terminal's slave end: reading stops only once nobody has that open.
    fn on_terminal(mut command: Command, rows: u16, columns: u16) -> io::Result<Self> {
        let (master, slave) = terminal::open()?;
        terminal::resize(&master, rows, columns);
        let child = command
            .stdin(slave.try_clone()?)
            .stdout(slave.try_clone()?)
            .stderr(slave)
            .spawn()?;
        Ok(Self {
            child,
            input: Some(master.try_clone()?),
            output: Some(master),
            errors: None,
        })
    }

    fn on_pipes(mut command: Command) -> io::Result<Self> {
        fn into_file(pipe: impl Into<OwnedFd>) -> File {
            File::from(pipe.into())
        }
        let mut child = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()?;
        Ok(Self {
            input: child.stdin.take().map(into_file),
            output: child.stdout.take().map(into_file),
            errors: child.stderr.take().map(into_file),
            child,
        })
    }
}

pub fn exec_shell() -> io::Result<()> {
    let mut connection = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let client = ShellClient(Mutex::new(connection.try_clone()?));
    let request = ShellRequest::read(&mut connection)?;
    let code = match run(connection, &client, &request) {
        Ok(code) => code,
        Err(error) => {
            let message = format!("cannot start a shell: {error}\r\n");
            client.send(&Message::Errors(message.into()))?;
            127
        }
    };
    client.send(&Message::Exit(code))
}

fn run(connection: UnixStream, client: &ShellClient, request: &ShellRequest) -> io::Result<u8> {
    let Shell {
        mut child,
        input,
        output,
        errors,
    } = Shell::start(request)?;
    let has_terminal = request.terminal_type.is_some();
    let leader = child.id();
    thread::spawn(move || forward_input(connection, input, has_terminal, leader));

    let is_closing = AtomicBool::new(false);
    let status = thread::scope(|scope| {
        if let Some(output) = output {
            scope.spawn(|| client.forward_output(output, Message::Output, &is_closing));
        }
        if let Some(errors) = errors {
            scope.spawn(|| client.forward_output(errors, Message::Errors, &is_closing));
        }
        let status = child.wait();
        is_closing.store(has_terminal, Ordering::SeqCst);
        status
    })?;
    Ok(processes::exit_code(status))
}

/// A client that disconnects hangs up on the shell, as with ssh.
fn forward_input(
    mut connection: UnixStream,
    mut input: Option<File>,
    has_terminal: bool,
    leader: u32,
) {
    while let Ok(message) = Message::read(&mut connection) {
        match (message, &mut input) {
            (Message::Input(bytes), Some(input)) => {
                let _ = input.write_all(&bytes);
            }
            (Message::Size { rows, columns }, Some(input)) => {
                terminal::resize(input, rows, columns);
            }
            (Message::EndOfInput, _) if !has_terminal => input = None,
            _ => {}
        }
    }
    signals::send_to_group(leader, Signal::HUP);
    std::process::exit(0);
}
