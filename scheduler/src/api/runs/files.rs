//! Listing a run's files.

use std::collections::BTreeSet;

use runyard_proto::{tree::Links, *};
use tonic::Status;

use super::follow::position;
use crate::{
    api::Stream,
    error::OrUnavailable,
    leader::Leader,
    store::{LogKey, StoredRun, Tree},
};

/// Where logs appear among a run's files. Those of the command are where Azure puts them.
fn log_files(layout: Layout) -> Vec<(String, LogStream, u32)> {
    let of_process = |rank| match layout.is_distributed() {
        true => (
            format!("user_logs/std_log_process_{rank}.txt"),
            LogStream::User,
            rank,
        ),
        false => ("user_logs/std_log.txt".into(), LogStream::User, rank),
    };
    let of_nodes = |name: &'static str, stream| {
        (0..layout.nodes).map(move |node| match node {
            0 => (format!("{name}.txt"), stream, node),
            _ => (format!("{name}_node_{node}.txt"), stream, node),
        })
    };
    let of_mpi = of_nodes("user_logs/mpi_log", LogStream::Mpi)
        .filter(|_| layout.framework() == Framework::Mpi);
    (0..layout.processes())
        .map(of_process)
        .chain(of_mpi)
        .chain(of_nodes("system_logs/runyard", LogStream::System))
        .collect()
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

impl Leader {
    pub(super) fn list_files(
        &self,
        run: StoredRun,
        request: ListRunFilesRequest,
        reader: &str,
    ) -> Result<Stream<RunFile>, Status> {
        let leader = self.clone();
        let id = run.attempt_id(request.attempt)?;
        // Scripts leave keys and other people's data there without a thought.
        let may_read_workdir = run.owner == reader;
        Ok(Box::pin(async_stream::try_stream! {
            for file in leader.model_files(&run, id).await? {
                yield listed("", file);
            }
            let mut links = BTreeSet::new();
            let mut last = None;
            loop {
                let page = leader.store.files_after(id, last.as_ref()).await.or_unavailable()?;
                last = page.last().cloned();
                if last.is_none() {
                    break;
                }
                for (output, file) in page.into_iter().filter(|(output, _)| may_read_workdir || output != WORKDIR_OUTPUT) {
                    if request.whole_tree || file.is_regular() {
                        yield listed(&output, file);
                    } else if file.is_link() {
                        links.insert((output, file.path));
                    }
                }
            }
            for output in links.iter().map(|(output, _)| output).collect::<BTreeSet<_>>() {
                for file in leader.select(Tree::Run { id, output }, "", Links::Follow).await? {
                    let is_link = |path: &str| links.contains(&(output.clone(), path.into()));
                    if file.is_regular() && (is_link(&file.path) || tree::parents(&file.path).any(is_link)) {
                        yield listed(output, file);
                    }
                }
            }
            for (path, stream, rank) in log_files(run.layout()) {
                let key = LogKey::new(run.state.id, id.number, rank, stream);
                let size = leader.logs.length(key).await.or_unavailable()?;
                if size > 0 || (stream == LogStream::User && !run.state.attempts.is_empty()) {
                    let source = Some(run_file::Source::Log(position(&request.name, key, 0)));
                    yield RunFile { path, size, source, ..RunFile::default() };
                }
            }
        }))
    }
}
