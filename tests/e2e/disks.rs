//! Budgets, deleting, and disks that are full.

use std::{fs, process::Command};

use runyard_needs::needs;

use crate::support::{
    GATE, TestHome, assert_contains, children,
    components::{self, IMAGE, ON_HOST, Registry},
    lines,
    sandbox::SmallDisk,
    services::free_port,
    stdout, wait_until,
};

fn blob_count(home: &TestHome) -> usize {
    children(home.path("home/blobs"))
        .filter(|folder| !folder.ends_with("staging"))
        .flat_map(children)
        .count()
}

#[needs(docker, registry)]
#[test]
fn our_least_recently_used_images_and_data_go_and_others_stay() {
    let registry = Registry::start();
    let home = TestHome::new();
    let image = |number: usize| format!("{}/team/image:{number}", registry.address);
    let has_image = |name: &str| {
        home.docker(&["image", "inspect", name])
            .output()
            .unwrap()
            .status
            .success()
    };
    let data = |number: usize| vec![number as u8; 4 << 20];
    let has_data = |number| {
        home.path("home/cache/blobs")
            .join(runyard_proto::blob::hash(&data(number)))
            .exists()
    };

    for number in 0..10 {
        let container = components::docker(&["create", IMAGE, "true"]);
        components::docker(&[
            "commit",
            "--change",
            &format!("LABEL number={number}"),
            container.trim(),
            &image(number),
        ]);
        components::docker(&["rm", container.trim()]);
        components::docker(&["push", &image(number)]);
        // The first stays, as one that someone else pulled.
        if number > 0 {
            components::docker(&["rmi", &image(number)]);
        }
        home.write(&format!("data/{number}"), data(number));
    }

    let image_size: usize = components::docker(&["image", "inspect", "--format={{.Size}}", IMAGE])
        .trim()
        .parse()
        .unwrap();
    home.configure(&format!(
        "cache_budget = {}",
        3 * (image_size + data(0).len()) + image_size / 2
    ));
    let run = |number| {
        let input = format!("inputs: {{data: {{type: uri_file, path: data/{number}}}}}");
        let log = home.complete(
            "wc -c <${{inputs.data}}",
            &format!("environment: {{image: '{}'}}\n{input}", image(number)),
        );
        assert_eq!(log.trim(), data(0).len().to_string());
    };

    // The second is the oldest of ours, but is used again and again.
    for number in [0, 1, 2, 1, 3, 1, 4, 1, 5, 1, 6, 1, 7, 1, 8, 1, 9] {
        run(number);
    }

    let kept =
        |has: &dyn Fn(usize) -> bool| (0..10).filter(|number| has(*number)).collect::<Vec<_>>();
    wait_until("eviction", || {
        kept(&has_data) == [1, 8, 9] && kept(&|number| has_image(&image(number))) == [0, 1, 8, 9]
    });
    assert!(has_image(IMAGE));
    home.assert_nothing_is_left();
    for number in [0, 1, 8, 9] {
        components::docker(&["rmi", &image(number)]);
    }
}

#[test]
fn what_a_run_uses_stays_however_small_the_budget() {
    let home = TestHome::with_config("cache_budget = 1");
    home.write("data/numbers", lines(1..=1000));
    let rest = format!("{ON_HOST}\ninputs: {{data: {{type: uri_folder, path: data}}}}");
    let name = home.submit(
        &format!("echo up; {GATE}; tail -n 1 '${{{{inputs.data}}}}/numbers'"),
        &rest,
    );
    home.wait_for_log(&name, "up");
    home.write("code/other", "evicted");
    home.complete("true", &format!("{ON_HOST}\ncode: code"));
    wait_until("the cache to be empty", || {
        children(home.path("home/cache/blobs")).count() == 0
    });
    home.open_gates();
    home.wait_for_log(&name, "up\n1000\n");
}

#[needs(docker, root)]
#[test]
fn on_a_full_node_a_job_waits_and_loses_no_byte_cancel_works_and_no_new_work_comes() {
    let home = TestHome::new();
    let disk = SmallDisk::mount(home.path("machines"), 32);
    let _agent = home.attach("a", &home.pool());
    let rest = format!(
        "{}\ncompute: pool\nresources: {{cpu: 0.2}}",
        components::IN_CONTAINER
    );
    let [kept, cancelled] = [(); 2].map(|()| {
        home.submit(
            &format!("echo 0; {GATE}; seq 1000000; echo x >outputs/x"),
            &rest,
        )
    });
    for name in [&kept, &cancelled] {
        home.wait_for_log(name, "0\n");
    }
    disk.fill();
    home.open_gates();
    home.wait_for_node("a", "draining");
    let waiting = home.submit("true", &rest);
    home.wait_for_reason(&waiting, "its disk is full");
    home.ok(&format!("job cancel -n {cancelled}"));
    home.expect(&cancelled, "Canceled");
    assert!(lines(0..=1_000_000).starts_with(&home.logs(&cancelled)));

    disk.free();
    home.expect(&kept, "Completed");
    home.expect(&waiting, "Completed");
    assert!(home.logs(&kept) == lines(0..=1_000_000));
    assert_eq!(home.attempts(&kept).len(), 1);
    wait_until("the folders to go", || home.attempt_folders().is_empty());
}

#[needs(root)]
#[test]
fn a_job_that_ends_on_a_full_disk_keeps_its_outputs_until_there_is_room() {
    let home = TestHome::new();
    let disk = SmallDisk::mount(home.path("machines"), 16);
    let _agent = home.attach("a", &home.pool());
    let name = home.submit(
        &format!("echo weights >outputs/model; echo up; {GATE}"),
        &format!("{ON_HOST}\ncompute: pool"),
    );
    home.wait_for_log(&name, "up");
    let folder = home.attempt_folders().remove(0);

    // As a neighbour would, this takes the space that the command's end frees.
    fs::hard_link(folder.join("control/reserve"), home.path("machines/taken")).unwrap();
    for number in 0..40 {
        fs::write(folder.join(format!("job/work/outputs/{number:0200}")), "").unwrap();
    }
    disk.fill();
    home.open_gates();
    home.wait_for_reason(&name, "waiting for room");
    disk.free();
    home.expect(&name, "Completed");
    assert!(home.file_paths(&name).contains(&"outputs/model".into()));
}

#[test]
fn a_cache_folder_that_holds_something_else_is_refused() {
    let home = TestHome::new();
    home.write("opt/conda/envs/mine/file", "precious");
    assert_contains(
        home.refused("agent --dir node --cache-dir opt", 1),
        &["conda is not Runyard's"],
    );
}

#[needs(root)]
#[test]
fn on_a_full_scheduler_new_work_is_refused_and_running_work_can_be_cancelled_or_wait() {
    let home = TestHome::new();
    let disk = SmallDisk::mount(home.path("home"), 64);
    home.configure("");
    let _server = home.serve(&format!("127.0.0.1:{}", free_port()));
    let _agent = home.attach("a", &home.pool());
    let rest = format!("{ON_HOST}\ncompute: pool\nresources: {{cpu: 0.2}}");
    let kept = home.submit(
        &format!("echo 0; {GATE}; seq 2000000 | tee outputs/copy"),
        &rest,
    );
    let cancelled = home.submit("echo 0; sleep 999", &rest);
    for name in [&kept, &cancelled] {
        home.wait_for_log(name, "0\n");
    }
    disk.fill();
    assert_contains(
        home.refused(&format!("job create -f {}", home.job("true", &rest)), 1),
        &["disk is full", "job delete"],
    );

    home.open_gates();
    home.wait_for_reason(&kept, "Storing its results");
    home.ok(&format!("job cancel -n {cancelled}"));
    home.expect(&cancelled, "Canceled");
    home.ok(&format!("job delete -n {cancelled}"));

    // Now the reserve is gone too, so that commits fail.
    disk.fill();
    let _ = home.output("compute create --name another");
    disk.free();
    wait_until("the scheduler to recover", || {
        home.output("compute create --name another")
            .status
            .success()
    });
    home.expect(&kept, "Completed");
    assert!(home.logs(&kept) == lines(0..=2_000_000));
    assert_eq!(home.attempts(&kept).len(), 1);
    home.ok(&format!("job download -n {kept} -p got"));
    assert!(home.read("got/artifacts/outputs/copy") == lines(1..=2_000_000));
}

#[test]
fn deleting_a_run_frees_its_name_and_what_only_it_had() {
    let home = TestHome::with_config("upload_grace_seconds = 3");
    home.write("code/shared", "both runs have this");
    let job = |size| {
        home.job(
            &format!("seq {size} | tee outputs/numbers; {GATE}; rm go"),
            &format!("{ON_HOST}\ncode: code"),
        )
    };

    for (name, size) in [("doomed", 100_000), ("kept", 5)] {
        home.ok(&format!("job create -n {name} -f {}", job(size)));
        home.wait_for_log(name, "5\n");
        assert_contains(
            home.refused(&format!("job delete -n {name}"), 1),
            &["has not ended", "job cancel"],
        );
        home.open_gates();
        home.expect(name, "Completed");
    }
    assert!(blob_count(&home) > 3);

    home.ok("job delete -n doomed --yes");
    assert_contains(
        home.refused("job show -n doomed", 1),
        &["no run named doomed"],
    );

    wait_until("its blobs to go", || blob_count(&home) == 3);
    home.ok("job download -n kept -p got");
    assert_eq!(home.read("got/artifacts/outputs/numbers"), lines(1..=5));

    home.ok("job delete -n kept");
    wait_until("the code to go", || {
        home.json("server gc")["bytes"].is_u64() && blob_count(&home) == 0
    });
    home.ok(&format!("job create -n doomed -f {}", job(1)));
    home.wait_for_log("doomed", "1\n");
}

#[test]
fn retention_takes_runs_that_have_ended_and_no_live_one() {
    let home = TestHome::with_config("retention_days = 0.00001");
    let live = home.submit("sleep 999", ON_HOST);
    home.submit("true", ON_HOST);
    wait_until("the finished run to go", || {
        home.list("job list").len() == 1
    });
    assert!(home.show(&live)["ended_at"].is_null());
}

#[test]
fn a_stored_file_that_is_damaged_or_gone_is_never_passed_off_as_whole() {
    let home = TestHome::new();
    let name = home.submit("seq 1000 >outputs/numbers", ON_HOST);
    home.expect(&name, "Completed");
    let hash = runyard_proto::blob::hash(lines(1..=1000).as_bytes());
    let blob = home.path(&format!("home/blobs/{}/{hash}", &hash[..2]));
    stdout(Command::new("sed").args(["-i", "s/^500$/501/"]).arg(&blob));
    assert_contains(
        home.refused(&format!("job download -n {name} -p got"), 1),
        &["is damaged"],
    );
    assert_contains(
        crate::support::text(&home.output("server backup saved").stderr),
        &["damaged", &hash],
    );

    fs::remove_file(blob).unwrap();
    assert_contains(
        home.refused(&format!("job download -n {name} -p got"), 1),
        &["is gone"],
    );
    assert!(!home.path("got/artifacts/outputs/numbers").exists());

    home.complete("seq 1000 >outputs/again", ON_HOST);
    home.ok(&format!("job download -n {name} -p got"));
}
