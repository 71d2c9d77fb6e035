//! What keeps a run from the node, the shares and other runs, unless an admin has allowed more.

use runyard_planner::NodeName;
use runyard_proto::*;
use runyard_store::StoredRun;

use super::permissions::Permissions;
use crate::{error::Error, services::computes::serverless::LOCAL_COMPUTE};

/// The metadata services of AWS, Azure, Google, Oracle and Alibaba. Link-local addresses also serve
/// containers' and pods' identities.
const METADATA_NETWORKS: [&str; 5] = [
    "169.254.0.0/16",
    "168.63.129.16",
    "100.100.100.200",
    "fd00:ec2::/32",
    "fd20:ce::254",
];
const PROCESS_RUNTIME: &str = "process";
const CANNOT_ISOLATE: &str =
    "it has no Docker, so its jobs could read and change each other's files and the agent's";

impl Permissions {
    /// The compute of the run's machine if the run is on a pool, followed by the run's own compute.
    pub async fn computes_of(
        &self,
        run: &StoredRun,
        machine: &NodeName,
    ) -> Result<Vec<ComputeSpec>, Error> {
        let own = self.computes.spec(run.state.compute.as_str()).await?;
        let mut computes = Vec::new();
        if self.config.is_pool(&own.provider)
            && let Some(compute) = self.compute_of_node(machine).await?
        {
            computes.push(compute);
        }
        computes.push(own);
        Ok(computes)
    }

    pub async fn compute_of_node(&self, node: &NodeName) -> Result<Option<ComputeSpec>, Error> {
        let node = node.clone();
        let name = self
            .planner
            .read(move |planner| Some(planner.node(&node)?.compute.clone()))
            .await?;
        Ok(name.and_then(|name| self.compute_cache.get(name.as_str())))
    }

    fn is_unconfined(&self, run: &StoredRun) -> bool {
        self.users.principal(&run.owner).admin
            && (self.host.personal || run.state.compute.as_str() == LOCAL_COMPUTE)
    }

    pub fn firewall_for(&self, run: &StoredRun, computes: &[ComputeSpec]) -> Option<Firewall> {
        if self.is_unconfined(run) || computes.iter().any(|compute| compute.allow_node_network) {
            return None;
        }
        let mut closed_networks = Vec::new();
        if !computes
            .iter()
            .any(|compute| compute.allow_metadata_service)
        {
            closed_networks.extend(METADATA_NETWORKS.map(String::from));
            closed_networks.extend(self.config.metadata_addresses.clone());
        }
        Some(Firewall { closed_networks })
    }

    /// Whether anyone but the server's admins, who have the nodes anyway, can submit.
    fn is_team(&self) -> bool {
        self.users
            .now()
            .users
            .values()
            .any(|user| !user.disabled && !self.users.principal(&user.name).admin)
    }

    /// Why an attached machine takes no work, if that is for want of isolation.
    pub fn lack_of_isolation(&self, compute: &str, runtime: &str) -> Option<String> {
        let is_plain = runtime == PROCESS_RUNTIME;
        let is_refused = is_plain
            && self
                .compute_cache
                .get(compute)
                .is_some_and(|spec| spec.is_attached() && !spec.allow_host_environment);
        (is_refused && self.is_team()).then(|| {
            format!(
                "{CANNOT_ISOLATE}. Start Docker and attach it again, or give {compute} `allow_host_environment: true`"
            )
        })
    }

    /// For nodes that a provider has made, and for work that was placed before the node's trouble
    /// was known.
    pub fn require_isolation(
        &self,
        run: &StoredRun,
        node: &NodeName,
        computes: &[ComputeSpec],
    ) -> Result<(), Error> {
        let is_allowed = self.is_unconfined(run)
            || computes
                .iter()
                .any(|compute| compute.allow_host_environment);
        if is_allowed || !self.runs_plain_processes(node) || !self.is_team() {
            return Ok(());
        }
        let hint = format!(
            "an admin can give its nodes Docker, or {} `allow_host_environment: true`",
            run.state.compute
        );
        Err(
            Error::permission_denied(format!("{node} cannot be used, since {CANNOT_ISOLATE}"))
                .with_hint(hint),
        )
    }

    fn runs_plain_processes(&self, node: &NodeName) -> bool {
        let (machine, ..) = self.agents.describe(node);
        machine.is_some_and(|machine| machine.runtime == PROCESS_RUNTIME)
    }

    /// Root on a share could read and delete everyone's files.
    pub async fn add_account_for_shares(
        &self,
        run: &StoredRun,
        node: &NodeName,
        computes: &[ComputeSpec],
        setting: &mut Setting,
    ) -> Result<(), Error> {
        let Some(job) = run.job.command() else {
            return Ok(());
        };
        let inputs = job
            .inputs
            .values()
            .filter_map(|input| input.data()?.content.as_ref()?.external());
        let outputs = job
            .outputs
            .values()
            .filter_map(|output| output.external.as_ref());
        let uses_share = inputs.chain(outputs).any(|place| !place.folder.is_empty());
        let is_in_container = run.job.environment().is_some() && !self.runs_plain_processes(node);
        let may_be_root = self.is_unconfined(run)
            || computes
                .iter()
                .any(|compute| compute.allow_root_on_datastores);
        if !uses_share
            || !is_in_container
            || may_be_root
            || setting.account.is_some()
            || self.computes.is_kubernetes(&run.state.compute)
        {
            return Ok(());
        }

        setting.has_own_caches = true;
        setting.account = self.users.principal(&run.owner).account.clone();
        if setting.account.is_none() {
            let _guard = self.settings_lock.lock().await;
            let uid = self.store.stand_in_uid(&run.owner).await?;
            setting.account = Some(UnixAccount {
                uid,
                gid: uid,
                groups: Vec::new(),
            });
            setting.is_stand_in = true;
        }
        Ok(())
    }
}
