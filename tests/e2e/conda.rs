//! Environments from conda files.

use std::{fs, thread};

use runyard_needs::needs;

use crate::support::{
    GATE, TestHome, assert_contains,
    components::{self, IMAGE},
    wait_until,
};

const CONDA: &str = "environment: {conda_file: conda.yml}";

#[needs(docker, micromamba)]
#[test]
fn only_a_change_that_matters_rebuilds_and_twenty_runs_share_one_build() {
    let home = TestHome::new();
    home.write(
        "conda.yml",
        "name: a\nchannels: [conda-forge]\ndependencies:\n- zstd=1.5.6\n- bzip2\n",
    );
    assert_contains(home.complete("zstd --version", CONDA), &["1.5.6"]);

    let reworded = "# tools\r\nname: b\r\nprefix: /x\r\ndependencies:\r\n  - bzip2  # why\r\n  - zstd=1.5.6\r\nchannels:\r\n  - conda-forge\r\n";
    home.write("conda.yml", reworded);
    home.complete("zstd --version", CONDA);
    assert_eq!(home.builds().len(), 1);

    home.write("conda.yml", reworded.replace("1.5.6", "1.5.7"));
    let shared = format!("{CONDA}\nresources: {{cpu: 0.25}}");
    thread::scope(|scope| {
        for _ in 0..20 {
            scope.spawn(|| assert_contains(home.complete("zstd --version", &shared), &["1.5.7"]));
        }
    });
    let [newest, _] = &home.builds()[..] else {
        panic!("expected one more build")
    };
    assert_contains(
        home.logs(newest),
        &["- conda zstd=1.5.6", "+ conda zstd=1.5.7"],
    );
    home.assert_nothing_is_left();
}

#[needs(docker, micromamba)]
#[test]
fn a_job_may_change_its_environment_and_the_next_does_not_see_it() {
    // An overlay cannot be made of a folder with a comma in its path.
    for (cache, is_mounted) in [("cache", true), ("cache,2", false)] {
        let home = TestHome::with_config(&format!("cache_dir = '{cache}'"));
        home.write(
            "conda.yml",
            "dependencies: [python=3.11, pip: [six==1.16.0]]",
        );
        let version = "python -c 'import six; print(six.__version__)'";
        let changing = home.submit(
            &format!("{version} && pip install -qq six==1.17.0 && {version}"),
            CONDA,
        );
        home.expect(&changing, "Completed");
        assert_contains(home.logs(&changing), &["1.16.0\n1.17.0\n"]);
        assert_eq!(home.show(&changing)["used"]["image"].is_null(), is_mounted);

        let compiled = || {
            fs::read_dir(home.path(&format!("home/{cache}/conda/bytecode")))
                .map_or(0, Iterator::count)
        };
        // An image has its own copy, and the folder goes once that is made.
        wait_until("the bytecode", || compiled() == usize::from(is_mounted));
        let traced = home.complete("python -Bvc 'import six; print(six.__version__)'", CONDA);
        assert_contains(
            traced,
            &["__pycache__/six.cpython-311.pyc matches", "\n1.16.0\n"],
        );
        assert_eq!(home.builds().len(), 1);
        home.assert_nothing_is_left();
    }
}

#[needs(docker, micromamba)]
#[test]
fn a_conflict_is_streamed_and_fails_every_waiting_run() {
    let home = TestHome::with_config("serverless_max_nodes = 2");
    home.write("conda.yml", "dependencies: [python=3.7, numpy>=2]");
    let runs = [(); 3].map(|()| home.submit("true", CONDA));
    let follower = home.start(&format!("job stream -n {}", runs[0]));
    for name in &runs {
        assert_contains(
            home.expect(name, "Failed"),
            &["incompatible", "numpy >=2", "python =3.7"],
        );
    }

    follower.stderr.wait_for("==> Installing conda packages");
    assert_eq!(follower.finish().status.code(), Some(1));
    assert_eq!(home.builds().len(), 1);
    home.assert_nothing_is_left();
}

#[needs(docker, micromamba)]
#[test]
fn a_node_without_micromamba_takes_it_from_an_image_and_need_not_be_root() {
    let stand_in = "localhost/runyard-test/micromamba:1";
    let home = TestHome::with_config(&format!("[images]\n'mambaorg/micromamba*' = '{stand_in}'"))
        .without_micromamba();
    home.write(
        "maker/Dockerfile",
        format!("FROM {IMAGE}\nCOPY micromamba /bin/"),
    );
    let installed = std::env::split_paths(&std::env::var_os("PATH").unwrap())
        .map(|folder| folder.join("micromamba"))
        .find(|path| path.exists());
    fs::copy(installed.unwrap(), home.path("maker/micromamba")).unwrap();
    components::docker(&[
        "build",
        "--tag",
        stand_in,
        home.path("maker").to_str().unwrap(),
    ]);

    let home = home.unprivileged();
    home.write(
        "conda.yml",
        "dependencies: [zstd]\nvariables: {GREETING: hello}",
    );
    assert_contains(
        home.complete("echo $GREETING; command -v zstd", CONDA),
        &["hello\n/opt/runyard/envs/"],
    );
    components::docker(&["rmi", stand_in]);

    let on_busybox = home.submit(
        "true",
        &format!("environment: {{conda_file: conda.yml, image: '{IMAGE}'}}"),
    );
    assert_contains(
        home.expect(&on_busybox, "Failed"),
        &["needs an image with glibc"],
    );
    home.assert_nothing_is_left();
}

#[needs(micromamba)]
#[test]
fn files_beside_the_conda_file_are_installed_and_a_bad_package_is_named() {
    let home = TestHome::new().without_docker();
    home.write(
        "conda.yml",
        "channels: [defaults]\ndependencies:\n- python=3.11\n- pip: [-r requirements.txt, -e ./pkg]",
    );
    home.write("requirements.txt", "six==1.16.0\n");
    home.write(
        "pkg/pyproject.toml",
        "[project]\nname = 'ours'\nversion = '1'\n",
    );
    home.write("pkg/ours.py", "ANSWER = 42\n");
    assert_eq!(
        home.complete(
            "python -c 'import ours, six; print(ours.ANSWER, six.__version__)'",
            CONDA
        ),
        "42 1.16.0\n"
    );

    home.write("requirements.txt", "six==0.0.404\n");
    assert_contains(
        home.expect(&home.submit("true", CONDA), "Failed"),
        &["six==0.0.404"],
    );
    home.assert_nothing_is_left();
    assert_eq!(
        fs::read_dir(home.path("home/cache/conda/envs"))
            .unwrap()
            .count(),
        1,
        "the failed one is gone"
    );
}

#[needs(pypi)]
#[test]
fn a_plain_process_may_change_its_packages_and_no_other_sees_it() {
    let home = TestHome::new().without_docker().without_micromamba();
    let rest = "environment: {conda_file: {dependencies: [python, pip]}}\nresources: {cpu: 0.1}";
    let check =
        "pip --version >/dev/null; python -c 'import pip; print(hasattr(pip, \"patched\"))'";
    let beside = home.submit(&format!("echo up; {GATE}; {check}"), rest);
    home.wait_for_log(&beside, "up");
    home.complete("pip uninstall --yes pip; ! python -c 'import pip'", rest);
    assert_eq!(home.complete(check, rest), "False\n");
    home.open_gates();
    home.expect(&beside, "Completed");
    assert_eq!(home.logs(&beside), "up\nFalse\n");
    assert_eq!(home.builds().len(), 1);

    home.complete(
        "echo patched = 1 >>\"$(python -c 'import pip; print(pip.__file__)')\"",
        rest,
    );
    home.assert_attempts_are_gone();
    assert_eq!(home.complete(check, rest), "False\n");
}

#[needs(pypi)]
#[test]
fn a_node_without_docker_refuses_another_python_or_an_image_that_it_cannot_use() {
    let home = TestHome::with_config("[images]\n'waived/*' = ''")
        .without_docker()
        .without_micromamba();
    let job = |python: &str, image: &str| {
        home.submit(
            "true",
            &format!("environment: {{{image} conda_file: {{dependencies: ['{python}']}}}}"),
        )
    };

    assert_contains(
        home.expect(&job("python=3.2", ""), "Failed"),
        &["python=3.2", "micromamba"],
    );
    assert_contains(
        home.expect(&job("python", "image: cuda/base,"), "Failed"),
        &["cuda/base needs Docker"],
    );
    home.expect(&job("python>=3.2", "image: waived/base,"), "Completed");
}

#[needs(pypi)]
#[test]
fn a_step_is_not_reused_once_its_conda_files_variables_have_changed() {
    let home = TestHome::new().without_docker().without_micromamba();
    for (name, rate, is_reused) in [
        ("first", "0.1", false),
        ("same", "0.1", true),
        ("other", "0.5", false),
    ] {
        home.write(
            "conda.yml",
            format!("dependencies: [python]\nvariables: {{RATE: '{rate}'}}"),
        );
        home.create(
            name,
            &format!("type: pipeline\njobs: {{s: {{command: echo $RATE, {CONDA}}}}}"),
        );
        home.expect(name, "Completed");
        let step = format!("{name}_s");
        assert_eq!(home.logs(&step), format!("{rate}\n"));
        assert_eq!(home.show(&step)["reused"] == true, is_reused);
    }
}
