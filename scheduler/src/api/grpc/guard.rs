//! The layer around every gRPC route: it applies the method's rule, and adds to the audit list.

use std::sync::Arc;

use axum::{
    body::Body,
    extract::{Request, State},
    middleware::Next,
    response::Response,
};
use futures::StreamExt;
use http_body_util::{BodyStream, StreamBody};
use prost_reflect::{DynamicMessage, MethodDescriptor, ReflectMessage, Value};
use runyard_proto::{AuditEntry, INSTALLATION_HEADER, Role};
use runyard_store::DEFAULT_WORKSPACE;
use tonic::{Code, Status};

use super::rules::{self, Need};
use crate::{
    auth::{Caller, authenticator::Authenticator, hash_token, presented, users::Users},
    cluster::{agents::AgentRegistry, notifications::Notifications},
    credentials,
    error::{Error, ErrorKind},
    installation::Installation,
    origin,
    reflect::{self, API},
    services::{audit::AuditLog, blob_grants::BlobGrants, secrets::Secrets},
    term::Term,
};

/// In a response: what the call changed, where the request does not say.
#[derive(Clone)]
pub(crate) struct Target(pub String);

/// In a response: the method has stored the request's [`AuditEntry`] itself, in the commit that
/// made the change.
#[derive(Clone)]
pub(crate) struct Audited;

pub(crate) async fn require_token(
    State(guard): State<Arc<Guard>>,
    request: Request,
    next: Next,
) -> Response {
    let refuse = |error: Error| {
        let mut status = Status::from(error);
        if let Ok(installation) = guard.installation.id.parse() {
            status
                .metadata_mut()
                .insert(INSTALLATION_HEADER, installation);
        }
        status.into_http()
    };
    tokio::select! {
        biased;
        response = guard.pass_on(request, next) => response.unwrap_or_else(refuse),
        // A call that waits for an unreachable store should fail with that reason, not with a
        // broken connection.
        failure = guard.term.failed() => Status::from(failure).into_http(),
    }
}

/// Authenticates and authorises each call, and keeps the audit list.
pub(crate) struct Guard {
    pub installation: Arc<Installation>,
    pub term: Term,
    pub agents: Arc<AgentRegistry>,
    pub notifications: Arc<Notifications>,
    pub users: Arc<Users>,
    pub authenticator: Arc<Authenticator>,
    pub audit_log: Arc<AuditLog>,
    pub secrets: Arc<Secrets>,
    pub blob_grants: Arc<BlobGrants>,
}

impl Guard {
    async fn pass_on(self: &Arc<Self>, request: Request, next: Next) -> Result<Response, Error> {
        let (mut head, mut body) = request.into_parts();
        // Comes before authentication, since an agent whose token is refused concludes that its
        // node was removed.
        if let Some(why) = &self.term.inert_reason
            && head.uri.path().starts_with("/runyard.v1.Agents/")
        {
            return Err(origin::refusal(ErrorKind::Unavailable, why));
        }

        let caller = self.authenticator.identify(&head.headers).await?;
        head.extensions.insert(caller.clone());
        let Some(name) = head
            .uri
            .path()
            .strip_prefix("/runyard.v1.")
            .map(str::to_owned)
        else {
            // Health and reflection.
            self.admit(&caller, Need::AnyUser, "")?;
            return Ok(next.run(Request::from_parts(head, body)).await);
        };

        let unknown =
            || Error::unimplemented("this scheduler has no such call; it may need upgrading");
        let (need, audited_fields) = rules::of(&name).ok_or_else(unknown)?;
        if let Some(why) = &self.term.inert_reason
            && !rules::is_allowed_while_inert(&name)
        {
            return Err(origin::refusal(ErrorKind::FailedPrecondition, why));
        }
        let method = describe(&name).ok_or_else(unknown)?;

        let is_in_workspace = matches!(need, Need::In(..));
        let is_single_user_message =
            matches!(caller, Caller::User(_)) && !method.is_client_streaming();
        let mut message = None;
        let mut permit = None;
        if audited_fields.is_some() || is_single_user_message || is_in_workspace {
            let (bytes, body_permit) = self.authenticator.read_body(&caller.name(), body).await?;
            let decoded = decode(&method, &bytes)
                .ok_or_else(|| Error::invalid("the request is not one plain message"))?;
            message = Some(decoded);
            body = bytes.into();
            permit = Some(body_permit);
        }

        let manifests = message.as_mut().map(manifests_in).unwrap_or_default();
        let field = |path: &str| message.as_ref().and_then(|message| field(message, path));
        let workspace = match need {
            Need::In(_, path) => field(path).unwrap_or(DEFAULT_WORKSPACE.into()),
            _ => String::new(),
        };
        let token_hash = presented(&head.headers).map(hash_token).unwrap_or_default();
        let mut admitted = self.admit(&caller, need, &workspace);
        if admitted.is_ok() {
            admitted = self
                .blob_grants
                .grant_folders(&caller, &workspace, manifests)
                .await;
        }
        if admitted.is_ok()
            && let Some(message) = &message
            && rules::stores_urls(&name)
            && let Some(sealed) = self
                .sealed_body(&name, &caller, &workspace, message)
                .await?
        {
            body = sealed;
        }

        let respond = async move |audit_entry: Option<AuditEntry>| {
            let _permit = permit;
            if let Some(entry) = audit_entry {
                head.extensions.insert(entry);
            }
            match admitted {
                Ok(()) => next.run(Request::from_parts(head, body)).await,
                Err(error) => Status::from(error).into_http(),
            }
        };
        if let Some(paths) = audited_fields
            && field("validate_only").is_none()
        {
            let target: Vec<_> = paths.split_whitespace().filter_map(field).collect();
            let entry = AuditEntry {
                user: caller.name(),
                action: name.rsplit('/').next().unwrap_or_default().into(),
                target: target.join(" "),
                workspace,
                ..AuditEntry::default()
            };
            let response = respond(Some(entry.clone()));
            // On a task of its own, so that hanging up does not keep a change off the audit list.
            let task = tokio::spawn(self.clone().respond_and_audit(response, entry));
            return task
                .await
                .map_err(|error| Error::internal(error.to_string()));
        }

        let response = respond(None).await;
        if is_in_workspace && method.is_server_streaming() {
            let revoked = self.users.clone().until_revoked(token_hash, workspace);
            return Ok(response.map(|body| stream_until(body, revoked)));
        }
        Ok(response)
    }

    /// The request with the credentials in its URLs sealed. `None` if there is nothing to seal.
    async fn sealed_body(
        &self,
        method: &str,
        caller: &Caller,
        workspace: &str,
        request: &DynamicMessage,
    ) -> Result<Option<Body>, Error> {
        let mut sealed = request.clone();
        let owner = owner_of_credentials(method, caller, request);
        let has_changed = self
            .secrets
            .seal_urls(workspace, &owner, &mut sealed)
            .await?;
        Ok(has_changed.then(|| encode(&sealed).into()))
    }

    async fn respond_and_audit(
        self: Arc<Self>,
        respond: impl Future<Output = Response>,
        entry: AuditEntry,
    ) -> Response {
        let response = tokio::select! {
            response = respond => response,
            failure = self.term.failed() => return Status::from(failure).into_http(),
        };
        self.notifications.anything_changed.wake(&());
        if response.extensions().get::<Audited>().is_some() {
            return response;
        }
        // A call that succeeds has its status in the trailers.
        let code = response
            .headers()
            .get("grpc-status")
            .map_or(Code::Ok, |code| Code::from_bytes(code.as_bytes()));
        let target = response
            .extensions()
            .get()
            .map_or(entry.target, |Target(target)| target.clone());
        let failure = match code {
            Code::Ok => None,
            Code::PermissionDenied => Some(ErrorKind::PermissionDenied),
            _ => Some(ErrorKind::Internal),
        };
        self.audit_log
            .add(AuditEntry { target, ..entry }, failure)
            .await;
        response
    }

    fn admit(&self, caller: &Caller, need: Need, workspace: &str) -> Result<(), Error> {
        match (need, caller) {
            (Need::AnyToken, _)
            | (Need::AnyUser, Caller::User(_))
            | (Need::Agent, Caller::Node(_))
            | (Need::JoinToken, Caller::Joining(_)) => Ok(()),
            (Need::In(role, _), Caller::User(principal)) => principal.require(role, workspace),
            (Need::ServerAdmin, Caller::User(principal)) => principal.require_admin("do that"),
            (Need::Blobs(role), Caller::User(principal)) => {
                let best = principal
                    .roles
                    .keys()
                    .max_by_key(|workspace| principal.role_in(workspace));
                principal.require(role, best.map_or(DEFAULT_WORKSPACE, String::as_str))
            }
            (Need::Blobs(_), Caller::Node(node)) if self.agents.has_work(node) => Ok(()),
            (Need::Blobs(_), Caller::Node(_)) => {
                Err(Error::failed_precondition("this node has no attempt"))
            }
            _ => Err(Error::permission_denied(
                "this kind of token cannot make this call",
            )),
        }
    }
}

fn stream_until(body: Body, end: impl Future<Output = ()> + Send + 'static) -> Body {
    let frames = BodyStream::new(body).take_until(end);
    Body::new(StreamBody::new(frames))
}

pub(crate) fn describe(name: &str) -> Option<MethodDescriptor> {
    let (service, method) = name.split_once('/')?;
    API.get_service_by_name(&format!("runyard.v1.{service}"))?
        .methods()
        .find(|candidate| candidate.name() == method)
}

/// The body must be exactly one uncompressed message, so that what is checked is what the method
/// will read.
fn decode(method: &MethodDescriptor, body: &[u8]) -> Option<DynamicMessage> {
    let ([0, length @ ..], message) = body.split_first_chunk::<5>()? else {
        return None;
    };
    if u32::from_be_bytes(*length) as usize != message.len() {
        return None;
    }
    DynamicMessage::decode(method.input(), message).ok()
}

fn encode(message: &DynamicMessage) -> Vec<u8> {
    let bytes = prost::Message::encode_to_vec(message);
    [&[0][..], &(bytes.len() as u32).to_be_bytes(), &bytes].concat()
}

/// Credentials in something that is registered or deployed for others to run are shared with them.
fn owner_of_credentials(method: &str, caller: &Caller, request: &DynamicMessage) -> String {
    match method {
        "Assets/CreateAsset" | "Workspaces/PutDatastore" => credentials::SHARED.into(),
        "Endpoints/PutDeployment" if !has_field(request, "deployment", "online") => {
            credentials::SHARED.into()
        }
        "Instances/PutInstance" => {
            field(request, "instance.compute.assigned_user").unwrap_or_else(|| caller.name())
        }
        _ => caller.name(),
    }
}

fn has_field(request: &DynamicMessage, outer: &str, inner: &str) -> bool {
    let value = request.get_field_by_name(outer);
    value.is_some_and(|value| {
        value
            .as_message()
            .is_some_and(|message| message.has_field_by_name(inner))
    })
}

/// The field at a dotted path, if it is set. A string is given as it is, and any other value as
/// `name=value`.
fn field(message: &DynamicMessage, path: &str) -> Option<String> {
    let (name, rest) = path.split_once('.').unwrap_or((path, ""));
    let is_role = message
        .descriptor()
        .get_field_by_name(name)?
        .kind()
        .as_enum()
        .is_some();
    if !is_role && !message.has_field_by_name(name) {
        return None;
    }

    let value = message.get_field_by_name(name)?;
    Some(match &*value {
        Value::Message(inner) => field(inner, rest)?,
        Value::String(text) => text.clone(),
        Value::EnumNumber(number) => format!(
            "{name}={}",
            Role::try_from(*number).unwrap_or_default().name()
        ),
        Value::List(items) => {
            let texts: Vec<_> = items.iter().filter_map(Value::as_str).collect();
            format!("{name}={}", texts.join(","))
        }
        Value::Bool(is_on) => format!("{name}={is_on}"),
        other => format!("{name}={}", other.as_u32()?),
    })
}

/// The hashes of all the manifests in a request, however deep.
fn manifests_in(request: &mut DynamicMessage) -> Vec<String> {
    let mut hashes = Vec::new();
    reflect::visit_messages(request, &mut |message| {
        if message.descriptor().name() == "Content"
            && let Some(field) = message.get_field_by_name("manifest")
            && let Some(hash) = field.as_str()
            && !hash.is_empty()
        {
            hashes.push(hash.to_owned());
        }
    });
    hashes
}
