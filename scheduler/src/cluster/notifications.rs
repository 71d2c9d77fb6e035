//! What tasks wait on. A wake-up carries no data: the waiter reads the state again.

use runyard_planner::{ComputeName, RunId};
use runyard_store::notify::KeyedNotify;
use tokio::sync::Notify;

#[derive(Default)]
pub(crate) struct Notifications {
    pub run_changed: KeyedNotify<RunId>,
    pub compute_changed: KeyedNotify<ComputeName>,
    /// A run's metrics, parameters, tags or files have changed.
    pub results_changed: KeyedNotify<RunId>,
    /// Anything that a list shows has changed.
    pub anything_changed: KeyedNotify<()>,
    /// There may be events to deliver to webhooks.
    pub event_happened: Notify,
}
