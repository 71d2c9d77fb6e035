//! `runyard server`: the scheduler in the foreground.

use std::{
    fs,
    io::Write,
    net::{Ipv4Addr, SocketAddr},
    os::unix::fs::OpenOptionsExt,
};

use anyhow::Context;
use runyard_scheduler::{LeaderStatus, Options, Scheduler};
use tokio::net::TcpListener;

use crate::{
    commands::{DONE, Exit, daemon, server::claim::Claim},
    connect::variable,
    error::bad_input,
    home::{Home, ServerInfo},
};

pub async fn run(listen: Option<String>, personal: bool) -> Exit {
    if personal {
        // The scheduler must outlive the terminal of the command that started it.
        let _ = rustix::process::setsid();
    }
    daemon::start_logging();
    let stop = daemon::stop_signal()?;

    let home = Home::locate()?;
    let config = home.config()?;
    runyard_scheduler::check_home(home.path(), &config).await?;
    let claim = Claim::take(
        &home,
        "end it with `runyard server stop --keep-nodes`, or set another RUNYARD_HOME",
    )
    .await?;

    let listener = match listen.or(config.listen.clone()) {
        Some(address) => bind_chosen(&address).await?,
        None => bind_as_before(&home).await?,
    };
    let listening = listener.local_addr()?;

    let options = Options {
        home: home.path().into(),
        config,
        user: user_name(),
        token: ensure_token(&home)?,
        personal,
        machine: runyard_agent::machine_capacity()?,
    };
    let scheduler = Scheduler::open(options, listener).await?;
    if last_address(&home) != Some(listening) {
        fs::write(home.path().join("listen"), listening.to_string())?;
    }
    if let Some(cache) = scheduler.local_cache() {
        tokio::spawn(async move { runyard_agent::docker_last_seen::keep_fresh(&cache).await });
    }

    let mut leader_status = scheduler.leader_status();
    let announce = async {
        while leader_status.changed().await.is_ok() {
            let LeaderStatus {
                waits_for,
                addresses,
                fingerprint,
                installation,
            } = leader_status.borrow_and_update().clone();
            claim.announce(ServerInfo {
                waits_for,
                addresses,
                fingerprint,
                installation,
                ..ServerInfo::default()
            })?;
        }
        std::future::pending().await
    };
    tokio::select! {
        served = scheduler.serve(Box::pin(stop)) => served.and(DONE),
        failed = announce => failed,
    }
}

fn user_name() -> String {
    variable("USER")
        .or_else(|| variable("LOGNAME"))
        .unwrap_or("admin".into())
}

async fn bind_chosen(address: &str) -> anyhow::Result<TcpListener> {
    let resolved = tokio::net::lookup_host(address)
        .await
        .ok()
        .and_then(|mut all| all.next());
    let resolved: SocketAddr = resolved.ok_or_else(|| {
        bad_input(
            format!("`{address}` is not an address and a port"),
            "write it as in 0.0.0.0:7070",
        )
    })?;
    TcpListener::bind(resolved)
        .await
        .with_context(|| format!("cannot listen on {resolved}"))
}

fn last_address(home: &Home) -> Option<SocketAddr> {
    fs::read_to_string(home.path().join("listen"))
        .ok()?
        .trim()
        .parse()
        .ok()
}

/// Agents that are still running know the old address.
async fn bind_as_before(home: &Home) -> anyhow::Result<TcpListener> {
    if let Some(before) = last_address(home) {
        match TcpListener::bind(before).await {
            Ok(listener) => return Ok(listener),
            Err(error) if !before.ip().is_loopback() => {
                anyhow::bail!(
                    "cannot listen on {before} as before: {error}; choose an address with `runyard server --listen`"
                )
            }
            Err(error) => {
                tracing::warn!(%before, %error, "the last port is taken, and earlier nodes and join tokens know no other")
            }
        }
    }
    TcpListener::bind((Ipv4Addr::LOCALHOST, 0))
        .await
        .context("cannot listen on loopback")
}

fn ensure_token(home: &Home) -> anyhow::Result<String> {
    if let Some(token) = home.token().ok().filter(|token| !token.is_empty()) {
        return Ok(token);
    }
    let token = runyard_scheduler::new_secret();
    let path = home.token_file();
    let file = fs::File::options()
        .create(true)
        .write(true)
        .truncate(true)
        .mode(0o600)
        .open(&path);
    file.and_then(|mut file| writeln!(file, "{token}"))
        .with_context(|| format!("cannot write {}", path.display()))?;
    Ok(token)
}
