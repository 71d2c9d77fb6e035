//! Checks the manual against the code.

use std::{
    fs,
    path::{Path, PathBuf},
};

use clap::{CommandFactory, Parser, error::ErrorKind};
use runyard_spec::{DiagnosticKind, Draft, Paths};

use crate::Arguments;

struct Page {
    path: PathBuf,
    /// The text outside fenced blocks.
    prose: String,
    /// The language and the body of each fenced block.
    blocks: Vec<(String, String)>,
}

fn repository() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

fn page(path: impl AsRef<Path>) -> Page {
    let path = repository().join(path);
    let text = fs::read_to_string(&path).unwrap();
    let block = |block: &str| {
        block
            .split_once('\n')
            .map(|(language, body)| (language.into(), body.into()))
    };
    let blocks = text
        .split("```")
        .skip(1)
        .step_by(2)
        .filter_map(block)
        .collect();
    Page {
        path,
        prose: text.split("```").step_by(2).collect(),
        blocks,
    }
}

fn pages() -> Vec<Page> {
    let within = |folder| {
        fs::read_dir(repository().join(folder))
            .unwrap()
            .map(|entry| entry.unwrap().path())
    };
    let paths = within("")
        .chain(within("docs"))
        .chain(within("examples").map(|folder| folder.join("README.md")));
    paths
        .filter(|path| path.extension().is_some_and(|extension| extension == "md"))
        .map(page)
        .collect()
}

impl Page {
    fn blocks_of(&self, language: &str) -> impl Iterator<Item = &str> {
        self.blocks
            .iter()
            .filter(move |(of, _)| of == language)
            .map(|(_, body)| body.as_str())
    }

    /// Anchors are made from headings as GitHub makes them.
    fn has_anchor(&self, anchor: &str) -> bool {
        let headings = self.prose.lines().filter_map(|line| line.strip_prefix('#'));
        let is_kept = |c: &char| c.is_alphanumeric() || "-_".contains(*c);
        let anchor_of = |heading: &str| -> String {
            heading
                .trim_matches(['#', ' '])
                .to_lowercase()
                .replace(' ', "-")
                .chars()
                .filter(is_kept)
                .collect()
        };
        headings.map(anchor_of).any(|found| found == anchor)
    }
}

/// `check` returns an entry for each thing that it has checked on a page: the fault, if there is one.
fn assert_all_hold(at_least: usize, check: impl Fn(&Page) -> Vec<Option<String>>) {
    let mut count = 0;
    let mut faults = Vec::new();
    for page in pages() {
        let results = check(&page);
        count += results.len();
        for fault in results.into_iter().flatten() {
            faults.push(format!("{}: {fault}", page.path.display()));
        }
    }
    assert!(
        faults.is_empty() && count >= at_least,
        "of {count}:\n{}",
        faults.join("\n")
    );
}

/// The words of the first call of the program in a line of shell.
fn call_in(line: &str) -> Option<Vec<String>> {
    let line = line
        .replace("$(", " ")
        .replace(')', " ; ")
        .replace(['[', ']'], "");
    let words = shlex::split(&line)?;
    let start = words
        .windows(2)
        .position(|pair| pair[0] == "runyard" && !pair[1].contains('/'))?;
    let is_operator = |word: &String| word.starts_with(['|', '&', ';', '<', '>']);
    Some(
        words
            .into_iter()
            .skip(start)
            .take_while(|word| !is_operator(word))
            .collect(),
    )
}

#[test]
fn every_command_that_is_shown_is_one_that_the_program_takes() {
    let check = |line: &str, allowed: &[ErrorKind]| {
        let refusal = Arguments::try_parse_from(call_in(line)?)
            .err()
            .filter(|error| !allowed.contains(&error.kind()));
        Some(refusal.map(|refusal| format!("{line}: {}", refusal.kind())))
    };
    // In a sentence, a command may lack its values.
    let partial = [
        ErrorKind::MissingRequiredArgument,
        ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand,
        ErrorKind::InvalidValue,
        ErrorKind::DisplayHelp,
    ];
    assert_all_hold(150, |page| {
        let scripts: String = page
            .blocks_of("sh")
            .map(|script| script.replace("\\\n", " "))
            .collect();
        let inline = page
            .prose
            .split('`')
            .skip(1)
            .step_by(2)
            .filter(|span| span.starts_with("runyard ") && !span.contains("COMMAND"));
        scripts
            .lines()
            .filter_map(|line| check(line, &[]))
            .chain(inline.filter_map(|span| check(span, &partial)))
            .collect()
    });
}

#[test]
fn every_command_is_in_the_reference() {
    let reference = page("docs/cli.md").prose;
    let mut program = Arguments::command();
    program.build();
    let rows: Vec<_> = reference
        .lines()
        .filter(|line| line.starts_with("| `"))
        .collect();
    let has = |row: &str, name: &str| {
        row.split(|c: char| !c.is_alphanumeric() && c != '-')
            .any(|word| word == name)
    };
    let all: String = pages()
        .into_iter()
        .flat_map(|page| {
            page.blocks
                .into_iter()
                .map(|(_, body)| body)
                .chain([page.prose])
        })
        .collect();
    let is_shown =
        |command: &&clap::Command| !command.is_hide_set() && command.get_name() != "help";
    let mut missing = Vec::new();
    for command in program.get_subcommands().filter(is_shown) {
        let noun = command.get_name();
        if !rows.iter().any(|row| has(row, noun)) {
            missing.push(noun.to_owned());
        }
        for verb in command
            .get_subcommands()
            .filter(is_shown)
            .map(clap::Command::get_name)
        {
            if !all.lines().any(|line| has(line, noun) && has(line, verb)) {
                missing.push(format!("{noun} {verb}"));
            }
        }
    }
    assert_eq!(missing, [""; 0]);
}

#[test]
fn every_whole_file_that_is_shown_is_valid() {
    let check = |text: &str| {
        let draft = Draft::from_reader("the block", text.as_bytes());
        let kind = draft.as_ref().map(Draft::kind);
        // A few keys alone do not say what they are a part of.
        let Ok(Ok(kind)) = kind else {
            return Some(Some(kind.err()?.summary()));
        };
        let Err(fault) = draft.unwrap().validate(kind, Paths::Unchecked) else {
            return Some(None);
        };
        match fault.kind {
            // The block is a part of a file, or of a project.
            DiagnosticKind::MissingKey | DiagnosticKind::MissingFile => None,
            _ => Some(Some(fault.summary())),
        }
    };
    assert_all_hold(5, |page| page.blocks_of("yaml").filter_map(check).collect());
}

#[cfg(target_os = "linux")]
#[test]
fn the_configuration_is_as_described() {
    let load = |text: &str| {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, text).unwrap();
        runyard_scheduler::Config::load(file.path())
            .err()
            .map(|fault| format!("{fault:#}"))
    };
    assert_all_hold(3, |page| page.blocks_of("toml").map(load).collect());

    let refusal = serde_json::from_str::<runyard_scheduler::Config>(r#"{"unknown": 1}"#)
        .err()
        .unwrap()
        .to_string();
    let described = page("docs/configuration.md").prose;
    let keys: Vec<_> = refusal
        .split_once("expected one of")
        .unwrap()
        .1
        .split('`')
        .skip(1)
        .step_by(2)
        .collect();
    let is_described = |key: &str| {
        described.contains(&format!("`{key}`")) || described.contains(&format!("`[{key}]`"))
    };
    let undescribed: Vec<_> = keys.iter().filter(|key| !is_described(key)).collect();
    assert_eq!(undescribed, [&""; 0]);

    let rows = described
        .split_once("## config.toml")
        .unwrap()
        .1
        .lines()
        .filter_map(|row| row.strip_prefix("| `"));
    for key in rows.flat_map(|row| row.split(" | ").next().unwrap().split(", ")) {
        assert!(keys.contains(&key.trim_matches('`')), "{key}");
    }
}

#[test]
fn every_link_leads_somewhere() {
    assert_all_hold(200, |from| {
        let links = from
            .prose
            .split("](")
            .skip(1)
            .filter_map(|rest| rest.split(')').next());
        let check = |link: &str| {
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() {
                from.path.clone()
            } else {
                from.path.with_file_name(file)
            };
            let is_there =
                target.exists() && (anchor.is_empty() || page(target).has_anchor(anchor));
            (!is_there).then(|| link.to_owned())
        };
        links
            .filter(|link| !link.contains("://"))
            .map(check)
            .collect()
    });
    let index = page("README.md").prose;
    for page in pages()
        .iter()
        .filter(|page| page.path.parent().unwrap().ends_with("docs"))
    {
        let link = format!("](docs/{}) |", page.path.file_name().unwrap().display());
        assert!(index.contains(&link), "the README's index lacks {link}");
    }
}
