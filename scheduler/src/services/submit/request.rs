//! What is submitted. Each caller says whether its job is a client's or the scheduler's own.

use runyard_proto::{JobPart, JobSpec, SubmitRunRequest};
use runyard_text as text;

use crate::{
    error::Error,
    services::{references::Origin, runs::properties::OWN_PREFIX},
};

const MAX_JOB_BYTES: usize = 1 << 20;
/// What even an empty string takes in a message.
const FRAMING_BYTES: usize = 2;
const MAX_IDEMPOTENCY_KEY_BYTES: usize = 200;

/// A job as a client wrote it, without anything that only the scheduler may set.
#[derive(Clone)]
pub(crate) struct JobRequest(JobSpec);

impl JobRequest {
    pub fn new(mut job: JobSpec) -> Self {
        // What `job show` prints can be submitted, and must not pass for a schedule's run or a
        // rerun.
        job.properties.retain(|key, _| !key.starts_with(OWN_PREFIX));
        for part in job.parts_mut() {
            if let JobPart::Command { command, .. } = part {
                command.keeper = None;
                command.publishes = false;
                command.only_observes = false;
            }
        }
        Self(job)
    }
}

/// A job that the scheduler has made, or has resolved before. It is trusted, and what it refers to
/// is fixed.
#[derive(Clone)]
pub(crate) struct ResolvedJob {
    pub spec: JobSpec,
    /// An earlier run's name or trigger time stands where the job had macros.
    pub has_filled_macros: bool,
}

#[derive(Clone)]
pub(crate) enum Job {
    Requested(JobRequest),
    Resolved(ResolvedJob),
}

impl Job {
    pub fn requested(spec: JobSpec) -> Self {
        Self::Requested(JobRequest::new(spec))
    }

    pub fn resolved(spec: JobSpec) -> Self {
        Self::Resolved(ResolvedJob {
            spec,
            has_filled_macros: false,
        })
    }

    pub fn origin(&self) -> Origin {
        match self {
            Self::Requested(_) => Origin::Client,
            Self::Resolved(_) => Origin::Scheduler,
        }
    }

    pub fn has_filled_macros(&self) -> bool {
        matches!(self, Self::Resolved(job) if job.has_filled_macros)
    }

    pub fn spec(&self) -> &JobSpec {
        match self {
            Self::Requested(JobRequest(spec)) | Self::Resolved(ResolvedJob { spec, .. }) => spec,
        }
    }

    /// For the scheduler to add a name or its own properties.
    pub fn spec_mut(&mut self) -> &mut JobSpec {
        match self {
            Self::Requested(JobRequest(spec)) | Self::Resolved(ResolvedJob { spec, .. }) => spec,
        }
    }

    pub fn into_spec(self) -> JobSpec {
        match self {
            Self::Requested(JobRequest(spec)) | Self::Resolved(ResolvedJob { spec, .. }) => spec,
        }
    }
}

#[derive(Clone)]
pub(crate) struct RunRequest {
    pub workspace: String,
    pub owner: String,
    pub job: Job,
    /// Empty for none.
    pub idempotency_key: String,
    pub warnings: Vec<String>,
    /// Build the job's environments again, though they have been built.
    pub rebuild: bool,
}

impl RunRequest {
    pub fn new(workspace: impl Into<String>, owner: impl Into<String>, job: Job) -> Self {
        Self {
            workspace: workspace.into(),
            owner: owner.into(),
            job,
            idempotency_key: String::new(),
            warnings: Vec::new(),
            rebuild: false,
        }
    }

    pub fn from_client(owner: &str, request: SubmitRunRequest) -> Result<Self, Error> {
        let job = request
            .job
            .ok_or_else(|| Error::invalid("the request has no job"))?;
        Ok(Self {
            workspace: request.workspace,
            owner: owner.into(),
            job: Job::requested(job),
            idempotency_key: request.idempotency_key,
            warnings: request.warnings,
            rebuild: request.rebuild,
        })
    }

    pub(super) fn check_limits(&self) -> Result<(), Error> {
        let warning_bytes: usize = self
            .warnings
            .iter()
            .map(|warning| warning.len() + FRAMING_BYTES)
            .sum();
        if prost::Message::encoded_len(self.job.spec()) + warning_bytes > MAX_JOB_BYTES {
            let limit = text::bytes(MAX_JOB_BYTES as u64);
            let message = format!("the job is larger than {limit}");
            return Err(Error::invalid(message).with_hint("pass large values as data"));
        }

        let key = &self.idempotency_key;
        if key.len() > MAX_IDEMPOTENCY_KEY_BYTES || key.contains(char::is_control) {
            return Err(Error::invalid(format!(
                "`idempotency_key` has at most {MAX_IDEMPOTENCY_KEY_BYTES} bytes, and no control characters"
            )));
        }
        Ok(())
    }
}
