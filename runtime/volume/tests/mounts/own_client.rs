//! envd's client.

use std::fs;
use std::io::{BufRead, BufReader, Lines, Write};
use std::process::{Child, ChildStdout, Stdio};
use std::time::Duration;

use crate::everyday;
use crate::fixture::{Client, Fixture, printed};

/// A script that prints a line, and then waits for one.
struct Running {
    child: Child,
    lines: Lines<BufReader<ChildStdout>>,
}

impl Running {
    fn start(volume: &Fixture, guest: usize, script: &str) -> Self {
        let mut command = volume.script(guest, script);
        let mut child = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
        assert_eq!(lines.next().unwrap().unwrap(), "ready");
        Self { child, lines }
    }

    fn finish(mut self) -> Vec<String> {
        self.child.stdin.take().unwrap().write_all(b"\n").unwrap();
        let lines = self.lines.map(Result::unwrap).collect();
        self.child.wait().unwrap();
        lines
    }
}

fn python(program: &str) -> String {
    format!("exec python3 -u - 3<&0 <<'END'\nimport fcntl, mmap, os, sqlite3\n{program}\nEND")
}

const READY: &str = "print('ready'); os.read(3, 1)";

fn in_both_at_once(volume: &Fixture, script: &str) {
    let children = [0, 0, 1, 1].map(|guest| volume.script(guest, script).spawn().unwrap());
    for mut child in children {
        assert!(child.wait().unwrap().success());
    }
}

fn is_free(volume: &Fixture, guest: usize) -> bool {
    volume
        .script(guest, "flock -n lock true")
        .status()
        .unwrap()
        .success()
}

#[test]
#[ignore = "needs root"]
fn it_does_all_that_a_client_must() {
    everyday::everyday_tools_work_on_a_mount(Client::Own);
    everyday::users_have_their_own_rights_and_no_guest_makes_a_device(Client::Own);
    everyday::an_open_file_outlives_a_rename_a_restart_and_a_change_of_sandbox(Client::Own);
}

#[test]
#[ignore = "needs root"]
fn no_append_is_lost_or_split() {
    let volume = Fixture::new(Client::Own);
    let program = "log = os.open('log', os.O_WRONLY | os.O_APPEND | os.O_CREAT)
for n in range(200): os.write(log, b'%9000d\\n' % (os.getpid() * 1000 + n))";
    in_both_at_once(&volume, &python(program));
    let log = fs::read_to_string(volume.guests[1].join("log")).unwrap();
    assert!(log.lines().all(|line| line.len() == 9000));
    assert_eq!(
        std::collections::HashSet::<&str>::from_iter(log.lines()).len(),
        800
    );
}

#[test]
#[ignore = "needs root"]
fn a_counter_under_either_kind_of_lock_misses_nothing() {
    let volume = Fixture::new(Client::Own);
    for lock in ["flock", "lockf"] {
        fs::write(volume.host.join(lock), "0000").unwrap();
        let program = format!(
            "file = os.open('{lock}', os.O_RDWR)
for n in range(100):
    fcntl.{lock}(file, fcntl.LOCK_EX)
    os.pwrite(file, b'%04d' % (int(os.pread(file, 4, 0)) + 1), 0)
    fcntl.{lock}(file, fcntl.LOCK_UN)"
        );
        in_both_at_once(&volume, &python(&program));
        assert_eq!(fs::read_to_string(volume.host.join(lock)).unwrap(), "0400");
    }
}

#[test]
#[ignore = "needs root"]
fn guests_share_an_sqlite_database_or_find_it_busy() {
    let volume = Fixture::new(Client::Own);
    let program = "db = sqlite3.connect('db', timeout=120, isolation_level=None)
db.execute('pragma synchronous = off')
db.execute('create table if not exists t (n)')
for n in range(25): db.execute('insert into t values (?)', [n])";
    in_both_at_once(&volume, &python(program));
    let count =
        python("print(*sqlite3.connect('db', timeout=0).execute('select count(*) from t'))");
    assert_eq!(printed(&mut volume.script(1, &count)), "(100,)\n");

    let open = "db = sqlite3.connect('db', isolation_level=None)
db.execute('pragma journal_mode = wal').fetchall()
db.execute('insert into t values (0)')";
    let writer = Running::start(&volume, 0, &python(&format!("{open}\n{READY}")));
    assert_eq!(printed(&mut volume.script(0, &count)), "(101,)\n");
    let refused = printed(&mut volume.script(1, &count));
    assert!(refused.contains("OperationalError"), "{refused}");
    writer.finish();
    assert_eq!(printed(&mut volume.script(1, &count)), "(101,)\n");
}

#[test]
#[ignore = "needs root"]
fn a_wait_for_a_lock_ends_at_a_signal_and_ranges_are_apart() {
    let volume = Fixture::new(Client::Own);
    let take = "file = open('lock', 'w'); fcntl.flock(file, fcntl.LOCK_EX); fcntl.lockf(file, fcntl.LOCK_EX, 10, 20)";
    let holder = Running::start(&volume, 0, &python(&format!("{take}\n{READY}")));
    let waited = printed(&mut volume.script(1, "flock -w 0.2 lock true; echo $?"));
    assert_eq!(waited, "1\n");
    let probe = "file = open('lock', 'a')
for at in [19, 20, 29, 30]:
    try: fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, at)
    except BlockingIOError: print(at)";
    assert_eq!(printed(&mut volume.script(1, &python(probe))), "20\n29\n");
    holder.finish();
    assert_eq!(
        printed(&mut volume.script(1, "flock lock echo free")),
        "free\n"
    );
}

#[test]
#[ignore = "needs root"]
fn a_lock_outlives_the_server_and_one_that_cannot_be_had_again_stops_its_writes() {
    let mut volume = Fixture::new(Client::Own);
    let script = "exec 9>lock; flock 9; echo ready; read _; /bin/echo late >&9";
    let holder = Running::start(&volume, 0, script);
    volume.start_server_expecting(&[0]);
    assert!(!is_free(&volume, 1));

    // As a fork's child finds it: its parent has the lock.
    volume.mounts[0].hold();
    volume.start_server();
    let rival = Running::start(&volume, 1, script);
    volume.mounts[0].release();
    assert!(holder.finish()[0].ends_with("Input/output error"));
    assert!(rival.finish().is_empty());
    assert_eq!(
        fs::read_to_string(volume.host.join("lock")).unwrap(),
        "late\n"
    );
}

#[test]
#[ignore = "needs root"]
fn a_hold_sends_what_is_mapped_and_then_nothing() {
    let volume = Fixture::new(Client::Own);
    fs::write(volume.host.join("mapped"), vec![0; 32 << 20]).unwrap();
    let map = "file = open('mapped', 'r+b'); view = mmap.mmap(file.fileno(), 0); view[:] = b'x' * len(view)";
    let mapper = Running::start(&volume, 0, &python(&format!("{map}\n{READY}")));
    volume.mounts[0].hold();
    assert!(fs::read(volume.host.join("mapped")).unwrap() == vec![b'x'; 32 << 20]);

    let mut writer = volume.script(0, "echo > later").spawn().unwrap();
    std::thread::sleep(Duration::from_millis(200));
    assert!(!volume.host.join("later").exists());
    volume.mounts[0].release();
    assert!(writer.wait().unwrap().success());
    assert!(volume.host.join("later").exists());
    mapper.finish();
}

#[test]
#[ignore = "needs root"]
fn a_file_that_is_deleted_or_replaced_while_open_stays_until_it_is_closed() {
    let volume = Fixture::new(Client::Own);
    let script = "mkdir d; echo one > d/a; echo two > b; exec 3<d/a 4<b; rm -r d; echo new > c; mv c b; ls -A; cat <&3; cat <&4";
    assert_eq!(volume.shell(1000, script), "b\none\ntwo\n");
    // The kernel tells of a close after the call has returned, but before any later request.
    volume.shell(0, "ls");
    assert_eq!(fs::read_dir(&volume.host).unwrap().count(), 1);
}
