//! `runyard server`: the scheduler in the foreground.

use std::{
    fs,
    io::Write,
    net::{Ipv4Addr, SocketAddr},
    os::unix::fs::OpenOptionsExt,
};

use anyhow::Context;
use runyard_scheduler::{Config, Options, Scheduler};
use tokio::net::TcpListener;

use super::{DONE, Exit, daemon};
use crate::{
    connect::LOOK_AGAIN,
    error::{bad_input, refused},
    home::Home,
};

pub async fn run(listen: Option<String>, personal: bool) -> Exit {
    if personal {
        // It must outlive the terminal of the command that started it.
        let _ = rustix::process::setsid();
    }
    daemon::start_logging();
    let stop = daemon::stop_signal()?;
    let home = Home::locate()?;
    home.create()?;
    let config = Config::load(&home.path().join("config.toml"))
        .map_err(|error| bad_input(format!("{error:#}"), "docs/configuration.md lists its keys"))?;
    let mut claim = claim(&home).await?;
    let listener = match listen {
        Some(address) => bind_chosen(&address).await?,
        None => bind_as_before(&home).await?,
    };
    fs::write(home.path().join("port"), listener.local_addr()?.port().to_string())?;
    let options = Options {
        home: home.path().into(),
        config,
        user: ["USER", "LOGNAME"]
            .iter()
            .find_map(|name| std::env::var(name).ok().filter(|user| !user.is_empty()))
            .unwrap_or("admin".into()),
        token: ensure_token(&home)?,
        personal,
        machine: runyard_agent::machine_capacity()?,
    };
    let scheduler = Scheduler::start(options, listener).await?;
    claim.write_all(format!("{}\n", scheduler.url()).as_bytes())?;
    scheduler.serve(stop).await?;
    claim.set_len(0)?;
    DONE
}

/// Makes this process the home's only scheduler, for as long as the file stays open.
async fn claim(home: &Home) -> anyhow::Result<fs::File> {
    let file = fs::File::options()
        .create(true)
        .append(true)
        .open(home.server_file())
        .with_context(|| format!("cannot write in {}", home.path().display()))?;
    // A command that is only looking holds the lock for a moment too.
    for _ in 0..100 {
        if file.try_lock().is_ok() {
            file.set_len(0)?;
            return Ok(file);
        }
        tokio::time::sleep(LOOK_AGAIN).await;
    }
    Err(refused(
        format!("a scheduler is already running for {}", home.path().display()),
        "end it with `runyard server stop`, or set another RUNYARD_HOME",
    ))
}

async fn bind_chosen(address: &str) -> anyhow::Result<TcpListener> {
    let resolved = tokio::net::lookup_host(address).await.ok().and_then(|mut all| all.next());
    let resolved: SocketAddr = resolved.ok_or_else(|| {
        bad_input(format!("`{address}` is not an address and a port"), "write it as in 127.0.0.1:7070")
    })?;
    if !resolved.ip().is_loopback() {
        return Err(bad_input(
            format!("{resolved} is not on loopback, and this version has no TLS"),
            "listen on 127.0.0.1, and reach it through an SSH tunnel",
        ));
    }
    TcpListener::bind(resolved).await.with_context(|| format!("cannot listen on {resolved}"))
}

/// Agents that are still running know the old port.
async fn bind_as_before(home: &Home) -> anyhow::Result<TcpListener> {
    let before =
        fs::read_to_string(home.path().join("port")).ok().and_then(|port| port.trim().parse().ok()).unwrap_or(0);
    match TcpListener::bind((Ipv4Addr::LOCALHOST, before)).await {
        Ok(listener) => Ok(listener),
        Err(error) => {
            tracing::warn!(port = before, %error, "the last port is taken, so nodes that know only that one will be replaced");
            TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.context("cannot listen on loopback")
        }
    }
}

fn ensure_token(home: &Home) -> anyhow::Result<String> {
    if let Some(token) = home.token().ok().filter(|token| !token.is_empty()) {
        return Ok(token);
    }
    let (token, path) = (runyard_scheduler::new_secret(), home.token_file());
    let file = fs::File::options().create(true).write(true).truncate(true).mode(0o600).open(&path);
    file.and_then(|mut file| writeln!(file, "{token}")).with_context(|| format!("cannot write {}", path.display()))?;
    Ok(token)
}
