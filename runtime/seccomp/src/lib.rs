//! The system calls that a container is refused, and Debian's install scripts too.
//!
//! The filter is written by hand because it needs several error numbers and a range check, and must stay short: CRIU
//! compiles it again for every restore.

use libc::{
    BPF_ABS, BPF_JEQ, BPF_JGT, BPF_JMP, BPF_JSET, BPF_K, BPF_LD, BPF_RET, BPF_W, c_long,
    sock_filter,
};

#[cfg(target_arch = "x86_64")]
const ARCHITECTURE: u32 = 0xc000_003e;
#[cfg(target_arch = "aarch64")]
const ARCHITECTURE: u32 = 0xc000_00b7;

/// `fchmodat2`. Later calls have not been reviewed; x32's numbers are above this too.
const LAST_KNOWN: u32 = 452;

/// Programs fall back when these seem not to exist. CRIU cannot save what the first five make, and a filter cannot
/// read `clone3`'s flags.
const ABSENT: [c_long; 6] = [
    libc::SYS_io_uring_setup,
    libc::SYS_userfaultfd,
    libc::SYS_memfd_secret,
    libc::SYS_landlock_create_ruleset,
    libc::SYS_pkey_alloc,
    libc::SYS_clone3,
];

/// Large parts of the kernel that need no capability, or that no namespace divides.
const FORBIDDEN: [c_long; 8] = [
    libc::SYS_bpf,
    libc::SYS_perf_event_open,
    libc::SYS_add_key,
    libc::SYS_request_key,
    libc::SYS_keyctl,
    libc::SYS_syslog,
    libc::SYS_fanotify_init,
    libc::SYS_open_by_handle_at,
];

const FAMILIES: [i32; 5] = [
    libc::AF_UNIX,
    libc::AF_INET,
    libc::AF_INET6,
    libc::AF_NETLINK,
    libc::AF_PACKET,
];

// Offsets in `seccomp_data`. An argument's low half comes first on both architectures.
const NUMBER: u32 = 0;
const ARCH: u32 = 4;
const FIRST_ARGUMENT: u32 = 16;
const THIRD_ARGUMENT: u32 = 32;

fn program(allows_nesting: bool) -> Vec<sock_filter> {
    let statement = |code: u32, k| sock_filter {
        code: code as u16,
        jt: 0,
        jf: 0,
        k,
    };
    let load = |offset| statement(BPF_LD | BPF_W | BPF_ABS, offset);
    let fail = |errno: i32| statement(BPF_RET | BPF_K, libc::SECCOMP_RET_ERRNO | errno as u32);
    let allow = statement(BPF_RET | BPF_K, libc::SECCOMP_RET_ALLOW);
    // Runs `then` if the test holds, and skips it otherwise.
    let when = |test: u32, k: u32, then: &[sock_filter]| {
        let jump = sock_filter {
            code: (BPF_JMP | test | BPF_K) as u16,
            jt: 0,
            jf: then.len() as u8,
            k,
        };
        [&[jump], then].concat()
    };

    let mut calls = vec![load(NUMBER)];
    calls.extend(when(BPF_JGT, LAST_KNOWN, &[fail(libc::ENOSYS)]));
    if allows_nesting {
        // runc goes on without a keyring only if there seem to be none.
        calls.extend(when(
            BPF_JEQ,
            libc::SYS_keyctl as u32,
            &[fail(libc::ENOSYS)],
        ));
        calls.extend(when(BPF_JEQ, libc::SYS_clone as u32, &[allow]));
        calls.extend(when(BPF_JEQ, libc::SYS_unshare as u32, &[allow]));
    }
    calls.extend(
        ABSENT
            .iter()
            .flat_map(|call| when(BPF_JEQ, *call as u32, &[fail(libc::ENOSYS)])),
    );
    calls.extend(
        FORBIDDEN
            .iter()
            .flat_map(|call| when(BPF_JEQ, *call as u32, &[fail(libc::EPERM)])),
    );

    // A nested user namespace would hand out every capability again, and CRIU cannot save one.
    let mut nesting = vec![load(FIRST_ARGUMENT)];
    nesting.extend(when(
        BPF_JSET,
        libc::CLONE_NEWUSER as u32,
        &[fail(libc::EPERM)],
    ));
    nesting.push(allow);
    calls.extend(
        [libc::SYS_clone, libc::SYS_unshare]
            .iter()
            .flat_map(|call| when(BPF_JEQ, *call as u32, &nesting)),
    );

    let mut socket = vec![load(THIRD_ARGUMENT)];
    socket.extend(when(
        BPF_JEQ,
        libc::IPPROTO_MPTCP as u32,
        &[fail(libc::EPROTONOSUPPORT)],
    ));
    socket.push(load(FIRST_ARGUMENT));
    socket.extend(
        FAMILIES
            .iter()
            .flat_map(|family| when(BPF_JEQ, *family as u32, &[allow])),
    );
    socket.push(fail(libc::EAFNOSUPPORT));
    calls.extend(
        [libc::SYS_socket, libc::SYS_socketpair]
            .iter()
            .flat_map(|call| when(BPF_JEQ, *call as u32, &socket)),
    );
    calls.push(allow);

    [
        &[load(ARCH)],
        &when(BPF_JEQ, ARCHITECTURE, &calls)[..],
        &[fail(libc::ENOSYS)],
    ]
    .concat()
}

pub struct Filter(Vec<sock_filter>);

impl Default for Filter {
    fn default() -> Self {
        Self(program(false))
    }
}

impl Filter {
    /// For a container that runs containers.
    pub fn for_nesting() -> Self {
        Self(program(true))
    }

    /// Needs `CAP_SYS_ADMIN` in the user namespace, since `no_new_privs` would break sudo. It allocates nothing.
    pub fn install(&self) -> std::io::Result<()> {
        let program = libc::sock_fprog {
            len: self.0.len() as u16,
            filter: self.0.as_ptr().cast_mut(),
        };
        // SAFETY: `program` and the instructions that it points at outlive the call, which only reads them.
        match unsafe {
            libc::syscall(
                libc::SYS_seccomp,
                libc::SECCOMP_SET_MODE_FILTER,
                0,
                &program,
            )
        } {
            0 => Ok(()),
            _ => Err(std::io::Error::last_os_error()),
        }
    }
}
