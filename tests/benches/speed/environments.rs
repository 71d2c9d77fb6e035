//! From a conda file to a script's first line, with empty caches and after one more pip package.
//!
//! Both start from a base image that the engine has.

use std::{
    fs,
    io::{BufRead, BufReader},
    process::{Command, Stdio},
    time::Instant,
};

use crate::{
    site::{Site, poll},
    support::{components, machines, option, stdout},
    table::{Target, duration, row},
};

/// Prints its first line with nothing imported. What is imported first has no bytecode yet, which the last figure shows.
const SCRIPT: &str =
    "print('first line', flush=True); import PACKAGES; print('imported', flush=True)";
const CA_BUNDLE: &str = "/etc/ssl/certs/ca-certificates.crt";
/// How this machine reaches the indexes, unless that is in a pip.conf.
const PASSED_ON: [&str; 8] = [
    "http_proxy",
    "https_proxy",
    "no_proxy",
    "HTTP_PROXY",
    "HTTPS_PROXY",
    "NO_PROXY",
    "PIP_INDEX_URL",
    "PIP_EXTRA_INDEX_URL",
];

pub fn measure() {
    let site = Site::start();
    let base = &machines::image();
    let (conda_file, packages) = if option("--divide", 1) == 1 {
        let example = components::repository().join("examples/diabetes/conda.yml");
        (
            fs::read_to_string(example).unwrap(),
            "mlflow, sklearn.linear_model",
        )
    } else {
        let small = "channels: [conda-forge]\ndependencies:\n  - python=3.11\n  - pip\n  - pip:\n      - six\n";
        (small.into(), "six")
    };
    let script = SCRIPT.replace("PACKAGES", packages);
    let image = format!("localhost/runyard-test/built:{:x}", rand::random::<u64>());
    write_context(&site, base);

    let stages = [
        (
            "A conda environment, with empty caches",
            conda_file.clone(),
            0.4,
        ),
        (
            "The same with one more pip package",
            conda_file + "      - tabulate\n",
            0.15,
        ),
    ];
    for (work, conda_file, max_ratio) in stages {
        site.home.write("context/conda.yml", conda_file);
        let rest = format!(
            "compute: pool\nenvironment: {{image: '{base}', conda_file: context/conda.yml}}"
        );
        let own = lines_after(&mut site.job(&format!("python -c \"{script}\""), &rest));
        poll("the bytecode", || site.home.owned("containers").is_empty());

        let build = r#"docker build --quiet --no-cache --network host --tag "$0" context >&2 &&
                       docker run --rm --network host "$0" /env/bin/python -c "$1""#;
        let built = lines_after(
            Command::new("sh")
                .args(["-c", build, &image, &script])
                .current_dir(site.home.path("")),
        );
        components::docker(&["rmi", &image]);

        let shown = |[first, imported]: [f64; 2]| {
            format!(
                "{} ({} with its imports)",
                duration(first),
                duration(imported)
            )
        };
        row(
            work,
            shown(own),
            &[("`docker build`", shown(built))],
            own[0] / built[0],
            Target::AtMost(max_ratio, "× `docker build`"),
        );
    }
}

fn write_context(site: &Site, base: &str) {
    let set = PASSED_ON
        .iter()
        .filter_map(|name| Some(format!("{name}='{}' ", std::env::var(name).ok()?)));
    let trust =
        ["SSL_CERT_FILE", "PIP_CERT", "MAMBA_SSL_VERIFY"].map(|name| format!("{name}=/ca.crt "));
    let install = "/micromamba create --yes --no-rc --prefix /env --file /conda.yml && /micromamba clean --all --force-pkgs-dirs --yes";
    let variables: String = set.chain(trust).collect();
    site.home.write(
        "context/Dockerfile",
        format!(
            "FROM {base}\nCOPY micromamba ca.crt conda.yml /\nRUN export {variables}PIP_NO_CACHE_DIR=1 && {install}\n"
        ),
    );

    let certificates = std::env::var("SSL_CERT_FILE").unwrap_or(CA_BUNDLE.into());
    fs::copy(certificates, site.home.path("context/ca.crt")).unwrap();
    let micromamba = stdout(Command::new("sh").args(["-c", "command -v micromamba"]));
    fs::copy(micromamba.trim(), site.home.path("context/micromamba")).unwrap();
}

/// The seconds until each of the script's two lines.
fn lines_after(command: &mut Command) -> [f64; 2] {
    let began = Instant::now();
    let errors = tempfile::NamedTempFile::new().unwrap();
    let mut child = command
        .stdout(Stdio::piped())
        .stderr(errors.reopen().unwrap())
        .spawn()
        .unwrap();
    let lines = BufReader::new(child.stdout.take().unwrap())
        .lines()
        .map_while(Result::ok);
    let own = lines.filter(|line| ["first line", "imported"].contains(&line.as_str()));
    let times: Vec<_> = own.map(|_| began.elapsed().as_secs_f64()).collect();
    assert!(
        child.wait().unwrap().success(),
        "{}",
        fs::read_to_string(errors).unwrap()
    );
    times.try_into().unwrap()
}
