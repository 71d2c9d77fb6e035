//! Budgets, deleting, and disks that are full.

use std::{fs, process::Command};

use runyard_needs::needs;

use crate::support::{
    GATE, Yard, assert_contains,
    bed::{self, IMAGE, ON_HOST, Registry},
    children, lines,
    sandbox::SmallDisk,
    services::free_port,
    stdout, wait_until,
};

fn blob_count(yard: &Yard) -> usize {
    children(yard.path("home/blobs"))
        .filter(|folder| !folder.ends_with("staging"))
        .flat_map(children)
        .count()
}

#[needs(docker, registry)]
#[test]
fn our_least_recently_used_images_and_data_go_and_others_stay() {
    let (registry, yard) = (Registry::start(), Yard::new());
    let image = |number: usize| format!("{}/team/image:{number}", registry.address);
    let has_image = |name: &str| {
        yard.docker(&["image", "inspect", name])
            .output()
            .unwrap()
            .status
            .success()
    };
    let data = |number: usize| vec![number as u8; 4 << 20];
    let has_data = |number| {
        yard.path("home/cache/blobs")
            .join(runyard_proto::blob::hash(&data(number)))
            .exists()
    };
    for number in 0..10 {
        let container = bed::docker(&["create", IMAGE, "true"]);
        bed::docker(&[
            "commit",
            "--change",
            &format!("LABEL number={number}"),
            container.trim(),
            &image(number),
        ]);
        bed::docker(&["rm", container.trim()]);
        bed::docker(&["push", &image(number)]);
        // The first stays, as one that someone else pulled.
        if number > 0 {
            bed::docker(&["rmi", &image(number)]);
        }
        yard.write(&format!("data/{number}"), data(number));
    }
    let image_size: usize = bed::docker(&["image", "inspect", "--format={{.Size}}", IMAGE])
        .trim()
        .parse()
        .unwrap();
    yard.configure(&format!(
        "cache_budget = {}",
        3 * (image_size + data(0).len()) + image_size / 2
    ));
    let run = |number| {
        let input = format!("inputs: {{data: {{type: uri_file, path: data/{number}}}}}");
        let log = yard.complete(
            "wc -c <${{inputs.data}}",
            &format!("environment: {{image: '{}'}}\n{input}", image(number)),
        );
        assert_eq!(log.trim(), data(0).len().to_string());
    };
    // The second is the oldest of ours, but is used again and again.
    [0, 1, 2, 1, 3, 1, 4, 1, 5, 1, 6, 1, 7, 1, 8, 1, 9]
        .into_iter()
        .for_each(run);

    let kept =
        |has: &dyn Fn(usize) -> bool| (0..10).filter(|number| has(*number)).collect::<Vec<_>>();
    wait_until("eviction", || {
        kept(&has_data) == [1, 8, 9] && kept(&|number| has_image(&image(number))) == [0, 1, 8, 9]
    });
    assert!(has_image(IMAGE));
    yard.assert_nothing_is_left();
    for number in [0, 1, 8, 9] {
        bed::docker(&["rmi", &image(number)]);
    }
}

#[test]
fn what_a_run_uses_stays_however_small_the_budget() {
    let yard = Yard::with_config("cache_budget = 1");
    yard.write("data/numbers", lines(1..=1000));
    let rest = format!("{ON_HOST}\ninputs: {{data: {{type: uri_folder, path: data}}}}");
    let name = yard.submit(
        &format!("echo up; {GATE}; tail -n 1 '${{{{inputs.data}}}}/numbers'"),
        &rest,
    );
    yard.wait_for_log(&name, "up");
    yard.write("code/other", "evicted");
    yard.complete("true", &format!("{ON_HOST}\ncode: code"));
    wait_until("the cache to be empty", || {
        children(yard.path("home/cache/blobs")).count() == 0
    });
    yard.open_gates();
    yard.wait_for_log(&name, "up\n1000\n");
}

#[needs(docker, root)]
#[test]
fn on_a_full_node_a_job_waits_and_loses_no_byte_cancel_works_and_no_new_work_comes() {
    let yard = Yard::new();
    let disk = SmallDisk::mount(yard.path("machines"), 32);
    let _agent = yard.attach("a", &yard.pool());
    let rest = format!(
        "{}\ncompute: pool\nresources: {{cpu: 0.2}}",
        bed::IN_CONTAINER
    );
    let [kept, cancelled] = [(); 2].map(|()| {
        yard.submit(
            &format!("echo 0; {GATE}; seq 1000000; echo x >outputs/x"),
            &rest,
        )
    });
    for name in [&kept, &cancelled] {
        yard.wait_for_log(name, "0\n");
    }
    disk.fill();
    yard.open_gates();
    yard.wait_for_node("a", "draining");
    let waiting = yard.submit("true", &rest);
    yard.wait_for_reason(&waiting, "its disk is full");
    yard.ok(&format!("job cancel -n {cancelled}"));
    yard.expect(&cancelled, "Canceled");
    assert!(lines(0..=1_000_000).starts_with(&yard.logs(&cancelled)));

    disk.free();
    yard.expect(&kept, "Completed");
    yard.expect(&waiting, "Completed");
    assert!(yard.logs(&kept) == lines(0..=1_000_000) && yard.attempts(&kept).len() == 1);
    wait_until("the folders to go", || yard.attempt_folders().is_empty());
}

#[needs(root)]
#[test]
fn a_job_that_ends_on_a_full_disk_keeps_its_outputs_until_there_is_room() {
    let yard = Yard::new();
    let disk = SmallDisk::mount(yard.path("machines"), 16);
    let _agent = yard.attach("a", &yard.pool());
    let name = yard.submit(
        &format!("echo weights >outputs/model; echo up; {GATE}"),
        &format!("{ON_HOST}\ncompute: pool"),
    );
    yard.wait_for_log(&name, "up");
    let folder = yard.attempt_folders().remove(0);
    // As a neighbour would, this takes the space that the command's end frees.
    fs::hard_link(folder.join("control/reserve"), yard.path("machines/taken")).unwrap();
    (0..40).for_each(|number| {
        fs::write(folder.join(format!("job/work/outputs/{number:0200}")), "").unwrap()
    });
    disk.fill();
    yard.open_gates();
    yard.wait_for_reason(&name, "waiting for room");
    disk.free();
    yard.expect(&name, "Completed");
    assert!(yard.file_paths(&name).contains(&"outputs/model".into()));
}

#[test]
fn a_cache_folder_that_holds_something_else_is_refused() {
    let yard = Yard::new();
    yard.write("opt/conda/envs/mine/file", "precious");
    assert_contains(
        yard.refused("agent --dir node --cache-dir opt", 1),
        &["conda is not Runyard's"],
    );
}

#[needs(root)]
#[test]
fn on_a_full_scheduler_new_work_is_refused_and_running_work_can_be_cancelled_or_wait() {
    let yard = Yard::new();
    let disk = SmallDisk::mount(yard.path("home"), 64);
    yard.configure("");
    let _server = yard.serve(&format!("127.0.0.1:{}", free_port()));
    let _agent = yard.attach("a", &yard.pool());
    let rest = format!("{ON_HOST}\ncompute: pool\nresources: {{cpu: 0.2}}");
    let kept = yard.submit(
        &format!("echo 0; {GATE}; seq 2000000 | tee outputs/copy"),
        &rest,
    );
    let cancelled = yard.submit("echo 0; sleep 999", &rest);
    for name in [&kept, &cancelled] {
        yard.wait_for_log(name, "0\n");
    }
    disk.fill();
    assert_contains(
        yard.refused(&format!("job create -f {}", yard.job("true", &rest)), 1),
        &["disk is full", "job delete"],
    );
    yard.open_gates();
    yard.wait_for_reason(&kept, "Storing its results");
    yard.ok(&format!("job cancel -n {cancelled}"));
    yard.expect(&cancelled, "Canceled");
    yard.ok(&format!("job delete -n {cancelled}"));

    // Now the reserve is gone too, so that commits fail.
    disk.fill();
    let _ = yard.output("compute create --name another");
    disk.free();
    wait_until("the scheduler to recover", || {
        yard.output("compute create --name another")
            .status
            .success()
    });
    yard.expect(&kept, "Completed");
    assert!(yard.logs(&kept) == lines(0..=2_000_000) && yard.attempts(&kept).len() == 1);
    yard.ok(&format!("job download -n {kept} -p got"));
    assert!(yard.read("got/artifacts/outputs/copy") == lines(1..=2_000_000));
}

#[test]
fn deleting_a_run_frees_its_name_and_what_only_it_had() {
    let yard = Yard::with_config("upload_grace_seconds = 3");
    yard.write("code/shared", "both runs have this");
    let job = |size| {
        yard.job(
            &format!("seq {size} | tee outputs/numbers; {GATE}; rm go"),
            &format!("{ON_HOST}\ncode: code"),
        )
    };
    for (name, size) in [("doomed", 100_000), ("kept", 5)] {
        yard.ok(&format!("job create -n {name} -f {}", job(size)));
        yard.wait_for_log(name, "5\n");
        assert_contains(
            yard.refused(&format!("job delete -n {name}"), 1),
            &["has not ended", "job cancel"],
        );
        yard.open_gates();
        yard.expect(name, "Completed");
    }
    assert!(blob_count(&yard) > 3);
    yard.ok("job delete -n doomed --yes");
    assert_contains(
        yard.refused("job show -n doomed", 1),
        &["no run named doomed"],
    );
    wait_until("its blobs to go", || blob_count(&yard) == 3);
    yard.ok("job download -n kept -p got");
    assert_eq!(yard.read("got/artifacts/outputs/numbers"), lines(1..=5));

    yard.ok("job delete -n kept");
    wait_until("the code to go", || {
        yard.json("server gc")["bytes"].is_u64() && blob_count(&yard) == 0
    });
    yard.ok(&format!("job create -n doomed -f {}", job(1)));
    yard.wait_for_log("doomed", "1\n");
}

#[test]
fn retention_takes_runs_that_have_ended_and_no_live_one() {
    let yard = Yard::with_config("retention_days = 0.00001");
    let live = yard.submit("sleep 999", ON_HOST);
    yard.submit("true", ON_HOST);
    wait_until("the finished run to go", || {
        yard.list("job list").len() == 1
    });
    assert!(yard.show(&live)["ended_at"].is_null());
}

#[test]
fn a_stored_file_that_is_damaged_or_gone_is_never_passed_off_as_whole() {
    let yard = Yard::new();
    let name = yard.submit("seq 1000 >outputs/numbers", ON_HOST);
    yard.expect(&name, "Completed");
    let hash = runyard_proto::blob::hash(lines(1..=1000).as_bytes());
    let blob = yard.path(&format!("home/blobs/{}/{hash}", &hash[..2]));
    stdout(Command::new("sed").args(["-i", "s/^500$/501/"]).arg(&blob));
    assert_contains(
        yard.refused(&format!("job download -n {name} -p got"), 1),
        &["is damaged"],
    );
    assert_contains(
        crate::support::text(&yard.output("server backup saved").stderr),
        &["damaged", &hash],
    );
    fs::remove_file(blob).unwrap();
    assert_contains(
        yard.refused(&format!("job download -n {name} -p got"), 1),
        &["is gone"],
    );
    assert!(!yard.path("got/artifacts/outputs/numbers").exists());

    yard.complete("seq 1000 >outputs/again", ON_HOST);
    yard.ok(&format!("job download -n {name} -p got"));
}
