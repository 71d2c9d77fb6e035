//! Jobs whose result is put together from several runs or attempts, and is known in advance.

use std::{fs, process::Output};

use rand::{RngExt, rngs::StdRng, seq::IndexedRandom};

use crate::support::{TestHome, components, lines};

const FILES: u64 = 12;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Pipeline,
    Parallel,
    Resumed,
}

pub struct Composite {
    pub number: usize,
    pub kind: Kind,
    environment: &'static str,
    compute: &'static str,
    /// The first row. It has few possible values, so that pipelines often reuse their first step.
    first: u64,
}

impl Composite {
    pub const KINDS: [Kind; 3] = [Kind::Pipeline, Kind::Parallel, Kind::Resumed];

    pub fn draw(number: usize, kind: Kind, random: &mut StdRng) -> Self {
        Self {
            number,
            kind,
            environment: [components::IN_CONTAINER, components::ON_HOST]
                .choose(random)
                .unwrap(),
            compute: ["pool", "cluster"].choose(random).unwrap(),
            first: 100 * random.random_range(1..=8),
        }
    }

    /// What every kind leaves in the file `rows` of its output `result`.
    fn rows(&self) -> String {
        lines(self.first..=self.first + FILES - 1)
    }

    pub fn submit_and_follow(&self, client: &TestHome) -> Output {
        let file = format!("job-of-{}.yml", self.number);
        let yaml = format!(
            "display_name: '{}'\ncompute: {}\n{}",
            self.number,
            self.compute,
            self.job(client)
        );
        client.write(&file, yaml);
        client
            .start(&format!("job create --stream -f {file}"))
            .finish_or_end()
    }

    fn job(&self, client: &TestHome) -> String {
        let Self {
            number,
            environment,
            first,
            ..
        } = self;
        let last = first + FILES - 1;
        // The next step finds its files only by way of links.
        let split = format!(
            r#"type: pipeline
outputs: {{result: }}
jobs:
  split:
    {environment}
    resources: {{cpu: 0.4}}
    outputs: {{parts: }}
    command: |
      cd "${{{{outputs.parts}}}}"; mkdir real linked empty
      for n in $(seq {first} {last}); do echo $n >real/$n; ln -s ../real/$n linked/$n; sleep 0.1; done
"#
        );
        match self.kind {
            Kind::Pipeline => format!(
                r#"{split}  join:
    {environment}
    resources: {{cpu: 0.4}}
    inputs: {{parts: '${{{{parent.jobs.split.outputs.parts}}}}', job: {number}}}
    outputs: {{result: '${{{{parent.outputs.result}}}}'}}
    command: cd "${{{{inputs.parts}}}}"; test -d empty; sleep 1; cat linked/* >"${{{{outputs.result}}}}/rows""#
            ),
            Kind::Parallel => {
                let score = "import time\ndef init(): pass\ndef run(paths):\n    time.sleep(0.3)\n    return [int(open(path).read()) for path in paths]";
                client.write(
                    &format!("code-of-{number}/score.py"),
                    format!("# {number}\n{score}"),
                );
                for row in *first..=last {
                    client.write(&format!("data-of-{number}/{row}"), row.to_string());
                }
                format!(
                    r#"type: pipeline
outputs: {{result: }}
jobs:
  score:
    type: parallel
    inputs: {{data: {{type: uri_folder, path: data-of-{number}}}}}
    outputs: {{result: '${{{{parent.outputs.result}}}}'}}
    input_data: ${{{{inputs.data}}}}
    resources: {{instance_count: 2, cpu: 0.4}}
    max_concurrency_per_instance: 1
    retry_settings: {{timeout: 600}}
    task:
      type: run_function
      code: code-of-{number}
      entry_script: score.py
      environment: host
      append_row_to: ${{{{outputs.result}}}}/rows"#
                )
            }
            // The command kills itself halfway, right after a checkpoint. A row from nothing or from a torn file would show.
            Kind::Resumed => format!(
                r#"{environment}
resources: {{cpu: 0.4}}
resume: true
retries: 9
outputs: {{result: }}
command: |
  rows="${{{{outputs.result}}}}/rows"; touch "$rows"
  for n in $(seq $(({first} + $(wc -l <"$rows"))) {last}); do
    (cat "$rows"; echo $n) >next; mv next "$rows"
    if [ $n = {} ]; then kill -9 $$; fi
    sleep 0.15
  done"#,
                first + FILES / 2
            ),
        }
    }

    pub fn has_right_result(&self, client: &TestHome, run: &str) -> bool {
        client.ok(&format!(
            "job download -n {run} --output-name result -p got --overwrite"
        ));
        fs::read_to_string(client.path("got/named-outputs/result/rows"))
            .is_ok_and(|rows| rows == self.rows())
    }
}
