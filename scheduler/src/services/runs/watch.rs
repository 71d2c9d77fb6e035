//! Notifications of changes. They carry no data, so a watcher that was away only has to read again.

use std::{sync::Arc, time::Duration};

use futures::{
    Stream,
    future::{BoxFuture, FutureExt, select_all},
};
use runyard_proto::{Change, WatchRequest};
use runyard_store::{StoredRun, logs::Logs};

use super::reader::RunReader;
use crate::{
    auth::authenticator::Authenticator, cluster::notifications::Notifications, error::Error,
    services::workspaces::Workspaces, term::Term,
};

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

pub(crate) struct Watches {
    pub term: Term,
    pub logs: Arc<Logs>,
    pub notifications: Arc<Notifications>,
    pub authenticator: Arc<Authenticator>,
    pub workspaces: Arc<Workspaces>,
    pub run_reader: Arc<RunReader>,
}

impl Watches {
    pub async fn watch(
        self: &Arc<Self>,
        request: WatchRequest,
    ) -> Result<impl Stream<Item = Result<Change, Error>> + use<>, Error> {
        let WatchRequest { workspace, run } = request;
        let run = if run.is_empty() {
            self.workspaces.resolve(&workspace).await?;
            None
        } else {
            Some(self.run_reader.find(&workspace, &run).await?)
        };
        Ok(self.changes(run.as_ref()))
    }

    fn changes(
        self: &Arc<Self>,
        run: Option<&StoredRun>,
    ) -> impl Stream<Item = Result<Change, Error>> + use<> {
        let service = self.clone();
        let mut of_all = run
            .is_none()
            .then(|| service.notifications.anything_changed.subscribe(()));
        let mut of_run = run.map(|StoredRun { state, .. }| {
            let by_id = [
                (&service.notifications.run_changed, STATE),
                (&service.notifications.results_changed, RESULTS),
                (&service.logs.grown, LOG),
            ];
            let by_id = by_id.map(|(notify, change)| (notify.subscribe(state.id), change));
            (
                by_id,
                service
                    .notifications
                    .compute_changed
                    .subscribe(state.compute.clone()),
            )
        });
        async_stream::try_stream! {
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
                let change = match service.term.shutdown.run_until_cancelled(next).await {
                    Some(Ok((first, _, rest))) => {
                        let also_ready = rest.into_iter().filter_map(FutureExt::now_or_never);
                        Ok(also_ready.fold(first, merge))
                    }
                    Some(Err(_)) => Ok(Change::default()),
                    None => Err(Error::stopping()),
                };
                // A scheduler that started by itself must not leave while somebody looks at it.
                service.authenticator.note_activity();
                yield change?;
            }
        }
    }
}
