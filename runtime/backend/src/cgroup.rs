//! A cgroup for each sandbox, on v2 or on v1's separate hierarchies.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use tokio::time::Instant;

const MOUNT: &str = "/sys/fs/cgroup";
const V1_CONTROLLERS: [&str; 5] = ["memory", "cpu", "cpuacct", "pids", "freezer"];
/// On v1 only a cgroup that was given processors has a folder here, since an empty cpuset takes no process.
const CPUSET: &str = "cpuset";
/// Nor has any but a delegated one a folder here. aenv sets nothing in it, but runc insists on it.
const DEVICES: &str = "devices";
const V1_MEMORY_NAMES: [(&str, &str); 6] = [
    ("rss", "anon"),
    ("rss_huge", "anon_thp"),
    ("cache", "file"),
    ("mapped_file", "file_mapped"),
    ("dirty", "file_dirty"),
    ("writeback", "file_writeback"),
];
const CPU_PERIOD_MICROS: u64 = 100_000;
const SLOWED_QUOTA_MICROS: u64 = CPU_PERIOD_MICROS / 5;
const DEADLINE: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub cpus: u32,
    pub memory_bytes: u64,
    pub processes: u64,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct CgroupUsage {
    pub cpu: Duration,
    pub memory_bytes: u64,
    pub cache_bytes: u64,
    pub oom_kills: u64,
    pub refused_forks: u64,
}

/// In bytes.
pub struct CgroupMemory {
    pub limit: u64,
    pub charged: u64,
    /// Those of `memory.stat`, under the names that v2 gives them.
    pub counters: Counters,
}

pub struct Counters(HashMap<String, u64>);

impl Counters {
    /// One that the kernel does not keep is zero.
    pub fn get(&self, name: &str) -> u64 {
        self.0.get(name).copied().unwrap_or(0)
    }
}

/// The parent of one home's cgroups.
#[derive(Clone, Debug)]
pub struct Cgroups {
    unified: bool,
    name: String,
}

#[derive(Clone, Debug)]
pub struct Cgroup {
    unified: bool,
    /// Relative to each hierarchy.
    path: PathBuf,
}

/// The ways in that skip a host-wide lock.
pub enum CgroupEntry {
    /// On v2 a process is born inside.
    Directory(OwnedFd),
    /// On v1 its one thread writes `0` to each of these.
    Tasks(Vec<OwnedFd>),
}

impl Cgroups {
    /// The name comes from the home's path, so that homes keep apart.
    pub fn open(home: &Path) -> Result<Self> {
        // FNV-1a: stable across releases, unlike the standard hasher.
        let bytes = home.as_os_str().as_encoded_bytes().iter();
        let hash = bytes.fold(0xcbf2_9ce4_8422_2325_u64, |hash, byte| {
            (hash ^ u64::from(*byte)).wrapping_mul(0x100_0000_01b3)
        });
        let cgroups = Self {
            unified: Self::host_is_unified(),
            name: format!("aenv-{hash:016x}"),
        };
        let parent = cgroups.get("");
        parent.make()?;
        if cgroups.unified {
            vacate_namespace_root()?;
            for directory in [Path::new(MOUNT), &parent.directory("")] {
                write(
                    &directory.join("cgroup.subtree_control"),
                    "+cpu +memory +pids",
                )?;
            }
        }
        Ok(cgroups)
    }

    /// The cgroups that [`Cgroups::open`] made in another process, which gave its [`Cgroups::name`].
    pub fn named(name: &str) -> Self {
        Self {
            unified: Self::host_is_unified(),
            name: name.to_owned(),
        }
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    /// Comes before any [`Cgroup::add_cpuset`].
    pub fn enable_cpusets(&self) -> Result<()> {
        let parent = self.get("").directory(CPUSET);
        if self.unified {
            let enable =
                |directory: &Path| write(&directory.join("cgroup.subtree_control"), "+cpuset");
            return enable(Path::new(MOUNT)).and_then(|()| enable(&parent));
        }
        let top = Path::new(MOUNT).join(CPUSET);
        for name in ["cpuset.mems", "cpuset.cpus"] {
            let all = fs::read_to_string(top.join(name))
                .with_context(|| format!("reading {}", top.display()))?;
            fs::create_dir_all(&parent)?;
            write(&parent.join(name), all.trim())?;
        }
        Ok(())
    }

    pub fn host_is_unified() -> bool {
        Path::new(MOUNT).join("cgroup.controllers").exists()
    }

    pub fn create(&self, name: &str, limits: Limits) -> Result<Cgroup> {
        let cgroup = self.get(name);
        let made = cgroup.make().and_then(|()| cgroup.limit(limits));
        if made.is_err() {
            let _ = cgroup.try_remove();
        }
        made.map(|()| cgroup)
    }

    pub fn get(&self, name: &str) -> Cgroup {
        Cgroup {
            unified: self.unified,
            path: Path::new(&self.name).join(name),
        }
    }

    pub fn list(&self) -> Vec<String> {
        let entries = self
            .get("")
            .directories()
            .into_iter()
            .flat_map(fs::read_dir)
            .flatten()
            .flatten();
        let directories = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
        let mut names: Vec<_> = directories
            .filter_map(|entry| entry.file_name().into_string().ok())
            .collect();
        names.sort();
        names.dedup();
        names
    }

    /// Destroys every cgroup of the home, and the parent.
    pub async fn close(&self) -> Result<()> {
        for name in self.list() {
            self.get(&name).destroy().await?;
        }
        self.get("").destroy().await
    }
}

impl Cgroup {
    pub fn name(&self) -> &str {
        self.path
            .file_name()
            .and_then(|name| name.to_str())
            .unwrap_or_default()
    }

    pub fn limit(&self, limits: Limits) -> Result<()> {
        self.set_cpu_quota(u64::from(limits.cpus) * CPU_PERIOD_MICROS)?;
        if self.unified {
            write(
                &self.file("memory", "memory.max"),
                &limits.memory_bytes.to_string(),
            )?;
        } else {
            write(
                &self.file("memory", "memory.limit_in_bytes"),
                &limits.memory_bytes.to_string(),
            )?;
        }
        // A kernel without swap lacks the file.
        let _ = write(
            &self.file(
                "memory",
                if self.unified {
                    "memory.swap.max"
                } else {
                    "memory.swappiness"
                },
            ),
            "0",
        );
        write(
            &self.file("pids", "pids.max"),
            &limits.processes.to_string(),
        )
    }

    /// Leaves it a fifth of one processor.
    pub fn slow_down(&self) -> Result<()> {
        self.set_cpu_quota(SLOWED_QUOTA_MICROS)
    }

    /// Undoes [`Self::slow_down`], if that was done.
    pub fn speed_up(&self, cpus: u32) -> Result<()> {
        if self.cpus() == 0 {
            self.set_cpu_quota(u64::from(cpus) * CPU_PERIOD_MICROS)
        } else {
            Ok(())
        }
    }

    fn set_cpu_quota(&self, micros: u64) -> Result<()> {
        match self.unified {
            true => write(
                &self.file("cpu", "cpu.max"),
                &format!("{micros} {CPU_PERIOD_MICROS}"),
            ),
            false => write(&self.file("cpu", "cpu.cfs_quota_us"), &micros.to_string()),
        }
    }

    /// Keeps the cgroup to these processors. It comes before the first process.
    pub fn add_cpuset(&self, processors: &[usize]) -> Result<()> {
        if !self.unified {
            let directory = self.directory(CPUSET);
            fs::create_dir_all(&directory)
                .with_context(|| format!("making the cgroup {}", directory.display()))?;
            // The parent balances for all. With this on, each change would have the kernel go through every cpuset.
            write(&directory.join("cpuset.sched_load_balance"), "0")?;
            let nodes = fs::read_to_string(directory.with_file_name("cpuset.mems"))?;
            write(&directory.join("cpuset.mems"), nodes.trim())?;
        }
        self.move_to(processors)
    }

    pub fn move_to(&self, processors: &[usize]) -> Result<()> {
        let numbers: Vec<_> = processors.iter().map(usize::to_string).collect();
        write(&self.file(CPUSET, "cpuset.cpus"), &numbers.join(","))
    }

    /// In order. Empty if it was given none.
    pub fn processors(&self) -> Vec<usize> {
        let list = self.read(CPUSET, "cpuset.cpus");
        let range = |text: &str| {
            let (first, last) = text.split_once('-').unwrap_or((text, text));
            Some(first.parse::<usize>().ok()?..=last.parse().ok()?)
        };
        list.trim().split(',').filter_map(range).flatten().collect()
    }

    /// Lets a user make cgroups below this one. Its own limits stay the host's to set.
    pub fn delegate(&self, user: u32) -> Result<()> {
        if self.unified {
            write(&self.file("", "cgroup.max.descendants"), "4096")?;
            write(&self.file("", "cgroup.max.depth"), "16")?;
        } else {
            fs::create_dir_all(self.directory(DEVICES))?;
        }
        let names = [
            "",
            "tasks",
            "cgroup.procs",
            "cgroup.threads",
            "cgroup.subtree_control",
        ];
        let paths = self
            .all_directories()
            .flat_map(|it| names.map(|name| it.join(name)));
        for path in paths.filter(|path| path.exists()) {
            std::os::unix::fs::chown(&path, Some(user), Some(user))
                .with_context(|| format!("handing over {}", path.display()))?;
        }
        Ok(())
    }

    pub fn entry(&self) -> Result<CgroupEntry> {
        if self.unified {
            let directory = self.directory("");
            return Ok(CgroupEntry::Directory(
                File::open(&directory)
                    .context(directory.display().to_string())?
                    .into(),
            ));
        }
        let open = |directory: PathBuf| {
            let path = directory.join("tasks");
            File::options()
                .write(true)
                .open(&path)
                .map(OwnedFd::from)
                .with_context(|| path.display().to_string())
        };
        self.all_directories()
            .map(open)
            .collect::<Result<_>>()
            .map(CgroupEntry::Tasks)
    }

    /// Those of the cgroups below it too.
    pub fn processes(&self) -> Vec<i32> {
        let read = |it: PathBuf| fs::read_to_string(it.join("cgroup.procs")).unwrap_or_default();
        let text: String = with_descendants(&self.directory("pids"))
            .map(read)
            .collect();
        text.lines().filter_map(|line| line.parse().ok()).collect()
    }

    /// Returns once every process has stopped.
    pub async fn freeze(&self) -> Result<()> {
        let (state, frozen) = if self.unified {
            ("cgroup.events", "frozen 1")
        } else {
            ("freezer.state", "FROZEN")
        };
        self.begin_freezing()?;
        let deadline = Instant::now() + DEADLINE;
        while !fs::read_to_string(self.file("freezer", state))?.contains(frozen) {
            if Instant::now() > deadline {
                self.thaw()?;
                bail!("the sandbox's processes did not stop within {DEADLINE:?}");
            }
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
        Ok(())
    }

    pub fn begin_freezing(&self) -> Result<()> {
        match self.unified {
            true => write(&self.file("freezer", "cgroup.freeze"), "1"),
            false => write(&self.file("freezer", "freezer.state"), "FROZEN"),
        }
    }

    pub fn is_frozen(&self) -> bool {
        let name = if self.unified {
            "cgroup.freeze"
        } else {
            "freezer.self_freezing"
        };
        fs::read_to_string(self.file("freezer", name)).is_ok_and(|flag| flag.trim() == "1")
    }

    pub fn thaw(&self) -> Result<()> {
        match self.unified {
            true => write(&self.file("freezer", "cgroup.freeze"), "0"),
            false => write(&self.file("freezer", "freezer.state"), "THAWED"),
        }
    }

    /// What its processes have written that is still only in the page cache.
    pub fn dirty_bytes(&self) -> u64 {
        let key = if self.unified {
            "file_dirty"
        } else {
            "total_dirty"
        };
        self.counters("memory", "memory.stat").get(key)
    }

    pub fn usage(&self) -> CgroupUsage {
        let number = |controller, name| self.number(controller, name);
        let field = |controller, name, key| self.counters(controller, name).get(key);
        let cpu = self.cpu_time();
        let refused_forks = field("pids", "pids.events", "max");
        if self.unified {
            CgroupUsage {
                cpu,
                memory_bytes: number("memory", "memory.current"),
                cache_bytes: field("memory", "memory.stat", "file"),
                oom_kills: field("memory", "memory.events", "oom_kill"),
                refused_forks,
            }
        } else {
            CgroupUsage {
                cpu,
                memory_bytes: number("memory", "memory.usage_in_bytes"),
                cache_bytes: field("memory", "memory.stat", "cache"),
                oom_kills: field("memory", "memory.oom_control", "oom_kill"),
                refused_forks,
            }
        }
    }

    pub fn cpu_time(&self) -> Duration {
        match self.unified {
            true => Duration::from_micros(self.counters("cpu", "cpu.stat").get("usage_usec")),
            false => Duration::from_nanos(self.number("cpuacct", "cpuacct.usage")),
        }
    }

    /// The part of [`Cgroup::cpu_time`] that was spent in the kernel.
    pub fn system_time(&self) -> Duration {
        match self.unified {
            true => Duration::from_micros(self.counters("cpu", "cpu.stat").get("system_usec")),
            false => {
                Duration::from_millis(10 * self.counters("cpuacct", "cpuacct.stat").get("system"))
            }
        }
    }

    /// The processors' worth of time that it may use.
    pub fn cpus(&self) -> usize {
        let quota = self.number(
            "cpu",
            if self.unified {
                "cpu.max"
            } else {
                "cpu.cfs_quota_us"
            },
        );
        (quota / CPU_PERIOD_MICROS) as usize
    }

    pub fn memory(&self) -> CgroupMemory {
        let number = |name| self.number("memory", name);
        let mut counters = self.counters("memory", "memory.stat");
        if self.unified {
            return CgroupMemory {
                limit: number("memory.max"),
                charged: number("memory.current"),
                counters,
            };
        }
        for (old, new) in V1_MEMORY_NAMES {
            counters
                .0
                .insert(new.to_owned(), counters.get(&format!("total_{old}")));
        }
        // v1 does not say what the kernel's share is for. When it is large, it is the cache of names and inodes.
        counters.0.insert(
            "slab_reclaimable".to_owned(),
            number("memory.kmem.usage_in_bytes"),
        );
        CgroupMemory {
            limit: number("memory.limit_in_bytes"),
            charged: number("memory.usage_in_bytes"),
            counters,
        }
    }

    /// Kills whatever is inside and removes the cgroup. One that is already gone is no error.
    pub async fn destroy(&self) -> Result<()> {
        let deadline = Instant::now() + DEADLINE;
        while let Err(error) = self.try_remove() {
            if error.kind() != io::ErrorKind::ResourceBusy || Instant::now() > deadline {
                return Err(error)
                    .with_context(|| format!("removing the cgroup {}", self.path.display()));
            }
            for pid in self
                .processes()
                .into_iter()
                .filter_map(rustix::process::Pid::from_raw)
            {
                let _ = rustix::process::kill_process(pid, rustix::process::Signal::KILL);
            }
            // On v1 a frozen process cannot die.
            for directory in with_descendants(&self.directory("freezer")).filter(|_| !self.unified)
            {
                let _ = write(&directory.join("freezer.state"), "THAWED");
            }
            tokio::time::sleep(Duration::from_millis(2)).await;
        }
        Ok(())
    }

    fn make(&self) -> Result<()> {
        self.directories().iter().try_for_each(|directory| {
            fs::create_dir_all(directory)
                .with_context(|| format!("making the cgroup {}", directory.display()))
        })
    }

    fn try_remove(&self) -> io::Result<()> {
        let remove = |directory: &Path| match fs::remove_dir(directory) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            result => result,
        };
        self.all_directories().try_for_each(|directory| {
            remove(&directory)
                .or_else(|_| with_descendants(&directory).try_for_each(|it| remove(&it)))
        })
    }

    /// Those that only some cgroups have come first, since only the others get a cgroup listed.
    fn all_directories(&self) -> impl Iterator<Item = PathBuf> {
        let optional = [CPUSET, DEVICES].map(|controller| self.directory(controller));
        let present = optional
            .into_iter()
            .filter(|it| !self.unified && it.exists());
        present.chain(self.directories())
    }

    fn directories(&self) -> Vec<PathBuf> {
        let controllers: &[&str] = if self.unified { &[""] } else { &V1_CONTROLLERS };
        controllers
            .iter()
            .map(|controller| self.directory(controller))
            .collect()
    }

    /// On v2 all controllers have the same.
    pub fn directory(&self, controller: &str) -> PathBuf {
        Path::new(MOUNT)
            .join(if self.unified { "" } else { controller })
            .join(&self.path)
    }

    fn file(&self, controller: &str, name: &str) -> PathBuf {
        self.directory(controller).join(name)
    }

    fn read(&self, controller: &str, name: &str) -> String {
        fs::read_to_string(self.file(controller, name)).unwrap_or_default()
    }

    /// The first in the file, or zero.
    fn number(&self, controller: &str, name: &str) -> u64 {
        self.read(controller, name)
            .split_whitespace()
            .next()
            .and_then(|word| word.parse().ok())
            .unwrap_or(0)
    }

    fn counters(&self, controller: &str, name: &str) -> Counters {
        let text = self.read(controller, name);
        let pairs = text.lines().filter_map(|line| line.split_once(' '));
        Counters(
            pairs
                .filter_map(|(key, value)| Some((key.to_owned(), value.parse().ok()?)))
                .collect(),
        )
    }
}

/// The deepest first.
fn with_descendants(directory: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    // A folder has two links, and one more for each folder in it.
    let has_children = fs::metadata(directory).is_ok_and(|status| status.nlink() > 2);
    let depth = if has_children { usize::MAX } else { 0 };
    let walk = walkdir::WalkDir::new(directory)
        .max_depth(depth)
        .contents_first(true);
    let folders = walk
        .into_iter()
        .flatten()
        .filter(|it| it.file_type().is_dir());
    folders.map(walkdir::DirEntry::into_path)
}

/// Inside a container the top cgroup is not the true root, so it cannot hand its controllers down while it has processes.
fn vacate_namespace_root() -> Result<()> {
    let top = Path::new(MOUNT);
    let leaf = Path::new(MOUNT).join("init");
    // The true root has no such file.
    if !top.join("cgroup.type").exists() {
        return Ok(());
    }
    // A process may fork as it is moved, so this looks more than once.
    for _ in 0..8 {
        for pid in fs::read_to_string(top.join("cgroup.procs"))?.lines() {
            fs::create_dir_all(&leaf)
                .with_context(|| format!("making the cgroup {}", leaf.display()))?;
            let _ = write(&leaf.join("cgroup.procs"), pid);
        }
    }
    Ok(())
}

fn write(path: &Path, value: &str) -> Result<()> {
    fs::write(path, value).with_context(|| format!("writing {value} to {}", path.display()))
}
