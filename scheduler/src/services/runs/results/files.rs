//! Listing a run's files.

use std::{collections::BTreeSet, sync::Arc};

use futures::Stream;
use runyard_proto::{tree::Links, *};
use runyard_store::{LogKey, Tree};

use super::{RunResults, position};
use crate::{auth::users::Principal, error::Error, services::runs::reader::attempt_id};

/// A log, and the path at which it appears among a run's files.
struct LogFile {
    path: String,
    stream: LogStream,
    rank: u32,
}

/// The command's logs have the paths that Azure gives them.
fn log_files(layout: Layout) -> Vec<LogFile> {
    let of_process = |rank| {
        let path = if layout.is_distributed() {
            format!("user_logs/std_log_process_{rank}.txt")
        } else {
            "user_logs/std_log.txt".into()
        };
        LogFile {
            path,
            stream: LogStream::User,
            rank,
        }
    };
    let of_nodes = |name: &'static str, stream| {
        (0..layout.nodes).map(move |node| {
            let path = match node {
                0 => format!("{name}.txt"),
                _ => format!("{name}_node_{node}.txt"),
            };
            LogFile {
                path,
                stream,
                rank: node,
            }
        })
    };

    let mut files: Vec<_> = (0..layout.processes()).map(of_process).collect();
    if layout.framework() == Framework::Mpi {
        files.extend(of_nodes("user_logs/mpi_log", LogStream::Mpi));
    }
    files.extend(of_nodes("system_logs/runyard", LogStream::System));
    files
}

fn listed(output: &str, file: File) -> RunFile {
    let is_in_workdir = output == WORKDIR_OUTPUT;
    let File {
        path,
        size,
        hash,
        executable,
        r#type,
        mode,
        target,
    } = file;
    RunFile {
        output: if is_in_workdir {
            String::new()
        } else {
            output.into()
        },
        source: (!hash.is_empty()).then_some(run_file::Source::Hash(hash)),
        path,
        size,
        executable,
        r#type,
        mode,
        target,
        is_in_workdir,
    }
}

impl RunResults {
    pub async fn list_files(
        self: &Arc<Self>,
        principal: &Principal,
        request: ListRunFilesRequest,
    ) -> Result<impl Stream<Item = Result<RunFile, Error>> + use<>, Error> {
        let run = self
            .run_reader
            .find(&request.workspace, &request.name)
            .await?;
        let service = self.clone();
        let id = attempt_id(&run, request.attempt)?;
        // Scripts leave keys and other people's data in the working directory without a thought.
        let may_read_workdir = run.owner == principal.name;
        Ok(async_stream::try_stream! {
            for file in service.run_reader.model_files(&run, id).await? {
                yield listed("", file);
            }

            let mut links = BTreeSet::new();
            let mut last = None;
            loop {
                let page = service.store.files_after(id, last.as_ref()).await?;
                last = page.last().cloned();
                if last.is_none() {
                    break;
                }
                for (output, file) in page {
                    if output == WORKDIR_OUTPUT && !may_read_workdir {
                        continue;
                    }
                    if request.whole_tree || file.is_regular() {
                        yield listed(&output, file);
                    } else if file.is_link() {
                        links.insert((output, file.path));
                    }
                }
            }

            let outputs_with_links: BTreeSet<_> = links.iter().map(|(output, _)| output).collect();
            for output in outputs_with_links {
                for file in service.run_reader.select(Tree::Run { id, output }, "", Links::Follow).await? {
                    let is_link = |path: &str| links.contains(&(output.clone(), path.into()));
                    if file.is_regular()
                        && (is_link(&file.path) || tree::parents(&file.path).any(is_link))
                    {
                        yield listed(output, file);
                    }
                }
            }

            for LogFile { path, stream, rank } in log_files(run.layout()) {
                let key = LogKey::new(run.state.id, id.number, rank, stream);
                let size = service.logs.length(key).await?;
                if size > 0 || (stream == LogStream::User && !run.state.attempts.is_empty()) {
                    let source = Some(run_file::Source::Log(position(&request.name, key, 0)));
                    yield RunFile { path, size, source, ..RunFile::default() };
                }
            }
        })
    }
}
