//! Users, their roles, and the hashes of their tokens.

use std::collections::{BTreeMap, HashMap};

use prost::Message;
use runyard_proto::{Role, Token, User, unix_millis};
use sqlx::{AnyConnection, query, query_as};

use super::{Store, rows};

async fn put_role(
    connection: &mut AnyConnection,
    user: &str,
    workspace: &str,
    role: i32,
) -> sqlx::Result<()> {
    let sql = "INSERT INTO roles (user_name, workspace, role) VALUES ($1, $2, $3)
               ON CONFLICT (user_name, workspace) DO UPDATE SET role = $3";
    query(sql)
        .bind(user)
        .bind(workspace)
        .bind(i64::from(role))
        .execute(connection)
        .await
        .map(drop)
}

impl Store {
    pub async fn users(&self) -> anyhow::Result<BTreeMap<String, User>> {
        let mut users = BTreeMap::new();
        for (name, spec) in query_as::<_, (String, Option<Vec<u8>>)>("SELECT name, spec FROM users")
            .fetch_all(&self.readers)
            .await?
        {
            let user = spec.map_or(
                Ok(User {
                    admin: true,
                    ..User::default()
                }),
                |spec| User::decode(&spec[..]),
            )?;
            users.insert(name.clone(), User { name, ..user });
        }
        let sql = "SELECT user_name, workspace, role FROM roles WHERE role > 0";
        for (name, workspace, role) in query_as::<_, (String, String, i64)>(sql)
            .fetch_all(&self.readers)
            .await?
        {
            users
                .entry(name)
                .or_default()
                .roles
                .insert(workspace, role as i32);
        }
        Ok(users)
    }

    /// Roles that it does not list stay.
    pub async fn put_user(&self, user: &User) -> anyhow::Result<()> {
        let mut transaction = self.begin().await?;
        let spec = User {
            roles: BTreeMap::new(),
            ..user.clone()
        }
        .encode_to_vec();
        let sql = "INSERT INTO users (name, spec) VALUES ($1, $2) ON CONFLICT (name) DO UPDATE SET spec = $2";
        query(sql)
            .bind(&user.name)
            .bind(spec)
            .execute(&mut *transaction)
            .await?;
        for (workspace, role) in &user.roles {
            put_role(&mut transaction, &user.name, workspace, *role).await?;
        }
        Ok(transaction.commit().await?)
    }

    pub async fn set_role(&self, user: &str, workspace: &str, role: Role) -> anyhow::Result<()> {
        let mut transaction = self.begin().await?;
        put_role(&mut transaction, user, workspace, role.into()).await?;
        if role == Role::Unspecified {
            // Some of these may be for what the user has only seen in that workspace.
            super::grants::remove_all_of(&mut transaction, &super::user_grantee(user)).await?;
        }
        Ok(transaction.commit().await?)
    }

    /// The user's own, which is given out on first use. Calls must take turns.
    pub async fn stand_in_uid(&self, user: &str) -> anyhow::Result<u32> {
        /// From here on systemd makes up users, so no person has one of these.
        const FIRST: i64 = 61_184;
        let count = sqlx::query_scalar("SELECT COUNT(*) FROM settings WHERE name LIKE 'uid of %'");
        let given: i64 = count.fetch_one(&self.readers).await?;
        Ok(self
            .setting_or(&format!("uid of {user}"), &(FIRST + given).to_string())
            .await?
            .parse()?)
    }

    /// By hash. Those that have expired are kept for a time, so that their holders can be told so.
    pub async fn user_tokens(&self) -> anyhow::Result<HashMap<String, Token>> {
        let rows: Vec<(String, Vec<u8>)> = query_as("SELECT hash, spec FROM user_tokens")
            .fetch_all(&self.readers)
            .await?;
        rows.into_iter()
            .map(|(hash, spec)| Ok((hash, Token::decode(&spec[..])?)))
            .collect()
    }

    pub async fn add_user_token(&self, hash: &str, token: &Token) -> anyhow::Result<()> {
        const MONTH_MILLIS: i64 = 30 * 24 * 3600 * 1000;
        self.write(
            query("DELETE FROM user_tokens WHERE expires_at < $1")
                .bind(unix_millis() - MONTH_MILLIS),
        )
        .await?;
        let sql = "INSERT INTO user_tokens (hash, expires_at, spec) VALUES ($1, $2, $3)";
        self.write(
            query(sql)
                .bind(hash)
                .bind(token.expires_at)
                .bind(token.encode_to_vec()),
        )
        .await
        .map(drop)
    }

    pub async fn remove_user_tokens(&self, hashes: &[String]) -> anyhow::Result<()> {
        let mut transaction = self.begin().await?;
        rows::execute(
            &mut transaction,
            "DELETE FROM user_tokens WHERE hash IN (?)",
            &rows::list(hashes),
        )
        .await?;
        Ok(transaction.commit().await?)
    }
}
