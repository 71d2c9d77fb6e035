//! Sealing what store format 7 held in the clear.

use prost::Message;
use runyard_proto::{Asset, ComputeSpec, Datastore, External, JobSpec, Schedule};
use runyard_store::{EndpointRecord, InstanceRecord, Records, Store, encryption::Keyring};

use super::{SHARED, seal_keys, seal_urls_of, seal_variables};

/// The migration adds this setting to a store that has been used before.
const TO_DO_SETTING: &str = "credentials_are_clear";

/// Resumes where it was interrupted, and needs no lease.
pub(crate) async fn seal_stored_credentials(
    keyring: &Keyring,
    store: &Store,
) -> runyard_store::Result<()> {
    if store.setting(TO_DO_SETTING).await?.is_none() {
        return Ok(());
    }
    for kind in Records::ALL {
        let mut after = String::new();
        loop {
            let page = store.records_after(kind, &after).await?;
            let Some(last) = page.last() else {
                break;
            };
            after = last.key.clone();
            for record in page {
                let holder = (record.workspace.as_str(), record.owner.as_str());
                let sealed = seal_record(keyring, kind, holder, &record.bytes).await?;
                if let Some(bytes) = sealed {
                    store.replace_record(kind, &record, &bytes).await?;
                }
            }
        }
    }
    store.erase_old_content(TO_DO_SETTING).await
}

/// `None` if the record has no credential in the clear.
async fn seal_record(
    keyring: &Keyring,
    kind: Records,
    (workspace, owner): (&str, &str),
    bytes: &[u8],
) -> runyard_store::Result<Option<Vec<u8>>> {
    let shared = (workspace, SHARED);
    match kind {
        Records::Jobs => {
            edit_encoded(bytes, async |job: &mut JobSpec| {
                seal_urls_of(keyring, (workspace, owner), "JobSpec", job).await
            })
            .await
        }
        Records::Assets | Records::Publications => {
            edit_encoded(bytes, async |asset: &mut Asset| {
                seal_urls_of(keyring, shared, "Asset", asset).await
            })
            .await
        }
        Records::Places => {
            edit_encoded(bytes, async |place: &mut External| {
                seal_urls_of(keyring, shared, "External", place).await
            })
            .await
        }
        Records::Schedules => {
            edit_encoded(bytes, async |schedule: &mut Schedule| {
                let owner = schedule.owner.clone();
                seal_urls_of(keyring, (workspace, &owner), "Schedule", schedule).await
            })
            .await
        }
        Records::Computes => {
            edit_encoded(bytes, async |compute: &mut ComputeSpec| {
                seal_variables(keyring, compute).await
            })
            .await
        }
        Records::Datastores => {
            edit_encoded(bytes, async |datastore: &mut Datastore| {
                seal_keys(keyring, workspace, datastore).await?;
                seal_urls_of(keyring, shared, "Datastore", datastore).await
            })
            .await
        }
        Records::Endpoints => {
            edit_encoded(bytes, async |record: &mut EndpointRecord| {
                seal_endpoint(keyring, workspace, record).await
            })
            .await
        }
        Records::Instances => {
            edit_encoded(bytes, async |record: &mut InstanceRecord| {
                let user = record.user().to_owned();
                seal_variables(keyring, record.instance.compute.get_or_insert_default()).await?;
                seal_urls_of(
                    keyring,
                    (workspace, &user),
                    "Instance",
                    &mut record.instance,
                )
                .await
            })
            .await
        }
    }
}

async fn seal_endpoint(
    keyring: &Keyring,
    workspace: &str,
    record: &mut EndpointRecord,
) -> runyard_store::Result<()> {
    for deployment in record.deployments.values_mut() {
        for revision in std::iter::once(&mut deployment.wanted).chain(&mut deployment.fallback) {
            let owner = if record.endpoint.is_batch {
                SHARED.into()
            } else {
                revision.deployment.owner.clone()
            };
            seal_urls_of(
                keyring,
                (workspace, &owner),
                "Deployment",
                &mut revision.deployment,
            )
            .await?;
            seal_urls_of(keyring, (workspace, &owner), "JobSpec", &mut revision.job).await?;
        }
    }
    Ok(())
}

/// `None` if `change` leaves the message as it was.
async fn edit_encoded<M: Message + Default + Clone + PartialEq>(
    bytes: &[u8],
    change: impl AsyncFnOnce(&mut M) -> runyard_store::Result<()>,
) -> runyard_store::Result<Option<Vec<u8>>> {
    let before = M::decode(bytes)?;
    let mut after = before.clone();
    change(&mut after).await?;
    Ok((after != before).then(|| after.encode_to_vec()))
}
