//! The faults. Each round has every kind, in a new order.

use std::{
    collections::BTreeMap,
    ops::Range,
    thread::sleep,
    time::{Duration, Instant},
};

use rand::{
    RngExt,
    rngs::StdRng,
    seq::{IndexedRandom, SliceRandom},
};
use runyard_proto::unix_millis;
use rustix::process::{Pid, Signal, kill_process};

use crate::{
    site::{MACHINES, Site},
    support::{Daemon, TestHome, text, wait_until},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Fault {
    KillAgent,
    KillClusterAgent,
    FreezeAgent,
    LoseNode,
    KillScheduler,
    StopScheduler,
    FreezeScheduler,
    StallNetwork,
    BreakConnections,
    RestartEngine,
    CrashDatabase,
    CrashBucket,
    KillLeaderForGood,
    FreezeLeaderForGood,
}

/// A true cause for ending an attempt: the engine's restart, or the loss of the node that is named.
pub struct RetryCause {
    pub node: Option<&'static str>,
    pub during: Range<i64>,
}

pub struct FaultInjector {
    random: StdRng,
    round: Vec<Fault>,
    rest_of_round: Vec<Fault>,
    counts: BTreeMap<Fault, usize>,
    takeovers: Vec<Duration>,
    pub retry_causes: Vec<RetryCause>,
    /// When a leader lost its memory with no chance to store it.
    pub crashes: Vec<i64>,
}

impl FaultInjector {
    pub fn new(random: StdRng, site: &Site) -> Self {
        use Fault::*;
        let quick = [
            KillAgent,
            KillClusterAgent,
            FreezeAgent,
            KillScheduler,
            StopScheduler,
            FreezeScheduler,
            StallNetwork,
            BreakConnections,
        ];
        let mut round = [&quick.repeat(3)[..], &[LoseNode, RestartEngine]].concat();
        if site.services.is_some() {
            round.extend([
                CrashDatabase,
                CrashDatabase,
                CrashBucket,
                CrashBucket,
                KillLeaderForGood,
                FreezeLeaderForGood,
            ]);
        }
        Self {
            random,
            round,
            rest_of_round: Vec::new(),
            counts: BTreeMap::new(),
            takeovers: Vec::new(),
            retry_causes: Vec::new(),
            crashes: Vec::new(),
        }
    }

    pub fn round_length(&self) -> usize {
        self.round.len()
    }

    pub fn count(&self) -> usize {
        self.counts.values().sum()
    }

    pub fn print_summary(&self) {
        for (fault, count) in &self.counts {
            println!("{count:8}  {fault:?}");
        }
        if let Some(slowest) = self.takeovers.iter().max() {
            println!(
                "The longest of {} takeovers took {:.1} s.",
                self.takeovers.len(),
                slowest.as_secs_f64()
            );
        }
    }

    /// Injects one fault, after a random pause. Returns once everything is up again.
    pub fn inject(&mut self, site: &mut Site, client: &TestHome) {
        if self.rest_of_round.is_empty() {
            self.rest_of_round = self.round.clone();
            self.rest_of_round.shuffle(&mut self.random);
        }
        let fault = self.rest_of_round.pop().unwrap();
        let leader = site.leader();
        *self.counts.entry(fault).or_default() += 1;

        sleep(Duration::from_millis(self.random.random_range(500..2500)));
        let outage = Duration::from_millis(self.random.random_range(0..2500));
        let machine = self.random.random_range(0..MACHINES.len());

        let agent = &mut site.agents[machine];
        let scheduler = &mut site.schedulers[leader];
        let began = Instant::now();
        let began_at = unix_millis();
        if matches!(
            fault,
            Fault::KillScheduler
                | Fault::CrashDatabase
                | Fault::KillLeaderForGood
                | Fault::FreezeLeaderForGood
        ) {
            self.crashes.push(began_at);
        }

        match fault {
            Fault::KillAgent => restart(agent, Signal::KILL, outage),
            Fault::KillScheduler => restart(&mut scheduler.daemon, Signal::KILL, outage),
            Fault::StopScheduler => restart(&mut scheduler.daemon, Signal::TERM, outage),
            Fault::KillClusterAgent => self.kill_cluster_agent(site),
            Fault::FreezeAgent => freeze(agent, outage),
            Fault::FreezeScheduler => freeze(&scheduler.daemon, outage),
            Fault::LoseNode => {
                lose_node(agent, MACHINES[machine], client, outage);
                self.retry_causes.push(RetryCause {
                    node: Some(MACHINES[machine]),
                    during: began_at..unix_millis(),
                });
            }
            Fault::StallNetwork | Fault::BreakConnections => {
                scheduler.proxy.stall();
                sleep(outage);
                if fault == Fault::BreakConnections {
                    scheduler.proxy.break_connections();
                }
                scheduler.proxy.resume();
            }
            Fault::RestartEngine => {
                site.engine.daemon.end(Signal::TERM);
                site.engine.start_again();
                self.retry_causes.push(RetryCause {
                    node: None,
                    during: began_at..unix_millis(),
                });
            }
            Fault::CrashDatabase | Fault::CrashBucket => crash_storage(site, fault, outage),
            Fault::KillLeaderForGood => self.force_takeover(site, leader, Signal::KILL, began),
            Fault::FreezeLeaderForGood => self.force_takeover(site, leader, Signal::STOP, began),
        }
    }

    fn kill_cluster_agent(&mut self, site: &Site) {
        let mut agents: Vec<_> = site
            .schedulers
            .iter()
            .flat_map(|scheduler| scheduler.home.processes())
            .collect();
        agents.retain(|(_, line)| line.contains(" agent --dir ") && line.contains("/home/nodes/"));
        if let Some((pid, _)) = agents.choose(&mut self.random) {
            let _ = kill_process(Pid::from_raw(*pid as i32).unwrap(), Signal::KILL);
        }
    }

    /// Keeps the leader down until the standby has taken over.
    fn force_takeover(&mut self, site: &mut Site, leader: usize, signal: Signal, began: Instant) {
        site.schedulers[leader].daemon.signal(signal);
        site.wait_for_successor(leader);
        self.takeovers.push(began.elapsed());

        let daemon = &mut site.schedulers[leader].daemon;
        if daemon.is_running() {
            daemon.signal(Signal::CONT);
        } else {
            daemon.start_again();
        }
    }
}

fn restart(daemon: &mut Daemon, signal: Signal, outage: Duration) {
    daemon.end(signal);
    sleep(outage);
    daemon.start_again();
}

fn freeze(daemon: &Daemon, outage: Duration) {
    daemon.signal(Signal::STOP);
    sleep(outage);
    daemon.signal(Signal::CONT);
}

/// Freezes the agent until the scheduler has given up its runs.
fn lose_node(agent: &Daemon, node: &str, client: &TestHome, outage: Duration) {
    agent.signal(Signal::STOP);
    let query =
        format!("compute list-nodes -n pool -o tsv --query [?name=='{node}'].[state,length(runs)]");
    wait_until("the node's runs to be given up", || {
        text(&client.output(&query).stdout) == "unreachable\t0\n"
    });
    sleep(outage);
    agent.signal(Signal::CONT);
}

fn crash_storage(site: &mut Site, fault: Fault, outage: Duration) {
    let (postgres, minio) = site.services.as_mut().unwrap();
    // A scheduler that cannot reach its storage when it starts says so, and exits.
    for scheduler in &mut site.schedulers {
        scheduler.wait_until_started();
    }

    if fault == Fault::CrashDatabase {
        postgres.crash();
        sleep(outage);
        postgres.resume();
    } else {
        minio.crash();
        sleep(outage);
        minio.resume();
    }
}
