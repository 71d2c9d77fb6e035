//! What an online endpoint adds to a request.

use crate::{
    scaled,
    support::{TestHome, serving::Caller},
    table::{self, Target},
};

const SCRIPT: &str =
    "import os\ndef init(): pass\ndef run(body): return int(os.environ['RUNYARD_PORT_server'])";

pub fn measure() {
    let home = TestHome::new().with_serving_python();
    home.write("src/score.py", SCRIPT);
    let program = "environment: host\ncode_configuration: {code: src, scoring_script: score.py}";
    home.write(
        "d.yml",
        format!("name: blue\nendpoint_name: web\n{program}"),
    );
    home.ok("online-endpoint create -n web");
    home.ok("online-deployment create -f d.yml --all-traffic");

    let gateway = home.caller("web");
    let port = gateway.post("{}").json();
    let replica = Caller::new(format!("http://127.0.0.1:{port}/score"), String::new());
    let time = |caller: &Caller| {
        table::seconds(|| assert_eq!(caller.post(r#"{"data": [[1, 2, 3]]}"#).status, 200))
    };
    let [through, direct] = table::medians(
        scaled(5000),
        [&mut || time(&gateway), &mut || time(&replica)],
    );
    table::row(
        "A request to an online endpoint",
        table::duration(through),
        &[("its replica, called directly,", table::duration(direct))],
        (through - direct) * 1000.0,
        Target::AtMost(1.0, "ms added"),
    );
    home.ok("online-endpoint delete -n web");
}
