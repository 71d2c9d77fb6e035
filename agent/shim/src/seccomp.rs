//! Holding a command to its [`Firewall`]. The kernel stops each `connect`, and asks a thread of the shim about it.
//!
//! Unlike a network of its own or a rule in the node's packet filter, this needs no privilege and adds nothing to a
//! start. It stops every ordinary program, but not code that is written to get round it.
#![allow(unsafe_code)]

use std::{
    ffi::{c_int, c_ulong},
    fs::{self, File},
    io,
    mem::{self, offset_of},
    net::{IpAddr, SocketAddr},
    os::{
        fd::{AsRawFd, FromRawFd, OwnedFd},
        unix::fs::{FileExt, MetadataExt},
    },
    sync::{Mutex, mpsc},
    thread,
};

use libc::{seccomp_data, seccomp_notif, seccomp_notif_resp, sock_filter};
use runyard_shim_protocol::firewall::Firewall;
use rustix::thread::set_no_new_privs;

use crate::privileges;

/// From `linux/audit.h`, which libc does not cover.
#[cfg(target_arch = "x86_64")]
const AUDIT_ARCH: u32 = 0xc000_003e;
#[cfg(target_arch = "aarch64")]
const AUDIT_ARCH: u32 = 0xc000_00b7;

static LAST_REFUSED: Mutex<Option<SocketAddr>> = Mutex::new(None);

/// For the error message: a refused program says only that it could not connect.
pub fn last_refused() -> Option<SocketAddr> {
    *LAST_REFUSED.lock().ok()?
}

/// Applies to this thread, and to every thread and process that it starts from now on.
pub fn enforce(firewall: Firewall) -> io::Result<()> {
    let unable = |cause: &str| {
        io::Error::other(format!(
            "this node cannot keep it from other runs' ports, since {cause}; \
             an admin can do without that with `allow_node_network: true` on its compute"
        ))
    };
    // The shim could not read where the command connects to.
    if fs::read("/proc/sys/kernel/yama/ptrace_scope")
        .is_ok_and(|scope| matches!(scope[..], [b'2' | b'3', ..]))
    {
        return Err(unable("its kernel.yama.ptrace_scope is above 1"));
    }

    let (sender, receiver) = mpsc::channel();
    // This thread starts first, so that the filter does not apply to it.
    thread::spawn(move || {
        if let Ok(listener) = receiver.recv() {
            answer_all(&listener, &firewall);
        }
    });

    set_no_new_privs(true)?;
    // Without SPEC_ALLOW, older kernels would slow the command down with a mitigation for Spectre.
    let flags = libc::SECCOMP_FILTER_FLAG_NEW_LISTENER | libc::SECCOMP_FILTER_FLAG_SPEC_ALLOW;
    // From Linux 5.19: a signal does not interrupt a call that the shim is checking.
    let uninterrupted = libc::SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV;
    let listener = install(flags | uninterrupted).or_else(|_| install(flags));
    let listener =
        listener.map_err(|error| unable(&format!("that takes Linux 5.5 or later ({error})")))?;
    sender.send(listener).map_err(io::Error::other)
}

/// Returns the file from which the notifications are read.
fn install(flags: c_ulong) -> io::Result<OwnedFd> {
    let mut instructions = filter();
    let program = libc::sock_fprog {
        len: instructions.len() as u16,
        filter: instructions.as_mut_ptr(),
    };
    let operation = c_ulong::from(libc::SECCOMP_SET_MODE_FILTER);
    // SAFETY: the program points to as many instructions as it says, and the kernel copies them.
    let listener =
        unsafe { libc::syscall(libc::SYS_seccomp, operation, flags, &raw const program) };
    if listener < 0 {
        return Err(io::Error::last_os_error());
    }
    // SAFETY: the call has returned a new file.
    Ok(unsafe { OwnedFd::from_raw_fd(listener as c_int) })
}

/// Notifies the shim of a `connect`, and allows every other call. An address of a Unix socket's length goes through
/// unchecked too, since PyTorch's data loaders connect to one for every batch.
fn filter() -> [sock_filter; 9] {
    let address_length_offset = offset_of!(seccomp_data, args) + 2 * size_of::<u64>();
    [
        load(offset_of!(seccomp_data, arch)),
        jump(libc::BPF_JEQ, AUDIT_ARCH, 0, 6),
        load(offset_of!(seccomp_data, nr)),
        jump(libc::BPF_JEQ, libc::SYS_connect as u32, 0, 4),
        load(address_length_offset),
        jump(libc::BPF_JGT, size_of::<libc::sockaddr_un>() as u32, 1, 0),
        jump(libc::BPF_JGT, size_of::<libc::sockaddr_in6>() as u32, 1, 0),
        verdict(libc::SECCOMP_RET_USER_NOTIF),
        verdict(libc::SECCOMP_RET_ALLOW),
    ]
}

fn load(offset: usize) -> sock_filter {
    statement(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, offset as u32)
}

fn jump(comparison: u32, operand: u32, skip_if_true: u8, skip_if_false: u8) -> sock_filter {
    sock_filter {
        jt: skip_if_true,
        jf: skip_if_false,
        ..statement(libc::BPF_JMP | comparison | libc::BPF_K, operand)
    }
}

fn verdict(action: u32) -> sock_filter {
    statement(libc::BPF_RET | libc::BPF_K, action)
}

fn statement(code: u32, operand: u32) -> sock_filter {
    sock_filter {
        code: code as u16,
        jt: 0,
        jf: 0,
        k: operand,
    }
}

fn answer_all(listener: &OwnedFd, firewall: &Firewall) {
    loop {
        let Some(call) = receive(listener) else {
            continue;
        };
        match target_of(&call) {
            Some(target) if !firewall.allows(target) => {
                if let Ok(mut last) = LAST_REFUSED.lock() {
                    *last = Some(target);
                }
                refuse(listener, &call);
            }
            _ => allow(listener, &call),
        }
    }
}

/// `None` if the caller was interrupted or killed.
fn receive(listener: &OwnedFd) -> Option<seccomp_notif> {
    // SAFETY: the struct holds only integers. The kernel demands that it is zeroed.
    let mut call: seccomp_notif = unsafe { mem::zeroed() };
    // SAFETY: this request writes one seccomp_notif.
    let result = unsafe {
        libc::ioctl(
            listener.as_raw_fd(),
            libc::SECCOMP_IOCTL_NOTIF_RECV,
            &raw mut call,
        )
    };
    (result >= 0).then_some(call)
}

fn allow(listener: &OwnedFd, call: &seccomp_notif) {
    let flags = libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32;
    let response = seccomp_notif_resp {
        id: call.id,
        val: 0,
        error: 0,
        flags,
    };
    if respond(listener, response).is_err() {
        // Before Linux 5.5 a call cannot be let through, and without an answer it would hang.
        refuse(listener, call);
    }
}

fn refuse(listener: &OwnedFd, call: &seccomp_notif) {
    let response = seccomp_notif_resp {
        id: call.id,
        val: 0,
        error: -libc::EACCES,
        flags: 0,
    };
    let _ = respond(listener, response);
}

fn respond(listener: &OwnedFd, response: seccomp_notif_resp) -> io::Result<()> {
    // SAFETY: this request reads one seccomp_notif_resp.
    let result = unsafe {
        libc::ioctl(
            listener.as_raw_fd(),
            libc::SECCOMP_IOCTL_NOTIF_SEND,
            &raw const response,
        )
    };
    if result < 0 {
        return Err(io::Error::last_os_error());
    }
    Ok(())
}

/// `None` if the target is no IP address, or if the shim may not read the caller's memory.
fn target_of(call: &seccomp_notif) -> Option<SocketAddr> {
    let [_, pointer, length, ..] = call.data.args;
    let path = format!("/proc/{}/mem", call.pid);
    let owner = fs::metadata(&path).ok()?;
    let account = [owner.uid(), owner.gid()];
    let memory = privileges::with_file_access_of(&account, || File::open(&path)).ok()?;

    // A `sockaddr_in` or a `sockaddr_in6`, up to the end of its address.
    let mut bytes = [0; 24];
    let length = (length as usize).min(bytes.len());
    memory.read_exact_at(&mut bytes[..length], pointer).ok()?;
    let family = u16::from_ne_bytes([bytes[0], bytes[1]]);
    let port = u16::from_be_bytes([bytes[2], bytes[3]]);
    let address = match c_int::from(family) {
        libc::AF_INET => IpAddr::from(*bytes[4..].first_chunk::<4>()?),
        libc::AF_INET6 => IpAddr::from(*bytes[8..].first_chunk::<16>()?),
        _ => return None,
    };
    Some(SocketAddr::new(address, port))
}
