//! Users, their roles, and the hashes of their tokens.

use std::collections::{BTreeMap, HashMap};

use prost::Message;
use runyard_proto::{Role, Token, User, unix_millis};
use sqlx::{AnyConnection, query, query_as};

use super::{Store, rows};
use crate::Result;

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
        .await?;
    Ok(())
}

impl Store {
    pub async fn users(&self) -> Result<BTreeMap<String, User>> {
        let mut users = BTreeMap::new();
        let rows: Vec<(String, Option<Vec<u8>>)> = query_as("SELECT name, spec FROM users")
            .fetch_all(&self.readers)
            .await?;
        for (name, spec) in rows {
            let user = match spec {
                Some(spec) => User::decode(&spec[..])?,
                None => User {
                    admin: true,
                    ..User::default()
                },
            };
            users.insert(name.clone(), User { name, ..user });
        }
        let sql = "SELECT user_name, workspace, role FROM roles WHERE role > 0";
        let roles: Vec<(String, String, i64)> = query_as(sql).fetch_all(&self.readers).await?;
        for (name, workspace, role) in roles {
            let user = users.entry(name).or_default();
            user.roles.insert(workspace, role as i32);
        }
        Ok(users)
    }

    /// Roles that `user` does not list stay.
    pub async fn put_user(&self, user: &User) -> Result<()> {
        let mut transaction = self.begin().await?;
        let spec = User {
            roles: BTreeMap::new(),
            ..user.clone()
        }
        .encode_to_vec();
        let sql = "INSERT INTO users (name, spec) VALUES ($1, $2)
                   ON CONFLICT (name) DO UPDATE SET spec = $2";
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

    pub async fn set_role(&self, user: &str, workspace: &str, role: Role) -> Result<()> {
        let mut transaction = self.begin().await?;
        put_role(&mut transaction, user, workspace, role.into()).await?;
        if role == Role::Unspecified {
            // Some of the user's grants may be for blobs that they have only seen in that
            // workspace.
            super::grants::remove_all_of(&mut transaction, &super::user_grantee(user)).await?;
        }
        Ok(transaction.commit().await?)
    }

    /// The user's own uid, which is assigned on first use. Calls must not overlap.
    pub async fn stand_in_uid(&self, user: &str) -> Result<u32> {
        /// The start of systemd's range for dynamic users, so no person has one of these uids.
        const FIRST: i64 = 61_184;
        let count = sqlx::query_scalar("SELECT COUNT(*) FROM settings WHERE name LIKE 'uid of %'");
        let given: i64 = count.fetch_one(&self.readers).await?;
        let next = (FIRST + given).to_string();
        let uid = self.setting_or(&format!("uid of {user}"), &next).await?;
        Ok(uid.parse()?)
    }

    /// By hash. Expired tokens are kept for a time, so that their owners can be told that they
    /// expired.
    pub async fn user_tokens(&self) -> Result<HashMap<String, Token>> {
        let rows: Vec<(String, Vec<u8>)> = query_as("SELECT hash, spec FROM user_tokens")
            .fetch_all(&self.readers)
            .await?;
        rows.into_iter()
            .map(|(hash, spec)| Ok((hash, Token::decode(&spec[..])?)))
            .collect()
    }

    pub async fn add_user_token(&self, hash: &str, token: &Token) -> Result<()> {
        const MONTH_MILLIS: i64 = 30 * 24 * 3600 * 1000;
        let statement = query("DELETE FROM user_tokens WHERE expires_at < $1")
            .bind(unix_millis() - MONTH_MILLIS);
        self.write(statement).await?;
        let sql = "INSERT INTO user_tokens (hash, expires_at, spec) VALUES ($1, $2, $3)";
        let statement = query(sql)
            .bind(hash)
            .bind(token.expires_at)
            .bind(token.encode_to_vec());
        self.write(statement).await?;
        Ok(())
    }

    pub async fn remove_user_tokens(&self, hashes: &[String]) -> Result<()> {
        let mut transaction = self.begin().await?;
        let sql = "DELETE FROM user_tokens WHERE hash IN (?)";
        rows::execute(&mut transaction, sql, &rows::list(hashes)).await?;
        Ok(transaction.commit().await?)
    }
}
