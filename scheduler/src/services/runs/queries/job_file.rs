//! Reading YAML for a client that has no parser.

use runyard_proto::*;
use runyard_spec::{Definition, Diagnostic, Document, Draft, Kind, Paths};
use runyard_text as text;
use tokio::task::spawn_blocking;

use super::RunQueries;
use crate::error::Error;

const MAX_FILE_BYTES: usize = 256 << 10;

impl RunQueries {
    pub async fn read_job_file(
        &self,
        request: ReadJobFileRequest,
    ) -> Result<ReadJobFileResponse, Error> {
        if !request.run.is_empty() {
            let mut run = self
                .run_reader
                .find(&request.workspace, &request.run)
                .await?;
            let job = self
                .run_views
                .view_run(&mut run)
                .await?
                .job
                .unwrap_or_default();
            return Ok(ReadJobFileResponse {
                json: runyard_spec::view::file::to_json(&job).to_string(),
                ..ReadJobFileResponse::default()
            });
        }

        let workspace = self.workspaces.resolve(&request.workspace).await?;
        let content = request.content;
        if content.len() > MAX_FILE_BYTES {
            let limit = text::bytes(MAX_FILE_BYTES as u64);
            return Err(Error::invalid(format!(
                "the file is larger than {limit}; submit it with `runyard job create`"
            )));
        }
        let read = move || match Draft::from_reader("the file", &content[..]) {
            Ok(draft) => (
                draft.to_json().to_string(),
                draft.validate(Kind::Job, Paths::Refused),
            ),
            Err(problem) => (String::new(), Err(problem)),
        };
        let (json, document) = spawn_blocking(read).await?;
        if json.len() > MAX_MESSAGE_BYTES / 4 {
            return Err(Error::invalid(
                "the file's aliases expand to too much; submit it with `runyard job create`",
            ));
        }

        let mut response = ReadJobFileResponse {
            json,
            ..ReadJobFileResponse::default()
        };
        match self.assets.with_components(&workspace, document).await? {
            Ok(Document {
                definition: Definition::Job(job),
                warnings,
                unsupported,
                ..
            }) if unsupported.is_empty() => {
                response.job = Some(*job);
                response.warnings = warnings.iter().map(Diagnostic::summary).collect();
            }
            Ok(Document { unsupported, .. }) => response.problem = unsupported.first().map(problem),
            Err(error) => response.problem = Some(problem(&error)),
        }
        Ok(response)
    }
}

fn problem(diagnostic: &Diagnostic) -> FileProblem {
    FileProblem {
        message: text::without_secrets(&diagnostic.message),
        hint: diagnostic.hint.clone().unwrap_or_default(),
        line: diagnostic.line() as u32,
    }
}
