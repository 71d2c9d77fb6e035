//! Reading a log, and finding a text in it.

use std::sync::Arc;

use futures::Stream;
use runyard_proto::*;
use runyard_store::{LogKey, logs::find_in_any_case};

use super::{RunResults, part_is_missing, position};
use crate::{
    error::Error,
    services::runs::reader::{attempt_id, check_rank},
};

const MAX_TEXT_LENGTH: usize = 1000;
const WINDOW_BYTES: u64 = 1 << 20;
/// Short calls let the caller show its progress, and give up.
const MAX_WINDOWS_PER_CALL: usize = 64;

impl RunResults {
    pub async fn read_log(
        self: &Arc<Self>,
        request: ReadLogRequest,
    ) -> Result<impl Stream<Item = Result<LogChunk, Error>> + use<>, Error> {
        let service = self.clone();
        let run = self
            .run_reader
            .find(&request.workspace, &request.name)
            .await?;
        check_rank(&run, request.stream(), request.rank)?;
        let key = LogKey::new(
            run.state.id,
            attempt_id(&run, request.attempt)?.number,
            request.rank,
            request.stream(),
        );
        let log_length = self.logs.length(key).await?;
        let mut offset = match request.tail_lines {
            Some(lines) => {
                self.logs
                    .start_of_last_lines(key, log_length, lines)
                    .await?
            }
            None => request
                .tail_bytes
                .map_or(request.offset, |bytes| log_length.saturating_sub(bytes)),
        };
        let end = request.max_bytes.map_or(log_length, |max_bytes| {
            log_length.min(offset.saturating_add(max_bytes))
        });

        Ok(async_stream::try_stream! {
            loop {
                let mut data = service.logs.read(key, offset).await?;
                data.truncate(end.saturating_sub(offset) as usize);
                let length = data.len() as u64;
                let position = Some(position(&request.name, key, offset));
                yield LogChunk { position, data, length: log_length };
                offset += length;
                if offset >= end {
                    break;
                }
                if length == 0 {
                    Err(part_is_missing(&request.name))?;
                }
            }
        })
    }

    pub async fn search_log(&self, request: SearchLogRequest) -> Result<SearchLogResponse, Error> {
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

        let run = self.run_reader.find(&workspace, &from.run).await?;
        check_rank(&run, from.stream(), from.rank)?;
        let key = LogKey::new(
            run.state.id,
            attempt_id(&run, from.attempt)?.number,
            from.rank,
            from.stream(),
        );
        let length = self.logs.length(key).await?;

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
            let mut window = self.logs.read_all(key, start..reach).await?;
            if let Some(index) = find_in_any_case(&mut window, &text, backwards) {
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
