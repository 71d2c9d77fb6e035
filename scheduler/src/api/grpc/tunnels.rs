//! The `Tunnels` service: who may reach what in a running command.

use std::{sync::Arc, time::Duration};

use futures::{StreamExt, TryStreamExt};
use runyard_client::tunnel;
use runyard_proto::{tunnel_opening::Target, tunnels_server::Tunnels, *};
use runyard_store::{Store, StoredRun};
use tonic::{Request, Response, Streaming};

use super::{Reply, Stream};
use crate::{
    api::{
        grpc::caller,
        http::app_proxy::{AppProxies, ServedPage, proxy},
    },
    auth::{
        self,
        users::{Principal, Users, require_owner},
    },
    cluster::{
        planner_handle::PlannerHandle,
        tunnels::{INTERACTIVE_TIMEOUT, RankAddress, Tunnel, TunnelPool},
    },
    error::Error,
    services::{
        audit::audit,
        instances::Instances,
        runs::reader::{RunReader, check_rank},
    },
    term::Term,
};

/// How long a tunnel that closed without any data waits for the agent to say why.
const ENDING_TIMEOUT: Duration = Duration::from_millis(200);

#[derive(Clone)]
pub(crate) struct TunnelsApi {
    pub term: Term,
    pub store: Store,
    pub planner: PlannerHandle,
    pub tunnel_pool: Arc<TunnelPool>,
    pub users: Arc<Users>,
    pub run_reader: Arc<RunReader>,
    pub instances: Arc<Instances>,
    pub app_proxies: Arc<AppProxies>,
}

impl TunnelsApi {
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
        check_rank(&run, LogStream::System, rank)?;
        self.planner
            .address_of(run.state.id, rank)
            .await?
            .ok_or_else(|| {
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
        audit(&self.store, entry, failure).await;
    }
}

#[tonic::async_trait]
impl Tunnels for TunnelsApi {
    type OpenTunnelStream = Stream<TunnelFrame>;

    async fn open_page(&self, request: Request<OpenPageRequest>) -> Reply<OpenPageResponse> {
        let principal = caller::user(&request)?;
        let headers = request.metadata().clone().into_headers();
        let OpenPageRequest { place, service } = request.into_inner();
        let place = place.ok_or_else(|| Error::invalid("the request has no `place`"))?;
        let run = self.run_to_enter(&principal, &place, true).await?;
        let page = match run
            .job
            .keeper()
            .filter(|keeper| !keeper.instance.is_empty())
        {
            Some(keeper) => ServedPage::Instance(keeper.instance.clone()),
            None => ServedPage::of_job(&run, place.node, service)?,
        };
        page.admit(&self.instances, &principal)?;
        self.running_at(&run, place.node).await?;
        let port = self.app_proxies.serve_page(page).await?.into();
        let ticket = self
            .app_proxies
            .page_tickets
            .issue(auth::presented(&headers).unwrap_or_default())?;
        Ok(Response::new(OpenPageResponse {
            port,
            path: format!("/?{}={ticket}", proxy::TICKET),
        }))
    }

    async fn open_tunnel(
        &self,
        request: Request<Streaming<TunnelFrame>>,
    ) -> Reply<Self::OpenTunnelStream> {
        let principal = caller::user(&request)?;
        let headers = request.metadata().clone().into_headers();
        let mut incoming = request.into_inner();
        let opening = incoming
            .message()
            .await?
            .and_then(|frame| frame.open)
            .unwrap_or_default();
        let (Some(place), Some(target @ (Target::Shell(_) | Target::Port(_)))) =
            (opening.place, opening.target)
        else {
            return Err(Error::invalid(
                "the first frame needs `open`, with `place`, and `shell` or `port`",
            )
            .into());
        };

        let entered = self.run_to_enter(&principal, &place, false).await;
        if matches!(target, Target::Shell(_)) {
            self.audit_shell(&principal, &place, &entered).await;
        }
        let run = entered?;
        let address = self.running_at(&run, place.node).await?;
        let Tunnel { stream, ending } = self
            .tunnel_pool
            .open_within(INTERACTIVE_TIMEOUT, &address, target)
            .await?;

        let api = self.clone();
        let (outgoing, mut answer) = tunnel::frames();
        let instance = run
            .job
            .keeper()
            .map(|keeper| keeper.instance.clone())
            .unwrap_or_default();
        let token_hash = auth::presented(&headers)
            .map(auth::hash_token)
            .unwrap_or_default();
        let until_revoked = self.users.clone().until_revoked(token_hash, run.workspace);
        let incoming = incoming.inspect_ok(move |_| api.instances.note_use(&instance));
        self.term.spawn(async move {
            tokio::select! {
                _ = tunnel::splice(stream, None, incoming, &outgoing) => {}
                () = until_revoked => {}
            }
        });

        // The end of the data is held back until it is known that something was reached at all.
        Ok(Response::new(Box::pin(async_stream::try_stream! {
            let mut ending = Some(ending);
            let mut has_data = false;
            while let Some(frame) = answer.next().await {
                has_data |= !frame.data.is_empty();
                if frame.end
                    && !has_data
                    && let Some(ending) = ending.take()
                    && let Ok(Ok(ended)) = tokio::time::timeout(ENDING_TIMEOUT, ending).await
                {
                    ended?;
                }
                yield frame;
            }
        })))
    }
}
