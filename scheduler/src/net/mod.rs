//! The scheduler on the network: its one port, its certificate and its addresses.

pub(crate) mod certificate;
pub(crate) mod listener;

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::config::Config;

pub(crate) use self::{certificate::Certificate, listener::Listener};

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

/// Where this machine reaches the scheduler.
pub(crate) fn own_url(listening: SocketAddr, config: &Config) -> String {
    let ip = match listening.ip() {
        IpAddr::V4(Ipv4Addr::UNSPECIFIED) => Ipv4Addr::LOCALHOST.into(),
        IpAddr::V6(Ipv6Addr::UNSPECIFIED) => Ipv6Addr::LOCALHOST.into(),
        ip => ip,
    };
    url(ip, listening.port(), config)
}

/// Where other machines may reach the scheduler. They try all addresses at once, so a wrong address costs nothing.
pub(crate) fn advertised(listening: SocketAddr, config: &Config) -> Vec<String> {
    if !config.addresses.is_empty() {
        return config.addresses.clone();
    }
    let interfaces = if_addrs::get_if_addrs().unwrap_or_default().into_iter();
    let is_reachable = |interface: &if_addrs::Interface| {
        listening.ip().is_unspecified()
            && !interface.is_loopback()
            && !interface.is_link_local()
            && (listening.is_ipv6() || interface.ip().is_ipv4())
    };
    let mut addresses: Vec<_> = interfaces
        .filter(is_reachable)
        .map(|interface| url(interface.ip(), listening.port(), config))
        .collect();
    if addresses.is_empty() {
        return vec![own_url(listening, config)];
    }

    // The host name stays right when the machine gets another IP address.
    let scheme = if config.tls { "https" } else { "http" };
    let by_name = format!("{scheme}://{}:{}", host_name(), listening.port());
    if runyard_client::Target::check_address(&by_name).is_ok() {
        addresses.push(by_name);
    }
    addresses
}

/// Many systems start a process with room for 1,024 open files, and each agent holds two connections.
pub(crate) fn allow_many_connections() {
    // Local nodes' jobs inherit the limit, and some programs close every possible file when they start.
    const ENOUGH: u64 = 65_536;
    let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
    let wanted = maximum.unwrap_or(ENOUGH).min(ENOUGH);
    if current.is_some_and(|current| current < wanted) {
        let raised = Rlimit {
            current: Some(wanted),
            maximum,
        };
        let _ = setrlimit(Resource::Nofile, raised);
    }
}
