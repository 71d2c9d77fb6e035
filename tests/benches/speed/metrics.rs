//! The stock MLflow client: in a job, on MLflow's own server, and on a server that does nothing.

use std::{net::TcpStream, path::Path, process::Command};

use axum::{Router, routing::get, serve::ListenerExt};
use bytes::Bytes;
use serde_json::json;
use tokio::runtime::Runtime;

use crate::{
    scaled,
    site::{ON_HOST, Site, poll},
    support::{
        Daemon, components,
        services::{free_port, tool},
        stdout,
    },
    table::{Target, duration, rate, row},
};

pub fn measure() {
    let site = Site::start();
    let calls = scaled(2000);
    let points = scaled(100_000);
    let python = tool("python-mlflow3");
    let script = components::repository().join("tests/benches/speed/log_metrics.py");
    let line = format!(
        "'{}' '{}' {calls} {points}",
        python.display(),
        script.display()
    );
    let times = |command: &mut Command| -> [f64; 3] {
        serde_json::from_str(stdout(command).lines().last().unwrap()).unwrap()
    };
    let client_of = |port: u16| {
        let mut client = Command::new("sh");
        client
            .args(["-c", &line])
            .env("MLFLOW_TRACKING_URI", format!("http://127.0.0.1:{port}"));
        client
            .env("MLFLOW_DISABLE_TELEMETRY", "true")
            .current_dir(site.home.path(""));
        client
    };

    let (idle_port, _idle_server) = serve_nothing(points);
    let rounds: Vec<_> = (0..scaled(3))
        .map(|_| {
            [
                times(&mut site.job(&line, ON_HOST)),
                times(client_of(idle_port).env("MLFLOW_RUN_ID", "run")),
            ]
        })
        .collect();
    let median = |server: usize, work: usize| {
        let mut all: Vec<_> = rounds.iter().map(|round| round[server][work]).collect();
        all.sort_by(f64::total_cmp);
        all[all.len() / 2]
    };

    let port = free_port();
    let _server = serve_mlflow(&site, &python, port);
    let real = times(&mut client_of(port));

    let works: [(String, &dyn Fn(f64) -> String); 3] = [
        ("MLflow: single calls".into(), &|seconds| {
            rate(calls as f64 / seconds)
        }),
        ("MLflow: points in batches".into(), &|seconds| {
            rate(points as f64 / seconds)
        }),
        (format!("MLflow: reading {points} points"), &duration),
    ];
    for (index, (work, shown)) in works.into_iter().enumerate() {
        let own = median(0, index);
        let idle = median(1, index);
        let others = [
            ("an idle server", shown(idle)),
            ("MLflow's server", shown(real[index])),
        ];
        row(
            &work,
            shown(own),
            &others,
            idle / own,
            Target::AtLeast(0.8, "× the speed on an idle server"),
        );
    }
}

fn serve_mlflow(site: &Site, python: &Path, port: u16) -> Daemon {
    let mut command = Command::new(python);
    command
        .args([
            "-m",
            "mlflow",
            "server",
            "--backend-store-uri",
            "sqlite:///mlflow.db",
        ])
        .args(["--workers", "1", "--port", &port.to_string()])
        .env("MLFLOW_DISABLE_TELEMETRY", "true")
        .env("MLFLOW_SERVER_ENABLE_JOB_EXECUTION", "false")
        .current_dir(site.home.path(""));
    let mut server = Daemon::start(command, site.home.path("mlflow.log"));
    poll("MLflow's server", || {
        assert!(server.is_running(), "{}", server.log());
        TcpStream::connect(("127.0.0.1", port)).is_ok()
    });
    server
}

/// A server that stores nothing, and has the history ready as text.
fn serve_nothing(points: u64) -> (u16, Runtime) {
    let point = |step| json!({"key": "batched", "value": 1.0 / (step + 1) as f64, "timestamp": 1_700_000_000_000_u64, "step": step});
    let history =
        Bytes::from(json!({"metrics": (0..points).map(point).collect::<Vec<_>>()}).to_string());
    let routes = Router::new().route(
        "/api/2.0/mlflow/metrics/get-history",
        get(async move || history),
    );
    let runtime = Runtime::new().unwrap();
    let listener = runtime
        .block_on(tokio::net::TcpListener::bind("127.0.0.1:0"))
        .unwrap();
    let port = listener.local_addr().unwrap().port();
    let listener = listener.tap_io(|stream| stream.set_nodelay(true).unwrap());
    runtime.spawn(async { axum::serve(listener, routes.fallback(async |_: Bytes| "{}")).await });
    (port, runtime)
}
