//! Reaching into a running command, and serving the pages that it has.

mod app_proxy;
pub(crate) mod http;
pub(crate) mod proxy;

use runyard_planner::RunId;
use runyard_proto::*;

use super::Leader;
use crate::{auth::Principal, error::Error, tunnel_pool::RankAddress};

pub(crate) use self::app_proxy::{AppProxies, ServedPage};

impl Leader {
    /// `None` while the command is not running there.
    pub(crate) async fn address_of(
        &self,
        run: RunId,
        rank: u32,
    ) -> Result<Option<RankAddress>, Error> {
        self.planner
            .read(move |planner| RankAddress::of(planner, planner.run(run)?, rank))
            .await
    }
}

pub(crate) fn require_owner(
    principal: &Principal,
    workspace: &str,
    owner: &str,
    name: &str,
) -> Result<(), Error> {
    if principal.name != owner {
        return Err(
            Error::permission_denied(format!("{name} belongs to {owner}"))
                .with_hint("nobody else can use it"),
        );
    }
    principal.require(Role::Member, workspace)
}
