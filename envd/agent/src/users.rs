//! Users and groups, read straight from `/etc`: a static glibc cannot load its name services.

use std::fs::OpenOptions;
use std::io::Read;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Component, Path, PathBuf};

use crate::error::{Code, Failure, Result};

const MAX_CONFIG_FILE: u64 = 16 << 20;

#[derive(Clone, Debug, PartialEq)]
pub struct User {
    pub name: String,
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
    pub home: PathBuf,
    pub shell: Option<PathBuf>,
}

impl User {
    /// Makes a path absolute. Relative paths and `~` start at the home.
    pub fn resolve(&self, path: &str) -> PathBuf {
        self.resolve_from(&self.home, path)
    }

    pub fn resolve_from(&self, base: &Path, path: &str) -> PathBuf {
        let joined = match Path::new(path).strip_prefix("~") {
            Ok(rest) => self.home.join(rest),
            Err(_) => base.join(path),
        };
        let mut clean = PathBuf::from("/");
        for component in joined.components() {
            match component {
                Component::Normal(name) => clean.push(name),
                Component::ParentDir => drop(clean.pop()),
                _ => {}
            }
        }
        clean
    }
}

/// A file that the guest may have replaced with anything. Missing or unreadable, it is empty.
pub fn read_config(path: &str) -> Vec<u8> {
    let mut bytes = Vec::new();
    if let Ok(file) = OpenOptions::new()
        .read(true)
        .custom_flags(libc::O_NONBLOCK)
        .open(path)
    {
        let _ = file.take(MAX_CONFIG_FILE).read_to_end(&mut bytes);
    }
    bytes
}

pub struct Accounts {
    passwd: String,
    group: String,
}

/// A line of `/etc/passwd` or `/etc/group`.
struct Record<'a> {
    name: &'a str,
    id: u32,
    rest: Vec<&'a str>,
}

fn records(file: &str) -> impl Iterator<Item = Record<'_>> {
    file.lines().filter_map(|line| {
        let mut fields = line.split(':');
        Some(Record {
            name: fields.next()?,
            id: fields.nth(1)?.parse().ok()?,
            rest: fields.collect(),
        })
    })
}

fn name_of(file: &str, id: u32) -> String {
    match records(file).find(|record| record.id == id) {
        Some(record) => record.name.to_owned(),
        None if id == 0 => "root".to_owned(),
        None => id.to_string(),
    }
}

fn id_of(file: &str, name: &str) -> Option<u32> {
    let listed = records(file)
        .find(|record| record.name == name)
        .map(|record| record.id);
    // To the kernel, the largest id means "leave it as it is".
    listed
        .or_else(|| name.parse().ok())
        .or((name == "root").then_some(0))
        .filter(|id| *id != u32::MAX)
}

impl Accounts {
    pub fn read() -> Self {
        let text = |path| String::from_utf8_lossy(&read_config(path)).into_owned();
        Self {
            passwd: text("/etc/passwd"),
            group: text("/etc/group"),
        }
    }

    /// Takes a name or a number, either with `:group`. As in Docker, a number needs no account and then has group 0.
    pub fn user(&self, spec: &str) -> Result<User> {
        let unknown = |what, name| {
            Failure::new(
                Code::Unauthenticated,
                format!("the sandbox has no {what} '{name}'"),
            )
        };
        let (name, group) = spec.split_once(':').unwrap_or((spec, ""));
        let uid = id_of(&self.passwd, name).ok_or_else(|| unknown("user", name))?;
        let account = records(&self.passwd).find(|record| record.name == name);
        let account = account.or_else(|| records(&self.passwd).find(|record| record.id == uid));
        let field = |index: usize| {
            account
                .as_ref()?
                .rest
                .get(index)
                .copied()
                .filter(|field| !field.is_empty())
        };
        let name = account
            .as_ref()
            .map_or_else(|| self.user_name(uid), |account| account.name.to_owned());

        let gid = match group {
            "" => field(0).and_then(|gid| gid.parse().ok()).unwrap_or(0),
            _ => self
                .group_id(group)
                .ok_or_else(|| unknown("group", group))?,
        };
        let is_member = |group: &Record| {
            group
                .rest
                .first()
                .is_some_and(|list| list.split(',').any(|it| it == name))
        };
        let mut groups = vec![gid];
        groups.extend(
            records(&self.group)
                .filter(is_member)
                .map(|group| group.id)
                .filter(|id| *id != gid),
        );
        let home = Path::new("/").join(field(2).unwrap_or(if uid == 0 { "root" } else { "" }));
        Ok(User {
            uid,
            gid,
            groups,
            home,
            shell: field(3).map(PathBuf::from),
            name,
        })
    }

    pub fn user_name(&self, uid: u32) -> String {
        name_of(&self.passwd, uid)
    }

    pub fn group_name(&self, gid: u32) -> String {
        name_of(&self.group, gid)
    }

    pub fn group_id(&self, name: &str) -> Option<u32> {
        id_of(&self.group, name)
    }

    pub fn has_user(&self, name: &str) -> bool {
        records(&self.passwd).any(|record| record.name == name)
    }

    /// The first ordinary id that is neither a user's nor a group's.
    pub fn free_id(&self) -> Option<u32> {
        let taken: Vec<_> = records(&self.passwd)
            .chain(records(&self.group))
            .map(|record| record.id)
            .collect();
        (1000..60_000).find(|id| !taken.contains(id))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn accounts() -> Accounts {
        Accounts {
            passwd: "junk\nann:x:1000:1001::/home/ann:/bin/zsh\n".into(),
            group: "sudo:x:27:bob,ann\nstaff:x:50:anna\nann:x:1001:\n".into(),
        }
    }

    #[test]
    fn users_are_names_or_numbers_with_an_optional_group() {
        let ids = |spec| {
            accounts()
                .user(spec)
                .map(|user| (user.name, user.uid, user.groups))
                .ok()
        };
        assert_eq!(ids("ann"), Some(("ann".into(), 1000, vec![1001, 27])));
        assert_eq!(ids("1000"), ids("ann"));
        assert_eq!(ids("ann:staff"), Some(("ann".into(), 1000, vec![50, 27])));
        assert_eq!(ids("7:8"), Some(("7".into(), 7, vec![8])));
        assert_eq!(ids("root"), Some(("root".into(), 0, vec![0])));
        for unknown in ["bob", "ann:wheel", "-1", "4294967295"] {
            assert_eq!(ids(unknown), None, "{unknown}");
        }
        assert_eq!(accounts().free_id(), Some(1002));
    }

    #[test]
    fn paths_start_at_the_home() {
        let ann = accounts().user("ann").unwrap();
        let cases = [
            ("", "/home/ann"),
            ("~/a/", "/home/ann/a"),
            ("~a", "/home/ann/~a"),
            ("../../../x/./y", "/x/y"),
        ];
        for (path, expected) in cases {
            assert_eq!(ann.resolve(path).to_str(), Some(expected));
        }
    }
}
