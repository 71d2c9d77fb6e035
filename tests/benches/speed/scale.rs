//! A long queue on many nodes, and the same at a tenth of the size.
//!
//! The agents are simulated, each on a gRPC connection of its own. They take no work until all is queued and the
//! scheduler has been restarted. Then they end every run as soon as they hear of it, so each placement that is counted
//! has been committed, and has had another run's end committed to make room for it.

use std::{
    collections::HashSet,
    fs,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use futures::{StreamExt, stream};
use runyard_client::{Connection, Target};
use runyard_proto::{agent_message::Message, *};
use rustix::process::{Resource, Signal, getrlimit, setrlimit};
use tokio::{
    runtime::Runtime,
    sync::{mpsc, watch},
};
use tokio_stream::wrappers::UnboundedReceiverStream;

use crate::{
    memory, scaled,
    site::{self, CONFIG, poll},
    support::{TestHome, services::free_port},
    table::{self, duration, figure, rate, row, seconds},
};

const USERS: u64 = 5;
const SHAPES: u64 = 20;
const IN_FLIGHT: usize = 512;
/// So that the queue stays long, only this part of it is placed.
const PLACED_ONE_IN: u64 = 5;

struct Figures {
    submissions: f64,
    placements: f64,
    /// The scheduler's, in seconds.
    cpu_per_placement: f64,
    bytes_per_run: f64,
    restart: f64,
}

#[derive(Default)]
struct Agents {
    is_ready: watch::Sender<bool>,
    connected: AtomicU64,
    placed: AtomicU64,
}

pub fn measure() {
    let mut limit = getrlimit(Resource::Nofile);
    limit.current = limit.maximum;
    setrlimit(Resource::Nofile, limit).unwrap();

    let runs = scaled(1_000_000);
    let nodes = scaled(5000);
    let tenth = at_size(runs / 10, nodes.div_ceil(10));
    let whole = at_size(runs, nodes);

    let small = |shown| [("at a tenth", shown)];
    let work = format!("Durable placements, with {runs} runs queued on {nodes} agents");
    row(
        &work,
        rate(whole.placements),
        &small(rate(tenth.placements)),
        whole.placements,
        table::Target::AtLeast(5000.0, "a second"),
    );

    let cost = |figures: &Figures| format!("{} µs", figure(figures.cpu_per_placement * 1e6));
    let growth = whole.cpu_per_placement / tenth.cpu_per_placement;
    row(
        "The scheduler's CPU time for each",
        cost(&whole),
        &small(cost(&tenth)),
        growth,
        table::Target::AtMost(1.3, "× that at a tenth"),
    );

    let bytes = |figures: &Figures| format!("{} bytes", figure(figures.bytes_per_run));
    row(
        "Its memory for each queued run",
        bytes(&whole),
        &small(bytes(&tenth)),
        whole.bytes_per_run,
        table::Target::AtMost(1000.0, "bytes"),
    );
    println!(
        "| Submitting them | {} | at a tenth {} | | | |",
        rate(whole.submissions),
        rate(tenth.submissions)
    );
    println!(
        "| Its restart, until every agent is back | {} | at a tenth {} | | | |",
        duration(whole.restart),
        duration(tenth.restart)
    );
}

fn at_size(runs: u64, nodes: u64) -> Figures {
    let home = TestHome::with_config(CONFIG);
    let agents = Arc::new(Agents::default());
    let mut server = home.serve(&format!("127.0.0.1:{}", free_port()));
    let runtime = Runtime::new().unwrap();
    let target = site::target(&home);
    let token = JoinToken::from_text(&home.pool()).unwrap();
    let _context = runtime.enter();
    let joining = Connection::new(&target, &token.secret).unwrap();
    runtime.block_on(start_agents(nodes, &joining, &target, &agents));
    poll("the agents", || agents.connected.load(Relaxed) == nodes);

    let user = |number| {
        let token = home.token_of(&format!("user-{number}"), "--role member");
        Connection::new(&target, &token).unwrap()
    };
    let users: Vec<_> = (0..USERS).map(user).collect();
    let submit = async |number: u64| {
        let request = site::no_op(None, shape(number / USERS % SHAPES));
        users[(number % USERS) as usize]
            .runs()
            .submit_run(request)
            .await
            .unwrap();
    };
    let before = memory::of_process(server.process.0.id());
    let submitting =
        seconds(|| runtime.block_on(stream::iter(0..runs).for_each_concurrent(IN_FLIGHT, submit)));
    let bytes_per_run = (memory::of_process(server.process.0.id()) - before) / runs as f64;

    server.end(Signal::KILL);
    poll("the agents to notice", || {
        agents.connected.load(Relaxed) == 0
    });
    let restart = seconds(|| {
        server.start_again();
        poll("the agents to return", || {
            agents.connected.load(Relaxed) == nodes
        });
    });
    assert_eq!(home.json("compute show -n pool")["queued_runs"], runs);

    let cpu_before = cpu_seconds(server.process.0.id());
    let placing = seconds(|| {
        agents.is_ready.send_replace(true);
        poll("the placements", || {
            agents.placed.load(Relaxed) >= runs / PLACED_ONE_IN
        });
    });
    let placed = agents.placed.load(Relaxed) as f64;
    let cpu = cpu_seconds(server.process.0.id()) - cpu_before;
    server.end(Signal::KILL);
    Figures {
        submissions: runs as f64 / submitting,
        placements: placed / placing,
        cpu_per_placement: cpu / placed,
        bytes_per_run,
        restart,
    }
}

async fn start_agents(count: u64, joining: &Connection, target: &Target, agents: &Arc<Agents>) {
    let start = async |number| {
        let credential = format!("{:032x}", rand::random::<u128>());
        let name = format!("node-{number}");
        let request = JoinRequest {
            credential: credential.clone(),
            machine: Some(machine(&name)),
            name: name.clone(),
        };
        joining.agents().join(request).await.unwrap();
        tokio::spawn(simulate_agent(
            target.clone(),
            credential,
            machine(&name),
            agents.clone(),
        ));
    };
    stream::iter(0..count)
        .for_each_concurrent(IN_FLIGHT, start)
        .await;
}

fn machine(name: &str) -> Machine {
    let gpu = |number| Gpu {
        uuid: format!("GPU-{name}-{number}"),
        model: "H100".into(),
        memory: 80 << 30,
    };
    Machine {
        id: name.into(),
        cpus: 96.0,
        memory: 1 << 40,
        gpus: (0..8).map(gpu).collect(),
        ..Machine::default()
    }
}

/// From 0 to 8 GPUs, and from 12 to 48 CPUs.
fn shape(number: u64) -> JobResources {
    let gpus = [0, 1, 2, 4, 8][(number % 5) as usize];
    let size = number / 5 + 1;
    JobResources {
        gpus,
        cpus: 12.0 * size as f64,
        memory: (64 << 30) * size,
        ..JobResources::default()
    }
}

fn cpu_seconds(pid: u32) -> f64 {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).unwrap();
    let ticks: u64 = stat
        .rsplit_once(')')
        .unwrap()
        .1
        .split_whitespace()
        .skip(11)
        .take(2)
        .map(|field| field.parse::<u64>().unwrap())
        .sum();
    ticks as f64 / rustix::param::clock_ticks_per_second() as f64
}

async fn simulate_agent(target: Target, credential: String, machine: Machine, agents: Arc<Agents>) {
    let mut backoff = runyard_client::Backoff::default();
    loop {
        let mut was_connected = false;
        let connection = Connection::new(&target, &credential).unwrap();
        hold_session(connection, &machine, &agents, &mut was_connected).await;
        agents.connected.fetch_sub(was_connected.into(), Relaxed);
        backoff.pause().await;
    }
}

async fn hold_session(
    connection: Connection,
    machine: &Machine,
    agents: &Agents,
    was_connected: &mut bool,
) -> Option<()> {
    let (sender, receiver) = mpsc::unbounded_channel();
    let mut is_ready = agents.is_ready.subscribe();
    let send = |message| {
        sender
            .send(AgentMessage {
                message: Some(message),
            })
            .ok()
    };
    let unready = || {
        if *agents.is_ready.borrow() {
            String::new()
        } else {
            "it waits for the others".into()
        }
    };

    let mut desired_sets = connection
        .agents()
        .session(UnboundedReceiverStream::new(receiver))
        .await
        .ok()?
        .into_inner();
    let machine = Some(machine.clone());
    send(Message::Hello(Hello {
        protocol_version: PROTOCOL_VERSION,
        machine,
        unready_reason: unready(),
        ..Hello::default()
    }))?;
    let first = desired_sets.message().await.ok()??;
    *was_connected = true;
    agents.connected.fetch_add(1, Relaxed);

    let mut beats =
        tokio::time::interval(Duration::from_millis(first.heartbeat_milliseconds.into()));
    let mut ended = HashSet::new();
    let mut desired_set = Some(first);
    loop {
        if let Some(DesiredSet { assignments, .. }) = desired_set.take() {
            let wanted: HashSet<_> = assignments
                .into_iter()
                .filter_map(|assignment| assignment.id)
                .collect();
            for id in wanted.difference(&ended) {
                agents.placed.fetch_add(1, Relaxed);
                let outcome = Some(Outcome {
                    exit_code: Some(0),
                    ..Outcome::new(OutcomeKind::Succeeded, "")
                });
                send(Message::Attempt(AttemptReport {
                    id: Some(*id),
                    phase: Phase::Done.into(),
                    outcome,
                    ..AttemptReport::default()
                }))?;
            }
            ended = wanted;
        }
        tokio::select! {
            desired = desired_sets.message() => desired_set = Some(desired.ok()??),
            _ = is_ready.changed() => beats.reset_immediately(),
            _ = beats.tick() => send(Message::Heartbeat(Heartbeat { unready_reason: unready(), ..Heartbeat::default() }))?,
        }
    }
}
