//! The scheduler on the network: its one port, its certificate and its addresses.

mod certificate;
mod listener;

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

pub(crate) use self::{certificate::Certificate, listener::Listener};
use crate::Config;

pub(crate) fn host_name() -> String {
    rustix::system::uname()
        .nodename()
        .to_string_lossy()
        .into_owned()
}

fn url(ip: IpAddr, port: u16, config: &Config) -> String {
    let scheme = if config.tls && !ip.is_loopback() {
        "https"
    } else {
        "http"
    };
    format!("{scheme}://{}", SocketAddr::new(ip, port))
}

/// Where this machine reaches it.
pub(crate) fn own_url(listening: SocketAddr, config: &Config) -> String {
    let ip = match listening.ip() {
        IpAddr::V4(Ipv4Addr::UNSPECIFIED) => Ipv4Addr::LOCALHOST.into(),
        IpAddr::V6(Ipv6Addr::UNSPECIFIED) => Ipv6Addr::LOCALHOST.into(),
        ip => ip,
    };
    url(ip, listening.port(), config)
}

/// Where other machines may reach it. They try all at once, so a wrong one costs nothing.
pub(crate) fn advertised(listening: SocketAddr, config: &Config) -> Vec<String> {
    if !config.addresses.is_empty() {
        return config.addresses.clone();
    }
    let interfaces = if_addrs::get_if_addrs().unwrap_or_default().into_iter();
    let is_reachable = |it: &if_addrs::Interface| {
        listening.ip().is_unspecified()
            && !it.is_loopback()
            && !it.is_link_local()
            && (listening.is_ipv6() || it.ip().is_ipv4())
    };
    let mut addresses: Vec<_> = interfaces
        .filter(is_reachable)
        .map(|it| url(it.ip(), listening.port(), config))
        .collect();
    if addresses.is_empty() {
        return vec![own_url(listening, config)];
    }
    // It stays right when the machine gets another IP address.
    let by_name = format!(
        "{}://{}:{}",
        if config.tls { "https" } else { "http" },
        host_name(),
        listening.port()
    );
    addresses.extend(
        runyard_client::Target::check_address(&by_name)
            .is_ok()
            .then_some(by_name),
    );
    addresses
}

/// Many systems start a process with room for 1,024 open files, and each agent holds two connections.
pub(crate) fn allow_many_connections() {
    // Local nodes' jobs inherit it, and some programs close every possible file when they start.
    const ENOUGH: u64 = 65_536;
    let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
    let wanted = maximum.unwrap_or(ENOUGH).min(ENOUGH);
    if current.is_some_and(|current| current < wanted) {
        let _ = setrlimit(
            Resource::Nofile,
            Rlimit {
                current: Some(wanted),
                maximum,
            },
        );
    }
}
