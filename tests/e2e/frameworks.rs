//! Real PyTorch and a real mpirun, in containers that have no sshd, on two machines.

use runyard_needs::needs;

use crate::support::{
    TestHome, assert_contains,
    components::{self, IN_CONTAINER, ON_HOST},
    machines::{TestNetwork, distributed_environment},
};

const ALL_REDUCE: &str = "python -c \"import socket, sys; from mpi4py import MPI; world = MPI.COMM_WORLD; \
    print(socket.gethostname(), world.rank, world.allreduce(world.rank), flush=True); world.barrier(); ENDING\"";

fn pair(framework: &str) -> String {
    let path = format!(
        "{}/bin:/usr/bin:/bin",
        distributed_environment().unwrap().display()
    );
    format!(
        "resources: {{instance_count: 2}}\ndistribution: {{type: {framework}, process_count_per_instance: 2}}\n\
         environment_variables: {{PATH: '{path}', OMP_NUM_THREADS: 1}}"
    )
}

fn logs(home: &TestHome, run: &str) -> [String; 4] {
    [0, 1, 2, 3].map(|rank| home.ok(&format!("job logs -n {run} --rank {rank}")))
}

#[needs(ssh, machine, mpi)]
#[test]
fn pytorch_and_mpi_reduce_across_two_machines_and_a_lost_peer_is_the_platforms_failure() {
    let network = TestNetwork::start("node_lost_after_seconds = 20\ncancel_grace_seconds = 2");
    let home = &network.home;
    let machines = ["a", "b"].map(|name| network.switch_on(name, "cron"));
    for (machine, name) in machines.iter().zip(["a", "b"]) {
        network.introduce(machine, name, "User root");
    }
    machines[1].sh("mkdir /dev/infiniband && mknod /dev/infiniband/uverbs0 c 1 3");

    // BusyBox's image gets its C library from the machine.
    let environment = distributed_environment().unwrap().display().to_string();
    let mounts =
        format!("['{environment}:{environment}:ro', '/usr/lib:/lib:ro', '/usr/lib64:/lib64:ro']");
    home.write(
        "pool.yml",
        format!(
            "name: pool\ntype: attached\nhosts: [a, b]\nnetwork_interface: eth0\nmounts: {mounts}"
        ),
    );
    home.ok("compute create -f pool.yml");
    let job = |framework| format!("{IN_CONTAINER}\ncompute: pool\n{}", pair(framework));

    let code = components::repository().join("examples/distributed/src");
    let run = home.submit(
        "hostname; ls /dev/infiniband || true; python fit_line.py --steps 200",
        &format!("{}\ncode: {}", job("pytorch"), code.display()),
    );
    home.expect(&run, "Completed");
    for (rank, log) in logs(home, &run).iter().enumerate() {
        assert!(
            log.starts_with(if rank < 2 { "a\nls: " } else { "b\nuverbs0\n" }),
            "{log}"
        );
        assert_contains(
            log,
            &[
                &format!("Rank {rank} of 4. The ranks add up to 6."),
                "y = 3.00x + 1.00",
            ],
        );
    }
    assert_contains(
        home.file_paths(&run).join(" "),
        &["outputs/checkpoint.pt", "user_logs/std_log_process_3.txt"],
    );

    let run = home.submit(
        &ALL_REDUCE.replace(
            "ENDING",
            "assert world.Split_type(MPI.COMM_TYPE_SHARED).size == 2",
        ),
        &job("mpi"),
    );
    home.expect(&run, "Completed");
    assert_eq!(
        logs(home, &run),
        ["a 0 6\n", "a 1 6\n", "b 2 6\n", "b 3 6\n"]
    );

    let waiting = "python -c \"import os, torch.distributed as d; d.init_process_group('gloo'); print('met'); \
                   [d.barrier() for _ in range(10**9 if os.environ['RUNYARD_ATTEMPT_NUMBER'] == '1' else 1)]\"";
    let run = home.submit(waiting, &job("pytorch"));
    home.wait_for_log(&run, "met");
    machines[1].reboot();
    home.expect(&run, "Completed");
    assert_eq!(home.attempts(&run).len(), 2);
    assert_contains(
        home.ok(&format!("job logs -n {run} --attempt 1")),
        &["RuntimeError"],
    );
}

/// A gloo thread that is left can abort Python as it exits, but too rarely for a test to wait for that.
#[needs(mpi)]
#[test]
fn the_distributed_example_ends_gloos_threads_before_python_exits() {
    let home = TestHome::new();
    let code = components::repository().join("examples/distributed/src");
    let command = "python -c \"import gc, os, fit_line; gc.disable(); fit_line.main(); \
                   os.system(f'cat /proc/{os.getpid()}/task/*/comm')\" --steps 2";
    let run = home.submit(
        command,
        &format!("{ON_HOST}\n{}\ncode: {}", pair("pytorch"), code.display()),
    );
    home.expect(&run, "Completed");
    for log in logs(&home, &run) {
        assert_contains(&log, &["\npython\n"]);
        assert!(!log.contains("gloo_"), "{log}");
    }
}

#[needs(mpi)]
#[test]
fn mpirun_starts_plain_processes_on_two_nodes_of_one_machine_and_the_rank_that_fails_is_named() {
    let home = TestHome::new();
    let job = format!("{ON_HOST}\n{}", pair("mpi"));
    let run = home.submit(&ALL_REDUCE.replace("ENDING", ""), &job);
    home.expect(&run, "Completed");
    assert_eq!(
        logs(&home, &run).map(|log| log.split_once(' ').unwrap().1.to_owned()),
        ["0 6\n", "1 6\n", "2 6\n", "3 6\n"]
    );

    // The others have left MPI by then. Inside it they could fail on the closed sockets before rank 3's exit is seen.
    let ending = "import os, signal; world.gather(0, root=3); world.rank == 3 and (print('no good'), os._exit(7)); signal.pause()";
    let run = home.submit(&ALL_REDUCE.replace("ENDING", ending), &job);
    assert_contains(
        home.expect(&run, "Failed"),
        &["Rank 3 failed first, on serverless-", "code 7", "no good"],
    );
    assert_eq!(home.show(&run)["exit_code"], 7);
    assert_eq!(home.attempts(&run).len(), 1);
    home.assert_nothing_is_left();
}

#[needs(docker)]
#[test]
fn an_environment_without_mpirun_says_what_to_add() {
    let home = TestHome::new();
    let run = home.submit(
        "true",
        &format!("{IN_CONTAINER}\ndistribution: {{type: mpi}}\nresources: {{instance_count: 2}}"),
    );
    assert_contains(
        home.expect(&run, "Failed"),
        &["mpi_log.txt", "Add the conda package openmpi"],
    );
    home.assert_nothing_is_left();
}
