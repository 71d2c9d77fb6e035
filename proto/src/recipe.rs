//! What makes two environments the same build.

use crate::{CondaSpec, EnvironmentSpec, blob};

impl CondaSpec {
    /// Adds the package to pip's list, unless conda's or pip's list names it already.
    pub fn add_unless_named(&mut self, package: &str) {
        let names_package = |line: &String| {
            let without_channel = line.rsplit("::").next().unwrap_or_default();
            let normalised = without_channel.to_lowercase().replace('_', "-");
            let name = normalised
                .split(|c: char| !c.is_ascii_alphanumeric() && c != '-')
                .next();
            name == Some(package)
        };
        if !self.dependencies.iter().chain(&self.pip).any(names_package) {
            self.pip.push(package.into());
        }
    }

    fn append_recipe(&self, lines: &mut Vec<String>) {
        // The order of channels and of pip's options sets priorities. That of packages means nothing.
        let (options, requirements): (Vec<_>, Vec<_>) =
            self.pip.iter().partition(|line| line.starts_with('-'));
        lines.push(format!("channels {}", self.channels.join(", ")));
        for option in options {
            lines.push(format!("pip {option}"));
        }

        let mut packages = Vec::new();
        for package in &self.dependencies {
            packages.push(format!("conda {package}"));
        }
        for requirement in requirements {
            packages.push(format!("pip {requirement}"));
        }
        for (path, files) in &self.local_files {
            packages.push(format!("files {path} {}", files.manifest()));
        }
        packages.sort();
        packages.dedup();
        lines.extend(packages);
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
        if self.generation > 0 {
            lines.push(format!("rebuild {}", self.generation));
        }
        for name in &self.secrets {
            lines.push(format!("secret {name} of {}", self.secrets_of));
        }
        if let Some(build) = &self.build {
            lines.push(format!("dockerfile {}", build.dockerfile()));
            if let Some(context) = &build.context {
                lines.push(format!("context {}", context.manifest()));
            }
        }
        if let Some(conda) = &self.conda {
            conda.append_recipe(&mut lines);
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
            ..Default::default()
        };
        EnvironmentSpec {
            conda: Some(conda),
            ..Default::default()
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
