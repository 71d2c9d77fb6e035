//! `runyard run`: from a folder of files to results, in one command.

use std::{
    fs,
    path::{Path, PathBuf},
};

use clap::Args;
use console::style;
use runyard_proto::{ComputeSpec, FollowRunRequest, GetComputeRequest, PutComputeRequest, Run, text};
use runyard_spec::{Definition, Diagnostic, Document, Draft, Kind, Paths};
use serde_json::Value;
use tonic::Code;

use super::{Exit, results};
use crate::{
    connect::Context,
    documents::{self, Overrides},
    error::bad_input,
    follow::{self, Display, LogTarget},
    output::{json, table},
    terminal,
};

const MOST_FILES_LISTED: usize = 30;

#[derive(Args)]
pub struct Arguments {
    /// YAML files of any kind, or folders with such files at their top
    #[arg(required = true, value_name = "PATH")]
    paths: Vec<PathBuf>,
    #[command(flatten)]
    overrides: Overrides,
}

pub async fn run(context: &Context, arguments: &Arguments) -> Exit {
    let mut submitted = Vec::new();
    for document in load_all(arguments)? {
        match document.definition {
            Definition::Compute(spec) => get_or_create_compute(context, spec).await?,
            Definition::Asset(asset) => {
                let reply = documents::create_asset(context, *asset).await?;
                let asset = reply.asset.unwrap_or_default();
                terminal::step(
                    if reply.created { "Registered" } else { "Found" },
                    format!("{} {}:{}", asset.kind().name(), asset.name, asset.version),
                );
            }
            Definition::Job(job) => {
                let run = documents::submit(context, *job, &document.warnings).await?;
                terminal::step("Submitted", format!("{} to {}", run.name, run.compute));
                submitted.push(run);
            }
        }
    }
    let display = Display::with_stages(
        if context.output.is_for_a_person() { LogTarget::Stdout } else { LogTarget::Stderr },
        submitted.len(),
    );
    submitted.iter().for_each(|run| display.show_run(run));
    let request = |run: &Run| FollowRunRequest { name: run.name.clone(), ..FollowRunRequest::default() };
    let ended =
        futures::future::try_join_all(submitted.iter().map(|run| follow::follow(context, request(run), &display)))
            .await?;

    let mut all = Vec::new();
    for run in &ended {
        let mut shown = json::run(run);
        shown["metrics"] = results::metrics(context, &run.name, 0, false).await?;
        shown["files"] = results::files(context, &run.name, 0).await?.iter().map(json::file).collect();
        all.push(shown);
    }
    context
        .output
        .print(all.into(), |all| all.as_array().into_iter().flatten().map(summarize).collect::<Vec<_>>().join("\n"))?;
    Ok(follow::exit_code(&ended))
}

/// Every file is checked before anything is done. Computes come first, then assets, then jobs.
fn load_all(arguments: &Arguments) -> anyhow::Result<Vec<Document>> {
    let mut loaded = Vec::new();
    for path in &arguments.paths {
        let in_folder = path.is_dir();
        for file in if in_folder { yaml_files(path)? } else { vec![path.clone()] } {
            let mut draft = Draft::from_file(&file)?;
            let kind = match draft.kind() {
                Err(_) if in_folder => {
                    loaded.push(Loaded { file, in_folder, kind: None, document: None });
                    continue;
                }
                kind => kind?,
            };
            if kind == Kind::Job {
                arguments.overrides.apply(&mut draft)?;
            }
            loaded.push(Loaded {
                file,
                in_folder,
                kind: Some(kind),
                document: Some(draft.validate(kind, Paths::MustExist)),
            });
        }
    }
    let referenced: Vec<_> = loaded
        .iter()
        .flat_map(|file| file.document.iter().flatten())
        .flat_map(|document| &document.referenced_files)
        .flat_map(fs::canonicalize)
        .collect();
    loaded.retain(|it| !(it.in_folder && fs::canonicalize(&it.file).is_ok_and(|file| referenced.contains(&file))));
    loaded.sort_by_key(|file| file.kind);
    // A broken job hides what it refers to, which may not be valid alone. So its error comes first.
    if let Some(error) = loaded.iter().rev().find_map(|file| file.document.as_ref()?.as_ref().err()) {
        return Err(error.clone().into());
    }
    let mut documents = Vec::new();
    for Loaded { file, document, .. } in loaded {
        match document {
            Some(document) => documents.push(document?),
            None if Draft::from_file(&file)?.is_conda_file() => {}
            None => terminal::warn(format!(
                "{} is left out: it is not a job, compute, environment or data file",
                file.display()
            )),
        }
    }
    if documents.is_empty() {
        return Err(bad_input(
            "there is no job, compute, environment or data file there",
            "`runyard init DIR` writes an example",
        ));
    }
    documents.iter().try_for_each(documents::accept)?;
    Ok(documents)
}

struct Loaded {
    file: PathBuf,
    in_folder: bool,
    /// Both `None` for a file in a folder that is something else, such as a script's own settings.
    kind: Option<Kind>,
    document: Option<Result<Document, Diagnostic>>,
}

fn yaml_files(folder: &Path) -> anyhow::Result<Vec<PathBuf>> {
    let entries = fs::read_dir(folder)
        .map_err(|error| bad_input(format!("cannot read {}: {error}", folder.display()), "check its permissions"))?;
    let is_yaml = |name: String| !name.starts_with('.') && (name.ends_with(".yml") || name.ends_with(".yaml"));
    let files = entries.flatten().filter(|entry| is_yaml(entry.file_name().to_string_lossy().to_lowercase()));
    let mut files: Vec<_> = files.map(|entry| entry.path()).filter(|path| path.is_file()).collect();
    files.sort();
    Ok(files)
}

/// Others may be using a compute that exists, so a job's folder does not change it.
async fn get_or_create_compute(context: &Context, spec: ComputeSpec) -> anyhow::Result<()> {
    let mut computes = context.connect().await?.computes();
    let (word, compute) = match computes.get_compute(GetComputeRequest { name: spec.name.clone() }).await {
        Err(status) if status.code() == Code::NotFound => {
            ("Created", computes.put_compute(PutComputeRequest { compute: Some(spec.clone()) }).await?)
        }
        found => ("Found", found?),
    };
    let actual = compute.into_inner().spec.unwrap_or_default();
    terminal::step(
        word,
        format!(
            "cluster {}, of {} to {}",
            actual.name,
            actual.min_instances,
            text::counted(actual.max_instances, "node")
        ),
    );
    let policy = |spec: &ComputeSpec| {
        (spec.size.to_lowercase(), spec.min_instances, spec.max_instances, spec.idle_seconds_before_scale_down)
    };
    if policy(&actual) != policy(&spec) {
        terminal::warn(format!(
            "{} differs from its file, and stays as it is; `runyard compute update -f FILE` changes it",
            spec.name
        ));
    }
    Ok(())
}

fn summarize(run: &Value) -> String {
    let name = run["name"].as_str().unwrap_or_default();
    let mut sections = vec![format!("\n{} {}", style(name).bold(), run["status"].as_str().unwrap_or_default())];
    if run["metrics"].as_object().is_some_and(|metrics| !metrics.is_empty()) {
        sections.push(table::metrics(&run["metrics"]));
    }
    let files = run["files"].as_array().map_or(&[][..], Vec::as_slice);
    if !files.is_empty() {
        sections.push(table::files(&files.iter().take(MOST_FILES_LISTED).cloned().collect()));
        let more = files.len().saturating_sub(MOST_FILES_LISTED);
        sections.extend((more > 0).then(|| format!("… and {more} more: runyard job files -n {name}")));
        sections.push(format!("To download them: runyard job download -n {name} --all --download-path {name}"));
    }
    sections.join("\n\n")
}
