//! Asking the kernel whose socket listens at an address of this machine, as `ss --cgroup` does. See sock_diag(7).

use std::{
    fs::File,
    io::{Read, Write},
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener},
};

use rustix::net::{AddressFamily, SocketFlags, SocketType, netlink, socket_with};

const AF_INET: u8 = AddressFamily::INET.as_raw() as u8;
const AF_INET6: u8 = AddressFamily::INET6.as_raw() as u8;
const SOCK_DIAG_BY_FAMILY: u16 = 20;
const NLM_F_REQUEST: u16 = 1;
const IPPROTO_TCP: u8 = 6;
/// From Linux 5.8.
const INET_DIAG_CGROUP_ID: u16 = 21;
/// The size of `nlmsghdr` and `inet_diag_msg`, after which a reply has its attributes.
const REPLY_HEAD_BYTES: usize = 16 + 72;

/// `nlmsghdr` and `inet_diag_req_v2`, for the socket that a connection to `local` would reach.
fn request(local: SocketAddr) -> [u8; 72] {
    let (family, address) = match local.ip() {
        IpAddr::V4(Ipv4Addr::UNSPECIFIED) => (AF_INET, Ipv4Addr::LOCALHOST.octets().to_vec()),
        IpAddr::V6(Ipv6Addr::UNSPECIFIED) => (AF_INET6, Ipv6Addr::LOCALHOST.octets().to_vec()),
        IpAddr::V4(address) => (AF_INET, address.octets().to_vec()),
        IpAddr::V6(address) => (AF_INET6, address.octets().to_vec()),
    };
    let mut bytes = [0; 72];
    let length = (bytes.len() as u32).to_ne_bytes();
    let every_state = [0xff; 4];
    let no_cookie = [0xff; 8];
    let fields: [(usize, &[u8]); 8] = [
        (0, &length),
        (4, &SOCK_DIAG_BY_FAMILY.to_ne_bytes()),
        (6, &NLM_F_REQUEST.to_ne_bytes()),
        (16, &[family, IPPROTO_TCP]),
        (20, &every_state),
        (24, &local.port().to_be_bytes()),
        (28, &address),
        (64, &no_cookie),
    ];
    for (offset, value) in fields {
        bytes[offset..][..value.len()].copy_from_slice(value);
    }
    bytes
}

/// The id of the cgroup that the listener was made in. `None` if nothing listens there, or the kernel does not say.
pub fn cgroup_at(local: SocketAddr) -> Option<u64> {
    let socket = socket_with(
        AddressFamily::NETLINK,
        SocketType::DGRAM,
        SocketFlags::CLOEXEC,
        Some(netlink::SOCK_DIAG),
    );
    let mut kernel = File::from(socket.ok()?);
    kernel.write_all(&request(local)).ok()?;
    let mut reply = [0; 4096];
    let length = kernel.read(&mut reply).ok()?;
    if reply[4..6] != SOCK_DIAG_BY_FAMILY.to_ne_bytes() {
        return None;
    }
    find_cgroup(reply.get(REPLY_HEAD_BYTES..length)?)
}

/// Each attribute has its size, its kind and its value, padded to four bytes.
fn find_cgroup(mut attributes: &[u8]) -> Option<u64> {
    loop {
        let (size, rest) = attributes.split_first_chunk()?;
        let (kind, value) = rest.split_first_chunk()?;
        if u16::from_ne_bytes(*kind) == INET_DIAG_CGROUP_ID {
            return Some(u64::from_ne_bytes(*value.first_chunk()?));
        }
        let size = usize::from(u16::from_ne_bytes(*size));
        let padded_size = size.max(1).next_multiple_of(4);
        attributes = attributes.get(padded_size..)?;
    }
}

pub fn own_cgroup() -> Option<u64> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).ok()?;
    cgroup_at(listener.local_addr().ok()?)
}
