//! Encrypting what the store must not hold in the clear. The key is a file in the home, and so in
//! no dump of the store.

use std::{fs, io::Write, path::Path};

use anyhow::{Context, ensure};
use ring::aead::{Aad, CHACHA20_POLY1305, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};

use crate::{Shared, auth::new_secret, store::Store};

pub(crate) const KEY_FILE: &str = "secret.key";
/// Set once a credential has been sealed within another record, where no query finds it.
const IN_USE_SETTING: &str = "key_is_in_use";
const ID_BYTES: usize = 8;

struct Key {
    id: [u8; ID_BYTES],
    cipher: LessSafeKey,
    for_digests: [u8; 32],
    for_nonces: [u8; 32],
}

impl Key {
    /// Read for each use, so that a key which is copied in needs no restart.
    fn read(home: &Path) -> Option<Self> {
        let text = fs::read_to_string(home.join(KEY_FILE)).ok()?;
        if text.trim().len() < 32 {
            return None;
        }
        let derive = |purpose| blake3::derive_key(purpose, text.trim().as_bytes());
        let cipher =
            LessSafeKey::new(UnboundKey::new(&CHACHA20_POLY1305, &derive("runyard secrets")).ok()?);
        Some(Self {
            id: *derive("runyard key id").first_chunk()?,
            cipher,
            for_digests: derive("runyard digests"),
            for_nonces: derive("runyard nonces"),
        })
    }

    fn for_sealed(home: &Path, sealed: &[u8]) -> anyhow::Result<Self> {
        Self::read(home)
            .filter(|key| sealed.starts_with(&key.id))
            .with_context(missing_key)
    }

    fn seal(
        &self,
        nonce: [u8; NONCE_LEN],
        associated_data: &str,
        value: &[u8],
    ) -> anyhow::Result<Vec<u8>> {
        let mut bytes = value.to_vec();
        let sealed = self.cipher.seal_in_place_append_tag(
            Nonce::assume_unique_for_key(nonce),
            Aad::from(associated_data),
            &mut bytes,
        );
        sealed.ok().context("it is too long to encrypt")?;
        Ok([&self.id[..], &nonce, &bytes].concat())
    }

    /// `sealed` must start with this key's id. `None` if it is damaged.
    fn open(&self, associated_data: &str, sealed: &[u8]) -> Option<Vec<u8>> {
        let (nonce, bytes) = sealed[ID_BYTES..].split_first_chunk()?;
        let nonce = Nonce::assume_unique_for_key(*nonce);
        let mut bytes = bytes.to_vec();
        let value = self
            .cipher
            .open_in_place(nonce, Aad::from(associated_data), &mut bytes)
            .ok()?;
        Some(value.to_vec())
    }
}

fn missing_key() -> String {
    format!(
        "the scheduler's home lacks the {KEY_FILE} that its secrets were encrypted with. \
         Copy that file from the other scheduler or from a backup. \
         If it is lost, delete every secret, webhook and online endpoint, \
         write 64 random characters to that file, and give every credential again"
    )
}

fn create_key(home: &Path) -> std::io::Result<()> {
    let mut file = tempfile::NamedTempFile::new_in(home)?;
    writeln!(file, "{}", new_secret())?;
    file.as_file().sync_all()?;
    file.persist_noclobber(home.join(KEY_FILE))?;
    fs::File::open(home)?.sync_all()
}

/// The home's key, which is made when it is first needed.
async fn sealing_key(home: &Path, store: &Store) -> anyhow::Result<Key> {
    if let Some(other) = store.something_sealed().await? {
        return Key::for_sealed(home, &other);
    }
    if let Some(key) = Key::read(home) {
        return Ok(key);
    }
    ensure!(
        store.setting(IN_USE_SETTING).await?.is_none(),
        missing_key()
    );
    // If another call has just created the key, this fails and the read below succeeds.
    let failure = match create_key(home) {
        Ok(()) => String::new(),
        Err(error) => error.to_string(),
    };
    Key::read(home)
        .with_context(|| format!("cannot make {KEY_FILE} in the scheduler's home: {failure}"))
}

/// `associated_data` says what the value is, so that a sealed value which is moved to another row
/// does not open.
pub(crate) async fn seal(
    shared: &Shared,
    associated_data: &str,
    value: &[u8],
) -> anyhow::Result<Vec<u8>> {
    sealing_key(&shared.home, &shared.store)
        .await?
        .seal(rand::random(), associated_data, value)
}

/// Seals credentials that lie within other records. Equal values give equal output, so that the
/// records can be compared.
pub(crate) struct Sealer(Key);

impl Sealer {
    pub async fn new(home: &Path, store: &Store) -> anyhow::Result<Self> {
        let key = sealing_key(home, store).await?;
        store.setting_or(IN_USE_SETTING, "").await?;
        Ok(Self(key))
    }

    pub fn seal(&self, associated_data: &str, value: &[u8]) -> anyhow::Result<Vec<u8>> {
        let digest = blake3::keyed_hash(
            &self.0.for_nonces,
            &[associated_data.as_bytes(), b"\0", value].concat(),
        );
        let nonce = digest
            .as_bytes()
            .first_chunk()
            .expect("a digest is longer than a nonce");
        self.0.seal(*nonce, associated_data, value)
    }
}

pub(crate) fn open(home: &Path, associated_data: &str, sealed: &[u8]) -> anyhow::Result<Vec<u8>> {
    let key = Key::for_sealed(home, sealed)?;
    key.open(associated_data, sealed)
        .with_context(|| format!("the stored {associated_data} is damaged; set it again"))
}

/// Tells whether a secret has changed. Without the key, it is no help in guessing the secret.
pub(crate) fn digest(home: &Path, value: &[u8]) -> anyhow::Result<String> {
    let key =
        Key::read(home).with_context(|| format!("the scheduler's home lacks its {KEY_FILE}"))?;
    Ok(blake3::keyed_hash(&key.for_digests, value).to_string())
}

/// A standby needs the key before it takes over.
pub(crate) async fn warn_of_missing_key(home: &Path, store: &Store) -> anyhow::Result<()> {
    if let Some(sealed) = store.something_sealed().await?
        && let Err(error) = Key::for_sealed(home, &sealed)
    {
        tracing::error!("{error}");
    } else if Key::read(home).is_none() && store.setting(IN_USE_SETTING).await?.is_some() {
        tracing::error!("{}", missing_key());
    }
    Ok(())
}
