//! Many jobs that do nothing, submitted singly, until the last has ended and is cleared away.

use std::process::Command;

use bollard::{
    Docker,
    models::{ContainerCreateBody, HostConfig},
    query_parameters::{CreateContainerOptions, RemoveContainerOptions},
};
use futures::{StreamExt, TryStreamExt, stream};
use runyard_proto::{GetComputeRequest, JobResources};
use tokio::runtime::Runtime;

use crate::{
    peers::{AT_ONCE, HyperQueue, Nomad, Slurm},
    scaled,
    site::{self, Site, poll},
    support::{components, stdout},
    table::{Target, medians, rate, row, seconds},
};

/// Of the slow peers' jobs, a fifth shows their rate.
const FEWER: u64 = 5;

pub fn of_processes() {
    let site = Site::start();
    let count = scaled(1000);
    let rounds = scaled(5);
    let xargs = |mut shell: Command, count: u64, rest: &str| {
        count as f64
            / seconds(|| stdout(shell.args(["-c", &format!("seq {count} | xargs -I{{}} {rest}")])))
    };
    let hyperqueue = |cores| count as f64 / HyperQueue::median(&["true"], cores, count, 1);
    let [own, floor, few_cores, many_cores] = medians(
        rounds,
        [
            &mut || run_no_ops(&site, count, None, AT_ONCE),
            &mut || xargs(Command::new("sh"), count, "-P2 true"),
            &mut || hyperqueue(2),
            &mut || hyperqueue(AT_ONCE),
        ],
    );
    let queue = few_cores.max(many_cores);
    let fewer = count.div_ceil(FEWER);

    let slurm = Slurm::start();
    let srun = xargs(
        slurm.command(&["sh"]),
        fewer,
        &format!("-P{AT_ONCE} srun true"),
    );
    drop(slurm);

    let others = [
        ("HyperQueue", rate(queue)),
        ("`xargs -P2`", rate(floor)),
        ("`srun`", rate(srun)),
        ("Nomad", nomad(fewer, false)),
    ];
    row(
        &format!("{count} no-op process jobs"),
        rate(own),
        &others,
        own / queue,
        Target::AtLeast(1.0, "× HyperQueue"),
    );
}

pub fn of_containers() {
    let site = Site::start();
    let count = scaled(100);
    let own = |at_once| run_no_ops(&site, count, Some(components::IMAGE), at_once);
    let bare = |at_once| on_the_engine(count, at_once);
    let [own_few, few, own_many, many] = medians(
        scaled(3),
        [
            &mut || own(4),
            &mut || bare(4),
            &mut || own(AT_ONCE),
            &mut || bare(AT_ONCE),
        ],
    );
    let own = own_few.max(own_many);
    let engine = few.max(many);
    let work = format!("{count} no-op container jobs");
    let others = [
        ("the Engine API", rate(engine)),
        ("Nomad", nomad(count.div_ceil(2), true)),
    ];
    row(
        &work,
        rate(own),
        &others,
        own / engine,
        Target::AtLeast(0.9, "× the Engine API"),
    );
}

fn nomad(count: u64, in_container: bool) -> String {
    let nomad = Nomad::start();
    rate(count as f64 / seconds(|| nomad.run_no_ops(count, in_container)))
}

/// Returns how many it ran in a second. Their size lets the node run `at_once` of them.
fn run_no_ops(site: &Site, count: u64, image: Option<&str>, at_once: usize) -> f64 {
    let completed = || {
        site.home
            .list("job list --all-results")
            .iter()
            .filter(|run| run["status"] == "Completed")
            .count()
    };
    let runtime = Runtime::new().unwrap();
    let before = completed();
    let connection = runtime.block_on(async { site::connect(&site.home) });
    let compute = || {
        let request = GetComputeRequest {
            name: "pool".into(),
        };
        let asked = async { connection.computes().get_compute(request).await };
        runtime.block_on(asked).unwrap().into_inner()
    };
    let cpus = compute().node_capacity.unwrap().cpus / at_once as f64;
    let submit = async |_| {
        let resources = JobResources {
            cpus,
            ..JobResources::default()
        };
        let request = site::no_op(image, resources);
        connection.runs().submit_run(request).await.unwrap();
    };

    let took = seconds(|| {
        runtime.block_on(stream::iter(0..count).for_each_concurrent(AT_ONCE, submit));
        poll("the runs to end", || {
            let pool = compute();
            pool.queued_runs == 0 && pool.node_counts.get("idle") == Some(&1)
        });
        site.wait_for_clean_up();
    });
    assert_eq!(completed() - before, count as usize);
    count as f64 / took
}

fn on_the_engine(count: u64, at_once: usize) -> f64 {
    let runtime = Runtime::new().unwrap();
    let docker = runtime.block_on(async { Docker::connect_with_defaults().unwrap() });
    let run = async |_| {
        let host_config = Some(HostConfig {
            network_mode: Some("host".into()),
            ..HostConfig::default()
        });
        let body = ContainerCreateBody {
            image: Some(components::IMAGE.into()),
            cmd: Some(vec!["true".into()]),
            host_config,
            ..ContainerCreateBody::default()
        };
        let id = docker
            .create_container(None::<CreateContainerOptions>, body)
            .await
            .unwrap()
            .id;
        docker.start_container(&id, None).await.unwrap();
        docker
            .wait_container(&id, None)
            .try_collect::<Vec<_>>()
            .await
            .unwrap();
        docker
            .remove_container(&id, None::<RemoveContainerOptions>)
            .await
            .unwrap();
    };
    count as f64
        / seconds(|| runtime.block_on(stream::iter(0..count).for_each_concurrent(at_once, run)))
}
