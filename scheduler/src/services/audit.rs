//! Entries of the audit list.

use runyard_proto::{AuditEntry, text};
use runyard_store::Store;

use crate::error::{ErrorKind, report};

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

/// The call has had its effect, so a failure here does not fail it.
pub(crate) async fn audit(store: &Store, entry: AuditEntry, failure: Option<ErrorKind>) {
    if let Err(error) = store.add_audit_entry(concluded(entry, failure)).await {
        report(anyhow::Error::from(error).context("cannot add to the audit list"));
    }
}
