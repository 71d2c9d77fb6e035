//! A command that prints as fast as it can, to a client that follows it.

use std::{
    io::Read,
    process::{Command, Stdio},
};

use crate::{
    peers::{Slurm, words},
    scaled,
    site::{ON_HOST, Site},
    support::{components::docker, machines},
    table::{Target, duration, medians, row, seconds},
};

pub fn measure() {
    let site = Site::start();
    let slurm = Slurm::start();
    let lines = scaled(1_000_000);
    let line = format!("seq -f %099.0f {lines}");
    let seq = words(&line);
    let image = &machines::image();
    let expected: String = (1..=lines)
        .map(|number| format!("{number:099}\n"))
        .collect();

    let follow = |command: &mut Command| assert_prints(command, &expected);
    let mut on_runyard = || {
        let took = seconds(|| follow(&mut site.job(&line, ON_HOST)));
        site.wait_for_clean_up();
        took
    };
    let mut on_docker = || {
        // Rotation would lose lines.
        let create = words("create --network none --log-driver json-file --log-opt max-size=1g");
        let id = docker(&[&create[..], &[image], &seq[..]].concat());
        let took = seconds(|| {
            docker(&["start", id.trim()]);
            follow(Command::new("docker").args(["logs", "--follow", id.trim()]));
        });
        docker(&["rm", "--force", id.trim()]);
        took
    };
    let [own, pipe, srun, engine] = medians(
        scaled(3),
        [
            &mut on_runyard,
            &mut || seconds(|| follow(Command::new(seq[0]).args(&seq[1..]))),
            &mut || seconds(|| follow(&mut slurm.srun(&seq))),
            &mut on_docker,
        ],
    );

    let others = [
        ("a pipe", duration(pipe)),
        ("`srun`", duration(srun)),
        ("`docker logs -f`", duration(engine)),
    ];
    let work = format!("{lines} lines of 100 bytes to a follower, none lost");
    row(
        &work,
        duration(own),
        &others,
        own / pipe,
        Target::AtMost(3.0, "× a pipe"),
    );
}

fn assert_prints(command: &mut Command, expected: &str) {
    let mut child = command
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .spawn()
        .unwrap();
    let mut output = child.stdout.take().unwrap();
    let mut buffer = vec![0; 1 << 20];
    let mut rest = expected.as_bytes();
    while let length @ 1.. = output.read(&mut buffer).unwrap() {
        rest = rest
            .strip_prefix(&buffer[..length])
            .unwrap_or_else(|| panic!("{command:?} has lost lines"));
    }
    assert!(
        child.wait().unwrap().success(),
        "{command:?} has not printed it all"
    );
    assert!(rest.is_empty(), "{command:?} has not printed it all");
}
