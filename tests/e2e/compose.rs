//! deploy/compose, started as docs/install.md says.

use std::process::Command;

use runyard_needs::needs;

use crate::support::{
    GATE, TestHome, assert_contains,
    components::{self, IN_CONTAINER, tool},
    lines, machines,
    services::{PASSWORD, free_port},
    stdout, text, wait_until,
};

struct Project {
    image: String,
    /// Holds the `.env` and the configuration, and is a user's home.
    home: TestHome,
    nodes: tempfile::TempDir,
}

impl Project {
    fn new() -> Self {
        let name = format!("runyard-test-{:08x}", rand::random::<u32>());
        let project = Self {
            image: format!("localhost/{name}"),
            home: TestHome::new(),
            nodes: tempfile::tempdir().unwrap(),
        };
        components::build_own_image(&project.image);
        let debian = machines::image();
        let tools = components::repository().join(".tools");
        let listen = format!("127.0.0.1:{}", free_port());
        let config =
            std::fs::read_to_string(components::repository().join("deploy/compose/config.toml"))
                .unwrap();
        project
            .home
            .write("config.toml", config.replace("127.0.0.1:7070", &listen));
        let settings = format!(
            "COMPOSE_PROJECT_NAME={name}\nRUNYARD_IMAGE={}\nRUNYARD_LISTEN={listen}\nRUNYARD_NODES={}\nTOOLS={}\n\
             POSTGRES_PASSWORD={PASSWORD}\nS3_PASSWORD={PASSWORD}\nPOSTGRES_IMAGE={debian}\nMINIO_IMAGE={debian}",
            project.image,
            project.nodes.path().display(),
            tools.display()
        );
        project.home.write(".env", settings);
        project
    }

    fn compose(&self, arguments: &str) -> Command {
        let mut command = Command::new(tool("docker-compose"));
        for file in ["deploy/compose/compose.yml", "tests/fixtures/compose.yml"] {
            command
                .arg("--file")
                .arg(components::repository().join(file));
        }
        command
            .arg("--project-directory")
            .arg(self.home.path(""))
            .args(arguments.split(' '));
        command
    }
}

impl Drop for Project {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!(
                "{}",
                text(&self.compose("logs --tail 20").output().unwrap().stdout)
            );
            self.home.output("job cancel -n hardy");
        }
        let _ = self.compose("down --volumes --timeout 1").output();
        let _ = Command::new("docker").args(["rmi", &self.image]).output();
    }
}

#[needs(ssh, machine, compose)]
#[test]
fn a_scheduler_on_postgres_and_s3_runs_jobs_on_two_agents() {
    let project = Project::new();
    let home = &project.home;
    stdout(&mut project.compose("up --wait scheduler"));
    let login = stdout(
        &mut project
            .compose("exec -T scheduler runyard token create --user admin --query login -o tsv"),
    );
    home.piped("login", &login);
    home.ok("compute create -n boxes --type attached");
    stdout(project.compose("up --detach").env(
        "RUNYARD_JOIN",
        home.ok("compute join-token -n boxes").trim(),
    ));
    wait_until("both agents", || {
        home.json("compute show -n boxes")["node_counts"]["idle"] == 2
    });

    let command = format!("seq 3; {GATE}; seq 4 6; echo kept >outputs/result");
    home.create(
        "hardy",
        &format!("command: {command}\ncompute: boxes\n{IN_CONTAINER}"),
    );
    home.wait_for_log("hardy", "3\n");
    let other = home.submit("true", &format!("compute: boxes\n{IN_CONTAINER}"));
    home.expect(&other, "Completed");
    assert_ne!(
        home.attempts(&other)[0]["nodes"],
        home.attempts("hardy")[0]["nodes"]
    );

    // As for an upgrade, with no join token any more.
    stdout(&mut project.compose("up --wait --force-recreate --no-deps scheduler agent-1 agent-2"));
    wait_until("its end", || {
        home.output("job connect-ssh -n hardy -- touch go");
        home.show("hardy")["status"] == "Completed"
    });
    assert_eq!(home.logs("hardy"), lines(1..=6));
    assert_eq!(home.attempts("hardy").len(), 1);
    assert_eq!(home.artifact("hardy", "outputs/result"), "kept\n");
    assert_contains(
        stdout(&mut project.compose("exec -T s3 ls /data/runyard")),
        &["blobs"],
    );

    let count = stdout(
        project
            .compose("exec -T postgres psql -U runyard -tAc")
            .arg("SELECT count(*) FROM runs"),
    );
    assert_eq!(count, "2\n");
}
