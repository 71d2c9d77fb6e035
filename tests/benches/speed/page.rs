//! What the web page waits for, with very many runs and a very long log.

use std::time::Duration;

use futures::{StreamExt, stream};
use serde_json::{Value, json};

use crate::{
    scaled,
    site::{ON_HOST, Site},
    support::TestHome,
    table::{Target, duration, medians, row, seconds},
};

/// Calls over one connection, as a browser does.
struct Browser {
    runtime: tokio::runtime::Runtime,
    client: reqwest::Client,
    url: String,
    token: String,
}

impl Browser {
    fn of(home: &TestHome) -> Self {
        runyard_client::tls::install_provider();
        Self {
            runtime: tokio::runtime::Runtime::new().unwrap(),
            client: reqwest::Client::builder()
                .no_proxy()
                .timeout(Duration::from_secs(600))
                .build()
                .unwrap(),
            url: format!("http://{}", home.read("home/listen")),
            token: home.read("home/token").trim().into(),
        }
    }

    async fn post(&self, path: &str, body: &Value) -> Value {
        let request = self
            .client
            .post(format!("{}{path}", self.url))
            .bearer_auth(&self.token)
            .body(body.to_string());
        let text = request
            .send()
            .await
            .unwrap()
            .error_for_status()
            .unwrap()
            .text()
            .await
            .unwrap();
        serde_json::from_str(text.lines().next().unwrap()).unwrap()
    }

    fn call(&self, method: &str, request: &Value) -> Value {
        self.runtime
            .block_on(self.post(&format!("/ui/call/{method}"), request))["reply"]
            .take()
    }

    /// Each run has three metrics and two parameters.
    fn add_runs(&self, numbers: std::ops::Range<u64>) {
        let add = async |number: u64| {
            let create = json!({"experiment_id": "0", "run_name": format!("run-{number}-of-many")});
            let made = self.post("/api/2.0/mlflow/runs/create", &create).await;
            let run_id = &made["run"]["info"]["run_id"];
            let value = (number * 7919 % 100_003) as f64 / 1000.0;
            let metrics = ["loss", "accuracy", "f1"]
                .map(|key| json!({"key": key, "value": value, "timestamp": 1}));
            let params =
                ["rate", "depth"].map(|key| json!({"key": key, "value": value.to_string()}));
            let batch = json!({"run_id": run_id, "metrics": metrics, "params": params});
            self.post("/api/2.0/mlflow/runs/log-batch", &batch).await;
        };
        self.runtime
            .block_on(stream::iter(numbers).for_each_concurrent(32, add));
    }
}

pub fn of_many_runs() {
    let site = Site::start();
    let count = scaled(100_000).max(20);
    let browser = Browser::of(&site.home);
    let searches = [
        ("the newest", json!({})),
        ("those with a word", json!({"words": ["run-1-of"]})),
        (
            "the best by a metric",
            json!({"order_by": "RUN_FIELD_METRIC", "order_key": "loss"}),
        ),
        (
            "the first by a parameter",
            json!({"order_by": "RUN_FIELD_PARAMETER", "order_key": "rate"}),
        ),
    ];
    let [small, large] = [0..count / 10, count / 10..count].map(|numbers| {
        let total = numbers.end;
        browser.add_runs(numbers);
        searches.each_ref().map(|(_, request)| {
            let expected = if request["words"].is_null() { total } else { 1 };
            let search =
                || assert_eq!(browser.call("Views/SearchRuns", request)["total"], expected);
            medians(scaled(11), [&mut || seconds(search)])[0]
        })
    });

    for (index, (what, _)) in searches.iter().enumerate() {
        let small = small[index];
        let large = large[index];
        let work = format!("A page of {count} runs: {what}");
        let others = [("at a tenth", duration(small))];
        row(
            &work,
            duration(large),
            &others,
            large / small,
            Target::AtMost(10.0, "× that at a tenth"),
        );
    }
}

pub fn of_a_long_log() {
    let site = Site::start();
    let bytes = scaled(1_000_000_000);
    let browser = Browser::of(&site.home);
    let print = |bytes: u64| format!("seq {bytes} | head -c {bytes}; echo needle");
    let short = site.home.submit(&print(bytes / 10), ON_HOST);
    let long = site.home.submit(&print(bytes), ON_HOST);
    for name in [&short, &long] {
        site.home.expect(name, "Completed");
    }
    site.shell(&format!("({}) >copy", print(bytes)));

    let jump = |name: &str, length: u64| {
        let request =
            json!({"name": name, "offset": rand::random_range(0..length), "max_bytes": 32 << 10});
        seconds(|| assert_eq!(browser.call("Runs/ReadLog", &request)["length"], length + 7))
    };
    let [small, large] = medians(
        scaled(31),
        [&mut || jump(&short, bytes / 10), &mut || jump(&long, bytes)],
    );
    let work = format!("Any place in a log of {bytes} bytes");
    let others = [("at a tenth", duration(small))];
    row(
        &work,
        duration(large),
        &others,
        large / small,
        Target::AtMost(1.5, "× that at a tenth"),
    );

    let search = || {
        let mut reply = json!({"offset": 0, "found": false, "reached_end": false});
        while reply["found"] == false && reply["reached_end"] == false {
            let request =
                json!({"from": {"run": long, "offset": reply["offset"]}, "text": "NEEDLE"});
            reply = browser.call("Views/SearchLog", &request);
        }
        assert_eq!(reply["found"], true);
        assert_eq!(reply["offset"], json!(bytes));
    };
    let [own, grep] = medians(
        scaled(3),
        [&mut || seconds(search), &mut || {
            seconds(|| site.shell("grep -ic NEEDLE copy"))
        }],
    );
    row(
        "Searching all of it",
        duration(own),
        &[("`grep -i`", duration(grep))],
        own / grep,
        Target::AtMost(3.0, "× `grep -i`"),
    );
}
