//! The proportional set size of each daemon, once a job has started and nothing happens.

use std::{fs, process::Command};

use crate::{
    peers::{Nomad, Slurm},
    site::{ON_HOST, Site},
    support::{Daemon, components, stdout},
    table::{Target, figure, row},
};

const MIB: f64 = 1024.0 * 1024.0;

/// In bytes.
pub fn of_process(pid: u32) -> f64 {
    sum_of(pid, "Pss:")
}

fn sum_of(pid: u32, field: &str) -> f64 {
    // A process may have ended since it was listed.
    let sums = fs::read_to_string(format!("/proc/{pid}/smaps_rollup")).unwrap_or_default();
    if sums.is_empty() {
        return 0.0;
    }
    let kib = sums.lines().find_map(|line| {
        line.strip_prefix(field)?
            .trim()
            .strip_suffix(" kB")?
            .parse::<f64>()
            .ok()
    });
    kib.unwrap() * 1024.0
}

fn mib(pids: impl IntoIterator<Item = u32>) -> f64 {
    pids.into_iter().map(of_process).sum::<f64>() / MIB
}

/// All their memory, and the part that is not pages of files, which the kernel can take back.
fn mib_with_data(pids: Vec<u32>) -> (f64, f64) {
    let all = mib(pids.clone());
    assert!(all > 0.0, "Runyard's memory cannot be read");
    let data: f64 = pids.into_iter().map(|pid| sum_of(pid, "Pss_Anon:")).sum();
    (all, data / MIB)
}

fn pid(daemon: &Daemon) -> u32 {
    daemon.process.0.id()
}

fn children_of(daemon: &Daemon) -> Vec<u32> {
    let listed = stdout(Command::new("pgrep").args(["-P", &pid(daemon).to_string()]));
    listed.lines().map(|pid| pid.parse().unwrap()).collect()
}

pub fn measure() {
    let site = Site::start();
    stdout(&mut site.job(
        "true",
        &format!("{}\ncompute: pool", components::IN_CONTAINER),
    ));
    let name = site.home.submit("echo started; exec sleep 600", ON_HOST);
    site.home.wait_for_log(&name, "started");
    let own = [
        vec![pid(&site.server)],
        vec![pid(&site.agent)],
        children_of(&site.agent),
    ]
    .map(mib_with_data);
    site.home.ok(&format!("job cancel -n {name}"));
    site.home.expect(&name, "Canceled");

    let nomad = Nomad::start();
    let slurm = Slurm::start();
    let end_job = nomad.start_waiting_job();
    let shown = |mib: f64| format!("{} MiB", figure(mib));
    let beside = [
        vec![(
            "Nomad's server and client in one",
            shown(mib([pid(&nomad.agent)])),
        )],
        vec![("all of Slurm", shown(mib(slurm.daemons.iter().map(pid))))],
        vec![(
            "Nomad's helpers of one task",
            shown(mib(children_of(&nomad.agent))),
        )],
    ];
    end_job();

    let limits = [("scheduler", 30.0), ("agent", 15.0), ("shim", 2.0)];
    for (index, (part, limit)) in limits.into_iter().enumerate() {
        let (own, data) = own[index];
        let both = format!("{}, of which {} is data", shown(own), figure(data));
        row(
            &format!("Idle memory of the {part}"),
            both,
            &beside[index],
            own,
            Target::AtMost(limit, "MiB"),
        );
    }
}
