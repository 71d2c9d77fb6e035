//! `runyard user` and `whoami`.

use std::collections::BTreeMap;

use clap::{Args, Subcommand, ValueEnum};
use runyard_proto::{
    CreateUserRequest, ListUsersRequest, Role, SetRoleRequest, UnixAccount, UpdateUserRequest,
    User, WhoAmIRequest,
};
use serde_json::{Map, Value, json};

use super::{DONE, Exit};
use crate::{connect::Context, output::table, terminal};

#[derive(Subcommand)]
pub enum Command {
    /// Add a user, with a role in the workspace. `runyard token create --user` then lets them in
    Create {
        #[command(flatten)]
        user: Named,
        #[arg(long, default_value = "member")]
        role: RoleName,
        /// For a program
        #[arg(long)]
        service_account: bool,
        /// Of the whole server
        #[arg(long)]
        admin: bool,
        #[command(flatten)]
        account: Account,
    },
    /// List users, with their roles
    List,
    /// Change whether a user is an admin of the server, or their Unix account
    Update {
        #[command(flatten)]
        user: Named,
        #[arg(long, value_name = "true|false")]
        admin: Option<bool>,
        #[command(flatten)]
        account: Account,
    },
    /// Set a user's role in the workspace
    Grant {
        #[command(flatten)]
        user: Named,
        #[arg(long)]
        role: RoleName,
    },
    /// Stop a user's tokens and schedules. Their runs go on
    Disable(Named),
    /// Make their tokens good again. Their schedules stay disabled
    Enable(Named),
}

#[derive(Args)]
pub struct Named {
    #[arg(short, long)]
    name: String,
}

#[derive(Args)]
pub struct Account {
    /// For computes that have `run_as_submitter`
    #[arg(long)]
    uid: Option<u32>,
    /// [default: the uid]
    #[arg(long, requires = "uid")]
    gid: Option<u32>,
    /// Further groups
    #[arg(long, value_name = "GID", requires = "uid", num_args = 1.., value_delimiter = ',')]
    groups: Vec<u32>,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum RoleName {
    None = Role::Unspecified as isize,
    Viewer = Role::Viewer as isize,
    Member = Role::Member as isize,
    Admin = Role::Admin as isize,
}

impl Account {
    fn into_unix_account(self) -> Option<UnixAccount> {
        self.uid.map(|uid| UnixAccount {
            uid,
            gid: self.gid.unwrap_or(uid),
            groups: self.groups,
        })
    }
}

pub async fn run(context: &Context, command: Command) -> Exit {
    let mut people = context.connect().await?.people();
    let workspace = context.workspace.clone();
    let disabled = Some(matches!(command, Command::Disable(_)));
    let user = match command {
        Command::Create {
            user: Named { name },
            role,
            service_account,
            admin,
            account,
        } => {
            let mut roles = BTreeMap::new();
            if !matches!(role, RoleName::None) {
                roles.insert(workspace, role as i32);
            }
            let user = User {
                notes: Vec::new(),
                name,
                service_account,
                admin,
                roles,
                account: account.into_unix_account(),
                disabled: false,
            };
            people
                .create_user(CreateUserRequest { user: Some(user) })
                .await?
        }
        Command::Update {
            user: Named { name },
            admin,
            account,
        } => {
            let request = UpdateUserRequest {
                name,
                admin,
                account: account.into_unix_account(),
                disabled: None,
            };
            people.update_user(request).await?
        }
        Command::Disable(Named { name }) | Command::Enable(Named { name }) => {
            let request = UpdateUserRequest {
                name,
                disabled,
                ..UpdateUserRequest::default()
            };
            people.update_user(request).await?
        }
        Command::Grant {
            user: Named { name },
            role,
        } => {
            let request = SetRoleRequest {
                workspace,
                user: name.clone(),
                role: role as i32,
            };
            let notes = people.set_role(request.clone()).await?.into_inner().notes;
            terminal::step(
                "Set",
                format!("the role of {name} to {}", request.role().name()),
            );
            for note in &notes {
                terminal::warn(note);
            }
            return DONE;
        }
        Command::List => {
            let users = people
                .list_users(ListUsersRequest {})
                .await?
                .into_inner()
                .users;
            let columns = ["name", "type", "admin", "disabled", "roles", "uid"];
            let shown = users.iter().map(show).collect();
            return context.output.print_rows(shown, &columns).and(DONE);
        }
    };
    for note in &user.get_ref().notes {
        terminal::warn(note);
    }
    context
        .output
        .print(show(user.get_ref()), table::fields)
        .and(DONE)
}

pub async fn who_am_i(context: &Context) -> Exit {
    let me = context
        .connect()
        .await?
        .people()
        .who_am_i(WhoAmIRequest {})
        .await?;
    context
        .output
        .print(show(me.get_ref()), table::fields)
        .and(DONE)
}

pub fn show(user: &User) -> Value {
    let role = |(workspace, role): (&String, &i32)| {
        (
            workspace.clone(),
            Role::try_from(*role).unwrap_or_default().name().into(),
        )
    };
    let account = user.account.as_ref();
    json!({
        "name": user.name,
        "type": if user.service_account { "service_account" } else { "user" },
        "admin": user.admin,
        "disabled": user.disabled,
        "roles": user.roles.iter().map(role).collect::<Map<_, _>>(),
        "uid": account.map(|account| account.uid),
        "gid": account.map(|account| account.gid),
        "groups": account.map(|account| &account.groups),
    })
}
