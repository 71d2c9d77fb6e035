//! What each gRPC method needs of its caller. A method that is not listed cannot be called.
//!
//! A method that changes something which has an owner checks that itself.

use runyard_proto::Role;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Need {
    AnyToken,
    AnyUser,
    /// In the workspace that this field of the request names.
    In(Role, &'static str),
    ServerAdmin,
    /// For a user who has this role somewhere, or an agent while it has work. The method then sees
    /// only the blobs of the caller's workspaces.
    Blobs(Role),
    Agent,
    JoinToken,
}

const VIEWER: Need = Need::In(Role::Viewer, "workspace");
const MEMBER: Need = Need::In(Role::Member, "workspace");
const ADMIN: Need = Need::In(Role::Admin, "workspace");

/// A method, what it needs, and the request's fields that name what it changes, for the audit list.
/// A method that only reads has `None`.
const RULES: &[(&str, Need, Option<&str>)] = &[
    ("Agents/Join", Need::JoinToken, Some("name")),
    ("Agents/Renew", Need::Agent, None),
    ("Agents/Session", Need::Agent, None),
    ("Agents/GetWork", Need::Agent, None),
    ("Agents/AppendLog", Need::Agent, None),
    ("Agents/StoreRecords", Need::Agent, None),
    ("Agents/ClaimBuild", Need::Agent, None),
    ("Agents/RecordBuild", Need::Agent, None),
    ("Agents/CallMlflow", Need::Agent, None),
    ("Agents/OfferTunnel", Need::Agent, None),
    ("Agents/SaveHome", Need::Agent, None),
    ("Agents/ClaimPlace", Need::Agent, None),
    ("Agents/GetPublication", Need::Agent, None),
    (
        "Assets/CreateAsset",
        MEMBER,
        Some("asset.name asset.version"),
    ),
    ("Assets/GetAsset", VIEWER, None),
    ("Assets/ListAssets", VIEWER, None),
    ("Assets/ArchiveAsset", MEMBER, Some("name version restore")),
    (
        "Assets/UpdateAsset",
        MEMBER,
        Some("asset.name asset.version"),
    ),
    ("Blobs/FindMissingBlobs", Need::Blobs(Role::Member), None),
    ("Blobs/FindManifest", Need::Blobs(Role::Member), None),
    ("Blobs/UploadBlobs", Need::Blobs(Role::Member), None),
    ("Blobs/DownloadBlobs", Need::Blobs(Role::Viewer), None),
    (
        "Computes/PutCompute",
        Need::ServerAdmin,
        Some("compute.name"),
    ),
    ("Computes/GetCompute", Need::AnyUser, None),
    ("Computes/ListComputes", Need::AnyUser, None),
    ("Computes/DeleteCompute", Need::ServerAdmin, Some("name")),
    ("Computes/ListNodes", Need::AnyUser, None),
    ("Computes/ListNodeHistory", Need::AnyUser, None),
    ("Computes/GetOverview", Need::AnyUser, None),
    ("Computes/ListSizes", Need::AnyUser, None),
    (
        "Computes/CreateJoinToken",
        Need::ServerAdmin,
        Some("compute"),
    ),
    (
        "Computes/RevokeJoinTokens",
        Need::ServerAdmin,
        Some("compute"),
    ),
    (
        "Computes/RemoveNode",
        Need::ServerAdmin,
        Some("compute node force"),
    ),
    (
        "Computes/DrainNode",
        Need::ServerAdmin,
        Some("compute node resume"),
    ),
    ("Computes/GetUsage", Need::AnyUser, None),
    ("Endpoints/PutEndpoint", MEMBER, Some("endpoint.name")),
    ("Endpoints/GetEndpoint", VIEWER, None),
    ("Endpoints/ListEndpoints", VIEWER, None),
    ("Endpoints/DeleteEndpoint", MEMBER, Some("name")),
    (
        "Endpoints/PutDeployment",
        MEMBER,
        Some("deployment.endpoint deployment.name takes_over"),
    ),
    ("Endpoints/DeleteDeployment", MEMBER, Some("endpoint name")),
    ("Endpoints/GetCredentials", MEMBER, Some("name")),
    ("Endpoints/RegenerateKey", MEMBER, Some("name secondary")),
    ("Endpoints/Score", MEMBER, None),
    ("Endpoints/InvokeBatch", MEMBER, Some("name deployment")),
    (
        "Instances/PutInstance",
        MEMBER,
        Some("instance.compute.name"),
    ),
    ("Instances/GetInstance", Need::AnyUser, None),
    (
        "Instances/SwitchInstance",
        Need::AnyUser,
        Some("name stop start force"),
    ),
    ("Instances/DeleteInstance", Need::AnyUser, Some("name")),
    ("People/WhoAmI", Need::AnyUser, None),
    (
        "People/CreateUser",
        Need::ServerAdmin,
        Some("user.name user.admin"),
    ),
    (
        "People/UpdateUser",
        Need::ServerAdmin,
        Some("name admin disabled account.uid"),
    ),
    ("People/ListUsers", Need::AnyUser, None),
    ("People/SetRole", ADMIN, Some("user role")),
    ("People/CreateToken", Need::AnyUser, Some("user")),
    ("People/CreateTicket", Need::AnyUser, Some("")),
    ("People/ListTokens", Need::AnyUser, None),
    ("People/RevokeToken", Need::AnyUser, Some("")),
    ("People/ListAudit", ADMIN, None),
    ("Runs/SubmitRun", MEMBER, Some("job.name")),
    ("Runs/RerunRun", MEMBER, Some("name")),
    ("Runs/IsPrepared", VIEWER, None),
    ("Runs/ArchiveRun", MEMBER, Some("name restore")),
    ("Runs/GetRun", VIEWER, None),
    ("Runs/ListRuns", VIEWER, None),
    ("Runs/CancelRun", MEMBER, Some("name")),
    ("Runs/PreemptRun", MEMBER, Some("name")),
    ("Runs/ExplainRun", VIEWER, None),
    ("Runs/DeleteRun", MEMBER, Some("name")),
    ("Runs/FollowRun", VIEWER, None),
    ("Runs/ReadLog", VIEWER, None),
    ("Runs/ReadMetrics", VIEWER, None),
    ("Runs/ListRunFiles", VIEWER, None),
    ("Schedules/PutSchedule", MEMBER, Some("schedule.name")),
    ("Schedules/GetSchedule", VIEWER, None),
    ("Schedules/ListSchedules", VIEWER, None),
    ("Schedules/EnableSchedule", MEMBER, Some("name disable")),
    ("Schedules/TriggerSchedule", MEMBER, Some("name")),
    ("Schedules/DeleteSchedule", MEMBER, Some("name")),
    (
        "Secrets/SetSecret",
        MEMBER,
        Some("name add_users remove_users"),
    ),
    ("Secrets/ListSecrets", VIEWER, None),
    ("Secrets/DeleteSecret", MEMBER, Some("name")),
    ("Server/GetServerStatus", Need::AnyUser, None),
    ("Server/GetTime", Need::AnyToken, None),
    ("Server/StopServer", Need::ServerAdmin, Some("force")),
    ("Server/ResumeServer", Need::ServerAdmin, Some("")),
    ("Server/CollectGarbage", Need::ServerAdmin, Some("")),
    (
        "Tunnels/OpenPage",
        Need::AnyUser,
        Some("place.instance place.run service"),
    ),
    ("Tunnels/OpenTunnel", Need::AnyUser, None),
    ("Views/Watch", VIEWER, None),
    ("Views/SearchRuns", VIEWER, None),
    ("Views/ListExperiments", VIEWER, None),
    ("Views/ListMetrics", VIEWER, None),
    ("Views/ReadCharts", VIEWER, None),
    ("Views/SearchLog", VIEWER, None),
    ("Views/ReadJobFile", VIEWER, None),
    (
        "Webhooks/PutWebhook",
        Need::ServerAdmin,
        Some("workspace name"),
    ),
    ("Webhooks/ListWebhooks", ADMIN, None),
    ("Webhooks/TestWebhook", ADMIN, None),
    (
        "Webhooks/DeleteWebhook",
        Need::ServerAdmin,
        Some("workspace name"),
    ),
    (
        "Workspaces/PutWorkspace",
        Need::In(Role::Admin, "workspace.name"),
        Some("workspace.name"),
    ),
    (
        "Workspaces/GetWorkspace",
        Need::In(Role::Viewer, "name"),
        None,
    ),
    ("Workspaces/ListWorkspaces", Need::AnyUser, None),
    (
        "Workspaces/DeleteWorkspace",
        Need::ServerAdmin,
        Some("name"),
    ),
    ("Workspaces/PutDatastore", MEMBER, Some("datastore.name")),
    ("Workspaces/GetDatastore", VIEWER, None),
    ("Workspaces/ListDatastores", VIEWER, None),
    ("Workspaces/DeleteDatastore", MEMBER, Some("name")),
    ("Workspaces/AddDatastoreFiles", MEMBER, Some("name path")),
];

/// Beside reading, what an inert scheduler allows: whatever keeps it from acting once it is
/// resumed.
const CHANGES_WHILE_INERT: [&str; 9] = [
    "People/",
    "Runs/CancelRun",
    "Schedules/EnableSchedule",
    "Schedules/DeleteSchedule",
    "Secrets/",
    "Server/ResumeServer",
    "Server/StopServer",
    "Webhooks/PutWebhook",
    "Webhooks/DeleteWebhook",
];

pub(crate) fn is_allowed_while_inert(method: &str) -> bool {
    let only_reads = match of(method) {
        Some((Need::Agent | Need::JoinToken | Need::Blobs(Role::Member), _)) | None => false,
        Some((_, audited_fields)) => audited_fields.is_none() && method != "Webhooks/TestWebhook",
    };
    only_reads
        || CHANGES_WHILE_INERT
            .iter()
            .any(|start| method.starts_with(start))
}

/// Whether credentials in the request's URLs are sealed before the method sees them. A secret is
/// sealed whole.
pub(crate) fn stores_urls(method: &str) -> bool {
    let changes_workspace = matches!(of(method), Some((Need::In(..), Some(_))));
    (changes_workspace && !method.starts_with("Secrets/")) || method == "Runs/IsPrepared"
}

/// `method` is as in `Runs/GetRun`.
pub(crate) fn of(method: &str) -> Option<(Need, Option<&'static str>)> {
    RULES
        .iter()
        .find(|(name, ..)| *name == method)
        .map(|(_, need, audited_fields)| (*need, *audited_fields))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::reflect::API;

    #[test]
    fn every_method_has_a_rule_whose_fields_exist() {
        for method in API
            .services()
            .flat_map(|service| service.methods().collect::<Vec<_>>())
        {
            let name = format!("{}/{}", method.parent_service().name(), method.name());
            let (need, audited_fields) = of(&name).unwrap_or_else(|| panic!("{name} has no rule"));
            let workspace = if let Need::In(_, field) = need {
                Some(field)
            } else {
                None
            };
            for path in audited_fields
                .unwrap_or_default()
                .split_whitespace()
                .chain(workspace)
            {
                let mut message = Some(method.input());
                for part in path.split('.') {
                    let field = message.and_then(|message| message.get_field_by_name(part));
                    let field = field.unwrap_or_else(|| panic!("{name} has no {path}"));
                    message = field.kind().as_message().cloned();
                }
            }
        }
    }
}
