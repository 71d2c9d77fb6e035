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
    let site = Site::start();
    let slurm = Slurm::start();
    let rounds = scaled(31);
    let own = |rest: &str| {
        let mut job = site.job("true", rest);
        let took = seconds(|| stdout(&mut job));
        site.wait_for_clean_up();
        took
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
    let queue_container = hyperqueue(&docker);
    let queue_process = hyperqueue(&["true"]);

    // Nomad goes on working after a job has ended, so it comes last.
    let nomad = Nomad::start();
    let on_nomad = |in_container| {
        let mut run = || seconds(|| nomad.run_no_ops(1, in_container));
        let [median] = medians(scaled(11), [&mut run]);
        duration(median)
    };
    let nomad_container = on_nomad(true);
    let nomad_process = on_nomad(false);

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
