//! Encrypting what the store must not hold in the clear. The key is a file in the home, and so in
//! no dump of the store.

use std::{fs, io::Write, path::Path, sync::Arc};

use ring::aead::{Aad, CHACHA20_POLY1305, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};

use crate::{Result, Store, StoreError, new_secret};

pub const KEY_FILE: &str = "secret.key";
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

    fn for_sealed(home: &Path, sealed: &[u8]) -> Result<Self> {
        Self::read(home)
            .filter(|key| sealed.starts_with(&key.id))
            .ok_or_else(missing_key)
    }

    fn seal(&self, nonce: [u8; NONCE_LEN], associated_data: &str, value: &[u8]) -> Result<Vec<u8>> {
        let mut bytes = value.to_vec();
        let sealed = self.cipher.seal_in_place_append_tag(
            Nonce::assume_unique_for_key(nonce),
            Aad::from(associated_data),
            &mut bytes,
        );
        sealed.map_err(|_| StoreError::refused("it is too long to encrypt"))?;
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

fn missing_key() -> StoreError {
    StoreError::refused(format!(
        "the scheduler's home lacks the {KEY_FILE} that its secrets were encrypted with. \
         Copy that file from the other scheduler or from a backup. \
         If it is lost, delete every secret, webhook and online endpoint, \
         write 64 random characters to that file, and give every credential again"
    ))
}

fn create_key(home: &Path) -> std::io::Result<()> {
    let mut file = tempfile::NamedTempFile::new_in(home)?;
    writeln!(file, "{}", new_secret())?;
    file.as_file().sync_all()?;
    file.persist_noclobber(home.join(KEY_FILE))?;
    fs::File::open(home)?.sync_all()
}

/// Seals and opens values with the home's key. A fault of the key or of a sealed value is
/// [`StoreError::Refused`].
#[derive(Clone)]
pub struct Keyring {
    home: Arc<Path>,
    store: Store,
}

impl Keyring {
    pub fn new(home: &Path, store: Store) -> Self {
        Self {
            home: home.into(),
            store,
        }
    }

    /// `associated_data` says what the value is, so that a sealed value which is moved to another
    /// row does not open.
    pub async fn seal(&self, associated_data: &str, value: &[u8]) -> Result<Vec<u8>> {
        let key = self.sealing_key().await?;
        key.seal(rand::random(), associated_data, value)
    }

    pub fn open(&self, associated_data: &str, sealed: &[u8]) -> Result<Vec<u8>> {
        let key = Key::for_sealed(&self.home, sealed)?;
        key.open(associated_data, sealed).ok_or_else(|| {
            StoreError::refused(format!(
                "the stored {associated_data} is damaged; set it again"
            ))
        })
    }

    /// Tells whether a secret has changed. Without the key, it is no help in guessing the secret.
    pub fn digest(&self, value: &[u8]) -> Result<String> {
        let key = Key::read(&self.home).ok_or_else(|| {
            StoreError::refused(format!("the scheduler's home lacks its {KEY_FILE}"))
        })?;
        Ok(blake3::keyed_hash(&key.for_digests, value).to_string())
    }

    pub async fn sealer(&self) -> Result<Sealer> {
        let key = self.sealing_key().await?;
        self.store.setting_or(IN_USE_SETTING, "").await?;
        Ok(Sealer(key))
    }

    /// A standby needs the key before it takes over.
    pub async fn warn_of_missing_key(&self) -> Result<()> {
        if let Some(sealed) = self.store.something_sealed().await?
            && let Err(error) = Key::for_sealed(&self.home, &sealed)
        {
            tracing::error!("{error}");
        } else if Key::read(&self.home).is_none() && self.is_key_in_use().await? {
            tracing::error!("{}", missing_key());
        }
        Ok(())
    }

    /// The home's key, which is made when it is first needed.
    async fn sealing_key(&self) -> Result<Key> {
        if let Some(other) = self.store.something_sealed().await? {
            return Key::for_sealed(&self.home, &other);
        }
        if let Some(key) = Key::read(&self.home) {
            return Ok(key);
        }
        if self.is_key_in_use().await? {
            return Err(missing_key());
        }
        // If another call has just created the key, this fails and the read below succeeds.
        let failure = match create_key(&self.home) {
            Ok(()) => String::new(),
            Err(error) => error.to_string(),
        };
        Key::read(&self.home).ok_or_else(|| {
            StoreError::refused(format!(
                "cannot make {KEY_FILE} in the scheduler's home: {failure}"
            ))
        })
    }

    async fn is_key_in_use(&self) -> Result<bool> {
        Ok(self.store.setting(IN_USE_SETTING).await?.is_some())
    }
}

/// Seals credentials that lie within other records. Equal values give equal output, so that the
/// records can be compared.
pub struct Sealer(Key);

impl Sealer {
    pub fn seal(&self, associated_data: &str, value: &[u8]) -> Result<Vec<u8>> {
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
