//! What the scheduler and the agent share as processes.

use std::io::{self, IsTerminal};

use tokio::signal::unix::{SignalKind, signal};
use tracing::Level;
use tracing_subscriber::{EnvFilter, filter::filter_fn, prelude::*};

/// Readable on a terminal, and a JSON object a line anywhere else. `RUNYARD_LOG` sets the level.
pub fn start_logging() {
    let wanted = EnvFilter::try_from_env("RUNYARD_LOG").unwrap_or_else(|_| "info".into());
    // Below info, libraries log request bodies and headers, which hold secrets. sqlx warns with parts of its URL.
    let no_secrets = filter_fn(|event| match event.target() {
        target if target.starts_with("runyard") => true,
        target if target.starts_with("sqlx") => *event.level() <= Level::ERROR,
        _ => *event.level() <= Level::INFO,
    });
    let format = tracing_subscriber::fmt::layer()
        .with_writer(io::stderr)
        .log_internal_errors(false);
    let format = if io::stderr().is_terminal() {
        format.boxed()
    } else {
        format
            .json()
            .flatten_event(true)
            .with_current_span(false)
            .boxed()
    };
    tracing_subscriber::registry()
        .with(wanted)
        .with(no_secrets)
        .with(format)
        .init();
}

pub fn stop_signal() -> io::Result<impl Future<Output = ()>> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    })
}
