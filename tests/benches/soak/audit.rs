//! What the soak has left, against what it should have.

use std::{collections::BTreeMap, fs, process::Output};

use serde_json::Value;

use crate::{
    faults::{Excuse, Storm},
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
    pub fn of(client: &TestHome, site: &Site, storm: &Storm, followed: &[(&Work, Output)]) -> Self {
        let mut audit = Self::default();
        eventually(|| {
            audit.leaks = leaks(client, site);
            audit.leaks.is_empty()
        });
        let mut runs = BTreeMap::<usize, Vec<Value>>::new();
        for run in client.list("job list --all-results") {
            runs.entry(run["display_name"].as_str().unwrap().parse().unwrap())
                .or_default()
                .push(run);
        }
        for (job, followed) in followed {
            let number = job.number();
            match (runs.get(&number).map_or(&[][..], Vec::as_slice), job) {
                ([], _) => audit.lost.push(format!(
                    "job {number} has no run: {}",
                    text(&followed.stderr)
                )),
                ([run], Work::Plain(job)) => audit.check_run(client, storm, job, run, followed),
                ([run], Work::Composite(job)) => audit.check_composite(client, job, run, followed),
                _ => audit.twice.push(format!(
                    "job {number} was submitted once and has several runs"
                )),
            }
        }
        let ledger = fs::read_to_string(client.path("ledger")).unwrap_or_default();
        let mut starts: Vec<_> = ledger.lines().collect();
        starts.sort();
        audit.twice.extend(
            starts
                .windows(2)
                .filter(|pair| pair[0] == pair[1])
                .map(|pair| format!("job and attempt {} started twice", pair[0])),
        );
        audit
    }

    fn check_run(
        &mut self,
        client: &TestHome,
        storm: &Storm,
        job: &Job,
        run: &Value,
        followed: &Output,
    ) {
        let (name, attempts) = (
            run["name"].as_str().unwrap(),
            run["attempts"].as_array().unwrap(),
        );
        if run["exit_code"] != job.exit_code
            || run["status"]
                != if job.exit_code == 0 {
                    "Completed"
                } else {
                    "Failed"
                }
        {
            return self
                .lost
                .push(format!("{name} is {}: {}", run["status"], run["reason"]));
        }
        let mut struck_twice = None;
        for (index, attempt) in attempts[..attempts.len() - 1].iter().enumerate() {
            let time = |key: &str| {
                attempt[key]
                    .as_str()
                    .unwrap()
                    .parse::<jiff::Timestamp>()
                    .unwrap()
                    .as_millisecond()
            };
            let is_cause = |excuse: &&Excuse| {
                let is_hit = excuse
                    .node
                    .map_or(job.is_in_container, |node| attempt["nodes"][0] == node);
                is_hit
                    && time("assigned_at") <= excuse.during.end
                    && time("ended_at") >= excuse.during.start
            };
            let mut causes = storm.excuses.iter().filter(is_cause).peekable();
            let has_cause = causes.peek().is_some();
            let saw_a_crash = storm
                .crashes
                .iter()
                .any(|at| (time("assigned_at")..=time("ended_at")).contains(at));
            if saw_a_crash && causes.any(|excuse| excuse.node.is_some()) {
                struck_twice = Some(index);
            }
            // One that never started its command has not run.
            if !has_cause && !attempt["started_at"].is_null() {
                self.twice.push(format!("{name}: {attempt}"));
            }
            self.retried_with_cause += usize::from(has_cause);
        }

        let logs: Vec<_> = (1..=attempts.len())
            .map(|number| client.ok(&format!("job logs -n {name} --attempt {number}")))
            .collect();
        let mark = |log: &str| log.lines().next().unwrap_or_default().to_owned();
        let (last, earlier) = logs.split_last().unwrap();
        client.ok(&format!("job download -n {name} -p got --overwrite"));
        let steps = client.list(&format!("job metrics -n {name} --query loss[].step||`[]`"));
        let seen = text(&followed.stdout);
        // The end of a log is lost if the scheduler crashes before storing it, and the node is lost before resending it.
        let is_cut_short = struck_twice.is_some_and(|index| {
            let own = seen
                .strip_prefix(&logs[..index].concat())
                .and_then(|it| it.strip_suffix(&logs[index + 1..].concat()));
            own.is_some_and(|own| {
                own.len() > logs[index].len()
                    && own.starts_with(&logs[index])
                    && job.log(&mark(own)).starts_with(own)
            })
        });
        self.cut_short += usize::from(is_cut_short);
        let checks = [
            ("its log", *last == job.log(&mark(last))),
            (
                "an earlier attempt's log",
                earlier
                    .iter()
                    .all(|log| job.log(&mark(log)).starts_with(log)),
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
                    .is_ok_and(|it| it.trim() == mark(last)),
            ),
            (
                "its metrics",
                steps
                    .iter()
                    .map(|step| step.as_u64().unwrap())
                    .eq(1..=STEPS),
            ),
        ];
        for (what, _) in checks.iter().filter(|(_, holds)| !holds) {
            self.damaged
                .push(format!("{name}: {what}\n{}", text(&followed.stderr)));
        }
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
            return self.lost.push(format!(
                "{name}, {:?}, is {}: {}",
                job.kind, run["status"], run["reason"]
            ));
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
        self.compared
            .iter()
            .for_each(|(kind, count)| println!("{count:8}  results compared of the kind {kind}"));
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
            findings
                .iter()
                .take(10)
                .for_each(|finding| println!("            {finding}"));
        }
    }
}

fn leaks(client: &TestHome, site: &Site) -> Vec<String> {
    let listed = client.output("compute list-nodes -n cluster -o tsv --query [].[name,reason]");
    let mut found: Vec<_> = (text(&listed.stdout) + &text(&listed.stderr))
        .lines()
        .map(|line| format!("node {line}"))
        .collect();
    found.extend(
        stdout(&mut client.docker(&["ps", "--all", "--format={{.Names}}"]))
            .lines()
            .map(|name| format!("container {name}")),
    );
    let daemons: Vec<_> = site
        .agents
        .iter()
        .chain(site.schedulers.iter().map(|it| &it.daemon))
        .map(|it| it.process.0.id())
        .collect();
    for home in site.schedulers.iter().map(|scheduler| &scheduler.home) {
        let folders = ["home/nodes".into(), "home/cache/pins".into()]
            .into_iter()
            .chain(MACHINES.map(|name| format!("machines/{name}/cache/pins")));
        let left = folders
            .flat_map(|folder: String| children(home.path(&folder)))
            .chain(home.attempt_folders());
        found.extend(left.map(|path| format!("folder {}", path.display())));
        found.extend(
            home.processes()
                .iter()
                .filter(|(pid, _)| !daemons.contains(pid))
                .map(|(_, line)| format!("process {line}")),
        );
    }
    found
}
