//! CPU, memory and shared memory.

use std::{collections::BTreeSet, fs};

use runyard_needs::needs;

use crate::support::{
    GATE, TestHome, assert_contains,
    components::{self, IN_CONTAINER, ON_HOST},
    tap::SocketTap,
    wait_for, wait_until,
};

/// Fills a buffer of 200 MiB, again and again.
const HOG: &str = "dd if=/dev/zero of=/dev/null bs=200M";

#[needs(docker)]
#[test]
fn only_a_run_that_passes_its_memory_limit_is_told_so() {
    let home = TestHome::with_config("cancel_grace_seconds = 1");
    for environment in [IN_CONTAINER, ON_HOST] {
        let submit = |command: &str| {
            home.submit(
                command,
                &format!("{environment}\nresources: {{memory: 64m}}"),
            )
        };
        for (command, code) in [
            (format!("exec {HOG}"), 137),
            (format!("{HOG} || exit 3"), 3),
        ] {
            // On a busy machine the shell may not exit by itself in the half second that it has.
            wait_until(&format!("`{command}` to exit with {code}"), || {
                let name = submit(&command);
                assert_contains(home.expect(&name, "Failed"), &["memory", "64 MiB"]);
                home.show(&name)["exit_code"] == code
            });
        }
        assert_eq!(
            home.expect(&submit("exit 137"), "Failed"),
            "The command exited with code 137 (SIGKILL)."
        );

        let stubborn = submit("trap '' TERM; echo up; while true; do sleep 1; done");
        home.wait_for_log(&stubborn, "up");
        home.ok(&format!("job cancel -n {stubborn}"));
        assert_eq!(
            home.expect(&stubborn, "Canceled"),
            "Canceled on request. The command exited with code 137 (SIGKILL)."
        );
    }
    home.assert_nothing_is_left();
}

#[needs(docker)]
#[test]
fn shared_memory_is_ample_by_default_and_a_full_one_names_its_key() {
    let home = TestHome::new();
    let fill = "dd if=/dev/zero of=/dev/shm/block bs=1M count=256";
    home.complete(fill, IN_CONTAINER);
    let cramped = home.submit(
        fill,
        &format!("{IN_CONTAINER}\nresources: {{shm_size: 64m}}"),
    );
    assert_contains(
        home.expect(&cramped, "Failed"),
        &["/dev/shm", "64 MiB", "resources.shm_size"],
    );
}

#[needs(docker)]
#[test]
fn a_cpu_share_is_a_limit() {
    let home = TestHome::new();
    let quota = "cat /sys/fs/cgroup/cpu.max 2>/dev/null || cat /sys/fs/cgroup/cpu/cpu.cfs_quota_us";
    let log = home.complete(quota, &format!("{IN_CONTAINER}\nresources: {{cpu: 500m}}"));
    assert_eq!(log.split_whitespace().next(), Some("50000"));
    assert_eq!(
        home.complete(
            "OMP_NUM_THREADS= nproc",
            &format!("{ON_HOST}\nresources: {{cpu: 1}}")
        ),
        "1\n"
    );
}

#[needs(docker)]
#[test]
fn what_a_run_uses_is_sampled() {
    let home = TestHome::with_config("sample_seconds = 1");
    for environment in [IN_CONTAINER, ON_HOST] {
        let name = home.submit(
            &format!("dd if=/dev/zero of=/dev/null bs=50M & {GATE}"),
            environment,
        );
        let samples = wait_for("samples that show the work", || {
            let samples = home.json(&format!("job metrics --system -n {name}"));
            let last = |metric: &str| samples[metric].as_array()?.last()?["value"].as_f64();
            (last("memory_bytes")? > f64::from(50 << 20) && last("cpus")? > 0.0).then_some(samples)
        });
        assert!(samples["disk_free_bytes"][0]["value"].as_f64() > Some(0.0));
        assert_eq!(
            home.json(&format!("job metrics -n {name}")),
            serde_json::json!({})
        );
        home.open_gates();
        home.expect(&name, "Completed");
    }
}

#[needs(docker)]
#[test]
fn an_engine_that_gives_no_figures_is_named_and_the_rest_is_still_sampled() {
    let home = TestHome::with_config("sample_seconds = 1");
    let socket = home.path("engine.sock");
    let _tap = SocketTap::hiding(&socket, components::docker_socket(), Some("/stats?"));
    let home = home.with_variable("DOCKER_HOST", format!("unix://{}", socket.display()));
    let name = home.submit(GATE, IN_CONTAINER);
    let samples = || home.json(&format!("job metrics --system -n {name}"));
    wait_until("samples", || {
        samples()["disk_free_bytes"]
            .as_array()
            .is_some_and(|points| points.len() > 2)
    });
    assert!(samples()["memory_bytes"].is_null());

    home.open_gates();
    let followed = home
        .command(&format!("job stream -n {name}"))
        .output()
        .unwrap();
    assert_contains(
        crate::support::text(&followed.stderr),
        &["does not say what the command uses"],
    );
}

/// The parser's own tests cover both versions of cgroups. This checks it against the machine's real tree.
#[needs(root)]
#[test]
fn a_node_offers_no_more_than_its_control_groups_ancestors_allow() {
    let home = TestHome::new();
    let name = format!("runyard-test-{}", std::process::id());
    let limits: &[_] = if fs::exists("/sys/fs/cgroup/cgroup.controllers").unwrap() {
        &[
            ("", "cpu.max", "50000 100000"),
            ("", "memory.max", "536870912"),
        ]
    } else {
        &[
            ("cpu", "cpu.cfs_quota_us", "50000"),
            ("memory", "memory.limit_in_bytes", "536870912"),
        ]
    };
    let parent = |controller: &str| format!("/sys/fs/cgroup/{controller}/{name}");
    let mut script = String::new();
    for (controller, file, limit) in limits {
        fs::create_dir_all(parent(controller) + "/child").unwrap();
        fs::write(format!("{}/{file}", parent(controller)), limit).unwrap();
        script += &format!("echo $$ >{}/child/cgroup.procs && ", parent(controller));
    }

    let confined = home.command("compute create -n confined --min-instances 1 --size machine");
    let mut shell = std::process::Command::new("sh");
    shell
        .args(["-c", &format!("{script}exec \"$@\""), "sh"])
        .arg(confined.get_program())
        .args(confined.get_args());
    crate::support::stdout(shell.env("RUNYARD_HOME", home.path("home")));

    let machine = wait_for("the node", || {
        let nodes = home.list("compute list-nodes -n confined");
        let machine = &nodes.first()?["machine"];
        (!machine.is_null()).then(|| machine.clone())
    });
    home.assert_nothing_is_left();
    for (controller, ..) in limits {
        let _ = fs::remove_dir(parent(controller) + "/child")
            .and_then(|()| fs::remove_dir(parent(controller)));
    }
    assert_eq!(machine["cpus"].as_f64(), Some(0.5));
    assert_eq!(machine["memory"].as_u64(), Some(512 << 20));
}

#[test]
fn plain_processes_get_different_cpus_while_there_are_enough() {
    let home = TestHome::new();
    let cpus = std::thread::available_parallelism().unwrap().get().min(4);
    let command = format!("grep Cpus_allowed_list /proc/self/status; {GATE}");
    let runs: Vec<_> = (0..cpus)
        .map(|_| home.submit(&command, &format!("{ON_HOST}\nresources: {{cpu: 1}}")))
        .collect();
    for name in &runs {
        home.wait_for_log(name, "\n");
    }
    let cpu_lists: BTreeSet<_> = runs.iter().map(|name| home.logs(name)).collect();
    assert_eq!(cpu_lists.len(), cpus);
}
