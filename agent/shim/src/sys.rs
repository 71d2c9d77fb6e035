//! The few C functions that the standard library does not wrap. Layouts are those of 64-bit Linux.
#![allow(unsafe_code)]

use std::{
    cell::Cell,
    ffi::{CStr, c_char, c_int, c_ulong},
    fs::File,
    io,
    os::{fd::AsRawFd, unix::fs::OpenOptionsExt},
    ptr,
    time::Duration,
};

pub const SIGKILL: c_int = 9;
pub const SIGTERM: c_int = 15;
pub const SIGCHLD: c_int = 17;
pub const SIGCONT: c_int = 18;
pub const SIGSTOP: c_int = 19;
pub const SIGHUP: c_int = 1;
pub const SIGINT: c_int = 2;
const SIG_BLOCK: c_int = 0;
const SIG_SETMASK: c_int = 2;
const WNOHANG: c_int = 1;
const PR_SET_CHILD_SUBREAPER: c_int = 36;
const PR_SET_NO_NEW_PRIVS: c_int = 38;
const RLIMIT_NOFILE: c_int = 7;
const O_NOCTTY: c_int = 0o400;
const TIOCSCTTY: c_ulong = 0x540e;
const TIOCSWINSZ: c_ulong = 0x5414;
const TIOCGPTN: c_ulong = 0x8004_5430;
const POLLIN: i16 = 1;

#[repr(C)]
struct PollFile {
    file: c_int,
    wanted: i16,
    happened: i16,
}

/// Both `sigset_t` and `cpu_set_t` are 1024 bits.
pub type BitSet = [u64; 16];

unsafe extern "C" {
    safe fn kill(pid: c_int, signal: c_int) -> c_int;
    safe fn geteuid() -> u32;
    safe fn setuid(uid: u32) -> c_int;
    safe fn setgid(gid: u32) -> c_int;
    safe fn setfsuid(uid: u32) -> c_int;
    safe fn setfsgid(gid: u32) -> c_int;
    safe fn setsid() -> c_int;
    safe fn unlockpt(file: c_int) -> c_int;
    fn ioctl(file: c_int, request: c_ulong, ...) -> c_int;
    fn setgroups(count: usize, groups: *const u32) -> c_int;
    fn prctl(option: c_int, ...) -> c_int;
    fn sigprocmask(how: c_int, set: *const BitSet, old: *mut BitSet) -> c_int;
    fn sigtimedwait(set: *const BitSet, info: *mut u8, timeout: *const [i64; 2]) -> c_int;
    fn waitpid(pid: c_int, status: *mut c_int, options: c_int) -> c_int;
    fn sched_getaffinity(pid: c_int, size: usize, set: *mut BitSet) -> c_int;
    fn sched_setaffinity(pid: c_int, size: usize, set: *const BitSet) -> c_int;
    fn getrlimit(resource: c_int, limits: *mut [u64; 2]) -> c_int;
    fn setrlimit(resource: c_int, limits: *const [u64; 2]) -> c_int;
    fn poll(files: *mut PollFile, count: c_ulong, milliseconds: c_int) -> c_int;
    fn statvfs(path: *const c_char, buffer: *mut [u64; 16]) -> c_int;
}

fn checked(result: c_int) -> io::Result<()> {
    if result < 0 {
        Err(io::Error::last_os_error())
    } else {
        Ok(())
    }
}

/// Returns whether reading would not block.
pub fn wait_for_input(file: &File, limit: Duration) -> bool {
    let mut watched = PollFile {
        file: file.as_raw_fd(),
        wanted: POLLIN,
        happened: 0,
    };
    // SAFETY: it gets one whole pollfd.
    unsafe { poll(&mut watched, 1, limit.as_millis() as c_int) != 0 }
}

/// systemd and Docker 29 start a process with 1,024 open files, which a data loader's workers soon use up.
pub fn allow_many_files() {
    let mut limits = [0; 2];
    // SAFETY: both calls get a whole rlimit.
    unsafe {
        if getrlimit(RLIMIT_NOFILE, &mut limits) == 0 && limits[0] == 1024 {
            setrlimit(RLIMIT_NOFILE, &[limits[1].min(1 << 20), limits[1]]);
        }
    }
}

/// The signals that the shim waits for. Blocking them is also what lets PID 1 receive them at all.
pub struct Signals {
    set: BitSet,
    has_had_term: Cell<bool>,
}

impl Signals {
    /// Must come before any thread is started.
    pub fn block() -> io::Result<Self> {
        let mut set = BitSet::default();
        set[0] = [SIGHUP, SIGINT, SIGTERM, SIGCHLD]
            .iter()
            .map(|signal| 1 << (signal - 1))
            .sum();
        // SAFETY: `set` is a whole sigset_t, and the old mask is not asked for.
        checked(unsafe { sigprocmask(SIG_BLOCK, &set, ptr::null_mut()) }).map(|()| Self {
            set,
            has_had_term: false.into(),
        })
    }

    /// `None` if the time passes first.
    pub fn wait(&self, timeout: Duration) -> Option<c_int> {
        let timeout = [timeout.as_secs() as i64, timeout.subsec_nanos().into()];
        // SAFETY: both pointers are to live values of the right layout, and no details are asked for.
        let signal = unsafe { sigtimedwait(&self.set, ptr::null_mut(), &timeout) };
        self.has_had_term.update(|has| has || signal == SIGTERM);
        Some(signal).filter(|signal| *signal > 0)
    }

    /// Returns at once if an earlier wait has seen it.
    pub fn wait_for_term(&self) {
        while !self.has_had_term.get() {
            self.wait(Duration::from_secs(3600));
        }
    }
}

/// A child would otherwise inherit the shim's mask, and never see TERM.
pub fn unblock_signals_in(command: &mut std::process::Command) {
    // SAFETY: sigprocmask may be called between fork and exec, and the closure allocates nothing.
    unsafe {
        std::os::unix::process::CommandExt::pre_exec(command, || {
            checked(sigprocmask(
                SIG_SETMASK,
                &BitSet::default(),
                ptr::null_mut(),
            ))
        });
    }
}

/// `account` is a uid, a gid and further groups. It cannot become root again, not even through `sudo`.
pub fn run_as(command: &mut std::process::Command, account: &[u32]) {
    let [uid, gid, ..] = *account else { return };
    let groups = account[1..].to_vec();
    // SAFETY: these may be called between fork and exec, the count is that of `groups`, and nothing is allocated.
    unsafe {
        std::os::unix::process::CommandExt::pre_exec(command, move || {
            checked(setgroups(groups.len(), groups.as_ptr()))?;
            checked(setgid(gid))?;
            checked(setuid(uid))?;
            forbid_new_privileges()
        });
    }
}

pub fn forbid_new_privileges() -> io::Result<()> {
    // SAFETY: this option takes four integers.
    checked(unsafe {
        prctl(
            PR_SET_NO_NEW_PRIVS,
            1 as c_ulong,
            0 as c_ulong,
            0 as c_ulong,
            0 as c_ulong,
        )
    })
}

/// In a container, root may not look at the open files of another user's processes, but that user may.
pub fn looking_as<T>(account: &[u32], look: impl FnOnce() -> T) -> T {
    let [uid, gid, ..] = *account else {
        return look();
    };
    let (own_gid, own_uid) = (setfsgid(gid), setfsuid(uid));
    let seen = look();
    setfsuid(own_uid as u32);
    setfsgid(own_gid as u32);
    seen
}

/// Orphans then become the shim's children, so that none escapes it.
pub fn become_subreaper() -> io::Result<()> {
    // SAFETY: this option takes one integer.
    checked(unsafe { prctl(PR_SET_CHILD_SUBREAPER, 1 as c_ulong) })
}

pub fn send(pid: u32, signal: c_int) {
    kill(pid as c_int, signal);
}

pub fn send_to_group(leader: u32, signal: c_int) {
    kill(-(leader as c_int), signal);
}

/// A new terminal: the end that the shim keeps, and the one that a program gets.
pub fn open_terminal() -> io::Result<(File, File)> {
    let open = |path: &str| {
        File::options()
            .read(true)
            .write(true)
            .custom_flags(O_NOCTTY)
            .open(path)
    };
    let (own, mut number) = (open("/dev/ptmx")?, 0u32);
    checked(unlockpt(own.as_raw_fd()))?;
    // SAFETY: this request writes one integer.
    checked(unsafe { ioctl(own.as_raw_fd(), TIOCGPTN, &raw mut number) })?;
    Ok((own, open(&format!("/dev/pts/{number}"))?))
}

pub fn resize_terminal(terminal: &File, rows: u16, columns: u16) {
    // SAFETY: this request reads a struct winsize, which is four of these.
    unsafe {
        ioctl(
            terminal.as_raw_fd(),
            TIOCSWINSZ,
            [rows, columns, 0, 0].as_ptr(),
        )
    };
}

/// It leads a session, which its standard input controls if that is a terminal.
pub fn lead_session(command: &mut std::process::Command) {
    // SAFETY: both may be called between fork and exec, and the request takes one integer.
    unsafe {
        std::os::unix::process::CommandExt::pre_exec(command, || {
            checked(setsid())?;
            ioctl(0, TIOCSCTTY, 0);
            Ok(())
        });
    }
}

pub fn is_root() -> bool {
    geteuid() == 0
}

pub enum Reaped {
    /// `code` is 128+N for signal N.
    Child {
        pid: u32,
        code: i32,
    },
    NoneEnded,
    NoneLeft,
}

pub fn reap() -> Reaped {
    let mut status = 0;
    // SAFETY: `status` is a live integer.
    match unsafe { waitpid(-1, &mut status, WNOHANG) } {
        0 => Reaped::NoneEnded,
        ..0 => Reaped::NoneLeft,
        pid => Reaped::Child {
            pid: pid as u32,
            code: if status & 0x7f == 0 {
                status >> 8 & 0xff
            } else {
                128 + (status & 0x7f)
            },
        },
    }
}

pub fn affinity() -> io::Result<BitSet> {
    let mut set = BitSet::default();
    // SAFETY: the size given is that of `set`.
    checked(unsafe { sched_getaffinity(0, size_of::<BitSet>(), &mut set) }).map(|()| set)
}

pub fn set_affinity(set: &BitSet) -> io::Result<()> {
    // SAFETY: the size given is that of `set`.
    checked(unsafe { sched_setaffinity(0, size_of::<BitSet>(), set) })
}

/// The file system's free and total blocks.
pub fn blocks(path: &CStr) -> io::Result<(u64, u64)> {
    let mut fields = [0; 16];
    // SAFETY: `fields` is larger than a struct statvfs, which starts with bsize, frsize, blocks and bfree.
    checked(unsafe { statvfs(path.as_ptr(), &mut fields) }).map(|()| (fields[3], fields[2]))
}
