//! The `Tunnels` service: who may reach what in a running command.

use std::time::Duration;

use futures::{StreamExt, TryStreamExt};
use runyard_client::tunnel;
use runyard_proto::{tunnel_opening::Target, tunnels_server::Tunnels, *};
use tonic::{Code, Request, Response, Status, Streaming};

use super::{Reply, Stream};
use crate::{
    auth::{self, Principal},
    error::Error,
    leader::{
        Leader,
        tunnels::{ServedPage, proxy, require_owner},
    },
    store::StoredRun,
    tunnel_pool::{INTERACTIVE_TIMEOUT, RankAddress, Tunnel},
};

/// How long a tunnel that closed without any data waits for the agent to say why.
const ENDING_TIMEOUT: Duration = Duration::from_millis(200);

impl Leader {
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
                    "" => crate::store::DEFAULT_WORKSPACE,
                    named => named,
                };
                principal.require(Role::Viewer, workspace)?;
                self.stored_run(&place.workspace, &place.run).await?
            }
            name => self.run_of_instance(principal, name).await?,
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
        run.check_rank(LogStream::System, rank)?;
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
        let (workspace, code) = match entered {
            Ok(run) => (run.workspace.clone(), Code::Ok),
            Err(error) => (String::new(), Status::from(error.clone()).code()),
        };
        let entry = AuditEntry {
            user: principal.name.clone(),
            action: "OpenTunnel".into(),
            target: format!("{}{}", place.instance, place.run),
            workspace,
            ..AuditEntry::default()
        };
        auth::audit(self, entry, code).await;
    }
}

#[tonic::async_trait]
impl Tunnels for Leader {
    type OpenTunnelStream = Stream<TunnelFrame>;

    async fn open_page(&self, request: Request<OpenPageRequest>) -> Reply<OpenPageResponse> {
        let principal = auth::user(&request)?;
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
        page.admit(self, &principal)?;
        self.running_at(&run, place.node).await?;
        let port = self.serve_page(page).await?.into();
        let ticket = self
            .pages
            .tickets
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
        let principal = auth::user(&request)?;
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

        let leader = self.clone();
        let (outgoing, mut answer) = tunnel::frames();
        let instance = run
            .job
            .keeper()
            .map(|keeper| keeper.instance.clone())
            .unwrap_or_default();
        let token_hash = auth::presented(&headers)
            .map(auth::hash_token)
            .unwrap_or_default();
        let until_revoked = auth::until_revoked(self.0.clone(), token_hash, run.workspace);
        let incoming = incoming.inspect_ok(move |_| leader.instances.note_use(&instance));
        self.spawn(async move {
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
