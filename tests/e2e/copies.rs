//! Restored, copied and moved homes.

use std::{fs, process::Command};

use runyard_needs::needs;

use crate::support::{
    GATE, Yard, assert_contains, bed::ON_HOST, stdout, wait_until, web::Recorder,
};

#[test]
fn a_restored_or_copied_home_acts_on_nothing_until_it_is_resumed() {
    let (yard, receiver) = (Yard::new(), Recorder::answering(200));
    yard.ok(&format!(
        "webhook create -n chat --url http://{} --events run.ended",
        receiver.address
    ));
    let ledger = yard.path("ledger");
    let command = format!(
        "echo $RUNYARD_ATTEMPT_NUMBER >>'{}'; echo up; {GATE}",
        ledger.display()
    );
    let live = yard.submit(&command, ON_HOST);
    yard.wait_for_log(&live, "up");
    let (restored, copied) = (Yard::new(), Yard::new());
    yard.ok("server backup saved");
    stdout(restored.command("server restore").arg(yard.path("saved")));
    yard.ok("server stop --keep-nodes");
    stdout(
        Command::new("cp")
            .arg("-a")
            .arg(yard.path("home/."))
            .arg(copied.path("home")),
    );

    for (copy, why) in [
        (&restored, "restored from a backup"),
        (&copied, "a copy of"),
    ] {
        yard.show(&live);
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
    yard.open_gates();
    yard.expect(&live, "Completed");
    receiver.wait_for_event("run.ended");
    assert_eq!(
        (yard.read("ledger").as_str(), receiver.received().len()),
        ("1\n", 1)
    );

    yard.ok("server stop");
    restored.ok("server resume");
    assert_eq!(restored.open_gates_until_end(&live)["status"], "Completed");
    wait_until("its own event", || receiver.received().len() == 2);
    assert_eq!(yard.read("ledger"), "1\n2\n");
}

#[needs(pypi)]
#[test]
fn a_moved_home_works_with_the_environments_that_it_had_built() {
    let (yard, moved) = (
        Yard::new().without_docker().without_micromamba(),
        Yard::new(),
    );
    let moved = moved.without_docker().without_micromamba();
    let with_pip = "environment: {conda_file: {dependencies: [python, pip]}}";
    yard.complete("pip --version", with_pip);
    yard.ok("server stop --keep-nodes");
    fs::remove_dir_all(moved.path("home")).unwrap();
    fs::rename(yard.path("home"), moved.path("home")).unwrap();
    wait_until("its agent to notice", || yard.processes().is_empty());
    assert_contains(
        moved.complete("pip --version", with_pip),
        &[&moved.path("home").to_string_lossy()],
    );
}

#[test]
fn a_backup_has_the_homes_of_local_instances() {
    let (yard, restored) = (Yard::new(), Yard::new());
    yard.ok("compute list");
    let home = "home/instances/desk/ana";
    for (name, content) in [("kept", "same"), ("work.ipynb", "first"), ("dropped", "")] {
        yard.write(&format!("{home}/{name}"), content);
    }
    std::os::unix::fs::symlink("work.ipynb", yard.path(&format!("{home}/latest"))).unwrap();
    yard.ok("server backup saved");
    yard.write(&format!("{home}/work.ipynb"), "second");
    fs::remove_file(yard.path(&format!("{home}/dropped"))).unwrap();
    yard.ok("server backup saved");
    stdout(restored.command("server restore").arg(yard.path("saved")));
    assert_eq!(
        ["kept", "latest"].map(|name| restored.read(&format!("{home}/{name}"))),
        ["same", "second"]
    );
    assert!(
        restored.path(&format!("{home}/latest")).is_symlink()
            && !restored.path(&format!("{home}/dropped")).exists()
    );
}
