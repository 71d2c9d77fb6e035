//! Holding a command to its [`Firewall`]. The kernel stops each `connect`, and asks a thread of the shim about it.
//!
//! Unlike a network of its own or a rule in the node's packet filter, this needs no privilege and adds nothing to a
//! start. It stops every ordinary program, but not code that is written to get round it.
#![allow(unsafe_code)]

use std::{
    ffi::{c_int, c_long, c_ulong},
    fs::{self, File},
    io,
    net::{IpAddr, SocketAddr},
    os::{
        fd::{AsRawFd, FromRawFd, OwnedFd},
        unix::fs::{FileExt, MetadataExt},
    },
    sync::{Mutex, mpsc},
    thread,
};

use crate::{firewall::Firewall, sys};

#[cfg(target_arch = "x86_64")]
mod arch {
    pub const AUDIT: u32 = 0xc000_003e;
    pub const CONNECT: u32 = 42;
    pub const SECCOMP: i64 = 317;
}
#[cfg(target_arch = "aarch64")]
mod arch {
    pub const AUDIT: u32 = 0xc000_00b7;
    pub const CONNECT: u32 = 203;
    pub const SECCOMP: i64 = 277;
}

const SET_MODE_FILTER: c_ulong = 1;
/// Older kernels would otherwise slow the command down with a mitigation for Spectre.
const FLAG_SPEC_ALLOW: c_ulong = 1 << 2;
const FLAG_NEW_LISTENER: c_ulong = 1 << 3;
/// From Linux 5.19: a signal does not interrupt a call that the shim is looking at.
const FLAG_WAIT_KILLABLE: c_ulong = 1 << 5;
const RECEIVE: c_ulong = 0xc050_2100;
const SEND: c_ulong = 0xc018_2101;
const CONTINUE: u32 = 1;
const EACCES: i32 = 13;
const AF_INET: u16 = 2;
const AF_INET6: u16 = 10;
const IPV6_ADDRESS_BYTES: u32 = 28;
const UNIX_ADDRESS_BYTES: u32 = 110;

/// `sock_filter`: an operation, how far to jump if it is true and if it is false, and its operand.
#[repr(C)]
struct Instruction(u16, u8, u8, u32);

#[repr(C)]
struct Program {
    length: u16,
    instructions: *const Instruction,
}

/// `seccomp_notif`.
#[repr(C)]
#[derive(Default)]
struct Question {
    id: u64,
    thread: u32,
    flags: u32,
    call: [u64; 2],
    arguments: [u64; 6],
}

/// `seccomp_notif_resp`.
#[repr(C)]
struct Answer {
    id: u64,
    value: i64,
    error: i32,
    flags: u32,
}

unsafe extern "C" {
    fn syscall(number: c_long, ...) -> c_long;
    fn ioctl(file: c_int, request: c_ulong, ...) -> c_int;
}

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
    sys::forbid_new_privileges()?;
    let flags = FLAG_NEW_LISTENER | FLAG_SPEC_ALLOW;
    let listener = install(flags | FLAG_WAIT_KILLABLE).or_else(|_| install(flags));
    let listener =
        listener.map_err(|error| unable(&format!("that takes Linux 5.5 or later ({error})")))?;
    sender.send(listener).map_err(io::Error::other)
}

fn install(flags: c_ulong) -> io::Result<OwnedFd> {
    const LOAD: u16 = 0x20;
    const IF_EQUAL: u16 = 0x15;
    const IF_GREATER: u16 = 0x25;
    const RETURN: u16 = 0x06;
    const ASK: u32 = 0x7fc0_0000;
    const ALLOW: u32 = 0x7fff_0000;
    // The offsets are those in `seccomp_data`. An address of a Unix socket's length goes through unasked, since PyTorch's
    // data loaders connect to one for every batch.
    let instructions = [
        Instruction(LOAD, 0, 0, 4),
        Instruction(IF_EQUAL, 0, 6, arch::AUDIT),
        Instruction(LOAD, 0, 0, 0),
        Instruction(IF_EQUAL, 0, 4, arch::CONNECT),
        Instruction(LOAD, 0, 0, 32),
        Instruction(IF_GREATER, 1, 0, UNIX_ADDRESS_BYTES),
        Instruction(IF_GREATER, 1, 0, IPV6_ADDRESS_BYTES),
        Instruction(RETURN, 0, 0, ASK),
        Instruction(RETURN, 0, 0, ALLOW),
    ];
    let program = Program {
        length: instructions.len() as u16,
        instructions: instructions.as_ptr(),
    };
    // SAFETY: the program has the layout of `sock_fprog`, and the kernel copies it.
    let listener = unsafe { syscall(arch::SECCOMP, SET_MODE_FILTER, flags, &raw const program) };
    if listener < 0 {
        return Err(io::Error::last_os_error());
    }
    // SAFETY: the call has returned a new file.
    Ok(unsafe { OwnedFd::from_raw_fd(listener as c_int) })
}

fn answer_all(listener: &OwnedFd, firewall: &Firewall) {
    loop {
        let mut question = Question::default();
        // SAFETY: it has the layout that the request names, and is zeroed as the kernel demands.
        if unsafe { ioctl(listener.as_raw_fd(), RECEIVE, &raw mut question) } < 0 {
            // The caller was interrupted or killed.
            continue;
        }
        let refused = target_of(&question).filter(|target| !firewall.allows(*target));
        let is_allowed = refused.is_none();
        if !is_allowed && let Ok(mut last) = LAST_REFUSED.lock() {
            *last = refused;
        }
        let (error, flags) = if is_allowed {
            (0, CONTINUE)
        } else {
            (-EACCES, 0)
        };
        let answer = Answer {
            id: question.id,
            value: 0,
            error,
            flags,
        };
        // SAFETY: it has the layout that the request names.
        if unsafe { ioctl(listener.as_raw_fd(), SEND, &raw const answer) } < 0 && is_allowed {
            // Before Linux 5.5 a call cannot be let through, and without an answer it would hang.
            let refusal = Answer {
                error: -EACCES,
                flags: 0,
                ..answer
            };
            // SAFETY: as above.
            unsafe { ioctl(listener.as_raw_fd(), SEND, &raw const refusal) };
        }
    }
}

/// `None` if it is no IP address, or if the shim may not read the caller's memory.
fn target_of(question: &Question) -> Option<SocketAddr> {
    let [_, pointer, length, ..] = question.arguments;
    let mut bytes = [0; 24];
    let length = (length as usize).min(bytes.len());
    let path = format!("/proc/{}/mem", question.thread);
    let owner = fs::metadata(&path).ok()?;
    let memory = sys::looking_as(&[owner.uid(), owner.gid()], || File::open(&path)).ok()?;
    memory.read_exact_at(&mut bytes[..length], pointer).ok()?;
    let address = match u16::from_ne_bytes([bytes[0], bytes[1]]) {
        AF_INET => IpAddr::from(*bytes[4..].first_chunk::<4>()?),
        AF_INET6 => IpAddr::from(*bytes[8..].first_chunk::<16>()?),
        _ => return None,
    };
    Some(SocketAddr::new(
        address,
        u16::from_be_bytes([bytes[2], bytes[3]]),
    ))
}
