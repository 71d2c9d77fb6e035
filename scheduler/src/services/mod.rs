//! What requests do, whichever interface or controller makes them. Each service is a struct whose
//! fields are all that it uses.

pub(crate) mod app_keys;
pub(crate) mod assets;
pub(crate) mod attempts;
pub(crate) mod audit;
pub(crate) mod blob_grants;
pub(crate) mod blob_transfers;
pub(crate) mod computes;
pub(crate) mod datastores;
pub(crate) mod departures;
pub(crate) mod dependents;
pub(crate) mod endpoints;
pub(crate) mod gauges;
pub(crate) mod instances;
pub(crate) mod mini_batches;
pub(crate) mod nodes;
pub(crate) mod pods;
pub(crate) mod references;
pub(crate) mod runs;
pub(crate) mod schedules;
pub(crate) mod secrets;
pub(crate) mod server;
pub(crate) mod sessions;
pub(crate) mod submit;
pub(crate) mod tokens;
pub(crate) mod tracking;
pub(crate) mod tunnels;
pub(crate) mod usage;
pub(crate) mod users;
pub(crate) mod webhooks;
pub(crate) mod workspaces;

/// Held for a read-modify-write of secrets, endpoints, instances or an attached compute's hosts.
pub(crate) type SettingsLock = tokio::sync::Mutex<()>;
