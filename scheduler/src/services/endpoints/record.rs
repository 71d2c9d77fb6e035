//! The rules for changing an endpoint's record.

use runyard_proto::Endpoint;
use runyard_spec::check;
use runyard_store::{DeploymentRecord, EndpointRecord, Revision};

use super::unknown_deployment;
use crate::error::Error;

const MAX_DEPLOYMENTS: usize = 50;

/// Applies a new definition. Traffic and the default deployment stay if it leaves them out. Shares
/// of 0 are dropped.
pub(super) fn update(record: &mut EndpointRecord, mut new: Endpoint) -> Result<(), Error> {
    let old = &record.endpoint;
    require_kind(old, new.is_batch)?;
    for (shares, before) in [
        (&mut new.traffic, &old.traffic),
        (&mut new.mirror_traffic, &old.mirror_traffic),
    ] {
        if shares.is_empty() {
            shares.clone_from(before);
        }
        shares.retain(|_, share| *share > 0);
        for name in shares.keys().filter(|name| !before.contains_key(*name)) {
            let deployment = record
                .deployments
                .get(name)
                .ok_or_else(|| unknown_deployment(record, name))?;
            if deployment.is_deleting || !(deployment.is_proven || deployment.fallback.is_some()) {
                let hint = format!(
                    "see `runyard online-deployment show -e {} -n {name}`",
                    old.name
                );
                return Err(
                    Error::failed_precondition(format!("{name} is not ready for traffic"))
                        .with_hint(hint),
                );
            }
        }
    }
    if new.default_deployment.is_empty() {
        new.default_deployment.clone_from(&old.default_deployment);
    } else if !record.deployments.contains_key(&new.default_deployment) {
        return Err(unknown_deployment(record, &new.default_deployment));
    }
    check::endpoint(&new).map_err(Error::invalid)?;
    record.endpoint = Endpoint {
        owner: old.owner.clone(),
        created_at: old.created_at,
        ..new
    };
    Ok(())
}

/// Makes `wanted` the deployment's revision. Until it has proven itself, the last proven revision
/// stays as the fallback.
pub(super) fn put_revision(
    record: &mut EndpointRecord,
    name: &str,
    mut wanted: Revision,
    takes_over: bool,
) -> Result<DeploymentRecord, Error> {
    if record.deployments.len() >= MAX_DEPLOYMENTS && !record.deployments.contains_key(name) {
        return Err(Error::invalid(format!(
            "an endpoint has at most {MAX_DEPLOYMENTS} deployments; delete one"
        )));
    }
    let old = record.deployments.remove(name).unwrap_or_default();
    if old.is_deleting {
        return Err(
            Error::failed_precondition(format!("{name} is being deleted"))
                .with_hint("wait until it is gone"),
        );
    }

    let is_same = old.wanted.job == wanted.job
        && old.wanted.deployment.owner == wanted.deployment.owner
        && old.failure.is_empty();
    if old.wanted.number > 0 {
        wanted.deployment.created_at = old.wanted.deployment.created_at;
    }
    wanted.number = old.wanted.number + u64::from(!is_same);

    let is_proven = record.endpoint.is_batch || (is_same && old.is_proven);
    let takes_over = takes_over || (old.takes_over && is_same);
    let fallback = if is_proven {
        None
    } else if old.is_proven {
        Some(old.wanted)
    } else {
        old.fallback
    };
    if takes_over && is_proven {
        record.give_all_to(name);
    }

    let new = DeploymentRecord {
        wanted,
        fallback,
        is_proven,
        failure: String::new(),
        takes_over: takes_over && !is_proven,
        ..old
    };
    record.deployments.insert(name.into(), new.clone());
    Ok(new)
}

pub(super) fn require_kind(endpoint: &Endpoint, is_batch: bool) -> Result<(), Error> {
    if endpoint.is_batch == is_batch {
        return Ok(());
    }
    let name = &endpoint.name;
    let noun = endpoint.noun();
    Err(
        Error::failed_precondition(format!("{name} is another kind of endpoint"))
            .with_hint(format!("see `runyard {noun} show -n {name}`")),
    )
}

pub(super) fn require_unused(record: &EndpointRecord, name: &str) -> Result<(), Error> {
    if !record.deployments.contains_key(name) {
        return Err(unknown_deployment(record, name));
    }
    let Some(share) = record.endpoint.traffic.get(name) else {
        return Ok(());
    };
    let hint = format!(
        "move it first, with `runyard online-endpoint update -n {} --traffic`",
        record.endpoint.name
    );
    Err(Error::failed_precondition(format!("{name} has {share}% of the traffic")).with_hint(hint))
}
