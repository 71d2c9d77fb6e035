//! A small disk and a network of a test's own. Both need root.

use std::{fs, io::Write, net::Ipv4Addr, path::PathBuf, process::Command};

use super::{services::free_port, stdout};

pub struct SmallDisk(PathBuf);

impl SmallDisk {
    pub fn mount(at: PathBuf, megabytes: u32) -> Self {
        fs::create_dir_all(&at).unwrap();
        stdout(
            Command::new("mount")
                .args(["-t", "tmpfs", "-o", &format!("size={megabytes}m"), "tmpfs"])
                .arg(&at),
        );
        Self(at)
    }

    /// Fills the disk, as another program would.
    pub fn fill(&self) {
        let mut file = fs::File::options()
            .create(true)
            .append(true)
            .open(self.0.join("filler"))
            .unwrap();
        while file.write_all(&[1; 4096]).is_ok() {}
    }

    pub fn free(&self) {
        fs::remove_file(self.0.join("filler")).unwrap();
    }
}

impl Drop for SmallDisk {
    fn drop(&mut self) {
        let _ = Command::new("umount").arg("--lazy").arg(&self.0).output();
    }
}

/// Another machine, as far as the network goes: a namespace at the far end of one cable.
pub struct Network {
    name: String,
    /// This machine's address on the cable.
    pub near: String,
}

fn ip(arguments: String) {
    stdout(Command::new("ip").args(arguments.split(' ')));
}

impl Network {
    pub fn make() -> Self {
        // No other process gets the same port, so the name and the addresses that come from it are this test's alone.
        let number = u32::from(free_port());
        // The range 198.18.0.0/15 is set aside for tests.
        let address =
            |end| Ipv4Addr::from_bits(Ipv4Addr::new(198, 18, 0, 0).to_bits() + number * 4 + end);
        let network = Self {
            name: format!("ry{number}-{}", std::process::id()),
            near: address(1).to_string(),
        };

        let name = &network.name;
        ip(format!("netns add {name}"));
        ip(format!(
            "link add {name} type veth peer name far netns {name}"
        ));
        ip(format!("address add {}/30 dev {name}", network.near));
        ip(format!("link set {name} up"));
        ip(format!("-n {name} address add {}/30 dev far", address(2)));
        ip(format!("-n {name} link set lo up"));
        network.plug(true);
        network
    }

    pub fn plug(&self, is_in: bool) {
        let state = if is_in { "up" } else { "down" };
        ip(format!("-n {} link set far {state}", self.name));
    }

    /// The same command, at the far end.
    pub fn far(&self, near: &Command) -> Command {
        let mut far = Command::new("nsenter");
        far.arg(format!("--net=/run/netns/{}", self.name))
            .arg(near.get_program())
            .args(near.get_args());
        super::copy_variables(near, &mut far);
        far.current_dir(near.get_current_dir().unwrap_or("/".as_ref()));
        far
    }
}

impl Drop for Network {
    fn drop(&mut self) {
        for kind in ["link", "netns"] {
            let _ = Command::new("ip")
                .args([kind, "delete", &self.name])
                .output();
        }
    }
}
