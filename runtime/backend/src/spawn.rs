//! Starting a program in a cgroup, without the cost of copying the server.
//!
//! The standard library forks for anything that it cannot ask of `posix_spawn`, and the server then pays a page fault
//! for each page that it writes. Moving a process into a cgroup afterwards waits out an RCU grace period.

use std::ffi::{CString, OsStr, c_char};
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::process::Command;

use anyhow::{Context, Result};
use rustix::pipe::{PipeFlags, pipe_with};
use rustix::process::{Pid, WaitOptions, waitpid};

use crate::Cgroup;
use crate::cgroup::CgroupEntry;

const CLONE_CLEAR_SIGHAND: u64 = 1 << 32;
const CLONE_INTO_CGROUP: u64 = 1 << 33;

/// The program starts in `/`, in a session of its own and in the calling thread's namespaces.
pub struct Spawn<'a> {
    /// Only its program and arguments count, and the variables that it sets: none is inherited.
    pub command: &'a Command,
    /// Input, output and errors. Absent ones are `/dev/null`.
    pub stdio: [Option<BorrowedFd<'a>>; 3],
    pub cgroup: Option<&'a Cgroup>,
    /// Lets the kernel merge equal pages of the program and of all that it starts.
    pub merge_pages: bool,
}

/// All that the child needs, since it may not allocate.
struct Child<'a> {
    arguments: Vec<*const c_char>,
    variables: Vec<*const c_char>,
    stdio: [i32; 3],
    tasks: &'a [OwnedFd],
    merge_pages: bool,
    namespaces: libc::c_int,
    failure: OwnedFd,
}

impl Spawn<'_> {
    /// Gives the child's pid, once it has become the program.
    pub fn start(self) -> Result<i32> {
        self.start_with(0)
    }

    /// As [`Spawn::start`], for a program that is to see its cgroup as the root of all.
    pub fn start_in_cgroup_namespace(self) -> Result<i32> {
        self.start_with(libc::CLONE_NEWCGROUP)
    }

    fn start_with(&self, namespaces: libc::c_int) -> Result<i32> {
        self.try_start(namespaces)
            .with_context(|| format!("cannot run {}", self.command.get_program().display()))
    }

    fn try_start(&self, namespaces: libc::c_int) -> Result<i32> {
        let words = [self.command.get_program()]
            .into_iter()
            .chain(self.command.get_args());
        let arguments = words
            .map(|word| CString::new(word.as_bytes()))
            .collect::<Result<Vec<_>, _>>()?;
        let settings = self
            .command
            .get_envs()
            .filter_map(|(name, value)| Some([name, value?].map(OsStr::as_bytes)));
        let variables = settings
            .map(|pair| CString::new(pair.join(&b'=')))
            .collect::<Result<Vec<_>, _>>()?;
        let pointers = |texts: &[CString]| {
            texts
                .iter()
                .map(|text| text.as_ptr())
                .chain([std::ptr::null()])
                .collect()
        };

        let null = std::fs::File::options()
            .read(true)
            .write(true)
            .open("/dev/null")?;
        let (complaints, failure) = pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK)?;
        let entry = self.cgroup.map(Cgroup::entry).transpose()?;
        let child = Child {
            arguments: pointers(&arguments),
            variables: pointers(&variables),
            stdio: self
                .stdio
                .map(|stream| stream.map_or(null.as_raw_fd(), |stream| stream.as_raw_fd())),
            tasks: if let Some(CgroupEntry::Tasks(files)) = &entry {
                files
            } else {
                &[]
            },
            merge_pages: self.merge_pages,
            namespaces,
            failure,
        };
        // SAFETY: all zeroes ask for nothing.
        let mut request: libc::clone_args = unsafe { std::mem::zeroed() };
        request.flags = libc::CLONE_VFORK as u64 | CLONE_CLEAR_SIGHAND;
        request.exit_signal = libc::SIGCHLD as u64;
        if let Some(CgroupEntry::Directory(directory)) = &entry {
            request.flags |= CLONE_INTO_CGROUP;
            request.cgroup = directory.as_raw_fd() as u64;
        }
        let pid = clone(request, &child)?;

        let mut errno = [0; 4];
        if rustix::io::read(complaints, &mut errno).is_ok() {
            let _ = waitpid(Pid::from_raw(pid), WaitOptions::empty());
            return Err(io::Error::from_raw_os_error(i32::from_ne_bytes(errno)).into());
        }
        Ok(pid)
    }
}

/// The calling thread stands still until the child has become the program, or has failed to.
fn clone(request: libc::clone_args, child: &Child) -> io::Result<i32> {
    // Merging is a property of the memory, so that child needs a copy.
    #[cfg(target_arch = "x86_64")]
    if !child.merge_pages {
        let request = libc::clone_args {
            flags: request.flags | libc::CLONE_VM as u64,
            ..request
        };
        let outcome: i64;
        // SAFETY: the child borrows this thread's stack, below all that is in use, and never comes back.
        unsafe {
            std::arch::asm!(
                "syscall", "test rax, rax", "jnz 2f", "mov rdi, rdx", "call {}", "2:",
                sym become_program,
                inout("rax") libc::SYS_clone3 => outcome,
                in("rdi") &raw const request,
                in("rsi") size_of_val(&request),
                in("rdx") std::ptr::from_ref(child),
                clobber_abi("C"),
            );
        }
        return if outcome < 0 {
            Err(io::Error::from_raw_os_error(-outcome as i32))
        } else {
            Ok(outcome as i32)
        };
    }
    // SAFETY: this is a fork, whose child makes only system calls.
    match unsafe { libc::syscall(libc::SYS_clone3, &request, size_of_val(&request)) } {
        0 => become_program(child),
        -1 => Err(io::Error::last_os_error()),
        pid => Ok(pid as i32),
    }
}

extern "C" fn become_program(child: &Child) -> ! {
    // SAFETY: these are system calls on descriptors and on strings that the waiting parent keeps alive. They write no
    // memory but `errno`, which is the parent's own.
    unsafe {
        let is_ready = libc::setsid() >= 0
            && child
                .tasks
                .iter()
                .all(|tasks| libc::write(tasks.as_raw_fd(), c"0".as_ptr().cast(), 1) == 1)
            && (child.namespaces == 0 || libc::unshare(child.namespaces) == 0)
            && (0..)
                .zip(child.stdio)
                .all(|(number, stream)| libc::dup2(stream, number) >= 0)
            && libc::chdir(c"/".as_ptr()) == 0
            && libc::signal(libc::SIGPIPE, libc::SIG_DFL) != libc::SIG_ERR
            && (!child.merge_pages || libc::prctl(libc::PR_SET_MEMORY_MERGE, 1, 0, 0, 0) == 0);
        if is_ready {
            libc::execvpe(
                child.arguments[0],
                child.arguments.as_ptr(),
                child.variables.as_ptr(),
            );
        }
        libc::write(
            child.failure.as_raw_fd(),
            libc::__errno_location().cast(),
            4,
        );
        libc::_exit(127)
    }
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsFd;

    use super::*;

    #[test]
    fn a_program_gets_its_words_variables_and_streams_or_says_why_not() {
        let (printed, output) = io::pipe().unwrap();
        let mut command = Command::new("sh");
        command
            .args(["-c", "echo $0 $GIVEN ${CARGO-none} $PWD", "a word"])
            .env("GIVEN", "b=c");
        let stdio = [None, Some(output.as_fd()), None];
        let pid = Spawn {
            command: &command,
            stdio,
            cgroup: None,
            merge_pages: false,
        }
        .start()
        .unwrap();
        drop(output);
        assert_eq!(io::read_to_string(printed).unwrap(), "a word b=c none /\n");
        waitpid(Pid::from_raw(pid), WaitOptions::empty()).unwrap();

        let absent = Spawn {
            command: &Command::new("/absent"),
            stdio: [None; 3],
            cgroup: None,
            merge_pages: false,
        };
        let error = format!("{:#}", absent.start().unwrap_err());
        assert!(
            error.starts_with("cannot run /absent: No such file"),
            "{error}"
        );
    }
}
