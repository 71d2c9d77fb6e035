//! Checks that what a job, an asset or a result refers to has been uploaded whole.
//!
//! Each returns pins, which keep the blobs from being collected until what refers to them is
//! stored.

use prost::Message;
use runyard_proto::*;
use runyard_store::blobs::{Blobs, Pin};
use runyard_text as text;

use crate::error::Error;

/// Reads, checks and stores the lists of files that stand for folders.
pub(crate) struct Manifests {
    pub blobs: Blobs,
}

impl Manifests {
    pub async fn require_blobs(&self, hashes: &[String]) -> Result<Pin, Error> {
        require_hashes(hashes)?;
        let (found, pin) = self.blobs.find(hashes).await?;
        if let Some(missing) = hashes.iter().find(|hash| !found.contains_key(*hash)) {
            return Err(not_uploaded(missing));
        }
        Ok(pin)
    }

    pub async fn read_checked(&self, content: &Content) -> Result<(Manifest, Vec<Pin>), Error> {
        let (manifest, pin) = self.read(content).await?;
        require_few_enough_files(&manifest)?;
        let found = self.blobs.find_files(content.manifest(), &manifest).await?;
        let files_pin = found.map_err(|hash| not_uploaded(&hash))?;
        Ok((manifest, vec![pin, files_pin]))
    }

    /// Reads the manifest, without checking that its files have been uploaded.
    pub async fn read(&self, content: &Content) -> Result<(Manifest, Pin), Error> {
        let hash = content.manifest().to_owned();
        if hash.is_empty() {
            let hint = "upload the files and a Manifest with Blobs.UploadBlobs, and give the manifest's hash";
            return Err(
                Error::invalid("the scheduler cannot read the client's paths").with_hint(hint),
            );
        }

        require_hashes(std::slice::from_ref(&hash))?;
        let (found, pin) = self.blobs.find(std::slice::from_ref(&hash)).await?;
        let stored = found.get(&hash).ok_or_else(|| not_uploaded(&hash))?;

        let manifest = self.blobs.read_manifest(stored).await;
        if manifest.is_err() && self.blobs.is_distrusted(&hash) {
            let message = format!("the stored list of files {hash} is damaged or gone");
            return Err(Error::data_loss(message)
                .with_hint("submitting or registering the same files again brings it back"));
        }
        let manifest = manifest?
            .ok_or_else(|| Error::invalid(format!("the blob {hash} is not a manifest")))?;
        manifest.check().map_err(Error::invalid)?;
        Ok((manifest, pin))
    }

    pub async fn check_folder(&self, content: &Content) -> Result<Vec<Pin>, Error> {
        let (_, pins) = self.read_checked(content).await?;
        Ok(pins)
    }

    pub async fn check_environment(
        &self,
        environment: &EnvironmentSpec,
    ) -> Result<Vec<Pin>, Error> {
        let mut pins = Vec::new();
        for (_, content) in environment.clone().contents_mut() {
            pins.extend(self.check_folder(content).await?);
        }
        Ok(pins)
    }

    /// For what an asset or an earlier run holds, and so is known to be whole.
    pub async fn stored(&self, content: Content) -> Result<Located, Error> {
        if content.external().is_some() {
            return Ok(Located {
                content,
                ..Located::default()
            });
        }
        let (manifest, pin) = self.read(&content).await?;
        Ok(Located {
            content,
            manifest,
            pins: vec![pin],
            ..Located::default()
        })
    }

    /// Stores a manifest of files that the workspace already has.
    pub async fn put(&self, workspace: &str, manifest: Manifest) -> Result<Located, Error> {
        manifest.check().map_err(Error::invalid)?;
        let hashes: Vec<_> = manifest
            .files
            .iter()
            .map(|file| file.hash.clone())
            .collect();
        let files_pin = self.require_blobs(&hashes).await?;
        let (hash, pin) = self
            .blobs
            .put(manifest.encode_to_vec().into(), Some(workspace))
            .await?;
        Ok(Located {
            content: Content::uploaded(hash),
            manifest,
            pins: vec![files_pin, pin],
            ..Located::default()
        })
    }
}

pub(crate) fn require_few_enough_files(manifest: &Manifest) -> Result<(), Error> {
    let count = manifest.files.len();
    if count > blob::MAX_FILES {
        let message = format!(
            "a folder may have at most {} files, and this has {count}",
            blob::MAX_FILES
        );
        return Err(Error::invalid(message).with_hint("pack them into archives"));
    }
    Ok(())
}

pub(crate) fn require_hashes(texts: &[String]) -> Result<(), Error> {
    if let Some(text) = texts.iter().find(|text| !blob::is_hash(text)) {
        let shown = text::shorten(text, 80);
        return Err(Error::invalid(format!(
            "{shown:?} is not a BLAKE3 hash in hex"
        )));
    }
    Ok(())
}

pub(crate) fn not_uploaded(hash: &str) -> Error {
    Error::not_found(format!("there is no blob {hash}")).with_hint("upload it first")
}

pub(crate) fn require_type(data_type: DataType, manifest: &Manifest) -> Result<(), Error> {
    let count = manifest.files.len();
    if count != 1 && data_type == DataType::UriFile {
        return Err(
            Error::invalid(format!("a uri_file is one file, but this has {count}"))
                .with_hint("use `type: uri_folder`"),
        );
    }
    Ok(())
}

#[derive(Default)]
pub(crate) struct Located {
    /// A manifest, or something external.
    pub content: Content,
    /// Empty for what is external.
    pub manifest: Manifest,
    /// The URI without secrets, and the run that made the files. Both may be empty.
    pub source: String,
    pub run: String,
    pub pins: Vec<Pin>,
}

impl From<External> for Located {
    fn from(external: External) -> Self {
        Self {
            content: external.into(),
            ..Self::default()
        }
    }
}
