//! What makes two environments the same build.

use crate::{CondaSpec, EnvironmentSpec, blob};

impl CondaSpec {
    /// As one of pip's.
    pub fn add_unless_named(&mut self, package: &str) {
        let is_it = |line: &String| {
            let line = line
                .rsplit("::")
                .next()
                .unwrap_or_default()
                .to_lowercase()
                .replace('_', "-");
            line.split(|c: char| !c.is_ascii_alphanumeric() && c != '-')
                .next()
                == Some(package)
        };
        if !self.dependencies.iter().chain(&self.pip).any(is_it) {
            self.pip.push(package.into());
        }
    }
}

impl EnvironmentSpec {
    /// A bare image is only pulled.
    pub fn needs_build(&self) -> bool {
        self.conda.is_some() || self.build.is_some()
    }

    /// Everything that affects the build's result, one fact a line, in a fixed order.
    pub fn recipe(&self) -> Vec<String> {
        let mut lines = Vec::new();
        if !self.image.is_empty() {
            lines.push(format!("image {}", self.image));
        }
        lines.extend((self.generation > 0).then(|| format!("rebuild {}", self.generation)));
        lines.extend(
            self.secrets
                .iter()
                .map(|name| format!("secret {name} of {}", self.secrets_of)),
        );
        if let Some(build) = &self.build {
            lines.push(format!("dockerfile {}", build.dockerfile()));
            lines.extend(
                build
                    .context
                    .iter()
                    .map(|context| format!("context {}", context.manifest())),
            );
        }
        if let Some(conda) = &self.conda {
            // The order of channels and of pip's options sets priorities. That of packages means nothing.
            let (options, requirements): (Vec<_>, Vec<_>) =
                conda.pip.iter().partition(|line| line.starts_with('-'));
            lines.push(format!("channels {}", conda.channels.join(", ")));
            lines.extend(options.iter().map(|option| format!("pip {option}")));
            let mut packages: Vec<_> = conda
                .dependencies
                .iter()
                .map(|package| format!("conda {package}"))
                .collect();
            packages.extend(
                requirements
                    .iter()
                    .map(|requirement| format!("pip {requirement}")),
            );
            packages.extend(
                conda
                    .local_files
                    .iter()
                    .map(|(path, files)| format!("files {path} {}", files.manifest())),
            );
            packages.sort();
            packages.dedup();
            lines.extend(packages);
        }
        lines
    }

    pub fn recipe_key(&self) -> String {
        blob::hash(self.recipe().join("\n").as_bytes())
    }

    /// Workspaces share no build, since what it installs can hold their files and passwords.
    pub fn build_key(&self, workspace: &str) -> String {
        blob::hash(format!("{workspace} {}", self.recipe_key()).as_bytes())
    }
}

#[cfg(test)]
mod tests {
    use crate::{CondaSpec, EnvironmentSpec};

    fn key(channels: &[&str], dependencies: &[&str], pip: &[&str]) -> String {
        let owned = |items: &[&str]| items.iter().map(|item| item.to_string()).collect();
        let conda = CondaSpec {
            channels: owned(channels),
            dependencies: owned(dependencies),
            pip: owned(pip),
            ..<_>::default()
        };
        EnvironmentSpec {
            conda: Some(conda),
            ..<_>::default()
        }
        .recipe_key()
    }

    #[test]
    fn the_order_of_packages_does_not_count_but_that_of_channels_does() {
        let original = key(&["a", "b"], &["x", "y"], &["p", "q"]);
        assert_eq!(original, key(&["a", "b"], &["y", "x"], &["q", "p"]));
        assert_ne!(original, key(&["b", "a"], &["x", "y"], &["p", "q"]));
        assert_ne!(original, key(&["a", "b"], &["x", "y=2"], &["p", "q"]));
        assert_ne!(original, key(&["a", "b"], &["x"], &["p", "q", "y"]));
    }
}
