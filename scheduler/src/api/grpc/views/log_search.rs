//! Finding a text in a log, where the log is.

use memchr::memmem;
use runyard_proto::{SearchLogRequest, SearchLogResponse};
use runyard_store::LogKey;

use super::ViewsApi;
use crate::{
    error::{Error, OrUnavailable},
    services::runs::reader::{attempt_id, check_rank},
};

const MAX_TEXT_LENGTH: usize = 1000;
const WINDOW_BYTES: u64 = 1 << 20;
/// Short calls let the caller show its progress, and give up.
const MAX_WINDOWS_PER_CALL: usize = 64;

impl ViewsApi {
    pub(super) async fn find_in_log(
        &self,
        request: SearchLogRequest,
    ) -> Result<SearchLogResponse, Error> {
        let SearchLogRequest {
            workspace,
            from,
            text,
            backwards,
        } = request;
        if !(1..=MAX_TEXT_LENGTH).contains(&text.len()) {
            return Err(Error::invalid(format!(
                "the text to find has 1 to {MAX_TEXT_LENGTH} bytes"
            )));
        }
        let from = from.unwrap_or_default();
        let text = text.to_ascii_lowercase();
        let run = self.run_reader.find(&workspace, &from.run).await?;
        check_rank(&run, from.stream(), from.rank)?;
        let key = LogKey::new(
            run.state.id,
            attempt_id(&run, from.attempt)?.number,
            from.rank,
            from.stream(),
        );
        let length = self.logs.length(key).await.or_unavailable()?;

        let mut offset = from.offset.min(length);
        let goal = if backwards { 0 } else { length };
        for _ in 0..MAX_WINDOWS_PER_CALL {
            if offset == goal {
                break;
            }
            let (start, end) = if backwards {
                (offset.saturating_sub(WINDOW_BYTES), offset)
            } else {
                (offset, length.min(offset + WINDOW_BYTES))
            };
            // A match that starts in the window may end after it.
            let reach = length.min(end + text.len() as u64 - 1);
            let mut window = self
                .logs
                .read_all(key, start..reach)
                .await
                .or_unavailable()?;
            window.make_ascii_lowercase();
            let find = if backwards {
                memmem::rfind
            } else {
                memmem::find
            };
            if let Some(index) = find(&window, text.as_bytes()) {
                return Ok(SearchLogResponse {
                    found: true,
                    reached_end: false,
                    offset: start + index as u64,
                });
            }
            offset = if backwards { start } else { end };
        }
        Ok(SearchLogResponse {
            found: false,
            reached_end: offset == goal,
            offset,
        })
    }
}
