//! Credentials for registries, from the node's own `docker login` and credential helpers.

use std::time::Duration;

use bollard::auth::DockerCredentials;
use docker_credential::{CredentialRetrievalError, DockerCredential};

/// Under this name Docker keeps the login for its own registry.
const DOCKER_HUB: &str = "https://index.docker.io/v1/";
/// A helper may be waiting for a keyring's prompt, which nobody sees.
const HELPER_TIMEOUT: Duration = Duration::from_secs(60);

/// Credentials are read each time, since those from a credential helper expire.
pub(super) async fn for_image(image: &str) -> Option<DockerCredentials> {
    let server = registry_of(image).to_owned();
    let serveraddress = Some(server.clone());
    let looked_up = tokio::task::spawn_blocking(move || docker_credential::get_credential(&server));
    match tokio::time::timeout(HELPER_TIMEOUT, looked_up)
        .await
        .ok()?
        .ok()?
    {
        Ok(DockerCredential::UsernamePassword(user, password)) => Some(DockerCredentials {
            username: Some(user),
            password: Some(password),
            serveraddress,
            ..Default::default()
        }),
        Ok(DockerCredential::IdentityToken(token)) => Some(DockerCredentials {
            identitytoken: Some(token),
            serveraddress,
            ..Default::default()
        }),
        // What the credential helper printed may hold a secret.
        Err(CredentialRetrievalError::HelperFailure { helper, .. }) => {
            tracing::info!(
                helper,
                registry = serveraddress,
                "Docker's credential helper has no login"
            );
            None
        }
        Err(_) => None,
    }
}

/// bollard writes a login in standard base64. The engine reads the URL-safe kind, and drops a login that it cannot read.
pub(super) fn mend_header(headers: &mut http::HeaderMap) {
    if let Some(login) = headers.get_mut("x-registry-auth")
        && let Ok(mended) = login
            .to_str()
            .unwrap_or_default()
            .replace('+', "-")
            .replace('/', "_")
            .parse()
    {
        *login = mended;
    }
}

pub(super) fn registry_of(image: &str) -> &str {
    let first = image.split_once('/').map(|(first, _)| first);
    first
        .filter(|host| {
            (host.contains(['.', ':']) || *host == "localhost")
                && !["docker.io", "index.docker.io"].contains(host)
        })
        .unwrap_or(DOCKER_HUB)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_login_goes_only_to_its_own_registry() {
        let images = [
            "python:3",
            "team/app",
            "docker.io/team/app",
            "localhost:5000/a",
            "notdocker.io/a/b:1",
        ];
        assert_eq!(
            images.map(registry_of),
            [
                DOCKER_HUB,
                DOCKER_HUB,
                DOCKER_HUB,
                "localhost:5000",
                "notdocker.io"
            ]
        );
    }
}
