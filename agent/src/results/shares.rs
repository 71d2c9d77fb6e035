//! Outputs in a mounted folder, where the command writes by itself.
//!
//! An earlier result is moved aside first. Otherwise a failure would spoil it, and a script that skips the files which
//! exist would take them for its own.

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use runyard_proto::{ClaimPlaceRequest, Port, tree};
use walkdir::WalkDir;

use super::{Publisher, outputs_of};
use crate::{failure::Failure, files, share_access::on_shares};

pub(super) struct Share<'a> {
    publisher: &'a Publisher<'a>,
    output: &'a Port,
    path: PathBuf,
}

impl<'a> Share<'a> {
    pub fn all_of(publisher: &'a Publisher<'a>) -> Vec<Self> {
        on_shares(outputs_of(publisher.work))
            .map(|(output, place)| Self {
                publisher,
                output,
                path: place.shown().into(),
            })
            .collect()
    }

    pub async fn claim_and_clear(&self) -> Result<(), Failure> {
        let path = self.path.clone();
        let newest = if self.output.merges {
            None
        } else {
            files::blocking(move || Ok(newest_change(&path))).await?
        };
        let request = ClaimPlaceRequest {
            newest_change: newest,
            ..ClaimPlaceRequest::default()
        };
        let until = self
            .publisher
            .claim(self.output, request)
            .await?
            .stale_until;
        if until == 0 || newest.is_none() {
            return Ok(());
        }
        // If an earlier attempt could not put the earlier result back, the files here are that attempt's.
        let aside = if self.has_earlier_result() {
            self.beside(&format!("before-{}", self.attempt_name()))
        } else {
            self.earlier_result()
        };
        if !self
            .run_shim("set-aside", &aside, &until.to_string())
            .await?
        {
            return Err(Failure::User(format!(
                "The output {} holds files of an earlier run, which could not be moved to {}. They may be another user's. \
                 Give its `path` a `${{{{name}}}}`, or have an admin give its users a group on the share \
                 (`runyard user update --uid`) or the compute `allow_root_on_datastores`.",
                self.output.name,
                shown(&aside),
            )));
        }
        if aside.symlink_metadata().is_ok() {
            self.publisher.log.write_line(format!(
                "What was in the output {} has been moved to {}.",
                self.output.name,
                shown(&aside)
            ));
        }
        wait_for_clock_step(until).await;
        Ok(())
    }

    pub fn require_files(&self) -> Result<(), Failure> {
        let mut entries = WalkDir::new(&self.path).into_iter().flatten();
        if !self.has_earlier_result() || entries.any(|entry| !entry.file_type().is_dir()) {
            return Ok(());
        }
        let name = &self.output.name;
        Err(Failure::User(format!(
            "The command wrote no file to ${{{{outputs.{name}}}}}, so the earlier result has not been replaced."
        )))
    }

    /// Drops the earlier result and records the new one, once the command has succeeded on every node.
    pub async fn conclude(&self) -> Result<(), Failure> {
        // No other run will write to a path with this one's name.
        let is_own_path = self
            .path
            .iter()
            .any(|step| *step == *self.publisher.work.run_name);
        if self.output.merges || (is_own_path && !self.has_earlier_result()) {
            return Ok(());
        }
        if self.has_earlier_result() {
            let answer = self
                .publisher
                .claim(self.output, ClaimPlaceRequest::default())
                .await?;
            if answer.was_earlier_result {
                self.run_shim("drop-replaced", &self.earlier_result(), "")
                    .await?;
            }
        }
        if self.has_earlier_result() {
            self.warn_of_earlier_result();
        }
        let path = self.path.clone();
        let newest_change = files::blocking(move || Ok(newest_change(&path))).await?;
        let request = ClaimPlaceRequest {
            newest_change,
            is_written: true,
            ..ClaimPlaceRequest::default()
        };
        self.publisher.claim(self.output, request).await?;
        Ok(())
    }

    /// For an attempt that has failed, and that no other goes on from.
    pub async fn put_earlier_result_back(&self) {
        if !self.has_earlier_result() {
            return;
        }
        let failed = self.failed();
        match self
            .run_shim(
                "put-back",
                &self.earlier_result(),
                &failed.to_string_lossy(),
            )
            .await
        {
            Ok(true) => self.publisher.log.write_line(format!(
                "The output {} is as it was before. Whatever this attempt wrote there is in {}.",
                self.output.name,
                shown(&failed)
            )),
            _ => self.warn_of_earlier_result(),
        }
    }

    pub fn has_earlier_result(&self) -> bool {
        self.earlier_result().symlink_metadata().is_ok()
    }

    pub fn warn_of_earlier_result(&self) {
        let name = &self.output.name;
        let aside = shown(&self.earlier_result());
        let warning = format!(
            "What an earlier run or attempt had left in the output {name} has been moved to {aside}."
        );
        self.publisher
            .warn(&format!("stale output {name}"), warning);
    }

    fn earlier_result(&self) -> PathBuf {
        self.beside(&format!("before-{}", self.publisher.work.run_name))
    }

    fn failed(&self) -> PathBuf {
        self.beside(&format!("failed-{}", self.attempt_name()))
    }

    fn attempt_name(&self) -> String {
        format!(
            "{}-{}",
            self.publisher.work.run_name, self.publisher.folder.id.number
        )
    }

    fn beside(&self, suffix: &str) -> PathBuf {
        self.path.with_file_name(format!(
            ".{}.{suffix}",
            self.path.file_name().unwrap_or_default().display()
        ))
    }

    /// Returns whether it succeeded.
    async fn run_shim(&self, step: &str, aside: &Path, detail: &str) -> Result<bool, Failure> {
        let parent = self.path.parent().unwrap_or(&self.path);
        let rights = self.publisher.shares.rights_over(&[&self.path, aside]);
        self.publisher
            .shares
            .work_on_share(
                parent,
                rights,
                [step.as_ref(), &self.path, aside, detail.as_ref()],
            )
            .await
    }
}

fn shown(path: &Path) -> String {
    tree::shown(&path.to_string_lossy())
}

/// `None` if it holds no file.
fn newest_change(path: &Path) -> Option<i64> {
    let mut has_files = false;
    let mut newest = 0;
    for metadata in WalkDir::new(path)
        .into_iter()
        .flatten()
        .filter_map(|entry| entry.metadata().ok())
    {
        has_files |= !metadata.is_dir();
        newest = newest.max(files::changed_at(&metadata));
    }
    has_files.then_some(newest)
}

/// Where times are kept in whole seconds, the command's first write must not have the time of an earlier run's last.
async fn wait_for_clock_step(newest: i64) {
    if newest % 1_000_000_000 == 0 {
        tokio::time::sleep(Duration::from_secs(2)).await;
    }
}
