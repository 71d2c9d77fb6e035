//! Where a command may connect, although it shares the node's network.
//!
//! A shim claims its command's declared ports for its run, and its container's cgroup for its workspace, by holding an
//! abstract socket for each. Every process on that network sees the claims, and they end with the shim.

use std::{
    io,
    net::{IpAddr, SocketAddr, UdpSocket},
    ops::Range,
    os::{
        linux::net::SocketAddrExt,
        unix::net::{self, UnixDatagram},
    },
};

use serde::{Deserialize, Serialize};

use crate::listeners;

pub const CLOSED_ADDRESS: &str = "that is another run's port, a container on Docker's default bridge or the machine's \
    metadata service, which are closed unless the compute has `allow_node_network` or `allow_metadata_service`";
/// The ports that Runyard gives to ranks and services. The range is below the ports that Linux gives to outgoing connections, and leaves
/// out those of common databases.
pub const PORTS: Range<u16> = 20_100..22_000;
/// DNS and NTP, which clouds serve at their metadata addresses.
const ALWAYS_OPEN: [u16; 2] = [53, 123];

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Firewall {
    pub closed: Vec<Network>,
    /// Where deployments' containers have addresses of their own, and the node's address there.
    pub container_network: Option<(Network, IpAddr)>,
    /// Where other nodes may be.
    pub nearby: Vec<Network>,
    pub own_ports: Vec<u16>,
    /// The job's other nodes, which may be on this machine.
    pub peers: Vec<SocketAddr>,
    /// As given to [`claim_container`].
    pub workspace: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Network {
    address: IpAddr,
    prefix_length: u32,
}

impl Network {
    /// As in `10.0.0.0/8`, or one address.
    pub fn parse(text: &str) -> Option<Self> {
        let (address, length) = text.split_once('/').unwrap_or((text, "128"));
        Some(Self {
            address: address.parse().ok()?,
            prefix_length: length.parse().ok()?,
        })
    }

    pub fn contains(self, address: IpAddr) -> bool {
        match (self.address, address) {
            (IpAddr::V4(own), IpAddr::V4(other)) => {
                (own.to_bits() ^ other.to_bits()).leading_zeros() >= self.prefix_length.min(32)
            }
            (IpAddr::V6(own), IpAddr::V6(other)) => {
                (own.to_bits() ^ other.to_bits()).leading_zeros() >= self.prefix_length.min(128)
            }
            _ => false,
        }
    }
}

impl Firewall {
    pub fn allows(&self, target: SocketAddr) -> bool {
        let address = target.ip().to_canonical();
        let port = target.port();

        // Nodes that are cabled to each other may have link-local addresses.
        let is_peer_address = self.peers.iter().any(|peer| peer.ip() == address);
        if !is_peer_address && self.closed.iter().any(|network| network.contains(address)) {
            return ALWAYS_OPEN.contains(&port);
        }
        if self.peers.contains(&SocketAddr::new(address, port)) {
            return true;
        }
        if let Some((network, gateway)) = self.container_network
            && network.contains(address)
            && address != gateway
            && !is_local(address)
        {
            return false;
        }
        if self.own_ports.contains(&port) {
            return true;
        }
        if !is_local(address) {
            // A framework may reach a peer by another of its addresses, or on a port of its own choice.
            let may_be_own = is_peer_address || self.peers.iter().any(|peer| peer.port() == port);
            return may_be_own
                || !PORTS.contains(&port)
                || !self.nearby.iter().any(|network| network.contains(address));
        }
        !is_claimed(&port_claim(port))
            && !self.is_of_other_workspace(SocketAddr::new(address, port))
    }

    fn is_of_other_workspace(&self, local: SocketAddr) -> bool {
        let Some(cgroup) = listeners::cgroup_at(local) else {
            return false;
        };
        let [by_any, by_own] = container_claims(cgroup, &self.workspace);
        // Under cgroup v1, all containers may have the same cgroup.
        is_claimed(&by_any) && !is_claimed(&by_own) && listeners::own_cgroup() != Some(cgroup)
    }

    /// As JSON. Only the agent's own shim reads it, so the format may change from one release to the next.
    pub fn encode(&self) -> String {
        serde_json::to_string(self).expect("JSON can hold every field of a firewall")
    }

    pub fn decode(text: &str) -> io::Result<Self> {
        Ok(serde_json::from_str(text)?)
    }
}

fn port_claim(port: u16) -> String {
    format!("runyard-port-{port}")
}

fn container_claims(cgroup: u64, workspace: &str) -> [String; 2] {
    [
        format!("runyard-cgroup-{cgroup}"),
        format!("runyard-cgroup-{cgroup}-{workspace}"),
    ]
}

/// The claim lasts as long as the socket is kept.
fn claim(name: &str) -> io::Result<UnixDatagram> {
    UnixDatagram::bind_addr(&net::SocketAddr::from_abstract_name(name)?)
}

/// Closes the port to every other run.
pub fn claim_port(port: u16) -> io::Result<UnixDatagram> {
    claim(&port_claim(port)).map_err(|error| match error.kind() {
        io::ErrorKind::AddrInUse => io::Error::other(format!(
            "another run on this machine has the port {port}; give the service another `port`, or none"
        )),
        _ => error,
    })
}

/// Closes whatever listens in this container, such as Ray or a debugger, to other workspaces.
pub fn claim_container(workspace: &str) -> Vec<UnixDatagram> {
    let Some(cgroup) = listeners::own_cgroup() else {
        return Vec::new();
    };
    let names = container_claims(cgroup, workspace);
    names.iter().filter_map(|name| claim(name).ok()).collect()
}

/// In doubt, the name counts as claimed.
fn is_claimed(name: &str) -> bool {
    match connect_to_claim(name) {
        Ok(()) => true,
        Err(error) => error.kind() != io::ErrorKind::ConnectionRefused,
    }
}

fn connect_to_claim(name: &str) -> io::Result<()> {
    let socket = UnixDatagram::unbound()?;
    socket.connect_addr(&net::SocketAddr::from_abstract_name(name)?)
}

/// Whether the address is this machine's. In doubt, it counts as local.
fn is_local(address: IpAddr) -> bool {
    match UdpSocket::bind((address, 0)) {
        Ok(_) => true,
        Err(error) => error.kind() != io::ErrorKind::AddrNotAvailable,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn allows(firewall: &Firewall, target: &str) -> bool {
        let decoded = Firewall::decode(&firewall.encode()).unwrap();
        decoded.allows(target.parse().unwrap())
    }

    #[test]
    fn a_claimed_port_is_closed_to_other_runs_by_every_address_of_the_machine() {
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let port = listener.local_addr().unwrap().port();
        let claimed = claim_port(port).unwrap();
        let owner = Firewall {
            own_ports: vec![port],
            ..Firewall::default()
        };
        for host in ["127.0.0.1", "127.8.9.1", "0.0.0.0", "[::ffff:127.0.0.1]"] {
            let target = format!("{host}:{port}");
            assert!(!allows(&Firewall::default(), &target), "{target}");
            assert!(allows(&owner, &target), "{target}");
        }

        let peer = format!("127.0.0.1:{port}");
        let same_job = Firewall {
            peers: vec![peer.parse().unwrap()],
            ..Firewall::default()
        };
        assert!(allows(&same_job, &peer));
        assert!(
            allows(&Firewall::default(), &format!("192.0.2.1:{port}")),
            "another machine's port of that number"
        );
        let error = claim_port(port).unwrap_err();
        assert!(error.to_string().contains("another run"));

        drop(claimed);
        // A process that another test is just starting may still have the socket.
        assert!((0..1_000_000).any(|_| allows(&Firewall::default(), &peer)));
    }

    #[test]
    fn runyards_ports_on_other_nodes_are_closed_unless_they_are_of_the_same_job() {
        let firewall = Firewall {
            nearby: vec![Network::parse("203.0.113.0/24").unwrap()],
            peers: vec!["203.0.113.71:20500".parse().unwrap()],
            ..Firewall::default()
        };
        assert!(!allows(&firewall, "203.0.113.72:20600"));
        for allowed in [
            "203.0.113.71:20501",
            "203.0.113.72:20500",
            "203.0.113.72:27017",
            "198.51.100.2:20600",
        ] {
            assert!(allows(&firewall, allowed), "{allowed}");
        }
    }

    #[test]
    fn closed_networks_and_other_containers_are_refused() {
        let firewall = Firewall {
            closed: ["192.0.2.0/25", "2001:db8::1"]
                .map(|network| Network::parse(network).unwrap())
                .into(),
            container_network: Some((
                Network::parse("198.51.100.0/24").unwrap(),
                [198, 51, 100, 1].into(),
            )),
            peers: vec!["192.0.2.9:29500".parse().unwrap()],
            ..Firewall::default()
        };
        for refused in [
            "192.0.2.127:80",
            "[::ffff:192.0.2.1]:80",
            "[2001:db8::1]:80",
            "198.51.100.2:80",
        ] {
            assert!(!allows(&firewall, refused), "{refused}");
        }
        for allowed in [
            "192.0.2.128:80",
            "192.0.2.9:40000",
            "192.0.2.1:53",
            "[2001:db8::2]:80",
            "198.51.100.1:80",
        ] {
            assert!(allows(&firewall, allowed), "{allowed}");
        }
    }
}
