//! The tightest limits of this process's control groups and all their ancestors, in version 1 and 2.

use std::{
    fs,
    path::{Path, PathBuf},
};

#[derive(Debug, Default, PartialEq)]
pub(super) struct Limits {
    pub cpus: Option<f64>,
    pub memory: Option<u64>,
}

/// Version 1 writes "no limit" as the largest number of whole pages.
const V1_UNLIMITED: u64 = 1 << 62;

impl Limits {
    /// `root` is `/`, or a test's stand-in for it.
    pub fn read(root: &Path) -> Self {
        let text = |path: PathBuf| fs::read_to_string(path).unwrap_or_default();
        let memberships = text(root.join("proc/self/cgroup"));
        let mounts = text(root.join("proc/self/mountinfo"));
        let groups: Vec<_> = mounts
            .lines()
            .flat_map(|mount| groups_under(root, mount, &memberships).unwrap_or_default())
            .collect();
        let cpus = groups.iter().filter_map(|group| {
            let v1 =
                || text(group.join("cpu.cfs_quota_us")) + &text(group.join("cpu.cfs_period_us"));
            [text(group.join("cpu.max")), v1()]
                .iter()
                .find_map(|quota| cpus_of(quota))
        });
        let memory = groups.iter().flat_map(|group| {
            ["memory.max", "memory.limit_in_bytes"].map(|file| text(group.join(file)))
        });
        Self {
            cpus: cpus.min_by(f64::total_cmp),
            memory: memory
                .filter_map(|limit| limit.trim().parse().ok())
                .filter(|limit| *limit < V1_UNLIMITED)
                .min(),
        }
    }
}

/// `QUOTA PERIOD`, where the quota is `max` or `-1` for no limit.
fn cpus_of(text: &str) -> Option<f64> {
    let mut numbers = text
        .split_whitespace()
        .map(|number| number.parse::<u64>().ok().filter(|number| *number > 0));
    Some(numbers.next()?? as f64 / numbers.next()?? as f64)
}

/// The folders of this process's group and its ancestors, if this line of `mountinfo` is a hierarchy that it is in.
fn groups_under(root: &Path, mount: &str, memberships: &str) -> Option<Vec<PathBuf>> {
    let (place, details) = mount.split_once(" - ")?;
    let [_, _, _, mounted_group, mount_point, ..] = place.split(' ').collect::<Vec<_>>()[..] else {
        return None;
    };
    let [kind, _, options, ..] = details.split(' ').collect::<Vec<_>>()[..] else {
        return None;
    };
    let group = memberships.lines().find_map(|line| {
        let (controllers, group) = line.split_once(':')?.1.split_once(':')?;
        let is_here = match kind {
            "cgroup2" => controllers.is_empty(),
            "cgroup" => controllers
                .split(',')
                .all(|controller| options.split(',').any(|option| option == controller)),
            _ => false,
        };
        is_here.then_some(group)
    })?;
    // In a container, only a part of the hierarchy may be mounted.
    let within = Path::new(group)
        .strip_prefix(mounted_group)
        .unwrap_or(Path::new(""));
    let top = root.join(mount_point.trim_start_matches('/'));
    Some(
        within
            .ancestors()
            .map(|ancestor| top.join(ancestor))
            .collect(),
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    const V2_MOUNT: &str =
        "30 24 0:26 / /sys/fs/cgroup rw shared:4 - cgroup2 cgroup2 rw,nsdelegate\n";

    fn limits(
        memberships: &str,
        mounts: &str,
        files: &[(&str, &str)],
    ) -> (Option<f64>, Option<u64>) {
        let root = tempfile::tempdir().unwrap();
        let proc = [
            ("proc/self/cgroup".to_owned(), memberships),
            ("proc/self/mountinfo".to_owned(), mounts),
        ];
        for (path, content) in files
            .iter()
            .map(|(path, content)| (format!("sys/fs/cgroup/{path}"), *content))
            .chain(proc)
        {
            let path = root.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, format!("{content}\n")).unwrap();
        }
        let limits = Limits::read(root.path());
        (limits.cpus, limits.memory)
    }

    fn v1_mounts(mounted_group: &str) -> String {
        let mount = |name: &str| {
            format!(
                "31 24 0:27 {mounted_group} /sys/fs/cgroup/{name} rw - cgroup cgroup rw,{name}\n"
            )
        };
        mount("cpu,cpuacct") + &mount("memory") + "20 1 8:1 / / rw - ext4 /dev/sda rw\n"
    }

    #[test]
    fn version_2_takes_the_smallest_of_all_ancestors() {
        let files = [
            ("a/b/cpu.max", "150000 100000"),
            ("a/cpu.max", "400000 100000"),
            ("a/b/memory.max", "max"),
            ("a/memory.max", "1073741824"),
            ("sibling/memory.max", "1"),
        ];
        assert_eq!(
            limits("0::/a/b", V2_MOUNT, &files),
            (Some(1.5), Some(1 << 30))
        );
    }

    #[test]
    fn version_1_takes_the_smallest_of_all_ancestors() {
        let files = [
            ("cpu,cpuacct/a/b/cpu.cfs_quota_us", "-1"),
            ("cpu,cpuacct/a/b/cpu.cfs_period_us", "100000"),
            ("cpu,cpuacct/a/cpu.cfs_quota_us", "50000"),
            ("cpu,cpuacct/a/cpu.cfs_period_us", "100000"),
            ("memory/m/n/memory.limit_in_bytes", "9223372036854771712"),
            ("memory/m/memory.limit_in_bytes", "536870912"),
        ];
        assert_eq!(
            limits(
                "4:cpu,cpuacct:/a/b\n3:memory:/m/n\n0::/",
                &v1_mounts("/"),
                &files
            ),
            (Some(0.5), Some(1 << 29))
        );
    }

    #[test]
    fn a_container_finds_its_group_at_the_mount_point() {
        let files = [("memory/memory.limit_in_bytes", "268435456")];
        assert_eq!(
            limits("3:memory:/docker/abc", &v1_mounts("/docker/abc"), &files),
            (None, Some(1 << 28))
        );
    }

    #[test]
    fn unlimited_values_are_no_limit() {
        assert_eq!(
            limits(
                "0::/a",
                V2_MOUNT,
                &[("a/cpu.max", "max 100000"), ("a/memory.max", "max")]
            ),
            (None, None)
        );
        let files = [
            ("memory/memory.limit_in_bytes", "9223372036854771712"),
            ("cpu,cpuacct/cpu.cfs_quota_us", "-1"),
        ];
        assert_eq!(
            limits("4:cpu,cpuacct:/\n3:memory:/", &v1_mounts("/"), &files),
            (None, None)
        );
    }
}
