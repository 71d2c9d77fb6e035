//! Credentials within other records: the passwords and tokens in URLs, datastores' keyring, and computes' variables.
//!
//! Each is replaced by `****` and its ciphertext as it comes in, and is opened only for the agent that needs it. So no
//! query, reply or backup has to take care, and a record that is read, changed and put back keeps its credentials.

mod upgrade;

use std::collections::BTreeMap;

use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use prost_reflect::DynamicMessage;
use runyard_proto::{
    ComputeSpec, Datastore, JobSpec,
    credentials::{self, MASK},
};
use runyard_store::encryption::{Keyring, Sealer};

use crate::{error::Error, reflect};

pub(crate) use self::upgrade::seal_stored_credentials;

/// In place of an owner: every member of the workspace may use it.
pub(crate) const SHARED: &str = "";
/// The shortest ciphertext in base64, which has only a key's id, a nonce and a tag.
const MIN_SEALED_CHARACTERS: usize = 48;
/// A shorter value is a switch or a number, and masking it would spoil every log.
const MIN_VARIABLE_BYTES: usize = 8;

fn ciphertext(text: &str) -> Option<Vec<u8>> {
    let encoded = text
        .strip_prefix(MASK)
        .filter(|encoded| encoded.len() >= MIN_SEALED_CHARACTERS)?;
    BASE64_URL_SAFE_NO_PAD.decode(encoded).ok()
}

fn seal(sealer: &Sealer, associated_data: &str, value: &str) -> runyard_store::Result<String> {
    let sealed = sealer.seal(associated_data, value.as_bytes())?;
    Ok(format!("{MASK}{}", BASE64_URL_SAFE_NO_PAD.encode(sealed)))
}

/// What is not sealed comes back as it is.
fn open(keyring: &Keyring, associated_data: &str, text: &str) -> Result<String, Error> {
    let Some(sealed) = ciphertext(text) else {
        return Ok(text.into());
    };
    let opened = keyring.open(associated_data, &sealed)?;
    String::from_utf8(opened).map_err(|_| Error::data_loss("a stored credential is not text"))
}

fn url_associated_data(workspace: &str) -> String {
    format!("credential in a URL of {workspace}")
}

fn is_clear(credential: &str) -> bool {
    credential != MASK && ciphertext(credential).is_none()
}

pub(crate) fn has_sealed_url(text: &str) -> bool {
    credentials::in_urls(text)
        .into_iter()
        .any(|range| ciphertext(&text[range]).is_some())
}

/// Seals the credentials in the message's URLs, for `owner`'s runs in the workspace alone. Returns whether there were any.
pub(crate) async fn seal_urls(
    keyring: &Keyring,
    (workspace, owner): (&str, &str),
    message: &mut DynamicMessage,
) -> runyard_store::Result<bool> {
    let mut has_any = false;
    reflect::visit_texts(message, &mut |text| {
        has_any |= credentials::in_urls(text)
            .into_iter()
            .any(|range| is_clear(&text[range]));
    });
    if !has_any {
        return Ok(false);
    }

    let sealer = keyring.sealer().await?;
    let associated_data = url_associated_data(workspace);
    let mut failure = None;
    reflect::visit_texts(message, &mut |text| {
        for range in credentials::in_urls(text).into_iter().rev() {
            let credential = &text[range.clone()];
            if is_clear(credential) {
                let owned = format!("{owner}\0{credential}");
                match seal(&sealer, &associated_data, &owned) {
                    Ok(sealed) => text.replace_range(range, &sealed),
                    Err(error) => failure = Some(error),
                }
            }
        }
    });
    match failure {
        Some(error) => Err(error),
        None => Ok(true),
    }
}

/// As [`seal_urls`]. `name` is that of the message's type.
pub(crate) async fn seal_urls_of<M: prost::Message + Default>(
    keyring: &Keyring,
    holder: (&str, &str),
    name: &str,
    message: &mut M,
) -> runyard_store::Result<()> {
    let mut dynamic = reflect::to_dynamic(name, message)?;
    if seal_urls(keyring, holder, &mut dynamic).await? {
        *message = dynamic.transcode_to()?;
    }
    Ok(())
}

/// Opens the credentials in URLs for one user's run, and notes what its log must not show.
pub(crate) struct Opener<'a> {
    pub keyring: &'a Keyring,
    pub workspace: &'a str,
    pub user: &'a str,
    pub masked: Vec<String>,
}

impl<'a> Opener<'a> {
    pub fn new(keyring: &'a Keyring, workspace: &'a str, user: &'a str) -> Self {
        Self {
            keyring,
            workspace,
            user,
            masked: Vec::new(),
        }
    }

    pub fn open_text(&mut self, text: &mut String) -> Result<(), Error> {
        for range in credentials::in_urls(text).into_iter().rev() {
            let opened = open(
                self.keyring,
                &url_associated_data(self.workspace),
                &text[range.clone()],
            )?;
            let (owner, credential) = opened.split_once('\0').unwrap_or((SHARED, &opened));
            if owner != SHARED && owner != self.user {
                let message =
                    format!("a URL in the job has a password or a token that belongs to {owner}");
                let hint = "submit its file with one of your own, or use a registered asset, a datastore or a shared secret";
                return Err(Error::permission_denied(message).with_hint(hint));
            }
            if credential != MASK {
                self.masked.extend(credentials::to_mask(credential));
            }
            text.replace_range(range, credential);
        }
        Ok(())
    }

    /// Opens the credentials in what the job runs. Those in its description and its tags are not needed, and stay sealed.
    pub fn open_job(&mut self, job: &mut JobSpec) -> Result<(), Error> {
        // Nearly every job has none, and this is much quicker than looking at each text.
        let encoded = prost::Message::encode_to_vec(job);
        if memchr::memmem::find(&encoded, MASK.as_bytes()).is_none() {
            return Ok(());
        }
        let runnable = JobSpec {
            r#type: job.r#type.clone(),
            ..JobSpec::default()
        };
        let mut dynamic = reflect::to_dynamic("JobSpec", &runnable)?;
        let mut opened = Ok(());
        reflect::visit_texts(&mut dynamic, &mut |text| {
            if opened.is_ok() {
                opened = self.open_text(text);
            }
        });
        opened?;
        job.r#type = dynamic.transcode_to::<JobSpec>()?.r#type;
        Ok(())
    }
}

async fn seal_values(
    keyring: &Keyring,
    associated_data: &str,
    values: &mut BTreeMap<String, String>,
) -> runyard_store::Result<()> {
    if values.values().all(|value| ciphertext(value).is_some()) {
        return Ok(());
    }
    let sealer = keyring.sealer().await?;
    for value in values
        .values_mut()
        .filter(|value| ciphertext(value).is_none())
    {
        *value = seal(&sealer, associated_data, value)?;
    }
    Ok(())
}

fn open_values(
    keyring: &Keyring,
    associated_data: &str,
    values: &BTreeMap<String, String>,
) -> Result<BTreeMap<String, String>, Error> {
    values
        .iter()
        .map(|(name, value)| Ok((name.clone(), open(keyring, associated_data, value)?)))
        .collect()
}

fn variable_associated_data(compute: &ComputeSpec) -> String {
    format!("variable of the compute {}", compute.name)
}

pub(crate) async fn seal_variables(
    keyring: &Keyring,
    compute: &mut ComputeSpec,
) -> runyard_store::Result<()> {
    seal_values(
        keyring,
        &variable_associated_data(compute),
        &mut compute.environment_variables,
    )
    .await
}

pub(crate) fn open_variables(
    keyring: &Keyring,
    compute: &ComputeSpec,
) -> Result<BTreeMap<String, String>, Error> {
    open_values(
        keyring,
        &variable_associated_data(compute),
        &compute.environment_variables,
    )
}

/// Every job on a compute has its variables, and a viewer reads the log of one that prints them.
pub(crate) fn is_credential_variable(name: &str, value: &str) -> bool {
    const WORDS: [&str; 9] = [
        "KEY",
        "APIKEY",
        "TOKEN",
        "SECRET",
        "PASSWORD",
        "PASSWD",
        "PWD",
        "SAS",
        "CONNECTION",
    ];
    let name = name.to_uppercase();
    let is_switch = value.len() < MIN_VARIABLE_BYTES
        || ["_DISABLE", "_ENABLE", "_PATH", "_FILE", "_ID"]
            .iter()
            .any(|word| name.contains(word));
    !is_switch
        && name
            .split('_')
            .any(|word| WORDS.contains(&word) || word.ends_with("PASSWORD"))
}

fn key_associated_data(workspace: &str, datastore: &Datastore) -> String {
    format!("key of the datastore {} of {workspace}", datastore.name)
}

pub(crate) async fn seal_keys(
    keyring: &Keyring,
    workspace: &str,
    datastore: &mut Datastore,
) -> runyard_store::Result<()> {
    seal_values(
        keyring,
        &key_associated_data(workspace, datastore),
        &mut datastore.credentials,
    )
    .await
}

pub(crate) fn open_keys(
    keyring: &Keyring,
    workspace: &str,
    datastore: &Datastore,
) -> Result<BTreeMap<String, String>, Error> {
    open_values(
        keyring,
        &key_associated_data(workspace, datastore),
        &datastore.credentials,
    )
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_variable_is_masked_if_its_name_says_that_it_is_a_credential() {
        for name in [
            "WANDB_API_KEY",
            "HF_TOKEN",
            "PGPASSWORD",
            "AWS_SECRET_ACCESS_KEY",
            "db_password",
        ] {
            assert!(super::is_credential_variable(name, "01234567"), "{name}");
        }
        for name in [
            "TOKENIZERS_PARALLELISM",
            "NCCL_DEBUG",
            "HF_TOKEN_PATH",
            "HF_HUB_DISABLE_IMPLICIT_TOKEN",
        ] {
            assert!(!super::is_credential_variable(name, "01234567"), "{name}");
        }
        assert!(!super::is_credential_variable("USE_AUTH_TOKEN", "1"));
    }
}
