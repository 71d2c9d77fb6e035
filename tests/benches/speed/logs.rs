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
    let (site, slurm, lines) = (Site::start(), Slurm::start(), scaled(1_000_000));
    let line = format!("seq -f %099.0f {lines}");
    let (seq, image) = (words(&line), &machines::image());
    let expected: String = (1..=lines)
        .map(|number| format!("{number:099}\n"))
        .collect();
    let follow = |command: &mut Command| {
        let mut child = command
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .spawn()
            .unwrap();
        let (mut output, mut buffer, mut rest) = (
            child.stdout.take().unwrap(),
            vec![0; 1 << 20],
            expected.as_bytes(),
        );
        while let length @ 1.. = output.read(&mut buffer).unwrap() {
            rest = rest
                .strip_prefix(&buffer[..length])
                .unwrap_or_else(|| panic!("{command:?} has lost lines"));
        }
        assert!(
            child.wait().unwrap().success() && rest.is_empty(),
            "{command:?} has not printed it all"
        );
    };
    let [own, pipe, srun, engine] = medians(
        scaled(3),
        [
            &mut || {
                (
                    seconds(|| follow(&mut site.job(&line, ON_HOST))),
                    site.wait_for_clean_up(),
                )
                    .0
            },
            &mut || seconds(|| follow(Command::new(seq[0]).args(&seq[1..]))),
            &mut || seconds(|| follow(&mut slurm.srun(&seq))),
            &mut || {
                // Rotation would lose lines.
                let create =
                    words("create --network none --log-driver json-file --log-opt max-size=1g");
                let id = docker(&[&create[..], &[image], &seq[..]].concat());
                let took = seconds(|| {
                    docker(&["start", id.trim()]);
                    follow(Command::new("docker").args(["logs", "--follow", id.trim()]));
                });
                docker(&["rm", "--force", id.trim()]);
                took
            },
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
