//! A large file to a node and back, and a large folder that has not changed.

use std::{
    fs,
    io::{BufRead, BufReader},
    path::Path,
    process::Stdio,
    time::{Duration, Instant, SystemTime},
};

use runyard_text as text;

use crate::{
    scaled,
    site::{ON_HOST, Site, poll},
    support::stdout,
    table::{Target, duration, medians, row, seconds},
};

pub fn of_a_large_file() {
    let site = Site::start();
    let bytes = scaled(5_000_000_000);
    let size = format!("{} GB", bytes as f64 / 1e9);
    let path = site.home.path("data");
    site.shell(&format!("head -c {bytes} /dev/urandom >data"));
    site.home
        .ok("data create --name large --type uri_file --path data");

    let copy = || {
        site.shell("sync");
        let took = seconds(|| site.shell("cp --reflink=never data copy && sync"));
        site.shell("rm copy && sync");
        took
    };
    let inputs =
        format!("{ON_HOST}\ninputs: {{data: {{type: uri_file, path: 'azureml:large@latest'}}}}");
    let fetch = || {
        let before = written_by(site.agent.process.0.id());
        let took = seconds(|| {
            assert_eq!(
                stdout(&mut site.job("stat -c %s '${{inputs.data}}'", &inputs)),
                format!("{bytes}\n")
            )
        });
        (took, written_by(site.agent.process.0.id()) - before)
    };
    let first_copy = copy();
    let (cold, _) = fetch();
    let (warm, written) = fetch();
    site.wait_for_clean_up();
    site.shell("rm -r machines/a/cache/blobs/*");

    let second_copy = copy();
    let back = seconds_to_store_a_copy(&site, &path);

    // A disk's speed varies, so the faster copy counts.
    let copy = first_copy.min(second_copy);
    let others = [("`cp` and `sync`", duration(copy))];
    let target = || Target::AtMost(2.0, "× `cp` and `sync`");
    row(
        &format!("An input of {size} to a cold node"),
        duration(cold),
        &others,
        cold / copy,
        target(),
    );
    let shown = format!("{}, and {} written", duration(warm), text::bytes(written));
    row(
        "The same to a warm node",
        shown,
        &[],
        written as f64 / bytes as f64,
        Target::AtMost(0.01, "× its size written"),
    );
    row(
        &format!("An output of {size}, until it is durable"),
        duration(back),
        &others,
        back / copy,
        target(),
    );
}

/// The seconds from the end of a command that has written a copy of the file, to the end of its run.
fn seconds_to_store_a_copy(site: &Site, file: &Path) -> f64 {
    // One byte more makes it a file that the scheduler does not have.
    let command = format!(
        "(echo; cat '{}') >outputs/data && sync && echo written",
        file.display()
    );
    let mut job = site
        .job(&command, ON_HOST)
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .spawn()
        .unwrap();
    let first_line = BufReader::new(job.stdout.as_mut().unwrap()).lines().next();
    assert_eq!(first_line.unwrap().unwrap(), "written");

    let ended = Instant::now();
    assert!(job.wait().unwrap().success());
    ended.elapsed().as_secs_f64()
}

fn written_by(pid: u32) -> u64 {
    let counts = fs::read_to_string(format!("/proc/{pid}/io")).unwrap();
    counts
        .lines()
        .find_map(|line| line.strip_prefix("wchar: ")?.parse().ok())
        .unwrap()
}

pub fn of_many_files() {
    let site = Site::start();
    let count = scaled(100_000);
    for number in 0..count {
        site.home.write(
            &format!("code/{}/{number}.py", number / 100),
            number.to_string(),
        );
    }
    // A younger file is read every time, since it could change and keep its time.
    let old_enough_at = SystemTime::now() + Duration::from_secs(4);
    site.home
        .ok("compute create --name empty --type attached --set allow_host_environment=true");
    let submit = format!(
        "job create -f {}",
        site.home
            .job("true", "environment: host\ncompute: empty\ncode: code")
    );
    poll("the files to age", || SystemTime::now() > old_enough_at);
    site.home.ok(&submit);
    site.shell("sync");
    let [own, find] = medians(
        scaled(11),
        [&mut || seconds(|| site.home.ok(&submit)), &mut || {
            seconds(|| site.shell("find code -type f -printf '%s %T@ %p\\n' >/dev/null"))
        }],
    );
    let work = format!("Submitting again with {count} unchanged files");
    row(
        &work,
        duration(own),
        &[("`find`", duration(find))],
        own / find,
        Target::AtMost(2.0, "× `find`"),
    );
}
