//! One visitor's shell. It runs with the command's user and variables, and has the connection as its standard input.

use std::{
    env,
    fs::File,
    io::{self, Read, Write},
    os::{
        fd::{AsFd, OwnedFd},
        unix::{net::UnixStream, process::ExitStatusExt},
    },
    process::{Child, Command, Stdio},
    sync::{
        Mutex, PoisonError,
        atomic::{AtomicBool, Ordering},
    },
    thread,
    time::{Duration, Instant},
};

use crate::{command::find_shell, protocol::SHELL_FOLDER, shell::Message, sys};

/// A process that the shell has left behind may keep its terminal open for ever, and go on writing. So once the shell has
/// ended, reading stops after this much waiting in all, or after more than a terminal can hold.
const DRAIN_TIMEOUT: Duration = Duration::from_millis(250);
const LAST_BYTES: usize = 256 << 10;

struct ShellClient(Mutex<UnixStream>);

impl ShellClient {
    fn tell(&self, message: &Message) -> io::Result<()> {
        self.0
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .write_all(&message.encode())
    }

    fn pass_on(&self, mut from: File, wrap: fn(Vec<u8>) -> Message, is_closing: &AtomicBool) {
        let (mut buffer, mut late_bytes, mut late_wait) = (vec![0; 64 << 10], 0, Duration::ZERO);
        while late_bytes < LAST_BYTES {
            let (is_late, since) = (is_closing.load(Ordering::SeqCst), Instant::now());
            let has_input = sys::wait_for_input(&from, DRAIN_TIMEOUT.saturating_sub(late_wait));
            match has_input.then(|| from.read(&mut buffer)) {
                None if !is_late => {}
                Some(Ok(length @ 1..)) => {
                    if is_late {
                        (late_bytes, late_wait) =
                            (late_bytes + length, late_wait + since.elapsed());
                    }
                    if self.tell(&wrap(buffer[..length].into())).is_err() {
                        return;
                    }
                }
                _ => return,
            }
        }
    }
}

pub fn exec_shell() -> io::Result<()> {
    let mut connection = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let client = ShellClient(connection.try_clone()?.into());
    let (mut terminal_type, mut size) = (None, (24, 80));
    let script = loop {
        match Message::read(&mut connection)? {
            Message::Terminal(name) => terminal_type = Some(name),
            Message::Size { rows, columns } => size = (rows, columns),
            Message::Command(script) => break script,
            _ => {}
        }
    };
    let code = run(connection, &client, &script, terminal_type, size).or_else(|error| {
        client
            .tell(&Message::Errors(
                format!("cannot start a shell: {error}\r\n").into(),
            ))
            .map(|()| 127)
    });
    client.tell(&Message::Exit(code?))
}

fn run(
    connection: UnixStream,
    client: &ShellClient,
    script: &str,
    terminal_type: Option<String>,
    (rows, columns): (u16, u16),
) -> io::Result<u8> {
    let shell = find_shell(&env::var("PATH").unwrap_or_default())?;
    let mut command = Command::new(&shell);
    command.env("SHELL", shell).args(if script.is_empty() {
        vec![]
    } else {
        vec!["-c", script]
    });
    if let Some(folder) = env::var_os(SHELL_FOLDER) {
        command.current_dir(&folder).env("PWD", folder);
    }
    sys::lead_session(&mut command);
    let has_terminal = terminal_type.is_some();
    let (mut child, input, outputs) = match terminal_type {
        Some(name) => {
            let (own, theirs) = sys::open_terminal()?;
            sys::resize_terminal(&own, rows, columns);
            command
                .env("TERM", name)
                .stdin(theirs.try_clone()?)
                .stdout(theirs.try_clone()?)
                .stderr(theirs);
            (command.spawn()?, Some(own.try_clone()?), [Some(own), None])
        }
        None => with_pipes(&mut command)?,
    };
    // It holds the terminal's other end, and reading stops only when nobody does.
    drop(command);
    let (leader, is_closing) = (child.id(), &AtomicBool::new(false));
    thread::spawn(move || feed(connection, input, has_terminal, leader));
    let status = thread::scope(|scope| {
        for (output, wrap) in outputs
            .into_iter()
            .flatten()
            .zip([Message::Output, Message::Errors])
        {
            scope.spawn(move || client.pass_on(output, wrap, is_closing));
        }
        let status = child.wait();
        is_closing.store(has_terminal, Ordering::SeqCst);
        status
    })?;
    Ok(status
        .code()
        .unwrap_or(128 + status.signal().unwrap_or_default()) as u8)
}

fn with_pipes(command: &mut Command) -> io::Result<(Child, Option<File>, [Option<File>; 2])> {
    fn file(pipe: Option<impl Into<OwnedFd>>) -> Option<File> {
        pipe.map(|pipe| pipe.into().into())
    }
    let mut child = command
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()?;
    let (input, outputs) = (
        file(child.stdin.take()),
        [file(child.stdout.take()), file(child.stderr.take())],
    );
    Ok((child, input, outputs))
}

/// A visitor who leaves hangs up on the shell, as with ssh.
fn feed(mut connection: UnixStream, mut input: Option<File>, has_terminal: bool, leader: u32) {
    while let Ok(message) = Message::read(&mut connection) {
        match (message, &mut input) {
            (Message::Input(bytes), Some(input)) => drop(input.write_all(&bytes)),
            (Message::Size { rows, columns }, Some(input)) => {
                sys::resize_terminal(input, rows, columns)
            }
            (Message::EndOfInput, _) if !has_terminal => input = None,
            _ => {}
        }
    }
    sys::send_to_group(leader, sys::SIGHUP);
    std::process::exit(0);
}
