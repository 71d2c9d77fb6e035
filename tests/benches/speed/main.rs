//! Runyard beside its peers, as a Markdown table. It needs root and Docker.
//!
//! Usage: cargo bench --bench speed [-- --only CASE,CASE] [--divide N]
#![allow(clippy::unwrap_used)]

mod data;
mod environments;
mod gateway;
mod logs;
mod memory;
mod metrics;
mod page;
mod peers;
mod scale;
mod site;
mod start;
#[path = "../../support/mod.rs"]
mod support;
mod table;
mod throughput;

use std::process::Command;

use support::{components, option, services::tool};

/// At full size, one step takes minutes.
const WAIT_TIMEOUT: std::time::Duration = std::time::Duration::from_secs(1800);

/// Each case's name, its function, and whether it needs the package indexes. The others get a network with nothing but loopback.
const CASES: [(&str, fn(), bool); 13] = [
    ("start", start::measure, false),
    ("processes", throughput::of_processes, false),
    ("containers", throughput::of_containers, false),
    ("logs", logs::measure, false),
    ("metrics", metrics::measure, false),
    ("environments", environments::measure, true),
    ("data", data::of_a_large_file, false),
    ("files", data::of_many_files, false),
    ("scale", scale::measure, false),
    ("memory", memory::measure, false),
    ("list", page::of_many_runs, false),
    ("viewer", page::of_a_long_log, false),
    ("gateway", gateway::measure, false),
];

/// Slurm finds no address unless there is one besides 127.0.0.1.
const ISOLATE: &str =
    r#""$0" ip link set lo up && "$0" ip address add 127.0.0.2/8 dev lo && exec "$@""#;

fn main() {
    let inside = option("--inside", String::new());
    if let Some((_, measure, _)) = CASES.iter().find(|(name, ..)| *name == inside) {
        measure();
        return;
    }

    components::set_up(&[
        "machine",
        "micromamba",
        "nomad",
        "hyperqueue",
        "mlflow3",
        "serving",
    ]);
    let only = option("--only", CASES.map(|(name, ..)| name).join(","));
    println!("{}", table::HEADER);
    for wanted in only.split(',') {
        let Some((name, _, needs_network)) = CASES.iter().find(|(name, ..)| *name == wanted) else {
            panic!(
                "there is no case {wanted}; there are {:?}",
                CASES.map(|(name, ..)| name)
            );
        };
        let mut case = Command::new("unshare");
        if !needs_network {
            case.args(["--net", "--mount", "sh", "-c", ISOLATE])
                .arg(tool("busybox"));
        }
        case.arg(std::env::current_exe().unwrap())
            .args(["--inside", name])
            .args(std::env::args().skip(1));
        assert!(
            case.status().unwrap().success(),
            "the case {name} has failed"
        );
    }
}

/// A size of the full benchmark, as `--divide` makes it.
fn scaled(size: u64) -> u64 {
    (size / option("--divide", 1)).max(2)
}
