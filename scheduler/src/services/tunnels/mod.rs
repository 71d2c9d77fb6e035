//! Who may reach what in a running command.

pub(crate) mod pages;

use std::sync::Arc;

use runyard_planner::{Planner, RunId};
use runyard_proto::{tunnel_opening::Target, *};
use runyard_store::StoredRun;

use self::pages::ServedPage;
use crate::{
    auth::users::{Principal, Users, require_owner},
    cluster::{
        notifications::Notifications,
        planner_handle::PlannerHandle,
        tunnels::{INTERACTIVE_TIMEOUT, RankAddress, Tunnel, TunnelPool},
    },
    error::Error,
    services::{
        audit::AuditLog,
        instances::Instances,
        runs::reader::{RunReader, check_rank},
    },
    term::Term,
};

pub(crate) struct Opened {
    pub tunnel: Tunnel,
    pub workspace: String,
    /// Empty unless the tunnel leads into an instance.
    pub instance: String,
}

pub(crate) struct Tunnels {
    pub term: Term,
    pub planner: PlannerHandle,
    pub tunnel_pool: Arc<TunnelPool>,
    pub notifications: Arc<Notifications>,
    pub users: Arc<Users>,
    pub audit_log: Arc<AuditLog>,
    pub run_reader: Arc<RunReader>,
    pub instances: Arc<Instances>,
}

impl Tunnels {
    /// The page that the request names, if the principal may open it and its command is running.
    pub async fn find_page(
        &self,
        principal: &Principal,
        request: OpenPageRequest,
    ) -> Result<ServedPage, Error> {
        let OpenPageRequest { place, service } = request;
        let place = place.ok_or_else(|| Error::invalid("the request has no `place`"))?;
        let run = self.run_to_enter(principal, &place, true).await?;
        let page = match run
            .job
            .keeper()
            .filter(|keeper| !keeper.instance.is_empty())
        {
            Some(keeper) => ServedPage::Instance(keeper.instance.clone()),
            None => ServedPage::of_job(&run, place.node, service)?,
        };
        page.admit(&self.instances, principal)?;
        self.running_at(&run, place.node).await?;
        Ok(page)
    }

    pub async fn open(
        &self,
        principal: &Principal,
        opening: TunnelOpening,
    ) -> Result<Opened, Error> {
        let (Some(place), Some(target @ (Target::Shell(_) | Target::Port(_)))) =
            (opening.place, opening.target)
        else {
            return Err(Error::invalid(
                "the first frame needs `open`, with `place`, and `shell` or `port`",
            ));
        };

        let entered = self.run_to_enter(principal, &place, false).await;
        if matches!(target, Target::Shell(_)) {
            self.audit_shell(principal, &place, &entered).await;
        }
        let run = entered?;
        let address = self.running_at(&run, place.node).await?;
        let tunnel = self
            .tunnel_pool
            .open_within(INTERACTIVE_TIMEOUT, &address, target)
            .await?;

        let instance = run
            .job
            .keeper()
            .map(|keeper| keeper.instance.clone())
            .unwrap_or_default();
        Ok(Opened {
            tunnel,
            workspace: run.workspace,
            instance,
        })
    }

    /// Runs `relay` on a task of its own, for as long as the token is good for the workspace.
    pub fn spawn_relay(
        &self,
        token_hash: String,
        workspace: String,
        relay: impl Future<Output = ()> + Send + 'static,
    ) {
        let until_revoked = self.users.clone().until_revoked(token_hash, workspace);
        self.term.spawn(async move {
            tokio::select! {
                () = relay => {}
                () = until_revoked => {}
            }
        });
    }

    /// Keeps an instance from being stopped as idle.
    pub fn note_use(&self, instance: &str) {
        self.instances.note_use(instance);
    }

    /// `None` if the command is not running there.
    pub async fn address_of(&self, run: RunId, rank: u32) -> Result<Option<RankAddress>, Error> {
        self.planner.address_of(run, rank).await
    }

    pub async fn wait_for_end(&self, run: RunId) {
        let mut changes = self.notifications.run_changed.subscribe(run);
        let is_live = move |planner: &Planner| planner.run(run).is_some();
        while self.planner.read(is_live).await.unwrap_or(false) {
            changes.woken().await;
        }
    }

    /// Not even an admin gets in as somebody else, since a command has its owner's secrets.
    async fn run_to_enter(
        &self,
        principal: &Principal,
        place: &Place,
        is_for_viewers: bool,
    ) -> Result<StoredRun, Error> {
        let run = match place.instance.as_str() {
            "" => {
                let workspace = match place.workspace.as_str() {
                    "" => runyard_store::DEFAULT_WORKSPACE,
                    named => named,
                };
                principal.require(Role::Viewer, workspace)?;
                self.run_reader.find(&place.workspace, &place.run).await?
            }
            name => self.instances.run_of_instance(principal, name).await?,
        };
        if !is_for_viewers {
            require_owner(
                principal,
                &run.workspace,
                &run.owner,
                run.state.name.as_str(),
            )?;
        }
        Ok(run)
    }

    async fn running_at(&self, run: &StoredRun, rank: u32) -> Result<RankAddress, Error> {
        check_rank(run, LogStream::System, rank)?;
        self.address_of(run.state.id, rank).await?.ok_or_else(|| {
            let name = &run.state.name;
            Error::failed_precondition(format!("the command of {name} is not running"))
                .with_hint(format!("see `runyard job show -n {name}`"))
        })
    }

    async fn audit_shell(
        &self,
        principal: &Principal,
        place: &Place,
        entered: &Result<StoredRun, Error>,
    ) {
        let (workspace, failure) = match entered {
            Ok(run) => (run.workspace.clone(), None),
            Err(error) => (String::new(), Some(error.kind())),
        };
        let entry = AuditEntry {
            user: principal.name.clone(),
            action: "OpenTunnel".into(),
            target: format!("{}{}", place.instance, place.run),
            workspace,
            ..AuditEntry::default()
        };
        self.audit_log.add(entry, failure).await;
    }
}
