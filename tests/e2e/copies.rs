//! Restored, copied and moved homes.

use std::{fs, process::Command};

use runyard_needs::needs;

use crate::support::{
    GATE, TestHome, assert_contains, components::ON_HOST, stdout, wait_until, web::Recorder,
};

#[test]
fn a_restored_or_copied_home_acts_on_nothing_until_it_is_resumed() {
    let home = TestHome::new();
    let receiver = Recorder::answering(200);
    home.ok(&format!(
        "webhook create -n chat --url http://{} --events run.ended",
        receiver.address
    ));
    let ledger = home.path("ledger");
    let command = format!(
        "echo $RUNYARD_ATTEMPT_NUMBER >>'{}'; echo up; {GATE}",
        ledger.display()
    );
    let live = home.submit(&command, ON_HOST);
    home.wait_for_log(&live, "up");
    let restored = TestHome::new();
    let copied = TestHome::new();
    home.ok("server backup saved");
    stdout(restored.command("server restore").arg(home.path("saved")));
    home.ok("server stop --keep-nodes");
    stdout(
        Command::new("cp")
            .arg("-a")
            .arg(home.path("home/."))
            .arg(copied.path("home")),
    );

    for (copy, why) in [
        (&restored, "restored from a backup"),
        (&copied, "a copy of"),
    ] {
        home.show(&live);
        assert_eq!(copy.show(&live)["status"], "Running");
        assert_eq!(copy.json("server status")["role"], "inert");
        let job = copy.job("true", ON_HOST);
        assert_contains(
            copy.refused(&format!("job create -f {job}"), 1),
            &[why, "runyard server resume"],
        );
        assert_contains(copy.refused("server gc", 1), &["inert"]);
        copy.ok("server stop --force");
    }

    home.open_gates();
    home.expect(&live, "Completed");
    receiver.wait_for_event("run.ended");
    assert_eq!(home.read("ledger"), "1\n");
    assert_eq!(receiver.received().len(), 1);

    home.ok("server stop");
    restored.ok("server resume");
    assert_eq!(restored.open_gates_until_end(&live)["status"], "Completed");
    wait_until("its own event", || receiver.received().len() == 2);
    assert_eq!(home.read("ledger"), "1\n2\n");
}

#[needs(pypi)]
#[test]
fn a_moved_home_works_with_the_environments_that_it_had_built() {
    let home = TestHome::new().without_docker().without_micromamba();
    let moved = TestHome::new();
    let moved = moved.without_docker().without_micromamba();
    let with_pip = "environment: {conda_file: {dependencies: [python, pip]}}";
    home.complete("pip --version", with_pip);
    home.ok("server stop --keep-nodes");
    fs::remove_dir_all(moved.path("home")).unwrap();
    fs::rename(home.path("home"), moved.path("home")).unwrap();
    wait_until("its agent to notice", || home.processes().is_empty());
    assert_contains(
        moved.complete("pip --version", with_pip),
        &[&moved.path("home").to_string_lossy()],
    );
}

#[test]
fn a_backup_has_the_homes_of_local_instances() {
    let home = TestHome::new();
    let restored = TestHome::new();
    home.ok("compute list");
    let home_folder = "home/instances/desk/ana";
    for (name, content) in [("kept", "same"), ("work.ipynb", "first"), ("dropped", "")] {
        home.write(&format!("{home_folder}/{name}"), content);
    }
    std::os::unix::fs::symlink("work.ipynb", home.path(&format!("{home_folder}/latest"))).unwrap();
    home.ok("server backup saved");
    home.write(&format!("{home_folder}/work.ipynb"), "second");
    fs::remove_file(home.path(&format!("{home_folder}/dropped"))).unwrap();
    home.ok("server backup saved");
    stdout(restored.command("server restore").arg(home.path("saved")));
    assert_eq!(
        ["kept", "latest"].map(|name| restored.read(&format!("{home_folder}/{name}"))),
        ["same", "second"]
    );
    assert!(restored.path(&format!("{home_folder}/latest")).is_symlink());
    assert!(!restored.path(&format!("{home_folder}/dropped")).exists());
}
