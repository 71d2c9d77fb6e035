//! A job that does nothing, on a warm node, from the start of the command to its exit.

use std::process::Command;

use crate::{
    peers::{HyperQueue, Nomad, Slurm, words},
    scaled,
    site::{ON_HOST, Site},
    support::{components, stdout},
    table::{Target, duration, medians, row, seconds},
};

pub fn measure() {
    let (site, slurm, rounds) = (Site::start(), Slurm::start(), scaled(31));
    let own = |rest: &str| {
        let mut job = site.job("true", rest);
        (seconds(|| stdout(&mut job)), site.wait_for_clean_up()).0
    };
    let line = format!("docker run --rm --network host {} true", components::IMAGE);
    let docker = words(&line);
    let [container, bare, slurm_container, process, srun] = medians(
        rounds,
        [
            &mut || own(&format!("{}\ncompute: pool", components::IN_CONTAINER)),
            &mut || seconds(|| stdout(Command::new(docker[0]).args(&docker[1..]))),
            &mut || seconds(|| stdout(&mut slurm.srun(&docker))),
            &mut || own(ON_HOST),
            &mut || seconds(|| stdout(&mut slurm.srun(&["true"]))),
        ],
    );
    let hyperqueue = |command| duration(HyperQueue::median(command, 2, 1, rounds));
    let (queue_container, queue_process) = (hyperqueue(&docker), hyperqueue(&["true"]));
    // It goes on working after a job has ended, so it comes last.
    let nomad = Nomad::start();
    let [nomad_container, nomad_process] = [true, false].map(|in_container| {
        duration(
            medians(
                scaled(11),
                [&mut || seconds(|| nomad.run_no_ops(1, in_container))],
            )[0],
        )
    });

    let others = [
        ("`docker run`", duration(bare)),
        ("HyperQueue", queue_container),
        ("Slurm", duration(slurm_container)),
        ("Nomad", nomad_container),
    ];
    row(
        "A no-op container job",
        duration(container),
        &others,
        container / bare,
        Target::AtMost(1.15, "× `docker run`"),
    );
    let others = [
        ("`srun`", duration(srun)),
        ("HyperQueue", queue_process),
        ("Nomad", nomad_process),
    ];
    row(
        "A no-op process job",
        duration(process),
        &others,
        process / srun,
        Target::AtMost(0.4, "× `srun`"),
    );
}
