//! Passing a replica's answer on, so that a caller who reads slowly or not at all does not keep the
//! replica.

use std::{collections::VecDeque, io, sync::Arc, time::Duration};

use axum::{
    body::{Body, Bytes, HttpBody},
    http::{HeaderValue, StatusCode, Version, header},
    response::{IntoResponse, Response},
};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use tokio::{
    sync::mpsc,
    time::{Instant, timeout_at},
};

use crate::{
    budget::{Budget, MAX_SILENCE, Permit},
    cluster::tunnels::http::{Channel, drop_hop_headers},
    services::endpoints::replica_set::{Slot, Ticket},
};

/// While this is kept, the replica counts as busy.
pub(crate) struct Busy {
    pub _ticket: Arc<Ticket>,
    pub slot: Slot,
    pub channel: Channel,
}

struct Relay {
    answer: Incoming,
    /// Held until the replica has sent its whole answer.
    busy: Option<Busy>,
    stays_open: bool,
    /// What the caller has not taken yet. With no permit, the budget had no room for it.
    unsent: VecDeque<(Bytes, Option<Permit>)>,
    budget: Budget,
    /// Whose share of the budget the unsent bytes count against.
    caller: String,
    /// How long the replica may pause, and how long in all it may be kept waiting.
    limit: Duration,
}

/// Buffered bytes count against `caller`'s share of `budget`.
pub(crate) fn pass_back(
    answer: Response<Incoming>,
    busy: Busy,
    limit: Duration,
    budget: Budget,
    caller: String,
) -> Response {
    let (mut head, answer) = answer.into_parts();
    let closes = head
        .headers
        .get(header::CONNECTION)
        .is_some_and(|value| value.as_bytes().eq_ignore_ascii_case(b"close"));
    let stays_open = !closes && head.version == Version::HTTP_11;

    drop_hop_headers(&mut head.headers);
    // The answer has the origin of the scheduler's page.
    head.headers.remove(header::SET_COOKIE);
    head.headers.insert(
        header::CONTENT_SECURITY_POLICY,
        HeaderValue::from_static("sandbox"),
    );
    if head.status.is_server_error() {
        head.headers.insert(
            "ms-azureml-model-error-statuscode",
            head.status.as_u16().into(),
        );
        head.status = StatusCode::FAILED_DEPENDENCY;
    }

    let (sender, mut receiver) = mpsc::channel(1);
    let relay = Relay {
        answer,
        busy: Some(busy),
        stays_open,
        unsent: VecDeque::new(),
        budget,
        caller,
        limit,
    };
    let relaying = tokio::spawn(relay.run(sender));
    let chunks = async_stream::stream! {
        while let Some(chunk) = receiver.recv().await {
            yield Ok(chunk);
        }
        // Otherwise a part would pass for the whole.
        if !matches!(relaying.await, Ok(Some(()))) {
            yield Err(io::Error::other("the answer broke off"));
        }
    };
    (head.status, head.headers, Body::from_stream(chunks)).into_response()
}

impl Relay {
    /// `None` if either side has broken off, or has taken too long.
    async fn run(mut self, caller: mpsc::Sender<Bytes>) -> Option<()> {
        let mut last_read = Instant::now();
        let mut last_sent = Instant::now();
        let mut wait_left = self.limit;
        while self.busy.is_some() || !self.unsent.is_empty() {
            let now = Instant::now();
            let is_held_up = self.busy.is_some()
                && self
                    .unsent
                    .back()
                    .is_some_and(|(_, permit)| permit.is_none());
            let send_by = if is_held_up {
                now + wait_left
            } else {
                last_sent + MAX_SILENCE
            };
            tokio::select! {
                room = timeout_at(send_by, caller.reserve()), if !self.unsent.is_empty() => {
                    let room = room.ok()?.ok()?;
                    let (chunk, permit) = self.unsent.pop_front()?;
                    room.send(chunk);
                    drop(permit);
                    last_sent = Instant::now();
                    if is_held_up {
                        wait_left = wait_left.saturating_sub(now.elapsed());
                        last_read = last_sent;
                    }
                }
                frame = timeout_at(last_read + self.limit, self.answer.frame()), if self.busy.is_some() && !is_held_up => {
                    last_read = Instant::now();
                    if self.unsent.is_empty() {
                        last_sent = last_read;
                    }
                    let frame = frame.ok()?.transpose().ok()?;
                    self.take(frame.map(|frame| frame.into_data().unwrap_or_default()));
                }
            }
        }
        Some(())
    }

    /// `None` is the answer's end.
    fn take(&mut self, data: Option<Bytes>) {
        // Before the last bytes go out, so that the caller's next request finds the replica free.
        if (data.is_none() || self.answer.is_end_stream())
            && let Some(Busy { slot, channel, .. }) = self.busy.take()
            && self.stays_open
        {
            slot.replica.keep_open(channel);
        }
        if let Some(data) = data {
            let permit = self.budget.try_take(&self.caller, data.len());
            self.unsent.push_back((data, permit));
        }
    }
}
