//! `[images]` and `[channels]` from the scheduler's configuration.

use runyard_proto::{EnvironmentSpec, Work, images::mirrored};

pub(super) const DEFAULT_CHANNEL: &str = "conda-forge";

const NO_DEFAULTS: &str = "nodefaults";

pub(super) fn image(name: &str, work: &Work) -> String {
    mirrored(name, &work.image_mirrors)
}

pub(super) fn channel(name: &str, work: &Work) -> String {
    mirrored(name, &work.channel_mirrors)
}

pub(super) fn apply(spec: &EnvironmentSpec, work: &Work) -> EnvironmentSpec {
    let mut spec = spec.clone();
    if !spec.image.is_empty() {
        spec.image = image(&spec.image, work);
    }
    if let Some(conda) = &mut spec.conda {
        let mut written = std::mem::take(&mut conda.channels);
        // Files such as `channels: [pytorch]` count on conda adding a channel that has Python.
        let wants_default = written.len() == 1 || !written.iter().any(|name| name == NO_DEFAULTS);
        written.retain(|name| name != NO_DEFAULTS);
        if wants_default {
            written.push(DEFAULT_CHANNEL.into());
        }
        for mapped in written.iter().map(|name| channel(name, work)) {
            if !conda.channels.contains(&mapped) {
                conda.channels.push(mapped);
            }
        }
        for dependency in &mut conda.dependencies {
            if let Some((name, package)) = dependency.split_once("::") {
                *dependency = format!("{}::{package}", channel(name, work));
            }
        }
    }
    spec
}

#[cfg(test)]
mod tests {
    use runyard_proto::CondaSpec;

    use super::*;

    #[test]
    fn a_channel_is_mapped_in_a_dependency_too() {
        let conda = CondaSpec {
            channels: vec!["a".into(), "b".into()],
            dependencies: vec!["c::x=1".into()],
            ..CondaSpec::default()
        };
        let work = Work {
            channel_mirrors: [("*".into(), "site".into())].into(),
            ..Work::default()
        };
        let spec = EnvironmentSpec {
            conda: Some(conda),
            ..EnvironmentSpec::default()
        };
        let conda = apply(&spec, &work).conda.unwrap();
        assert_eq!(
            (conda.channels, conda.dependencies),
            (vec!["site".into()], vec!["site::x=1".into()])
        );
    }

    #[test]
    fn the_default_channel_comes_last_unless_the_file_declines_it() {
        let channels = |written: &[&str]| {
            let conda = CondaSpec {
                channels: written.iter().map(ToString::to_string).collect(),
                ..CondaSpec::default()
            };
            let spec = EnvironmentSpec {
                conda: Some(conda),
                ..EnvironmentSpec::default()
            };
            let applied = apply(&spec, &Work::default());
            applied.conda.unwrap().channels.join(" ")
        };
        assert_eq!(
            [
                channels(&[]),
                channels(&["a"]),
                channels(&["a", "nodefaults"])
            ],
            ["conda-forge", "a conda-forge", "a"]
        );
    }
}
