//! The `Agents` service.

use std::sync::Arc;

use runyard_proto::*;
use tokio_stream::StreamExt;
use tonic::{Request, Streaming};

use super::{Reply, Stream, caller, reply, streamed, with_target};
use crate::{
    cluster::tunnels::TunnelPool,
    services::{attempts::calls::AttemptCalls, nodes::Nodes, sessions::Sessions},
};

pub(crate) struct AgentsApi {
    pub nodes: Arc<Nodes>,
    pub sessions: Arc<Sessions>,
    pub attempts: Arc<AttemptCalls>,
    pub tunnel_pool: Arc<TunnelPool>,
}

#[tonic::async_trait]
impl agents_server::Agents for AgentsApi {
    type SessionStream = Stream<DesiredSet>;
    type OfferTunnelStream = Stream<TunnelFrame>;

    async fn join(&self, request: Request<JoinRequest>) -> Reply<JoinResponse> {
        let compute = caller::joining(&request)?;
        let joined = self.nodes.join(compute, request.into_inner()).await?;
        let target = joined.node.clone();
        Ok(with_target(joined, target))
    }

    async fn renew(&self, request: Request<RenewRequest>) -> Reply<RenewResponse> {
        let node = caller::node(&request)?;
        let request = request.into_inner();
        reply(self.nodes.renew_credential(node, request).await)
    }

    async fn session(
        &self,
        request: Request<Streaming<AgentMessage>>,
    ) -> Reply<Self::SessionStream> {
        let node = caller::node(&request)?;
        // To the session, a stream that fails has ended.
        let messages = Box::pin(request.into_inner().map_while(Result::ok));
        Ok(streamed(self.sessions.run_session(node, messages)))
    }

    async fn offer_tunnel(
        &self,
        request: Request<Streaming<TunnelFrame>>,
    ) -> Reply<Self::OfferTunnelStream> {
        let node = caller::node(&request)?;
        let answer = self.tunnel_pool.register(&node, request.into_inner());
        Ok(streamed(answer.map(Ok)))
    }

    async fn save_home(&self, request: Request<SaveHomeRequest>) -> Reply<SaveHomeResponse> {
        let node = caller::node(&request)?;
        reply(self.attempts.save_home(&node, request.into_inner()).await)
    }

    async fn get_work(&self, request: Request<GetWorkRequest>) -> Reply<Work> {
        let node = caller::node(&request)?;
        reply(self.attempts.get_work(&node, request.into_inner()).await)
    }

    async fn append_log(&self, request: Request<AppendLogRequest>) -> Reply<AppendLogResponse> {
        let node = caller::node(&request)?;
        reply(self.attempts.append_log(&node, request.into_inner()).await)
    }

    async fn store_records(
        &self,
        request: Request<StoreRecordsRequest>,
    ) -> Reply<StoreRecordsResponse> {
        let node = caller::node(&request)?;
        let request = request.into_inner();
        reply(self.attempts.store_records(&node, request).await)
    }

    async fn claim_place(&self, request: Request<ClaimPlaceRequest>) -> Reply<ClaimPlaceResponse> {
        let node = caller::node(&request)?;
        reply(self.attempts.claim_place(&node, request.into_inner()).await)
    }

    async fn get_publication(&self, request: Request<GetPublicationRequest>) -> Reply<Publication> {
        let node = caller::node(&request)?;
        let request = request.into_inner();
        reply(self.attempts.get_publication(&node, request).await)
    }

    async fn claim_build(&self, request: Request<ClaimBuildRequest>) -> Reply<BuildClaim> {
        let node = caller::node(&request)?;
        reply(self.attempts.claim_build(&node, request.into_inner()).await)
    }

    async fn record_build(
        &self,
        request: Request<RecordBuildRequest>,
    ) -> Reply<RecordBuildResponse> {
        let node = caller::node(&request)?;
        let request = request.into_inner();
        reply(self.attempts.record_build(&node, request).await)
    }

    async fn call_mlflow(&self, request: Request<MlflowCall>) -> Reply<MlflowReply> {
        let node = caller::node(&request)?;
        reply(self.attempts.call_mlflow(&node, request.into_inner()).await)
    }
}
