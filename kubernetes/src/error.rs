//! Why a call did not go through.

use runyard_text as text;

/// Parts of the reasons that the quota's admission plug-in gives.
const QUOTA_REFUSALS: [&str; 2] = ["exceeded quota", "status unknown for quota"];

/// Parts of the reasons of other refusals that may pass. An API server that has just started
/// refuses what its roles allow.
const TRANSIENT_REFUSALS: [&str; 2] = [r#"resource "pods" in API group"#, "service account"];

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorKind {
    /// The namespace's quota has no room now.
    Quota,
    /// Any other failure that waiting, or an admin, may mend.
    Transient,
    /// The namespace's security standard does not admit the pod.
    PodSecurity,
    /// Any other failure that a second try would repeat.
    Refused,
}

#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    kind: ErrorKind,
    /// `None` if there was no answer.
    pub(crate) http_status: Option<u16>,
    message: String,
}

impl Error {
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// The message without its opening `pods "NAME" is forbidden: `.
    pub fn reason(&self) -> &str {
        reason_in(&self.message)
    }

    fn classify(http_status: Option<u16>, message: String) -> Self {
        let says = |part: &str| reason_in(&message).contains(part);
        let is_transient = !matches!(http_status, Some(400 | 403 | 422))
            || TRANSIENT_REFUSALS.into_iter().any(says);
        let kind = if QUOTA_REFUSALS.into_iter().any(says) {
            ErrorKind::Quota
        } else if is_transient {
            ErrorKind::Transient
        } else if message.contains("violates PodSecurity") {
            ErrorKind::PodSecurity
        } else {
            ErrorKind::Refused
        };
        Self {
            kind,
            http_status,
            message,
        }
    }

    /// The cluster could not be asked, or did not answer.
    pub(crate) fn unreachable(message: impl Into<String>) -> Self {
        Self::classify(None, message.into())
    }

    pub(crate) fn refused(message: impl Into<String>) -> Self {
        Self {
            kind: ErrorKind::Refused,
            http_status: None,
            message: message.into(),
        }
    }

    /// Not a `From`, which would make `kube` a part of the crate's API.
    pub(crate) fn from_kube(error: kube::Error) -> Self {
        let (http_status, message) = match error {
            kube::Error::Api(status) => (Some(status.code), status.message),
            // The error would quote what a credential plug-in has printed.
            kube::Error::Auth(_) => (
                Some(401),
                "the kubeconfig's user could not be signed in".into(),
            ),
            other => {
                let cause = anyhow::Chain::new(&other)
                    .last()
                    .map(ToString::to_string)
                    .unwrap_or_default();
                (None, format!("its API server does not answer ({cause})"))
            }
        };
        let message = text::without_secrets(&message);
        Self::classify(http_status, text::shorten(&message, 1000).into())
    }
}

fn reason_in(message: &str) -> &str {
    message
        .split_once(" is forbidden: ")
        .map_or(message, |(_, reason)| reason)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_answer_is_classified_by_its_status_and_its_reason_and_not_by_the_name_of_the_pod() {
        let cases = [
            (403, "exceeded quota: gpus", ErrorKind::Quota),
            (403, "status unknown for quota: gpus", ErrorKind::Quota),
            (
                403,
                "error looking up service account a/b",
                ErrorKind::Transient,
            ),
            (500, "etcdserver: leader changed", ErrorKind::Transient),
            (500, "etcd has reached its quota", ErrorKind::Transient),
            (
                403,
                "error looking up service account quota-team/b",
                ErrorKind::Transient,
            ),
            (403, "violates PodSecurity", ErrorKind::PodSecurity),
            (
                403,
                "failed quota: must specify limits.cpu",
                ErrorKind::Refused,
            ),
            (422, "Invalid value", ErrorKind::Refused),
        ];
        for (status, reason, kind) in cases {
            let message = format!(r#"pods "quota-1" is forbidden: {reason}"#);
            let error = Error::classify(Some(status), message);
            assert_eq!(error.kind(), kind, "{error}");
            assert_eq!(error.reason(), reason);
        }
    }
}
