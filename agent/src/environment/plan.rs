//! What identifies a built environment.

use std::path::PathBuf;

use runyard_proto::{EnvironmentSpec, Work, blob};

use super::{base, micromamba};
use crate::{cache::Cache, docker::Docker, machine};

/// An environment as it applies on this node: mirrors applied, and tied to the base images that are here.
pub(super) struct Plan {
    pub spec: EnvironmentSpec,
    /// What goes into the key, one fact a line.
    pub recipe: Vec<String>,
    /// The images that the build starts from. While the engine lacks one, the key is not yet known.
    pub bases: Vec<String>,
    pub lacks_base: bool,
    /// Without Docker: where the environment is built. Its scripts hold that path, so a cache that has moved builds it
    /// again.
    pub folder: Option<PathBuf>,
    pub workspace: String,
}

impl Plan {
    /// Equal on all nodes that would build the same.
    pub fn foundation(&self) -> String {
        blob::hash(self.recipe.join("\n").as_bytes())[..16].into()
    }

    pub fn key(&self) -> String {
        let folder = self
            .folder
            .as_ref()
            .map(|folder| folder.display().to_string())
            .unwrap_or_default();
        let text = format!("{} {} {folder}", self.workspace, self.foundation());
        blob::hash(text.as_bytes())[..16].into()
    }

    /// Equal where the same packages can be installed, whatever they are put on.
    pub fn packages_key(&self, cache: &Cache) -> String {
        let is_venv = self.folder.is_some() && micromamba::find(cache).is_none();
        // A virtual environment has whatever Python its machine has.
        let machine = if is_venv {
            machine::machine_id()
        } else {
            std::env::consts::ARCH.into()
        };
        blob::hash(format!("{machine} {}", self.spec.recipe_key()).as_bytes())
    }

    pub fn base_of_packages(&self, work: &Work, docker: &Docker) -> String {
        self.bases
            .last()
            .cloned()
            .unwrap_or_else(|| base::name(work, docker))
    }
}
