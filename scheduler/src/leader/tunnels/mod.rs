//! Reaching into a running command, and serving the pages that it has.

pub(crate) mod http;
mod pages;
pub(crate) mod proxy;

use runyard_planner::RunId;
use runyard_proto::{refusal::refuse, *};
use tonic::{Code, Status};

pub(crate) use self::pages::{Pages, ServedPage};
use super::Leader;
use crate::{auth::Person, berths::Address};

impl Leader {
    /// `None` while the command is not running there.
    pub(crate) async fn address_of(
        &self,
        run: RunId,
        rank: u32,
    ) -> Result<Option<Address>, Status> {
        self.engine
            .read(move |planner| Address::of(planner, planner.run(run)?, rank))
            .await
    }
}

pub(crate) fn require_owner(
    person: &Person,
    workspace: &str,
    owner: &str,
    name: &str,
) -> Result<(), Status> {
    if person.name != owner {
        return Err(refuse(
            Code::PermissionDenied,
            format!("{name} belongs to {owner}"),
            "nobody else can use it",
        ));
    }
    person.require(Role::Member, workspace)
}
