//! Machines that are attached over real SSH, or with a pasted line, each with a Docker engine of its own.

use std::process::Command;

use runyard_needs::needs;
use serde_json::{Value, json};

use crate::support::{
    GATE, assert_contains,
    bed::{self, IN_CONTAINER},
    machines::{Lab, Machine},
    stdout, text, wait_until,
    web::Recorder,
};

fn open_gates(machine: &Machine) {
    machine.sh(
        "for job in $(docker ps --quiet); do docker exec $job touch /runyard/job/work/go; done",
    );
}

fn assert_is_bare(machine: &Machine) {
    let traces = "ls -d /var/lib/runyard* /home/*/.runyard* /var/tmp/runyard* /etc/systemd/system/runyard* /etc/systemd/system/*/runyard* \
                  /home/*/.config/systemd/user/runyard*; grep -r runyard /var/spool/cron; docker ps -aq";
    machine.wait_until(&format!(
        "! pgrep -x runyard && [ -z \"$( ({traces}) 2>/dev/null)\" ]"
    ));
}

#[needs(ssh, machine)]
#[test]
fn two_machines_are_attached_and_shared_and_one_is_lost_and_the_other_detached() {
    let (lab, hook) = (
        Lab::start("node_lost_after_seconds = 8"),
        Recorder::answering(200),
    );
    let (yard, a, b) = (
        &lab.yard,
        lab.switch_on("a", "systemd"),
        lab.switch_on("b", "cron"),
    );
    lab.introduce(&a, "first", "User root");
    lab.introduce(&b, "second", "ProxyJump first");
    b.sh("echo '@daily true' | crontab -u ana -");
    let attached = yard.json("compute attach -n pool --ssh first ana@second");
    assert_eq!(
        (
            &attached["node_counts"]["idle"],
            &attached["hosts"][1]["ssh"]
        ),
        (&json!(2), &json!("ana@second"))
    );
    assert!(
        yard.json("server status")["addresses"][0]
            .as_str()
            .unwrap()
            .starts_with("https://")
    );

    b.reboot();
    a.reboot();
    for (machine, user) in [(&a, "root"), (&b, "ana")] {
        machine.wait_until(&format!("docker info && pgrep -u {user} -x runyard"));
    }
    ["a", "b"]
        .iter()
        .for_each(|node| yard.wait_for_node(node, "idle"));

    // The file says nothing of the team's machines, and each of its nodes has all the CPUs of one.
    yard.write(
        "cluster.yml",
        "name: cpu-cluster\ntype: amlcompute\nsize: Standard_F72s_v2\nmax_instances: 2",
    );
    assert_eq!(
        yard.json("compute create -f cluster.yml")["provider"],
        "pool"
    );
    let job =
        format!("hostname; [ $RUNYARD_ATTEMPT_NUMBER = 2 ] || {GATE}; echo done >outputs/result");
    let runs = [(); 2].map(|()| {
        yard.submit(
            &job,
            &format!("{IN_CONTAINER}\ncompute: azureml:cpu-cluster"),
        )
    });
    let [on_a, on_b] = &runs;
    yard.wait_for_log(on_a, "a\n");
    yard.wait_for_log(on_b, "b\n");
    assert_eq!(
        yard.json("compute list-nodes -n cpu-cluster --query [].host"),
        json!(["a", "b"])
    );
    assert!(yard.owned("containers").is_empty());

    yard.ok(&format!(
        "webhook create -n ops --events node.lost --url http://{}",
        hook.address
    ));
    lab.unplug(&b);
    assert_eq!(hook.wait_for_event("node.lost")["node"]["name"], "b");
    yard.wait_for_reason(on_b, "This is a retry");
    open_gates(&a);
    runs.iter()
        .for_each(|run| drop(yard.expect(run, "Completed")));
    assert_eq!(
        (yard.logs(on_b).as_str(), yard.attempts(on_b).len()),
        ("a\n", 2)
    );

    // Attaching again is an upgrade, under which a run goes on.
    let last = yard.submit(&job, &format!("{IN_CONTAINER}\ncompute: pool"));
    yard.wait_for_log(&last, "a\n");
    yard.ok("compute attach -n pool --ssh first");
    let detaching = yard.start("compute detach -n pool --node first");
    detaching.stderr.wait_for("Draining");
    assert_eq!(yard.node("a")["state"], "draining");
    open_gates(&a);
    assert!(detaching.finish().status.success());
    assert_eq!(
        (
            yard.wait(&last)["attempts"].as_array().unwrap().len(),
            yard.node("a")
        ),
        (1, Value::Null)
    );
    assert!(yard.file_paths(&last).contains(&"outputs/result".into()));
    assert_is_bare(&a);

    yard.write(
        "ssh_config",
        yard.read("ssh_config")
            .replace("ProxyJump first", "ProxyCommand false"),
    );
    assert_contains(
        yard.refused("compute detach -n pool", 1),
        &["connecting over SSH", "--force"],
    );
    let forced = yard.output("compute detach -n pool --force");
    assert_contains(
        text(&forced.stderr),
        &["--uninstall", "Deleted compute pool"],
    );
    assert_contains(b.sh("crontab -u ana -l"), &["@daily true", "@reboot"]);
    b.sh("su ana -c 'folder=$(echo ~/.runyard-agent-*); $folder/runyard agent --uninstall --dir $folder'");
    assert_is_bare(&b);
    assert_eq!(b.sh("crontab -u ana -l"), "@daily true\n");
}

#[needs(ssh, machine)]
#[test]
fn a_failure_names_its_step_and_its_remedy_and_one_pasted_line_adds_a_machine() {
    let lab = Lab::start("");
    let (yard, machine) = (&lab.yard, lab.switch_on("box", "systemd"));
    let refusal =
        |destination: &str| yard.refused(&format!("compute attach -n pool --ssh {destination}"), 1);
    assert_contains(
        refusal(&format!("root@{}", machine.address)),
        &["Host key verification failed", "once, and check the key"],
    );
    lab.introduce(&machine, "box", "");
    assert_contains(
        refusal("nobody@box"),
        &["connecting over SSH", "ssh-copy-id nobody@box"],
    );
    assert_contains(
        refusal("guest@box"),
        &["checking Docker", "the group `docker`"],
    );
    assert_contains(
        yard.refused("compute attach --ssh=-oProxyCommand=id", 2),
        &["cannot be a machine's address"],
    );
    for (program, behaviour, step) in [
        (
            "uname",
            "echo Linux riscv64",
            "checking the architecture: this is Linux riscv64",
        ),
        (
            "curl",
            "exec /usr/bin/curl --connect-to ::127.0.0.1:1 \"$@\"",
            "reaching the scheduler at https://",
        ),
        (
            "chmod",
            "echo \"echo version GLIBC_2.99 not found; exit 1\" >$2; exec /usr/bin/chmod \"$@\"",
            "checking glibc",
        ),
    ] {
        machine.sh(&format!("printf '#!/bin/sh\\n%s' '{behaviour}' >/usr/local/bin/{program}; /usr/bin/chmod +x /usr/local/bin/{program}"));
        assert_contains(refusal("ana@box"), &[step, "hint: "]);
        machine.sh(&format!("rm /usr/local/bin/{program}"));
    }
    assert_is_bare(&machine);

    yard.write("vm.yml", "name: vm\ntype: virtualmachine\nresource_id: /subscriptions/s/virtualMachines/box\nssh_settings: {admin_username: ana}");
    assert_eq!(
        yard.json("compute attach -f vm.yml")["type"],
        "virtualmachine"
    );
    assert_eq!(
        yard.complete("hostname", &format!("{IN_CONTAINER}\ncompute: azureml:vm")),
        "box\n"
    );
    assert_contains(
        refusal("ana@box"),
        &["already the node box of another compute"],
    );
    yard.ok("compute detach -n vm");
    assert_is_bare(&machine);

    let line = yard.ok("compute join-token -n pool --line");
    let misled = machine
        .command(&line.replacen("sha256//", "sha256//A", 1))
        .output()
        .unwrap();
    assert_contains(text(&misled.stderr), &["pinned public key"]);
    let installed: Value = serde_json::from_str(&machine.sh(&line)).unwrap();
    assert_eq!(installed["service"], "systemd");
    yard.wait_for_node("box", "idle");
    let doctor = format!(
        "{0}/runyard doctor --dir {0} --query \"[?check != 'disk'].status\" -o tsv",
        installed["dir"].as_str().unwrap()
    );
    assert_eq!(machine.sh(&doctor), "ok\nok\nok\nok\n");
    assert_eq!(yard.complete("hostname", IN_CONTAINER), "box\n");
    assert_contains(
        yard.refused(
            &format!(
                "job create -f {}",
                yard.job("true", "environment: host\ncompute: local")
            ),
            1,
        ),
        &["run_jobs_here"],
    );

    machine.sh("systemctl stop docker.socket docker");
    let sick = machine.command(&doctor).output().unwrap();
    assert_eq!(
        (sick.status.code(), text(&sick.stdout).as_str()),
        (Some(1), "failed\nok\nok\nok\n")
    );
    yard.ok("compute remove-node -n pool --node box");
    wait_until("the service to rest", || {
        machine.sh("systemctl is-active 'runyard-*' || true").trim() != "active"
    });
}

#[needs(ssh, machine)]
#[test]
fn a_notebook_of_the_first_sdk_attaches_prepares_and_removes_a_machine() {
    let lab = Lab::start("");
    let (yard, machine) = (&lab.yard, lab.switch_on("box", "cron"));
    lab.introduce(&machine, "box", "");
    let script = r#"
import os, sys
os.symlink(sys.argv[2], "bin/runyard")
from runyard.v1 import *
experiment, config = Experiment(Workspace(), "old"), RunConfiguration()
config.target = RemoteTarget("vm", "box:22", "ana", private_key_file="key")
config.environment = Environment.from_docker_image("busybox", sys.argv[1])
attach_legacy_compute_target(experiment, ".", config.target)
print(prepare_compute_target(experiment, ".", config).wait().attempts[0]["nodes"])
remove_legacy_compute_target(experiment, ".", "vm")
"#;
    let mut python = Command::new("python3");
    python
        .args(["-B", "-c", script, bed::IMAGE])
        .env("PYTHONPATH", bed::repository().join("python/client"));
    assert_eq!(
        stdout(&mut yard.wrapped(python, &yard.command(""))),
        "['box']\n"
    );
    assert_is_bare(&machine);
}
