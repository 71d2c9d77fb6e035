//! The runs. Each leaves marks by which a gap, a repeat or a mix of two executions shows.

use std::process::Output;

use rand::{RngExt, rngs::StdRng, seq::IndexedRandom};

use crate::{
    results::Composite,
    support::{TestHome, components, lines},
};

pub const STEPS: u64 = 4;

/// One job in so many is a pipeline, a parallel step or a run that resumes.
const COMPOSITE_EVERY: usize = 6;

pub enum Work {
    Plain(Job),
    Composite(Composite),
}

impl Work {
    pub fn draw(number: usize, random: &mut StdRng) -> Self {
        if !number.is_multiple_of(COMPOSITE_EVERY) {
            return Self::Plain(Job::draw(number, random));
        }
        let kind = Composite::KINDS[number / COMPOSITE_EVERY % Composite::KINDS.len()];
        Self::Composite(Composite::draw(number, kind, random))
    }

    pub fn number(&self) -> usize {
        match self {
            Self::Plain(job) => job.number,
            Self::Composite(job) => job.number,
        }
    }

    pub fn submit_and_follow(&self, client: &TestHome) -> Output {
        match self {
            Self::Plain(job) => job.submit_and_follow(client),
            Self::Composite(job) => job.submit_and_follow(client),
        }
    }
}

pub struct Job {
    pub number: usize,
    pub is_in_container: bool,
    pub exit_code: i32,
    compute: &'static str,
    lines_a_step: u64,
}

impl Job {
    fn draw(number: usize, random: &mut StdRng) -> Self {
        Self {
            number,
            is_in_container: random.random(),
            exit_code: if random.random_bool(0.1) { 3 } else { 0 },
            compute: ["pool", "cluster"].choose(random).unwrap(),
            lines_a_step: *[1, 100, 100, 30_000].choose(random).unwrap(),
        }
    }

    /// `mark` is new for each execution.
    pub fn log(&self, mark: &str) -> String {
        format!("{mark}\n{}{mark}\n", lines(1..=STEPS * self.lines_a_step))
    }

    /// The same command a person would use, which must ride out every fault by itself.
    pub fn submit_and_follow(&self, client: &TestHome) -> Output {
        let Self {
            number,
            exit_code,
            compute,
            lines_a_step: count,
            ..
        } = self;
        let (environment, wget, ledger) = if self.is_in_container {
            (components::IN_CONTAINER, "wget".into(), "/dev/null".into())
        } else {
            let wget = format!("'{}' wget", components::tool("busybox").display());
            (components::ON_HOST, wget, client.path("ledger"))
        };

        // The script repeats a call that broke, as MLflow's clients do.
        let command = format!(
            r#"mark=$(cat /proc/sys/kernel/random/uuid); echo $mark; echo {number} $RUNYARD_ATTEMPT_NUMBER >>'{}'
            for step in $(seq {STEPS}); do
                seq $((step * {count} - {count} + 1)) $((step * {count}))
                metric='{{"run_id": "'$MLFLOW_RUN_ID'", "key": "loss", "value": 1, "timestamp": 1, "step": '$step'}}'
                until {wget} -Y off -qO /dev/null --header "authorization: Bearer $MLFLOW_TRACKING_TOKEN" --post-data "$metric" \
                    $MLFLOW_TRACKING_URI/api/2.0/mlflow/runs/log-metric 2>/dev/null; do sleep 0.2; done
                sleep 0.4
            done
            echo $mark | tee outputs/mark; exit {exit_code}"#,
            ledger.display()
        );
        let rest = format!(
            "{environment}\ncompute: {compute}\ndisplay_name: '{number}'\nresources: {{cpu: 0.4}}"
        );
        let file = client.job(&command, &rest);
        client
            .start(&format!("job create --stream -f {file}"))
            .finish_or_end()
    }
}
