//! What is known of environments, for all nodes alike.

use prost::Message;
use sqlx::{query, query_scalar};

use super::Store;
use crate::Result;

#[derive(Clone, Copy)]
pub enum EnvironmentRecord {
    /// By workspace and recipe: which resolution of the recipe jobs get.
    Generation,
    /// By workspace and an agent's key: a BuiltEnvironment.
    Built,
    /// By its own hash, since many runs share one: a UsedEnvironment.
    Used,
    /// By workspace, compute and recipe: a run has found the environment ready on that compute.
    Prepared,
    /// By workspace, registry and recipe: a PodImage.
    Published,
    /// By the same key: the id of the run that was last asked to make that image.
    Publisher,
}

impl EnvironmentRecord {
    fn name(self) -> &'static str {
        match self {
            Self::Generation => "generation",
            Self::Built => "built",
            Self::Used => "used",
            Self::Prepared => "prepared",
            Self::Published => "published",
            Self::Publisher => "publisher",
        }
    }
}

impl Store {
    pub async fn fact<T: Message + Default>(
        &self,
        kind: EnvironmentRecord,
        hash: &str,
    ) -> Result<Option<T>> {
        let sql = "SELECT value FROM environment_facts WHERE kind = $1 AND hash = $2";
        let value: Option<Vec<u8>> = query_scalar(sql)
            .bind(kind.name())
            .bind(hash)
            .fetch_optional(&self.readers)
            .await?;
        Ok(value.map(|value| T::decode(value.as_slice())).transpose()?)
    }

    /// Writes nothing if the same value is stored already.
    pub async fn put_fact<T: Message + Default + PartialEq>(
        &self,
        kind: EnvironmentRecord,
        hash: &str,
        value: &T,
    ) -> Result<()> {
        if self.fact(kind, hash).await?.as_ref() != Some(value) {
            let sql = "INSERT INTO environment_facts (kind, hash, value) VALUES ($1, $2, $3)
                       ON CONFLICT (kind, hash) DO UPDATE SET value = $3";
            let statement = query(sql)
                .bind(kind.name())
                .bind(hash)
                .bind(value.encode_to_vec());
            self.write(statement).await?;
        }
        Ok(())
    }
}
