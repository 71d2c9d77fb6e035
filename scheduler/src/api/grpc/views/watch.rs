//! Notifications of changes. They carry no data, so a watcher that was away only has to read again.

use std::time::Duration;

use futures::future::{BoxFuture, FutureExt, select_all};
use runyard_proto::Change;
use runyard_store::StoredRun;

use super::ViewsApi;
use crate::{api::grpc::Stream, error::Error};

const MIN_GAP: Duration = Duration::from_millis(200);
const MAX_GAP: Duration = Duration::from_secs(5);

const STATE: Change = Change {
    state: true,
    results: false,
    log: false,
};
const RESULTS: Change = Change {
    state: false,
    results: true,
    log: false,
};
const LOG: Change = Change {
    state: false,
    results: false,
    log: true,
};
const ALL: Change = Change {
    state: true,
    results: true,
    log: true,
};

fn merge(a: Change, b: Change) -> Change {
    Change {
        state: a.state || b.state,
        results: a.results || b.results,
        log: a.log || b.log,
    }
}

impl ViewsApi {
    pub(super) fn changes(&self, run: Option<&StoredRun>) -> Stream<Change> {
        let api = self.clone();
        let mut of_all = run
            .is_none()
            .then(|| api.notifications.anything_changed.subscribe(()));
        let mut of_run = run.map(|StoredRun { state, .. }| {
            let by_id = [
                (&api.notifications.run_changed, STATE),
                (&api.notifications.results_changed, RESULTS),
                (&api.logs.grown, LOG),
            ];
            let by_id = by_id.map(|(notify, change)| (notify.subscribe(state.id), change));
            (
                by_id,
                api.notifications
                    .compute_changed
                    .subscribe(state.compute.clone()),
            )
        });
        Box::pin(async_stream::try_stream! {
            yield ALL;
            loop {
                tokio::time::sleep(MIN_GAP).await;
                let mut wake_ups: Vec<BoxFuture<Change>> = Vec::new();
                if let Some(anything) = &mut of_all {
                    wake_ups.push(anything.woken().map(|()| ALL).boxed());
                }
                if let Some((by_id, compute)) = &mut of_run {
                    for (subscription, change) in by_id {
                        wake_ups.push(subscription.woken().map(|()| *change).boxed());
                    }
                    wake_ups.push(compute.woken().map(|()| STATE).boxed());
                }
                let next = tokio::time::timeout(MAX_GAP - MIN_GAP, select_all(wake_ups));
                let change = match api.term.shutdown.run_until_cancelled(next).await {
                    Some(Ok((first, _, rest))) => {
                        let also_ready = rest.into_iter().filter_map(FutureExt::now_or_never);
                        Ok(also_ready.fold(first, merge))
                    }
                    Some(Err(_)) => Ok(Change::default()),
                    None => Err(Error::stopping()),
                };
                // A scheduler that started by itself must not leave while somebody looks at it.
                api.authenticator.note_activity();
                yield change?;
            }
        })
    }
}
