//! Random trees come back as they were written: as the next step's input, after a resume, and from a download.

use std::{
    collections::BTreeMap,
    fs,
    os::unix::{ffi::OsStrExt, fs::PermissionsExt},
    path::{Path, PathBuf},
    process::Command,
};

use rand::{RngExt, SeedableRng, rngs::StdRng, seq::IndexedRandom};
use runyard_needs::needs;

use crate::support::{
    TestHome,
    components::{IN_CONTAINER, ON_HOST},
    stdout, variable,
};

const NAMES: [&[u8]; 14] = [
    b"model.pt",
    b"a b",
    b"-rf",
    b".hidden",
    b"two\nlines",
    b"it's \"quoted\"",
    b"back\\slash",
    b"*?[$x]",
    b"sums.partial",
    "\u{e9}".as_bytes(),
    "e\u{301}".as_bytes(),
    "\u{10fe80}".as_bytes(),
    b"caf\xe9",
    b"caf\xe8",
];

/// The scripts' shell functions as a job has them. `EXPECTED` has what the links become once stored.
const IN_JOB: &str = r#"
link_outside() { ln -s "$1" "$2"; }
link_by_whole_path() { ln -s "$PWD/$1" "$2"; }
pause() { sleep "$1"; }
"#;
const EXPECTED: &str = r#"
link_outside() { cp -RL "$1" "$2"; }
link_by_whole_path() { ln -s -- "$1" "$2"; }
pause() { :; }
"#;

/// Writes a script that changes the current folder at random.
struct Writer {
    random: StdRng,
    folders: Vec<Vec<u8>>,
    files: Vec<Vec<u8>>,
    /// Every path that was ever used, links and removed files included.
    taken: Vec<Vec<u8>>,
}

fn quoted(path: &[u8]) -> Vec<u8> {
    let parts: Vec<_> = path.split(|byte| *byte == b'\'').collect();
    let escaped = parts.join(&br"'\''"[..]);
    [b"'", &escaped[..], b"'"].concat()
}

/// Each `@` stands for the next path.
fn line(template: &str, paths: &[&[u8]]) -> Vec<u8> {
    let mut paths = paths.iter().map(|path| quoted(path));
    let parts = template
        .split('@')
        .map(|part| [part.as_bytes(), &paths.next().unwrap_or_default()].concat());
    parts.flatten().chain(*b"\n").collect()
}

impl Writer {
    fn new(seed: u64) -> Self {
        Self {
            random: StdRng::seed_from_u64(seed),
            folders: vec![b".".into()],
            files: Vec::new(),
            taken: Vec::new(),
        }
    }

    fn new_path(&mut self, folder: &[u8]) -> Vec<u8> {
        let mut path = [folder, b"/", NAMES.choose(&mut self.random).unwrap()].concat();
        while self.taken.contains(&path) {
            path.push(b'+');
        }
        self.taken.push(path.clone());
        path
    }

    fn script(&mut self, changes: usize) -> Vec<u8> {
        let mut script = b"set -e; umask 022; find . -type d -exec chmod u+w {} +\n".to_vec();
        for _ in 0..changes {
            script.extend(self.change());
            if self.random.random_ratio(1, 12) {
                let tenths = self.random.random_range(1..9);
                script.extend(line(&format!("pause 0.{tenths}"), &[]));
            }
        }

        for folder in &self.folders[1..] {
            let mode = ["755", "755", "700", "750", "555"]
                .choose(&mut self.random)
                .unwrap();
            script.extend(line(&format!("chmod {mode} @"), &[folder]));
        }
        script
    }

    fn change(&mut self) -> Vec<u8> {
        let folder = self.folders.choose(&mut self.random).unwrap().clone();
        let new = self.new_path(&folder);
        let at_top = self.new_path(b".");
        let first = self.random.random_range(1000..2000);
        let content = format!(
            "seq {first} {}",
            first + [-1, 0, 0, 50_000].choose(&mut self.random).unwrap()
        );
        let Some(file) = self.files.choose(&mut self.random).cloned() else {
            self.files.push(new.clone());
            return line(&format!("{content} >@"), &[&new]);
        };

        let to_top = "../".repeat(folder.iter().filter(|byte| **byte == b'/').count());
        match self.random.random_range(0..16) {
            0 | 1 => {
                self.folders.push(new.clone());
                line("mkdir @", &[&new])
            }
            2 => {
                let mode = ["600", "755", "444", "664", "700"]
                    .choose(&mut self.random)
                    .unwrap();
                line(&format!("chmod {mode} @"), &[&file])
            }
            3 => line(&format!("{content} >@; mv -f @ @"), &[&new, &new, &file]),
            // Its time stamp is put back, as `cp -p` would.
            4 => line(
                &format!("chmod u+w @; {content} >@; touch -t 200101010000 @"),
                &[&file, &file, &file],
            ),
            5 => line(&format!("chmod u+w @; {content} >>@"), &[&file, &file]),
            6 => {
                self.files.retain(|other| *other != file);
                self.folders.push(file.clone());
                line("rm -f @; mkdir @", &[&file, &file])
            }
            7 => {
                self.files.retain(|other| *other != file);
                line("rm -f @", &[&file])
            }
            8 => {
                let target = [to_top.as_bytes(), &file[2..]].concat();
                line("ln -s -- @ @", &[&target, &new])
            }
            9 => {
                let target = [b"./", to_top.as_bytes(), self.folders.last().unwrap()].concat();
                line("ln -s @ @", &[&target, &new])
            }
            10 => line("link_by_whole_path @ @", &[&file[2..], &at_top]),
            11 => {
                let target = ["$DATA/table", "$DATA/images", "$SCRATCH/weights"]
                    .choose(&mut self.random)
                    .unwrap();
                line(&format!("link_outside \"{target}\" @"), &[&new])
            }
            12 => line(&format!("{content} >@; ln @ @"), &[&at_top, &at_top, &new]),
            _ => {
                self.files.push(new.clone());
                line(&format!("{content} >@"), &[&new])
            }
        }
    }
}

/// Each path, with its kind, its mode, and its content or its target.
fn describe(root: &Path) -> BTreeMap<PathBuf, String> {
    let entries = walkdir::WalkDir::new(root)
        .min_depth(1)
        .into_iter()
        .map(Result::unwrap);
    let describe = |entry: walkdir::DirEntry| {
        let mode = entry.metadata().unwrap().permissions().mode() & 0o7777;
        let what = if entry.file_type().is_symlink() {
            let target = fs::read_link(entry.path()).unwrap();
            format!("link to {}", target.as_os_str().as_bytes().escape_ascii())
        } else if entry.file_type().is_dir() {
            format!("folder {mode:o}")
        } else {
            let hash = runyard_proto::blob::hash(&fs::read(entry.path()).unwrap());
            format!("file {mode:o} {hash:.12}")
        };
        (entry.path().strip_prefix(root).unwrap().to_owned(), what)
    };
    entries.map(describe).collect()
}

#[track_caller]
fn assert_same(found: &Path, expected: &BTreeMap<PathBuf, String>, what: &str) {
    let found = describe(found);
    let paths = found
        .keys()
        .chain(expected.keys())
        .filter(|path| found.get(*path) != expected.get(*path));
    let differences: Vec<_> = paths
        .map(|path| (path, found.get(path), expected.get(path)))
        .collect();
    assert!(
        differences.is_empty(),
        "{what}, as (path, found, expected): {differences:?}"
    );
}

fn unpack(archive: PathBuf) -> PathBuf {
    let folder = archive.with_extension("unpacked");
    fs::create_dir(&folder).unwrap();
    stdout(
        Command::new("tar")
            .arg("-xpf")
            .arg(archive)
            .arg("-C")
            .arg(&folder),
    );
    folder
}

/// Writes the job's two scripts, and returns the tree that is expected after each.
fn write_scripts(home: &TestHome, name: &str, seed: u64) -> Vec<BTreeMap<PathBuf, String>> {
    let mut writer = Writer::new(seed);
    let scripts = [writer.script(70), writer.script(40)];
    let expected = home.path(&format!("{name}/expected"));
    fs::create_dir_all(&expected).unwrap();
    let mut trees = Vec::new();
    for (number, script) in scripts.iter().enumerate() {
        home.write(
            &format!("{name}/src/{number}.sh"),
            [IN_JOB.as_bytes(), script].concat(),
        );
        home.write(
            &format!("{name}/expect.sh"),
            [EXPECTED.as_bytes(), script].concat(),
        );
        let places = [
            ("DATA", home.path("data")),
            ("SCRATCH", home.path("scratch")),
        ];
        stdout(
            Command::new("sh")
                .arg("../expect.sh")
                .envs(places)
                .current_dir(&expected),
        );
        trees.push(describe(&expected));
    }
    trees
}

fn pipeline(name: &str, environment: &str) -> String {
    format!(
        r#"type: pipeline
jobs:
  write:
    {environment}
    code: {name}/src
    resume: true
    inputs: {{data: {{path: data}}}}
    outputs: {{tree: , resumed: {{type: uri_file}}}}
    command: |
      export DATA="${{{{inputs.data}}}}" SCRATCH="$PWD"
      (umask 022; echo heavy >weights)
      cd "${{{{outputs.tree}}}}"
      if [ $RUNYARD_ATTEMPT_NUMBER = 1 ]; then sh "$SCRATCH/0.sh"; echo ready; sleep 999; fi
      tar -cf "${{{{outputs.resumed}}}}" .
      sh "$SCRATCH/1.sh"
  read:
    {environment}
    inputs: {{tree: '${{{{parent.jobs.write.outputs.tree}}}}'}}
    outputs: {{seen: {{type: uri_file}}}}
    command: tar -cf "${{{{outputs.seen}}}}" -C "${{{{inputs.tree}}}}" ."#
    )
}

fn check_seed(home: &TestHome, seed: u64, environment: &str) {
    let name = format!("seed{seed}");
    let trees = write_scripts(home, &name, seed);
    home.create(&name, &pipeline(&name, environment));
    home.wait_for_child_log(&format!("{name}_write"), "ready");
    home.ok(&format!("job preempt -n {name}_write"));
    home.expect(&name, "Completed");

    let output = |step: &str, path: &str| home.path(&format!("{name}/{step}/named-outputs/{path}"));
    for step in ["write", "read"] {
        home.ok(&format!(
            "job download --all -n {name}_{step} -p {name}/{step}"
        ));
    }
    assert_same(
        &unpack(output("write", "resumed/resumed")),
        &trees[0],
        &format!("seed {seed}, after a resume"),
    );
    assert_same(
        &unpack(output("read", "seen/seen")),
        &trees[1],
        &format!("seed {seed}, as an input"),
    );
    assert_same(
        &output("write", "tree"),
        &trees[1],
        &format!("seed {seed}, from a download"),
    );
    stdout(
        Command::new("chmod")
            .args(["-R", "u+w"])
            .arg(home.path(&name)),
    );
}

/// `RUNYARD_SEED` is the first seed, and `RUNYARD_SEEDS` says how many to try.
fn check_seeds(home: &TestHome, usual_first: u64, environment: &str) {
    for (path, content) in [
        ("data/table", "1,2\n"),
        ("data/images/cat/1.png", "cat"),
        ("scratch/weights", "heavy\n"),
    ] {
        home.write(path, content);
    }
    let first = variable("RUNYARD_SEED", usual_first);
    for seed in first..first + variable("RUNYARD_SEEDS", 3) {
        check_seed(home, seed, environment);
    }
}

#[needs(docker)]
#[test]
fn random_trees_come_back_whole_from_a_container() {
    check_seeds(
        &TestHome::with_config("save_outputs_seconds = 1"),
        1000,
        IN_CONTAINER,
    );
}

#[test]
fn random_trees_come_back_whole_from_a_plain_process() {
    check_seeds(
        &TestHome::with_config("save_outputs_seconds = 1"),
        2000,
        ON_HOST,
    );
}
