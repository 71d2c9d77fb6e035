//! `connect-ssh`: a shell beside a running command, for a terminal, a pipe or ssh.

mod proxy;

use std::{
    io::{self, IsTerminal},
    process::ExitCode,
};

use clap::Args;
use runyard_client::Connection;
use runyard_proto::{Place, TunnelOpening, tunnel_opening::Target};
use runyard_shim_protocol::shell::{HEAD_BYTES, Message};
use rustix::termios::{self, OptionalActions, Termios};
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt},
    signal::unix::{SignalKind, signal},
    sync::mpsc,
};

use crate::{
    connect::{Context, variable},
    error::refused,
};

const SSH_GREETING: &[u8] = b"SSH-";

#[derive(Args)]
pub struct Arguments {
    /// In place of a shell. Its words are joined, as by ssh
    #[arg(last = true)]
    command: Vec<String>,
    /// Accepted as in `az ml`. No key is needed
    #[arg(short = 'f', long, hide = true)]
    private_key_file_path: Option<String>,
}

pub async fn run(
    context: &Context,
    place: Place,
    arguments: Arguments,
) -> anyhow::Result<ExitCode> {
    let connection = context.connect().await?;
    let command = arguments.command.join(" ");
    let mut stdin = tokio::io::stdin();
    let mut first = Vec::new();
    if command.is_empty() && !io::stdin().is_terminal() {
        (&mut stdin)
            .take(SSH_GREETING.len() as u64)
            .read_to_end(&mut first)
            .await?;
    }
    let is_ssh = first == SSH_GREETING;
    let input = io::Cursor::new(first).chain(stdin);
    if is_ssh {
        let stream = tokio::io::join(input, tokio::io::stdout());
        proxy::serve(connection, place, stream).await?;
        return Ok(ExitCode::SUCCESS);
    }

    let (sender, messages) = mpsc::channel(4);
    let is_interactive = io::stdin().is_terminal() && io::stdout().is_terminal();
    let _raw_mode = if is_interactive {
        Some(RawMode::enter()?)
    } else {
        None
    };
    if is_interactive {
        let term = variable("TERM").unwrap_or("xterm".into());
        sender.send(Message::Terminal(term)).await?;
        sender.send(size()).await?;
    }
    sender.send(Message::Command(command)).await?;
    tokio::spawn(forward_input(input, sender));
    let code = run_session(
        &connection,
        place,
        messages,
        tokio::io::stdout(),
        tokio::io::stderr(),
    )
    .await?;
    Ok(code.into())
}

fn size() -> Message {
    let (rows, columns) = console::Term::stdout().size();
    Message::Size { rows, columns }
}

async fn forward_input(
    mut input: impl AsyncRead + Unpin,
    sender: mpsc::Sender<Message>,
) -> anyhow::Result<()> {
    let mut resized = signal(SignalKind::window_change())?;
    let mut buffer = vec![0; 64 << 10];
    loop {
        tokio::select! {
            _ = resized.recv() => sender.send(size()).await?,
            read = input.read(&mut buffer) => match read.unwrap_or(0) {
                0 => return Ok(sender.send(Message::EndOfInput).await?),
                length => sender.send(Message::Input(buffer[..length].into())).await?,
            },
        }
    }
}

/// Returns the exit code.
async fn run_session(
    connection: &Connection,
    place: Place,
    mut messages: mpsc::Receiver<Message>,
    mut output: impl AsyncWrite + Unpin,
    mut errors: impl AsyncWrite + Unpin,
) -> anyhow::Result<u8> {
    let opening = TunnelOpening {
        place: Some(place),
        target: Some(Target::Shell(true)),
        attempt: None,
    };
    let (stream, ending) = connection.tunnel(opening).await?;
    let (mut reader, mut writer) = tokio::io::split(stream);

    let send = async {
        while let Some(message) = messages.recv().await {
            if writer.write_all(&message.encode()).await.is_err() {
                break;
            }
        }
        std::future::pending().await
    };
    let receive = async {
        let mut head = [0; HEAD_BYTES];
        while reader.read_exact(&mut head).await.is_ok() {
            let mut body = Message::body_for(head)?;
            reader.read_exact(&mut body).await?;
            match Message::decode(head, body)? {
                Message::Output(bytes) => {
                    output.write_all(&bytes).await.and(output.flush().await)?
                }
                Message::Errors(bytes) => {
                    errors.write_all(&bytes).await.and(errors.flush().await)?
                }
                Message::Exit(code) => return anyhow::Ok(Some(code)),
                _ => {}
            }
        }
        Ok(None)
    };

    let code = tokio::select! {
        code = receive => code?,
        never = send => never,
    };
    drop((reader, writer));
    if let Some(code) = code {
        return Ok(code);
    }
    ending.await??;
    Err(refused(
        "the connection has closed",
        "its run may have ended, or the scheduler or its agent have restarted",
    ))
}

/// Until it is dropped, keys go to the shell as they are typed.
struct RawMode(Termios);

impl RawMode {
    fn enter() -> io::Result<Self> {
        let before = termios::tcgetattr(io::stdin())?;
        let mut raw = before.clone();
        raw.make_raw();
        termios::tcsetattr(io::stdin(), OptionalActions::Now, &raw)?;
        Ok(Self(before))
    }
}

impl Drop for RawMode {
    fn drop(&mut self) {
        let _ = termios::tcsetattr(io::stdin(), OptionalActions::Now, &self.0);
    }
}
