//! An SSH server on standard input and output, so that no image needs one.
//!
//! It asks for no key: whoever runs this program has the token with which the scheduler lets them in.

use std::{fs, io::Write, os::unix::fs::OpenOptionsExt, sync::Arc};

use runyard_client::{Connection, tunnel::AsyncStream};
use runyard_proto::{Place, TunnelOpening, tunnel_opening::Target};
use runyard_shim_protocol::shell::Message;
use russh::{
    Channel, ChannelId, ChannelMsg, ChannelOpenFailure, Pty,
    keys::ssh_key::private::Ed25519Keypair,
    server::{Auth, ChannelOpenHandle, Config, Handler, Msg, Session},
};
use tokio::{io::AsyncWriteExt, sync::mpsc};

use crate::{error, home::Home};

const SFTP: &str = r#"for program in /usr/lib/openssh/sftp-server /usr/libexec/openssh/sftp-server "$CONDA_PREFIX/libexec/sftp-server"
do [ -x "$program" ] && exec "$program"; done; echo "The environment has no sftp-server. Add openssh to it." >&2; exit 127"#;
const STANDARD_ERROR: u32 = 1;

#[derive(Clone)]
struct Proxy {
    connection: Connection,
    place: Place,
}

pub async fn serve(
    connection: Connection,
    place: Place,
    stream: impl AsyncStream + 'static,
) -> anyhow::Result<()> {
    let host_key = Ed25519Keypair::from_seed(&host_seed()?);
    let mut config = Config::default();
    config.keys = vec![host_key.into()];
    config.inactivity_timeout = None;
    let proxy = Proxy { connection, place };
    let session = russh::server::run_stream(Arc::new(config), stream, proxy).await?;
    // However ssh hangs up, that is no error.
    let _ = session.await;
    Ok(())
}

/// The seed is stored, since ssh remembers a host's key.
fn host_seed() -> anyhow::Result<[u8; 32]> {
    let home = Home::locate()?;
    let path = home.path().join("ssh-host-seed");
    if let Some(seed) = fs::read(&path).ok().and_then(|bytes| bytes.try_into().ok()) {
        return Ok(seed);
    }
    home.create()?;
    let seed: [u8; 32] = rand::random();
    fs::File::options()
        .create(true)
        .write(true)
        .truncate(true)
        .mode(0o600)
        .open(path)?
        .write_all(&seed)?;
    Ok(seed)
}

impl Proxy {
    async fn serve_session(self, channel: Channel<Msg>) {
        let (mut requests, answers) = channel.split();
        let (sender, messages) = mpsc::channel(4);
        let translate = async {
            while let Some(request) = requests.wait().await {
                if matches!(request, ChannelMsg::Close) {
                    break;
                }
                for message in messages_for(request) {
                    let _ = sender.send(message).await;
                }
            }
        };
        let output = Box::pin(answers.make_writer());
        let errors = Box::pin(answers.make_writer_ext(Some(STANDARD_ERROR)));
        let ended = tokio::select! {
            () = translate => return,
            ended = super::run_session(&self.connection, self.place, messages, output, errors) => ended,
        };
        if let Err(why) = &ended {
            let message = format!("runyard: {}\r\n", error::message(why));
            let _ = answers.extended_data_bytes(STANDARD_ERROR, message).await;
        }
        let _ = answers.exit_status(ended.unwrap_or(255).into()).await;
        let _ = answers.eof().await;
        let _ = answers.close().await;
    }

    async fn forward(self, channel: Channel<Msg>, port: u32) -> anyhow::Result<()> {
        let opening = TunnelOpening {
            place: Some(self.place),
            target: Some(Target::Port(port)),
            attempt: None,
        };
        let mut local = channel.into_stream();
        if let Ok((mut remote, _)) = self.connection.tunnel(opening).await {
            tokio::io::copy_bidirectional(&mut local, &mut remote).await?;
        }
        Ok(local.shutdown().await?)
    }
}

fn messages_for(request: ChannelMsg) -> Vec<Message> {
    let size = |rows: u32, columns: u32| Message::Size {
        rows: rows as u16,
        columns: columns as u16,
    };
    match request {
        ChannelMsg::RequestPty {
            term,
            col_width,
            row_height,
            ..
        } => {
            vec![Message::Terminal(term), size(row_height, col_width)]
        }
        ChannelMsg::WindowChange {
            col_width,
            row_height,
            ..
        } => vec![size(row_height, col_width)],
        ChannelMsg::RequestShell { .. } => vec![Message::Command(String::new())],
        ChannelMsg::Exec { command, .. } => {
            vec![Message::Command(String::from_utf8_lossy(&command).into())]
        }
        ChannelMsg::RequestSubsystem { name, .. } if name == "sftp" => {
            vec![Message::Command(SFTP.into())]
        }
        ChannelMsg::Data { data } => vec![Message::Input(data.into())],
        ChannelMsg::Eof => vec![Message::EndOfInput],
        _ => Vec::new(),
    }
}

impl Handler for Proxy {
    type Error = russh::Error;

    async fn auth_none(&mut self, _: &str) -> Result<Auth, Self::Error> {
        Ok(Auth::Accept)
    }

    async fn channel_open_session(
        &mut self,
        channel: Channel<Msg>,
        reply: ChannelOpenHandle,
        _: &mut Session,
    ) -> Result<(), Self::Error> {
        reply.accept().await;
        tokio::spawn(self.clone().serve_session(channel));
        Ok(())
    }

    async fn channel_open_direct_tcpip(
        &mut self,
        channel: Channel<Msg>,
        host: &str,
        port: u32,
        _: &str,
        _: u32,
        reply: ChannelOpenHandle,
        _: &mut Session,
    ) -> Result<(), Self::Error> {
        if matches!(host, "localhost" | "127.0.0.1" | "::1") {
            reply.accept().await;
            tokio::spawn(self.clone().forward(channel, port));
        } else {
            reply
                .reject(ChannelOpenFailure::AdministrativelyProhibited)
                .await;
        }
        Ok(())
    }

    async fn pty_request(
        &mut self,
        channel: ChannelId,
        _: &str,
        _: u32,
        _: u32,
        _: u32,
        _: u32,
        _: &[(Pty, u32)],
        session: &mut Session,
    ) -> Result<(), Self::Error> {
        session.channel_success(channel)
    }

    async fn shell_request(
        &mut self,
        channel: ChannelId,
        session: &mut Session,
    ) -> Result<(), Self::Error> {
        session.channel_success(channel)
    }

    async fn exec_request(
        &mut self,
        channel: ChannelId,
        _: &[u8],
        session: &mut Session,
    ) -> Result<(), Self::Error> {
        session.channel_success(channel)
    }

    async fn subsystem_request(
        &mut self,
        channel: ChannelId,
        name: &str,
        session: &mut Session,
    ) -> Result<(), Self::Error> {
        if name == "sftp" {
            session.channel_success(channel)
        } else {
            session.channel_failure(channel)
        }
    }
}
