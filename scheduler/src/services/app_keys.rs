//! Keys for the apps that commands serve.

use runyard_planner::RunId;
use runyard_store::{Store, new_secret};
use tokio::sync::OnceCell;

use crate::error::Error;

/// Signs what the apps that commands serve, such as JupyterLab, are signed in with.
pub(crate) struct AppKeys {
    pub store: Store,
    pub secret: OnceCell<String>,
}

impl AppKeys {
    /// The signature cannot be forged without access to the store.
    pub async fn signature(&self, text: &str) -> Result<String, Error> {
        let secret = self
            .secret
            .get_or_try_init(|| async { self.store.setting_or("page_key", &new_secret()).await });
        let key = blake3::derive_key("runyard pages", secret.await?.as_bytes());
        Ok(blake3::keyed_hash(&key, text.as_bytes()).to_string())
    }

    pub async fn service_key(&self, run: RunId) -> Result<String, Error> {
        self.signature(&format!("the services of {}", run.0)).await
    }
}
