//! Making a container ready for a command that is not root.

use std::{
    fs,
    io::{self, Write},
    os::unix::fs::{PermissionsExt, chown},
    path::Path,
};

use runyard_shim_protocol::protocol::Launch;

use crate::ownership;

pub fn prepare(launch: &Launch) -> io::Result<()> {
    let [uid, gid, ..] = launch.account[..] else {
        return Ok(());
    };

    let job = Path::new(&launch.reclaim);
    fs::create_dir_all(job.join("home"))?;
    fs::set_permissions(job, fs::Permissions::from_mode(0o755))?;
    ownership::give_contents(job, uid, gid)?;
    for folder in &launch.handed_over {
        // Some shares have no owners to set, and let everyone write.
        let _ = chown(folder, Some(uid), Some(gid));
    }

    // PyTorch and ssh, among others, fail for a uid that has no name.
    let user_variable = launch.variables.iter().find(|(name, _)| name == "USER");
    let name = user_variable
        .map_or("", |(_, value)| value)
        .replace([':', '\n'], "_");
    let user = format!("{name}:x:{uid}:{gid}::{}/home:/bin/sh", job.display());
    let group = format!("{name}:x:{gid}:");
    let _ = add_entry("/etc/passwd", uid, &user);
    let _ = add_entry("/etc/group", gid, &group);
    Ok(())
}

/// Does nothing if the file already has an entry with this id.
fn add_entry(path: &str, id: u32, entry: &str) -> io::Result<()> {
    let id = id.to_string();
    let entries = fs::read_to_string(path).unwrap_or_default();
    if entries
        .lines()
        .any(|line| line.split(':').nth(2) == Some(&id))
    {
        return Ok(());
    }
    let mut file = fs::File::options().create(true).append(true).open(path)?;
    writeln!(file, "{entry}")
}

pub fn create_folder(path: &Path) -> io::Result<()> {
    fs::create_dir_all(path).map_err(|error| {
        io::Error::other(format!(
            "its user cannot create {}: {error}",
            path.display()
        ))
    })
}
