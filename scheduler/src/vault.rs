//! Encrypting what the store must not hold in the clear. The key is a file in the home, and so in no dump of the store.

use std::{fs, io::Write, path::Path};

use anyhow::Context;
use ring::aead::{Aad, CHACHA20_POLY1305, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};

use crate::{Shared, auth::new_secret};

pub(crate) const KEY_FILE: &str = "secret.key";
const ID_BYTES: usize = 8;

struct Key {
    id: [u8; ID_BYTES],
    cipher: LessSafeKey,
    for_digests: [u8; 32],
}

impl Key {
    /// Read for each use, so that a key which is copied in needs no restart.
    fn read(home: &Path) -> Option<Self> {
        let text = fs::read_to_string(home.join(KEY_FILE)).ok().filter(|text| text.trim().len() >= 32)?;
        let derive = |purpose| blake3::derive_key(purpose, text.trim().as_bytes());
        let cipher = LessSafeKey::new(UnboundKey::new(&CHACHA20_POLY1305, &derive("runyard secrets")).ok()?);
        Some(Self { id: *derive("runyard key id").first_chunk()?, cipher, for_digests: derive("runyard digests") })
    }

    fn for_sealed(home: &Path, sealed: &[u8]) -> anyhow::Result<Self> {
        Self::read(home).filter(|key| sealed.starts_with(&key.id)).with_context(|| {
            format!(
                "the scheduler's home lacks the {KEY_FILE} that its secrets were encrypted with. Copy that file from the \
                 other scheduler or from a backup. If it is lost, delete every secret, webhook and online endpoint, and set them again"
            )
        })
    }
}

fn create_key(home: &Path) -> std::io::Result<()> {
    let mut file = tempfile::NamedTempFile::new_in(home)?;
    writeln!(file, "{}", new_secret())?;
    file.as_file().sync_all()?;
    file.persist_noclobber(home.join(KEY_FILE))?;
    fs::File::open(home)?.sync_all()
}

/// `place` says what it is, so that a sealed value which is moved to another row does not open.
pub(crate) async fn seal(shared: &Shared, place: &str, value: &[u8]) -> anyhow::Result<Vec<u8>> {
    let key = match shared.store.something_sealed().await? {
        Some(other) => Key::for_sealed(&shared.home, &other)?,
        None => {
            let created = create_key(&shared.home).err().map(|error| error.to_string()).unwrap_or_default();
            Key::read(&shared.home)
                .with_context(|| format!("cannot make {KEY_FILE} in the scheduler's home: {created}"))?
        }
    };
    let (nonce, mut bytes) = (rand::random::<[u8; NONCE_LEN]>(), value.to_vec());
    let sealed = key.cipher.seal_in_place_append_tag(Nonce::assume_unique_for_key(nonce), Aad::from(place), &mut bytes);
    sealed.ok().context("it is too long to encrypt")?;
    Ok([&key.id[..], &nonce, &bytes].concat())
}

pub(crate) fn open(home: &Path, place: &str, sealed: &[u8]) -> anyhow::Result<Vec<u8>> {
    let key = Key::for_sealed(home, sealed)?;
    let open = || {
        let (nonce, bytes) = sealed[ID_BYTES..].split_first_chunk()?;
        let mut bytes = bytes.to_vec();
        Some(
            key.cipher.open_in_place(Nonce::assume_unique_for_key(*nonce), Aad::from(place), &mut bytes).ok()?.to_vec(),
        )
    };
    open().with_context(|| format!("the stored {place} is damaged; set it again"))
}

/// Tells whether a secret has changed. Without the key, it is no help in guessing the secret.
pub(crate) fn digest(home: &Path, value: &[u8]) -> anyhow::Result<String> {
    let key = Key::read(home).with_context(|| format!("the scheduler's home lacks its {KEY_FILE}"))?;
    Ok(blake3::keyed_hash(&key.for_digests, value).to_string())
}

/// A standby needs the key before it takes over.
pub(crate) async fn warn_of_missing_key(home: &Path, store: &crate::store::Store) -> anyhow::Result<()> {
    if let Some(Err(error)) = store.something_sealed().await?.map(|sealed| Key::for_sealed(home, &sealed)) {
        tracing::error!("{error}");
    }
    Ok(())
}
