//! Overlay mounts.

use std::path::PathBuf;

use bollard::models::{self, MountType};

/// Folders that a container sees as one. What it writes goes to `upper`, and `work` is the kernel's.
#[derive(Clone)]
pub(crate) struct Overlay {
    /// The topmost first.
    pub lower: Vec<PathBuf>,
    pub upper: PathBuf,
    pub work: PathBuf,
    pub target: PathBuf,
}

impl Overlay {
    /// Docker and the kernel each take a mount's options apart, and do not agree on escapes.
    pub fn has_plain_paths(&self) -> bool {
        let is_plain = |path: &PathBuf| {
            path.to_str()
                .is_some_and(|path| !path.contains([',', ':', '\\', '"']))
        };
        self.lower
            .iter()
            .chain([&self.upper, &self.work])
            .all(is_plain)
    }

    /// A volume with no name, so that it goes with its container. The engine mounts it, so the agent needs no rights.
    pub(super) fn into_volume(self) -> models::Mount {
        let lower: Vec<_> = self
            .lower
            .iter()
            .map(|folder| folder.display().to_string())
            .collect();
        let folders = format!(
            "lowerdir={},upperdir={},workdir={}",
            lower.join(":"),
            self.upper.display(),
            self.work.display()
        );
        let options = [("type", "overlay"), ("device", "overlay"), ("o", &folders)];
        let driver = models::MountVolumeOptionsDriverConfig {
            name: Some("local".into()),
            options: Some(
                options
                    .map(|(name, value)| (name.into(), value.into()))
                    .into(),
            ),
        };
        models::Mount {
            typ: Some(MountType::VOLUME),
            target: Some(self.target.display().to_string()),
            volume_options: Some(models::MountVolumeOptions {
                no_copy: Some(true),
                driver_config: Some(driver),
                ..Default::default()
            }),
            ..Default::default()
        }
    }
}
