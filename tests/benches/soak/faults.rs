//! The faults, dealt like cards: each round has every kind, in a new order.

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
    support::{TestHome, text, wait_until},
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
pub struct Excuse {
    pub node: Option<&'static str>,
    pub during: Range<i64>,
}

pub struct Storm {
    random: StdRng,
    round: Vec<Fault>,
    rest_of_round: Vec<Fault>,
    struck: BTreeMap<Fault, usize>,
    takeovers: Vec<Duration>,
    pub excuses: Vec<Excuse>,
    /// When a leader lost its memory with no chance to store it.
    pub crashes: Vec<i64>,
}

impl Storm {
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
            struck: BTreeMap::new(),
            takeovers: Vec::new(),
            excuses: Vec::new(),
            crashes: Vec::new(),
        }
    }

    pub fn round_length(&self) -> usize {
        self.round.len()
    }

    pub fn count(&self) -> usize {
        self.struck.values().sum()
    }

    pub fn print_summary(&self) {
        self.struck
            .iter()
            .for_each(|(fault, count)| println!("{count:8}  {fault:?}"));
        if let Some(longest) = self.takeovers.iter().max() {
            println!(
                "The longest of {} takeovers took {:.1} s.",
                self.takeovers.len(),
                longest.as_secs_f64()
            );
        }
    }

    /// One fault, after a random pause. When it returns, everything is there again.
    pub fn strike(&mut self, site: &mut Site, client: &TestHome) {
        if self.rest_of_round.is_empty() {
            self.rest_of_round = self.round.clone();
            self.rest_of_round.shuffle(&mut self.random);
        }
        let (fault, leader) = (self.rest_of_round.pop().unwrap(), site.leader());
        *self.struck.entry(fault).or_default() += 1;
        sleep(Duration::from_millis(self.random.random_range(500..2500)));
        let (outage, machine) = (
            Duration::from_millis(self.random.random_range(0..2500)),
            self.random.random_range(0..MACHINES.len()),
        );
        let (agent, scheduler) = (&mut site.agents[machine], &mut site.schedulers[leader]);
        let (began, began_at) = (Instant::now(), unix_millis());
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
            Fault::KillAgent | Fault::KillScheduler | Fault::StopScheduler => {
                let daemon = if fault == Fault::KillAgent {
                    agent
                } else {
                    &mut scheduler.daemon
                };
                daemon.end(if fault == Fault::StopScheduler {
                    Signal::TERM
                } else {
                    Signal::KILL
                });
                sleep(outage);
                daemon.start_again();
            }
            Fault::KillClusterAgent => {
                let mut agents: Vec<_> = site
                    .schedulers
                    .iter()
                    .flat_map(|scheduler| scheduler.home.processes())
                    .collect();
                agents.retain(|(_, line)| {
                    line.contains(" agent --dir ") && line.contains("/home/nodes/")
                });
                if let Some((pid, _)) = agents.choose(&mut self.random) {
                    let _ = kill_process(Pid::from_raw(*pid as i32).unwrap(), Signal::KILL);
                }
            }
            Fault::FreezeAgent | Fault::FreezeScheduler => {
                let daemon = if fault == Fault::FreezeAgent {
                    agent
                } else {
                    &mut scheduler.daemon
                };
                daemon.signal(Signal::STOP);
                sleep(outage);
                daemon.signal(Signal::CONT);
            }
            Fault::LoseNode => {
                agent.signal(Signal::STOP);
                let query = format!(
                    "compute list-nodes -n pool -o tsv --query [?name=='{}'].[state,length(runs)]",
                    MACHINES[machine]
                );
                wait_until("the node's runs to be given up", || {
                    text(&client.output(&query).stdout) == "unreachable\t0\n"
                });
                sleep(outage);
                agent.signal(Signal::CONT);
                self.excuses.push(Excuse {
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
                self.excuses.push(Excuse {
                    node: None,
                    during: began_at..unix_millis(),
                });
            }
            Fault::CrashDatabase | Fault::CrashBucket => {
                let (postgres, minio) = site.services.as_mut().unwrap();
                // A scheduler that cannot reach them when it starts says so, and exits.
                site.schedulers
                    .iter_mut()
                    .for_each(|it| it.wait_until_started());
                if fault == Fault::CrashDatabase {
                    postgres.crash()
                } else {
                    minio.crash()
                }
                sleep(outage);
                if fault == Fault::CrashDatabase {
                    postgres.resume()
                } else {
                    minio.resume()
                }
            }
            Fault::KillLeaderForGood | Fault::FreezeLeaderForGood => {
                scheduler
                    .daemon
                    .signal(if fault == Fault::KillLeaderForGood {
                        Signal::KILL
                    } else {
                        Signal::STOP
                    });
                site.wait_for_successor(leader);
                self.takeovers.push(began.elapsed());
                let daemon = &mut site.schedulers[leader].daemon;
                if daemon.is_running() {
                    daemon.signal(Signal::CONT)
                } else {
                    daemon.start_again()
                }
            }
        }
    }
}
