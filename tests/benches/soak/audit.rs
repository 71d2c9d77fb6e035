//! What the soak has left, against what it should have.

use std::{collections::BTreeMap, fs, process::Output};

use serde_json::Value;

use crate::{
    faults::{FaultInjector, RetryCause},
    results::{Composite, Kind},
    site::{MACHINES, Site},
    support::{TestHome, children, eventually, stdout, text},
    work::{Job, STEPS, Work},
};

#[derive(Default)]
pub struct Audit {
    lost: Vec<String>,
    twice: Vec<String>,
    damaged: Vec<String>,
    leaks: Vec<String>,
    retried_with_cause: usize,
    cut_short: usize,
    /// By kind, how many results were compared.
    compared: BTreeMap<String, usize>,
    reused_steps: usize,
}

impl Audit {
    pub fn of(
        client: &TestHome,
        site: &Site,
        injector: &FaultInjector,
        followed: &[(&Work, Output)],
    ) -> Self {
        let mut audit = Self::default();
        eventually(|| {
            audit.leaks = leaks(client, site);
            audit.leaks.is_empty()
        });

        let mut runs = BTreeMap::<usize, Vec<Value>>::new();
        for run in client.list("job list --all-results") {
            let number = run["display_name"].as_str().unwrap().parse().unwrap();
            runs.entry(number).or_default().push(run);
        }
        for (job, followed) in followed {
            let number = job.number();
            match (runs.get(&number).map_or(&[][..], Vec::as_slice), job) {
                ([], _) => audit.lost.push(format!(
                    "job {number} has no run: {}",
                    text(&followed.stderr)
                )),
                ([run], Work::Plain(job)) => audit.check_run(client, injector, job, run, followed),
                ([run], Work::Composite(job)) => audit.check_composite(client, job, run, followed),
                _ => audit.twice.push(format!(
                    "job {number} was submitted once and has several runs"
                )),
            }
        }

        let ledger = fs::read_to_string(client.path("ledger")).unwrap_or_default();
        let mut starts: Vec<_> = ledger.lines().collect();
        starts.sort();
        for pair in starts.windows(2) {
            if pair[0] == pair[1] {
                audit
                    .twice
                    .push(format!("job and attempt {} started twice", pair[0]));
            }
        }
        audit
    }

    fn check_run(
        &mut self,
        client: &TestHome,
        injector: &FaultInjector,
        job: &Job,
        run: &Value,
        followed: &Output,
    ) {
        let name = run["name"].as_str().unwrap();
        let attempts = run["attempts"].as_array().unwrap();
        let status = if job.exit_code == 0 {
            "Completed"
        } else {
            "Failed"
        };
        if run["exit_code"] != job.exit_code || run["status"] != status {
            self.lost
                .push(format!("{name} is {}: {}", run["status"], run["reason"]));
            return;
        }
        let hit_twice = self.check_retries(injector, job, name, attempts);

        let logs: Vec<_> = (1..=attempts.len())
            .map(|number| client.ok(&format!("job logs -n {name} --attempt {number}")))
            .collect();
        let (last, earlier) = logs.split_last().unwrap();
        client.ok(&format!("job download -n {name} -p got --overwrite"));
        let steps = client.list(&format!("job metrics -n {name} --query loss[].step||`[]`"));
        let seen = text(&followed.stdout);
        let is_cut_short =
            hit_twice.is_some_and(|index| is_log_cut_short(job, &logs, index, &seen));
        self.cut_short += usize::from(is_cut_short);

        let checks = [
            ("its log", *last == job.log(mark(last))),
            (
                "an earlier attempt's log",
                earlier
                    .iter()
                    .all(|log| job.log(mark(log)).starts_with(log)),
            ),
            (
                "what its follower saw",
                seen == logs.concat() || is_cut_short,
            ),
            (
                "its follower's exit status",
                followed.status.code() == Some((job.exit_code != 0).into()),
            ),
            (
                "its output",
                fs::read_to_string(client.path("got/artifacts/outputs/mark"))
                    .is_ok_and(|output| output.trim() == mark(last)),
            ),
            (
                "its metrics",
                steps
                    .iter()
                    .map(|step| step.as_u64().unwrap())
                    .eq(1..=STEPS),
            ),
        ];
        for (what, holds) in checks {
            if !holds {
                self.damaged
                    .push(format!("{name}: {what}\n{}", text(&followed.stderr)));
            }
        }
    }

    /// Checks that every attempt but the last had a cause to end. Returns the index of the last
    /// of them that both lost its node and saw a scheduler crash.
    fn check_retries(
        &mut self,
        injector: &FaultInjector,
        job: &Job,
        name: &str,
        attempts: &[Value],
    ) -> Option<usize> {
        let mut hit_twice = None;
        for (index, attempt) in attempts[..attempts.len() - 1].iter().enumerate() {
            let time = |key: &str| {
                let time: jiff::Timestamp = attempt[key].as_str().unwrap().parse().unwrap();
                time.as_millisecond()
            };
            let is_cause = |cause: &&RetryCause| {
                let is_hit = match cause.node {
                    Some(node) => attempt["nodes"][0] == node,
                    None => job.is_in_container,
                };
                is_hit
                    && time("assigned_at") <= cause.during.end
                    && time("ended_at") >= cause.during.start
            };
            let mut causes = injector.retry_causes.iter().filter(is_cause).peekable();
            let has_cause = causes.peek().is_some();

            let saw_a_crash = injector
                .crashes
                .iter()
                .any(|at| (time("assigned_at")..=time("ended_at")).contains(at));
            if saw_a_crash && causes.any(|cause| cause.node.is_some()) {
                hit_twice = Some(index);
            }
            // An attempt that never started its command has not run.
            if !has_cause && !attempt["started_at"].is_null() {
                self.twice.push(format!("{name}: {attempt}"));
            }
            self.retried_with_cause += usize::from(has_cause);
        }
        hit_twice
    }

    fn check_composite(
        &mut self,
        client: &TestHome,
        job: &Composite,
        run: &Value,
        followed: &Output,
    ) {
        let name = run["name"].as_str().unwrap();
        if run["status"] != "Completed" || !followed.status.success() {
            self.lost.push(format!(
                "{name}, {:?}, is {}: {}",
                job.kind, run["status"], run["reason"]
            ));
            return;
        }

        *self.compared.entry(format!("{:?}", job.kind)).or_default() += 1;
        let reused = client.list(&format!("job list -p {name} --query [?reused]"));
        self.reused_steps += reused.len();
        let has_resumed = job.kind != Kind::Resumed || run["attempts"][1].is_object();
        if !has_resumed || !job.has_right_result(client, name) {
            self.damaged
                .push(format!("{name}, {:?}: its result", job.kind));
        }
    }

    pub fn is_clean(&self) -> bool {
        [&self.lost, &self.twice, &self.damaged, &self.leaks]
            .iter()
            .all(|findings| findings.is_empty())
    }

    pub fn print(&self) {
        for (kind, count) in &self.compared {
            println!("{count:8}  results compared of the kind {kind}");
        }
        println!("{:8}  steps reused", self.reused_steps);
        println!(
            "{:8}  attempts ended by a lost node or the engine's restart, and retried",
            self.retried_with_cause
        );
        println!(
            "{:8}  of them lost the end of their log, to a scheduler's crash as well",
            self.cut_short
        );

        let kinds = [
            ("lost", &self.lost),
            ("run twice without cause", &self.twice),
            ("damaged logs, metrics, files or results", &self.damaged),
            ("leaks", &self.leaks),
        ];
        for (kind, findings) in kinds {
            println!("{:8}  {kind}", findings.len());
            for finding in findings.iter().take(10) {
                println!("            {finding}");
            }
        }
    }
}

/// A log's first line, which is new for each execution.
fn mark(log: &str) -> &str {
    log.lines().next().unwrap_or_default()
}

/// Whether the follower has seen more of attempt `index` than is stored. The end of a log is lost
/// if the scheduler crashes before storing it, and the node is lost before resending it.
fn is_log_cut_short(job: &Job, logs: &[String], index: usize, seen: &str) -> bool {
    let stored = &logs[index];
    let followed = seen
        .strip_prefix(&logs[..index].concat())
        .and_then(|rest| rest.strip_suffix(&logs[index + 1..].concat()));
    followed.is_some_and(|followed| {
        followed.len() > stored.len()
            && followed.starts_with(stored)
            && job.log(mark(followed)).starts_with(followed)
    })
}

fn leaks(client: &TestHome, site: &Site) -> Vec<String> {
    let listed = client.output("compute list-nodes -n cluster -o tsv --query [].[name,reason]");
    let nodes = text(&listed.stdout) + &text(&listed.stderr);
    let mut found: Vec<_> = nodes.lines().map(|line| format!("node {line}")).collect();

    let containers = stdout(&mut client.docker(&["ps", "--all", "--format={{.Names}}"]));
    found.extend(containers.lines().map(|name| format!("container {name}")));

    let schedulers = site.schedulers.iter().map(|scheduler| &scheduler.daemon);
    let daemons: Vec<_> = site
        .agents
        .iter()
        .chain(schedulers)
        .map(|daemon| daemon.process.0.id())
        .collect();
    let mut folders = vec!["home/nodes".to_owned(), "home/cache/pins".to_owned()];
    folders.extend(MACHINES.map(|name| format!("machines/{name}/cache/pins")));
    for home in site.schedulers.iter().map(|scheduler| &scheduler.home) {
        let left = folders
            .iter()
            .flat_map(|folder| children(home.path(folder)))
            .chain(home.attempt_folders());
        found.extend(left.map(|path| format!("folder {}", path.display())));
        for (pid, line) in home.processes() {
            if !daemons.contains(&pid) {
                found.push(format!("process {line}"));
            }
        }
    }
    found
}
