//! Users and their tokens, held in memory so that no call waits for the store to say who makes it.

use std::{
    collections::{BTreeMap, HashMap},
    ops::Deref,
    sync::Arc,
    time::Duration,
};

use runyard_proto::{CommandJob, Role, Token, User, unix_millis};
use runyard_store::Store;
use tokio::sync::{Mutex, watch};

use crate::{
    error::{Error, ErrorKind, report},
    installation::Installation,
    term::Term,
};

pub(crate) struct Directory {
    pub users: BTreeMap<String, User>,
    /// By hash.
    pub tokens: HashMap<String, Token>,
}

pub(crate) struct Users {
    directory: watch::Sender<Arc<Directory>>,
    lock: Mutex<()>,
    store: Store,
    installation: Arc<Installation>,
    term: Term,
}

/// A user who is making a call, or for whom a run or a schedule acts.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Principal {
    user: User,
    /// When the presented token expires. `None` for the token in a scheduler's home.
    pub expires_at: Option<i64>,
    /// The presented token's id.
    pub token: Option<String>,
}

impl Deref for Principal {
    type Target = User;

    fn deref(&self) -> &User {
        &self.user
    }
}

impl Principal {
    pub fn role_in(&self, workspace: &str) -> Role {
        if self.disabled {
            return Role::Unspecified;
        }
        if self.admin {
            return Role::Admin;
        }
        self.roles
            .get(workspace)
            .and_then(|role| Role::try_from(*role).ok())
            .unwrap_or_default()
    }

    pub fn can_read(&self, workspace: &str) -> bool {
        self.role_in(workspace) >= Role::Viewer
    }

    /// A deployment is its workspace's, and goes on when whoever made it has left.
    pub fn acting_for(mut self, workspace: &str, job: Option<&CommandJob>) -> Self {
        if job
            .and_then(|job| job.keeper.as_ref())
            .is_some_and(|keeper| !keeper.endpoint.is_empty())
        {
            self.user.disabled = false;
            self.user
                .roles
                .insert(workspace.into(), Role::Member.into());
        }
        self
    }

    /// A disabled user's training that is under way must still be able to save its model.
    pub fn for_live_job(mut self) -> Self {
        self.user.disabled = false;
        self
    }

    pub fn require(&self, role: Role, workspace: &str) -> Result<(), Error> {
        let name = &self.name;
        let needed = role.name();
        let message = match self.role_in(workspace) {
            own if own >= role => return Ok(()),
            _ if self.disabled => return Err(disabled(name, ErrorKind::PermissionDenied)),
            Role::Unspecified => format!("{name} has no role in the workspace {workspace}"),
            own => format!(
                "that needs the role {needed}, and {name} has {} in the workspace {workspace}",
                own.name()
            ),
        };
        let hint = format!(
            "choose another with `-w`, or ask an admin for `runyard user grant -n {name} --role {needed} -w {workspace}`"
        );
        Err(Error::permission_denied(message).with_hint(hint))
    }

    pub fn require_admin(&self, what: &str) -> Result<(), Error> {
        if self.admin {
            return Ok(());
        }
        let message = format!(
            "only the server's admins can {what}, and {} is not one",
            self.name
        );
        Err(Error::permission_denied(message).with_hint("`runyard user list` shows who is"))
    }

    /// Members change only what they own. Only admins change something whose `owner` is empty.
    pub fn require_own(&self, workspace: &str, owner: &str, what: &str) -> Result<(), Error> {
        if owner == self.name || self.role_in(workspace) == Role::Admin {
            return Ok(());
        }
        let owner = if owner.is_empty() {
            "the workspace"
        } else {
            owner
        };
        Err(
            Error::permission_denied(format!("{what} belongs to {owner}"))
                .with_hint("only its owner or an admin can change it"),
        )
    }
}

fn disabled(name: &str, kind: ErrorKind) -> Error {
    Error::new(kind, format!("the user {name} is disabled")).with_hint(format!(
        "an admin can undo that with `runyard user enable -n {name}`"
    ))
}

async fn read(store: &Store) -> runyard_store::Result<Arc<Directory>> {
    Ok(Arc::new(Directory {
        users: store.users().await?,
        tokens: store.user_tokens().await?,
    }))
}

impl Users {
    pub async fn load(
        store: Store,
        installation: Arc<Installation>,
        term: Term,
    ) -> anyhow::Result<Self> {
        Ok(Self {
            directory: watch::Sender::new(read(&store).await?),
            lock: Mutex::default(),
            store,
            installation,
            term,
        })
    }

    pub fn now(&self) -> Arc<Directory> {
        self.directory.borrow().clone()
    }

    /// Makes one change at a time. It runs on a task of its own, since a caller who hung up between
    /// the write and the reading back would leave a revoked token good.
    pub async fn change<T: Send + 'static>(
        self: &Arc<Self>,
        write: impl Future<Output = Result<T, Error>> + Send + 'static,
    ) -> Result<T, Error> {
        let users = self.clone();
        let changing = tokio::spawn(async move {
            let _guard = users.lock.lock().await;
            let written = write.await;
            let directory = read(&users.store)
                .await
                .map_err(report)
                .inspect_err(|error| users.term.fail(error.clone()));
            users.directory.send_replace(directory?);
            written
        });
        changing.await?
    }

    pub fn has_left(&self, user: &str, workspace: &str) -> bool {
        self.principal(user).role_in(workspace) < Role::Member
    }

    pub fn known_user(&self, name: &str) -> Result<User, Error> {
        let hint = "see `runyard user list`, or add one with `runyard user create`";
        self.now().users.get(name).cloned().ok_or_else(|| {
            Error::not_found(format!("there is no user named {name}")).with_hint(hint)
        })
    }

    /// Whoever runs a scheduler has its store, and so is an admin whatever that says.
    pub fn principal(&self, name: &str) -> Principal {
        let known = self.now().users.get(name).cloned();
        let mut user = known.unwrap_or_else(|| User {
            name: name.into(),
            ..User::default()
        });
        if self
            .installation
            .peers
            .borrow()
            .iter()
            .any(|peer| peer.user == name)
        {
            user.admin = true;
            user.disabled = false;
        }
        Principal {
            user,
            expires_at: None,
            token: None,
        }
    }

    /// `None` if the token is no user's.
    pub fn token_owner(&self, hash: &str) -> Result<Option<Principal>, Error> {
        if let Some(name) = self.installation.home_owner(hash) {
            return Ok(Some(self.principal(&name)));
        }
        let Some(Token {
            id,
            user,
            expires_at,
            ..
        }) = self.now().tokens.get(hash).cloned()
        else {
            return Ok(None);
        };

        let principal = self.principal(&user);
        if principal.disabled {
            return Err(disabled(&user, ErrorKind::Unauthenticated));
        }
        if expires_at <= unix_millis() {
            let hint = format!(
                "ask an admin for `runyard token create --user {user}`, and give that to `runyard login`"
            );
            return Err(Error::unauthenticated("the token has expired").with_hint(hint));
        }
        Ok(Some(Principal {
            expires_at: Some(expires_at),
            token: Some(id),
            ..principal
        }))
    }

    /// Returns once the token is no longer good for reading the workspace.
    pub async fn until_revoked(self: Arc<Self>, hash: String, workspace: String) {
        let mut changes = self.directory.subscribe();
        while let Ok(Some(principal)) = self.token_owner(&hash) {
            if !principal.can_read(&workspace) {
                break;
            }
            let millis_left = principal
                .expires_at
                .map_or(u64::MAX, |at| (at - unix_millis()).max(0) as u64);
            let _ =
                tokio::time::timeout(Duration::from_millis(millis_left), changes.changed()).await;
        }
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
