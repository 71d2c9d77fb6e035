//! Keeping the files of a command that has ended.

use std::{fs, io, path::PathBuf, sync::Arc};

use runyard_proto::{Outcome, OutcomeKind, Port, Work, record::Record, tree::local_path};
use runyard_text as text;

use super::{
    Closings, Publisher, Spool, Unstored,
    checkpoints::all_trees,
    code::Code,
    collector::{Collector, Condition},
    node_count, outputs_of,
    unfinished::Unfinished,
    upload_index::UploadIndex,
    walk::{Entry, Listing, Tree},
    workdir::Workdir,
};
use crate::{
    assignment::Assigned, attempt_folder::Folder, cache::Cache, failure::Failure, files,
    reporter::Reporter, run_log::RunLog,
};

/// The last pass over a command's files.
pub(crate) struct FinalUpload<'a> {
    pub cache: &'a Cache,
    pub folder: &'a Folder,
    pub work: &'a Work,
    pub spool: &'a Arc<Spool>,
    pub closings: &'a Arc<Closings>,
    pub reporter: &'a Reporter,
    pub log: &'a RunLog,
    pub assigned: &'a Assigned,
    pub unstored: Unstored<'a>,
    pub publisher: Publisher<'a>,
}

impl FinalUpload<'_> {
    /// Collects the command's files, however it ended. An error names what could not be kept as the command wrote it.
    pub async fn collect_outputs(&self, outcome: &Outcome) -> Result<(), Failure> {
        // Its folders may hold only a part of what it was to start with.
        if !self.folder.has_started() && !self.folder.is_build() {
            self.publisher.withdraw(self.may_be_resumed(outcome)).await;
            return Ok(());
        }
        let has_succeeded = outcome.kind() == OutcomeKind::Succeeded;
        let is_sent_from_here =
            |tree: &Tree| has_succeeded && self.publisher.goes_straight_to_bucket(&tree.output);
        let (for_buckets, own): (Vec<_>, Vec<_>) = all_trees(self.work)
            .into_iter()
            .partition(is_sent_from_here);
        let mut unfinished = None;
        if !has_succeeded && self.may_be_resumed(outcome) {
            let has_gpus = !self.assigned.gpu_uuids().is_empty();
            unfinished = Some(Unfinished::after(self.folder, self.closings, has_gpus));
        }

        let mut kept = self.keep(own, unfinished, self.work.keep_workdir).await;
        if kept.is_ok() && has_succeeded && !outputs_of(self.work).is_empty() {
            self.warn_of_empty_outputs();
            self.spool.append(vec![Record::OutputsCollected(true)])?;
            kept = self.publisher.publish().await;
        }
        if kept.is_err() || !has_succeeded {
            self.publisher.withdraw(self.may_be_resumed(outcome)).await;
        }
        if kept.is_err() && !for_buckets.is_empty() {
            // A bucket's outputs are kept with the run instead. Their problems have been named already.
            let _ = self.keep(for_buckets, None, 0).await;
        }
        kept
    }

    /// Whether another attempt may resume from this one's outputs. In a pod, TERM comes before the notice of a preemption.
    fn may_be_resumed(&self, outcome: &Outcome) -> bool {
        let may_be_evicted =
            self.folder.is_in_pod && outcome.kind() == OutcomeKind::PlatformFailure;
        may_be_evicted || self.work.save_seconds > 0 || self.assigned.is_preempted()
    }

    async fn keep(
        &self,
        trees: Vec<Tree>,
        unfinished: Option<Unfinished>,
        workdir: u64,
    ) -> Result<(), Failure> {
        let collector = Collector::new(self.folder, self.spool, self.reporter, true)?;
        let give_up = collector.give_up.clone().drop_guard();
        let folder = self.folder.clone();
        let kept_folder = self.unstored.kept_folder();
        let collect = move || {
            // Waits for a pass that is under way, and keeps any later pass from running.
            drop(collector.begin_pass());
            let mut pass = FinalPass {
                code: Code::of(&folder),
                upload_index: UploadIndex::load(&folder),
                collector: Arc::new(collector),
                kept_folder,
                findings: Findings::default(),
            };
            pass.keep_trees(&trees, unfinished)?;
            if workdir > 0 {
                pass.keep_workdir(workdir);
            }
            Ok(pass.findings)
        };

        let give_up_when_stopped = async {
            self.assigned.stop_requested().await;
            drop(give_up);
            std::future::pending().await
        };
        let findings = tokio::select! {
            findings = files::blocking(collect) => findings?,
            never = give_up_when_stopped => never,
        };
        self.report(findings)
    }

    fn report(&self, findings: Findings) -> Result<(), Failure> {
        if !findings.set_aside.is_empty() {
            let names = text::some_of(findings.set_aside);
            self.log.write_line(format!(
                "Kept under other names, since they may be half written: {names}."
            ));
        }
        if !findings.passed_over.is_empty() {
            self.log.write_line(format!(
                "Not kept of its working folder: {}.",
                text::some_of(findings.passed_over)
            ));
        }
        if findings.is_cut {
            self.unstored.leave_all_files();
        }
        let mut place = String::new();
        if findings.has_left_files || findings.is_cut {
            self.cache.request_eviction();
            place = format!(" {}", self.unstored.describe(&self.assigned.node_name()));
        }
        if !findings.workdir_warnings.is_empty() {
            self.spool.warn(
                self.log,
                "working folder",
                format!("{}{place}", findings.workdir_warnings.join(" ")),
            );
        }
        if findings.problems.is_empty() {
            return Ok(());
        }
        let problems = text::some_of(findings.problems);
        Err(Failure::User(format!(
            "Its outputs are not whole: {problems}. Write regular files there, or remove these.{place}"
        )))
    }

    /// The script has probably saved its model somewhere else. A step or one rank may have had nothing to write.
    fn warn_of_empty_outputs(&self) {
        if self.work.caches_outputs || node_count(self.work) > 1 {
            return;
        }
        for Port { name, .. } in outputs_of(self.work)
            .iter()
            .filter(|port| port.external.is_none())
        {
            let folder = self.folder.shared.join(Tree::of_output(name).folder);
            if fs::read_dir(folder).is_ok_and(|mut files| files.next().is_none()) {
                let warning = format!(
                    "The output {name} is empty: the command wrote nothing to ${{{{outputs.{name}}}}}."
                );
                self.spool
                    .warn(self.log, &format!("empty output {name}"), warning);
            }
        }
    }
}

#[derive(Default)]
struct Findings {
    /// The outputs' files that are not kept as they were written.
    problems: Vec<String>,
    set_aside: Vec<String>,
    /// Links and the like in the working folder, which are not kept.
    passed_over: Vec<String>,
    workdir_warnings: Vec<String>,
    has_left_files: bool,
    /// There were too many files to list them all.
    is_cut: bool,
}

struct FinalPass {
    collector: Arc<Collector>,
    code: Code,
    upload_index: UploadIndex,
    /// For files that cannot be stored.
    kept_folder: PathBuf,
    findings: Findings,
}

impl FinalPass {
    fn keep_trees(&mut self, trees: &[Tree], unfinished: Option<Unfinished>) -> io::Result<()> {
        let collector = self.collector.clone();
        let mut listing = self.readable(|| collector.walker.list(trees));
        self.code.remove_from(&mut listing);
        let Listing {
            mut entries,
            mut problems,
            is_cut,
            ..
        } = listing;
        self.findings.is_cut |= is_cut;
        entries.sort_by_key(|entry| entry.stamp.modified);

        let present = entries.clone();
        let mut torn = Vec::new();
        if let Some(unfinished) = &unfinished {
            torn = unfinished.set_aside(&collector.walker, &self.upload_index, &mut entries);
            // The node may be about to go, so files that are saved are skipped. Otherwise all is read again, since a
            // write to mapped memory changes no stamp.
            entries.retain(|entry| !self.upload_index.is_current(entry));
        }
        for entry in &entries {
            if let Some(problem) = self.keep(entry, Condition::default()) {
                problems.push(problem);
            }
        }
        for entry in &torn {
            let condition = Condition {
                is_open: true,
                is_unfinished: true,
            };
            if let Some(problem) = self.keep(entry, condition) {
                problems.push(problem);
            }
            self.findings.set_aside.push(entry.shown());
        }

        // An old checkpoint goes only once the new one is saved.
        let spares_files = !torn.is_empty() || !problems.is_empty();
        let removals =
            self.upload_index
                .remove_missing(trees, &[present, torn].concat(), spares_files);
        self.findings.problems = problems;
        collector.retry(|| collector.spool.append(removals.clone()))
    }

    fn keep_workdir(&mut self, max_bytes: u64) {
        let mut workdir = Workdir::list(&self.collector.walker, &self.code, max_bytes);
        if workdir.within_limit.was_denied {
            self.open_up();
            workdir = Workdir::list(&self.collector.walker, &self.code, max_bytes);
        }
        let entries = workdir.within_limit.entries.iter();
        let failures: Vec<_> = entries
            .filter_map(|entry| self.keep(entry, Condition::default()))
            .collect();
        if !failures.is_empty() {
            self.findings.workdir_warnings.push(format!(
                "Not kept with the run: {}.",
                text::some_of(failures)
            ));
        }
        for entry in &workdir.excess {
            self.leave_on_node(entry);
        }
        if let Some(warning) = workdir.describe_excess(max_bytes) {
            self.findings.workdir_warnings.push(warning);
        }
        let Listing {
            problems,
            is_cut,
            has_gaps,
            ..
        } = workdir.within_limit;
        self.findings.is_cut |= is_cut;
        if has_gaps {
            self.findings.workdir_warnings.push(format!(
                "Not kept with the run: {}.",
                text::some_of(problems)
            ));
        } else {
            self.findings.passed_over = problems;
        }
    }

    /// Returns what went wrong, if anything.
    fn keep(&mut self, entry: &Entry, condition: Condition) -> Option<String> {
        let mut kept = self
            .collector
            .keep(entry, condition, &mut self.upload_index);
        if kept
            .as_ref()
            .is_err_and(|error| error.kind() == io::ErrorKind::PermissionDenied)
        {
            runyard_client::tree::open_up(&entry.source, 0o500);
            kept = self
                .collector
                .keep(entry, condition, &mut self.upload_index);
        }
        let error = kept.err()?;
        self.leave_on_node(entry);
        Some(format!("{} ({error})", entry.shown()))
    }

    fn leave_on_node(&mut self, entry: &Entry) {
        let folder = entry
            .output
            .trim_start_matches(runyard_proto::WORKDIR_OUTPUT);
        let target = self
            .kept_folder
            .join(folder)
            .join(local_path(&entry.file.path));
        self.findings.has_left_files |= files::link_or_copy(&entry.source, &target).is_ok();
    }

    /// A plain process can close its folders to the agent, whose own they are.
    fn readable(&self, list: impl Fn() -> Listing) -> Listing {
        let listing = list();
        if !listing.was_denied {
            return listing;
        }
        self.open_up();
        list()
    }

    fn open_up(&self) {
        runyard_client::tree::open_up(&self.collector.walker.root.join("job"), 0o500);
    }
}
