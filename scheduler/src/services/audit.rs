//! The audit list.

use std::sync::Arc;

use runyard_proto::{AuditEntry, ListAuditRequest, ListAuditResponse};
use runyard_store::Store;
use runyard_text as text;

use crate::{
    auth::users::Principal,
    error::{Error, ErrorKind, report},
    services::workspaces::Workspaces,
};

pub(crate) struct AuditLog {
    pub store: Store,
    pub workspaces: Arc<Workspaces>,
}

impl AuditLog {
    /// The call has had its effect, so a failure here does not fail it.
    pub async fn add(&self, entry: AuditEntry, failure: Option<ErrorKind>) {
        if let Err(error) = self.store.add_audit_entry(concluded(entry, failure)).await {
            report(anyhow::Error::from(error).context("cannot add to the audit list"));
        }
    }

    pub async fn list(
        &self,
        principal: &Principal,
        request: ListAuditRequest,
    ) -> Result<ListAuditResponse, Error> {
        let ListAuditRequest {
            workspace,
            user,
            before,
            page_size,
            all_workspaces,
        } = request;
        let workspace = self.workspaces.resolve(&workspace).await?;
        let before = if before == 0 { i64::MAX } else { before };
        let limit = if page_size == 0 {
            100
        } else {
            page_size.min(1000)
        };
        // Changes to the server itself are listed under the empty workspace, and only admins see
        // them.
        let workspaces = if !principal.admin {
            Some([workspace.as_str(), workspace.as_str()])
        } else if all_workspaces {
            None
        } else {
            Some([workspace.as_str(), ""])
        };
        let entries = self
            .store
            .audit_entries(workspaces, &text::printable(&user), before, limit)
            .await?;
        Ok(ListAuditResponse { entries })
    }
}

pub(crate) fn concluded(mut entry: AuditEntry, failure: Option<ErrorKind>) -> AuditEntry {
    for text in [&mut entry.target, &mut entry.workspace, &mut entry.action] {
        *text = text::printable(&text::shorten(&text::without_secrets(text), 400));
    }
    entry.outcome = match failure {
        None => "done",
        Some(ErrorKind::PermissionDenied) => "denied",
        Some(_) => "failed",
    }
    .into();
    entry
}
