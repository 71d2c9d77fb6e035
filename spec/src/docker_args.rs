//! The part of `docker run`'s flags that a job can use. Any other flag could undo the job's limits or its logging.

use runyard_proto::{Device, DockerOptions, Mount, Ulimit, blob};
use runyard_text as text;

const SUPPORTED: &str = "-v, --ipc, --ulimit, --device, --cap-add and --shm-size";
/// Where a container has Runyard's own files.
const RESERVED: [&str; 2] = ["/runyard", "/opt/runyard"];
const LIMITS: &str = "core cpu data fsize locks memlock msgqueue nice nofile nproc rss rtprio rttime sigpending stack";

/// Returns the size of `/dev/shm` too, if that is given.
pub(crate) fn parse(words: Vec<String>) -> Result<(DockerOptions, Option<u64>), String> {
    let mut options = DockerOptions::default();
    let mut shm_size = None;
    let mut words = words.into_iter();
    while let Some(word) = words.next() {
        let (flag, attached) = match word.split_once('=') {
            _ if word.len() > 2 && word.starts_with("-v") => {
                ("-v", Some(word[2..].trim_start_matches('=')))
            }
            Some((flag, value)) => (flag, Some(value)),
            None => (word.as_str(), None),
        };
        let mut value = || {
            attached
                .map(Into::into)
                .or_else(|| words.next())
                .ok_or(format!("`{flag}` needs a value"))
        };
        match flag {
            "-v" | "--volume" => options.mounts.push(mount(&value()?)?),
            "--ipc" => options.ipc = value()?,
            "--ulimit" => options.ulimits.push(ulimit(&value()?)?),
            "--device" => options.devices.push(device(&value()?)),
            "--cap-add" => options.capabilities.push(value()?.to_uppercase()),
            "--shm-size" => {
                let bytes = text::parse_bytes(&value()?);
                shm_size = Some(bytes.ok_or("`--shm-size` takes a size such as 16g")?);
            }
            _ => return Err(unsupported_flag(flag)),
        }
    }
    check(&options)?;
    Ok((options, shm_size))
}

fn unsupported_flag(flag: &str) -> String {
    let instead = match flag {
        "--gpus" | "--cpus" | "--memory" | "-m" => {
            "use `gpu`, `cpu` and `memory` in `resources`".into()
        }
        "-e" | "--env" => "use `environment_variables`".into(),
        "--net" | "--network" => "jobs are on the host's network already".into(),
        _ => format!("it can have {SUPPORTED}"),
    };
    format!(
        "`docker_args` cannot have `{}`: {instead}",
        text::shorten(flag, 40)
    )
}

/// `/source`, `/source:/target`, or either with `:ro` or `:rw`.
pub(crate) fn mount(written: &str) -> Result<Mount, String> {
    let (paths, mode) = written
        .rsplit_once(':')
        .filter(|(_, mode)| !mode.starts_with('/'))
        .unwrap_or((written, "rw"));
    let (source, target) = paths.split_once(':').unwrap_or((paths, paths));
    if !matches!(mode, "ro" | "rw") {
        return Err(format!(
            "`{written}` is not a mount: write /on/the/node:/in/the/job, and `:ro` after it for read-only"
        ));
    }
    let mount = Mount {
        source: source.trim_end_matches('/').into(),
        target: target.trim_end_matches('/').into(),
        read_only: mode == "ro",
    };
    check_mount(&mount)?;
    Ok(mount)
}

fn ulimit(written: &str) -> Result<Ulimit, String> {
    let parse = || {
        let (name, limits) = written.split_once('=')?;
        let (soft, hard) = limits.split_once(':').unwrap_or((limits, limits));
        Some(Ulimit {
            name: name.into(),
            soft: soft.parse().ok()?,
            hard: hard.parse().ok()?,
        })
    };
    parse().ok_or(format!(
        "`{written}` is not a limit: write it as in memlock=-1 or nofile=1024:4096"
    ))
}

fn device(written: &str) -> Device {
    let (paths, permissions) = written
        .rsplit_once(':')
        .filter(|(_, permissions)| !permissions.starts_with('/'))
        .unwrap_or((written, "rwm"));
    let (source, target) = paths.split_once(':').unwrap_or((paths, paths));
    Device {
        source: source.into(),
        target: target.into(),
        permissions: permissions.into(),
    }
}

pub(crate) fn check_path(path: &str) -> Result<(), String> {
    if path.strip_prefix('/').is_some_and(blob::is_contained_path) {
        return Ok(());
    }
    Err(format!(
        "`{}` must be an absolute path below `/`, with no `..` in it",
        text::shorten(path, 80)
    ))
}

pub fn is_within(folder: &str, path: &str) -> bool {
    std::path::Path::new(path).starts_with(folder)
}

pub(crate) fn check_mount(Mount { source, target, .. }: &Mount) -> Result<(), String> {
    check_path(source)?;
    check_path(target)?;
    match RESERVED.iter().find(|reserved| is_within(reserved, target)) {
        Some(reserved) => Err(format!(
            "nothing can be mounted in {reserved}, which is Runyard's"
        )),
        None => Ok(()),
    }
}

pub(crate) fn check(options: &DockerOptions) -> Result<(), String> {
    options.mounts.iter().try_for_each(check_mount)?;
    if !["", "host", "private", "shareable"].contains(&options.ipc.as_str()) {
        return Err("`--ipc` is host, private or shareable".into());
    }
    if let Some(unknown) = options
        .ulimits
        .iter()
        .find(|limit| !LIMITS.split(' ').any(|name| name == limit.name))
    {
        return Err(format!(
            "`{}` is no limit: {}",
            unknown.name,
            crate::suggest(&unknown.name, LIMITS.split(' '))
        ));
    }
    for Device {
        source,
        target,
        permissions,
    } in &options.devices
    {
        check_path(source)?;
        check_path(target)?;
        if !is_within("/dev", source)
            || permissions.is_empty()
            || !permissions.chars().all(|c| "rwm".contains(c))
        {
            return Err("`--device` takes a path in /dev, and after it some of `:rwm`".into());
        }
    }
    let is_name = |name: &String| {
        !name.is_empty() && name.chars().all(|c| c.is_ascii_uppercase() || c == '_')
    };
    if !options.capabilities.iter().all(is_name) {
        return Err("`--cap-add` takes a name such as IPC_LOCK".into());
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parsed(line: &str) -> Result<(DockerOptions, Option<u64>), String> {
        parse(shlex::split(line).unwrap())
    }

    #[test]
    fn every_spelling_of_a_flag_is_read() {
        let line = "-v /a:/b:ro -v/c/ --volume='/d e=f:/g' --ipc host --ulimit memlock=-1 --ulimit=nofile=1:2 \
                    --device /dev/fuse:rw --cap-add ipc_lock --shm-size=1g";
        let (options, shm_size) = parsed(line).unwrap();
        assert_eq!(
            options
                .mounts
                .iter()
                .map(Mount::to_string)
                .collect::<Vec<_>>(),
            ["/a:/b:ro", "/c:/c", "/d e=f:/g"]
        );
        assert_eq!(
            options
                .ulimits
                .iter()
                .map(|limit| (limit.soft, limit.hard))
                .collect::<Vec<_>>(),
            [(-1, -1), (1, 2)]
        );
        let Device {
            target,
            permissions,
            ..
        } = &options.devices[0];
        assert_eq!(
            [target, permissions, &options.ipc, &options.capabilities[0]],
            ["/dev/fuse", "rw", "host", "IPC_LOCK"]
        );
        assert_eq!(shm_size, Some(1 << 30));
    }

    #[test]
    fn the_rest_is_refused_by_name() {
        for (line, part) in [
            ("--privileged", "`--privileged`"),
            ("--gpus=all", "use `gpu`"),
            ("-e TOKEN=x", "`environment_variables`"),
            ("-v", "needs a value"),
            ("-v named:/b", "absolute path"),
            ("-v /a/../etc:/b", "no `..`"),
            ("-v /a:/runyard/shim", "Runyard's"),
            ("-v /a:/b:z", "not a mount"),
            ("--ipc container:other", "host, private"),
            ("--ulimit memlok=1", "memlock"),
            ("--device /etc/shadow", "in /dev"),
        ] {
            assert!(parsed(line).unwrap_err().contains(part), "{line}");
        }
    }
}
