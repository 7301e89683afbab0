//! Each setting is a flag, an `AENV_*` variable and a line of `$AENV_HOME/config.kdl`. The first of those wins.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, ToSocketAddrs};
use std::path::{Path, PathBuf};
use std::time::Duration;

use aenv_block::Transport;
use aenv_dsl::Isolation;
use aenv_image::ImagesConfig;
use aenv_net::Ipv4Net;
use aenv_node::VolumeSize;
use anyhow::{Context, Result, anyhow};
use clap::{Arg, ArgMatches};

struct Setting {
    name: &'static str,
    value: &'static str,
    help: &'static str,
    /// Read by the server when it starts, and so left out of the short help.
    for_server: bool,
}

const fn client(name: &'static str, value: &'static str, help: &'static str) -> Setting {
    Setting { name, value, help, for_server: false }
}

const fn server(name: &'static str, value: &'static str, help: &'static str) -> Setting {
    Setting { name, value, help, for_server: true }
}

const SETTINGS: &[Setting] = &[
    client("home", "DIR", "The folder for all state [default: /var/lib/aenv, or ~/.local/share/aenv unless root]"),
    client("url", "URL", "The server to use [default: the home's own, started when needed]"),
    client("api-key", "KEY", "The key to use [default: the administrator's, from the home]"),
    client("project", "NAME", "The project to act in, with the administrator's key"),
    server("listen", "ADDRESS:PORT", "Where the server listens [default: 127.0.0.1:8000]"),
    server(
        "backend",
        "NAME",
        "auto, firecracker or container; auto keeps the one that the home has had [default: auto]",
    ),
    server("isolation", "LEVEL", "With `vm`, the server never falls back to containers"),
    server("domain", "NAME", "Sandboxes' ports are served at <port>-<id>.<domain>"),
    server("tls-certificate", "FILE", "A PEM certificate chain, with which the port speaks TLS"),
    server("tls-key", "FILE", "That certificate's PEM key"),
    server("open-ranges", "CIDR,…", "Private ranges that every sandbox may reach"),
    server("resolvers", "ADDRESS,…", "The nameservers that sandboxes' queries go to [default: the host's]"),
    server("kernel", "FILE", "The kernel of microVMs"),
    server("firecracker", "FILE", "The Firecracker program"),
    server("firecracker-mirror", "URL", "Where `setup` finds Firecracker's releases [default: its makers' own]"),
    server("criu", "FILE", "The CRIU program"),
    server("cache-dir", "DIR", "Where downloads are kept; homes may share it [default: /var/cache/aenv]"),
    server("block-transport", "NAME", "auto, ublk or fuse: how layers are shown to the kernel [default: auto]"),
    server("hang-timeout", "DURATION", "How long a sandbox may stay silent before it is stopped [default: 5m]"),
    server("merge-pages", "on|off", "Let the kernel merge containers' equal pages, which leaks timing [default: off]"),
    server("spare-disks", "N", "The most disks to make for containers ahead of time [default: 256]"),
    server("max-sandboxes", "N", "How many sandboxes may run at once [default: as many as the host has room for]"),
    server("reserve-memory", "SIZE", "The memory that starts leave free [default: an eighth, from 256MiB to 1GiB]"),
    server("reserve-disk", "SIZE", "The room on the home's disk below which nothing starts [default: 256MiB]"),
    server("volume-size", "SIZE", "The most that a volume may hold, or `unlimited` [default: a quarter of the disk]"),
    server("debian-mirror", "URL", "Where Debian packages come from"),
    server("buildkit-host", "ADDRESS", "The buildkitd that builds Dockerfiles [default: $BUILDKIT_HOST]"),
    server("docker-host", "ADDRESS", "The Docker engine that builds them otherwise [default: $DOCKER_HOST]"),
    server("docker-config", "FILE", "Registries' credentials [default: config.json in $DOCKER_CONFIG or ~/.docker]"),
    server("registry-mirrors", "REGISTRY=URL,…", "Mirrors to try before a registry"),
    server("registry-ca", "FILE", "Authorities to trust beside the system's, in PEM"),
    server("plain-http", "REGISTRY,…", "Registries that have no TLS"),
    server("registry-timeout", "DURATION", "How long a registry or S3 may stay silent [default: 30s]"),
    server("overlaybd-registries", "REGISTRY,…", "Registries whose overlaybd images are trusted, and read on demand"),
    server("object-store", "URL", "s3://BUCKET/PREFIX, where layers are kept, shared and read from on demand"),
    server("s3-endpoint", "URL", "The S3 server, perhaps with KEY:SECRET@ [default: from the AWS_* variables]"),
    server("cache-size", "SIZE", "The most disk that layers read on demand may take [default: 20GiB]"),
    server("min-free-disk", "SIZE", "With less free, what nothing uses is removed [default: 5%, at most 10GiB]"),
];

const PATHS: &[&str] = &[
    "home",
    "kernel",
    "firecracker",
    "criu",
    "cache-dir",
    "tls-certificate",
    "tls-key",
    "docker-config",
    "registry-ca",
];

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum BackendChoice {
    #[default]
    Auto,
    Firecracker,
    Container,
}

/// Paths are absolute. It has no `Debug`, as it holds a key.
#[derive(Clone)]
pub struct Settings {
    pub home: PathBuf,
    /// Without a last `/`.
    pub url: Option<String>,
    pub api_key: Option<String>,
    pub project: Option<String>,
    pub listen: SocketAddr,
    pub backend: BackendChoice,
    pub isolation: Option<Isolation>,
    pub domain: Option<String>,
    pub tls_certificate: Option<PathBuf>,
    pub tls_key: Option<PathBuf>,
    pub open_ranges: Vec<Ipv4Net>,
    pub resolvers: Vec<SocketAddr>,
    pub kernel: Option<PathBuf>,
    pub firecracker: Option<PathBuf>,
    pub firecracker_mirror: Option<String>,
    pub criu: Option<PathBuf>,
    pub cache_dir: Option<PathBuf>,
    pub debian_mirror: Option<String>,
    pub min_free_bytes: Option<u64>,
    pub images: ImagesConfig,
    pub block_transport: Option<Transport>,
    pub hang_timeout: Duration,
    pub merge_pages: bool,
    pub spare_disks: usize,
    pub capacity: aenv_node::Capacity,
    pub volume_size: VolumeSize,
    written: Values,
}

type Values = BTreeMap<String, String>;

fn variable(name: &str) -> String {
    format!("AENV_{}", name.to_uppercase().replace('-', "_"))
}

/// The flags, which every verb takes.
pub fn flags() -> impl Iterator<Item = Arg> {
    SETTINGS.iter().map(|setting| {
        Arg::new(setting.name)
            .long(setting.name)
            .value_name(setting.value)
            .help(format!("{} [env: {}]", setting.help, variable(setting.name)))
            .help_heading(if setting.for_server { "Server settings" } else { "Settings" })
            .hide_short_help(setting.for_server)
            .global(true)
    })
}

impl Settings {
    pub fn resolve(flags: &ArgMatches) -> Result<Self> {
        let mut given = Values::new();
        for Setting { name, .. } in SETTINGS {
            let flag = flags.get_one::<String>(name).map(|value| (format!("--{name}"), value.clone()));
            let Some((origin, value)) = flag.map_or_else(|| from_environment(name), |flag| Ok(Some(flag)))? else {
                continue;
            };
            Self::check(name, &value).map_err(|why| anyhow!("{origin}: {why}"))?;
            given.insert((*name).to_owned(), absolute(name, value, Path::new(""))?);
        }
        let home = given.get("home").map_or_else(default_home, |home| Ok(home.into()))?;
        let mut values = read_config(&home)?;
        // The default home's file may move the home, and then that one's file counts too.
        let home = values.get("home").filter(|_| !given.contains_key("home")).map_or(home.clone(), PathBuf::from);
        if values.get("home").is_some_and(|moved| Path::new(moved) == home) {
            values.extend(read_config(&home)?);
        }
        values.extend(given);
        values.remove("home");
        let mut settings = Self::at(home);
        for (name, value) in values {
            settings.set(&name, &value).map_err(|why| anyhow!("{name}: {why}"))?;
            settings.written.insert(name, value);
        }
        Ok(settings)
    }

    fn at(home: PathBuf) -> Self {
        Self {
            home,
            url: None,
            api_key: None,
            project: None,
            listen: (Ipv4Addr::LOCALHOST, 8000).into(),
            backend: BackendChoice::Auto,
            isolation: None,
            domain: None,
            tls_certificate: None,
            tls_key: None,
            open_ranges: Vec::new(),
            resolvers: Vec::new(),
            kernel: None,
            firecracker: None,
            firecracker_mirror: None,
            criu: None,
            cache_dir: None,
            debian_mirror: None,
            min_free_bytes: None,
            images: ImagesConfig::new(Vec::new()),
            block_transport: None,
            hang_timeout: Duration::from_secs(300),
            merge_pages: false,
            spare_disks: 256,
            capacity: Default::default(),
            volume_size: VolumeSize::default(),
            written: Values::new(),
        }
    }

    fn check(name: &str, value: &str) -> Result<(), String> {
        Self::at(PathBuf::new()).set(name, value)
    }

    fn set(&mut self, name: &str, value: &str) -> Result<(), String> {
        let expected = |what: &str| format!("expected {what}, not {value:?}");
        match name {
            _ if value.is_empty() => return Err("the value is empty".to_owned()),
            "url" => {
                let is_http = |url: reqwest::Url| ["http", "https"].contains(&url.scheme()) && url.query().is_none();
                if !value.parse().is_ok_and(is_http) {
                    return Err(expected("a URL such as http://127.0.0.1:8000"));
                }
                self.url = Some(value.trim().trim_end_matches('/').to_owned());
            }
            "api-key" if !value.trim().bytes().all(|byte| byte.is_ascii_graphic()) => {
                return Err("a key holds only visible ASCII characters".to_owned());
            }
            "api-key" => self.api_key = Some(value.trim().to_owned()),
            "project" => self.project = Some(aenv_dsl::check_name(value).map(|()| value.to_owned())?),
            "listen" => {
                let address = value.to_socket_addrs().ok().and_then(|all| all.min());
                self.listen = address.ok_or_else(|| expected("an address and a port, such as 127.0.0.1:8000"))?;
            }
            "backend" => {
                self.backend = match value {
                    "auto" => BackendChoice::Auto,
                    "firecracker" => BackendChoice::Firecracker,
                    "container" => BackendChoice::Container,
                    _ => return Err(expected("auto, firecracker or container")),
                }
            }
            "isolation" => {
                self.isolation = Some(match value {
                    "vm" => Isolation::Vm,
                    "container" => Isolation::Container,
                    _ => return Err(expected("vm or container")),
                })
            }
            "domain" => self.domain = Some(value.to_owned()),
            "tls-certificate" => self.tls_certificate = Some(value.into()),
            "tls-key" => self.tls_key = Some(value.into()),
            "open-ranges" => {
                let range = |text: &str| text.parse().ok().or_else(|| text.parse::<Ipv4Addr>().ok().map(Ipv4Net::from));
                let ranges = list(value, |text| range(text).filter(aenv_model::is_private));
                self.open_ranges =
                    ranges.ok_or_else(|| expected("blocks inside a private range, such as 10.1.0.0/16"))?;
            }
            "resolvers" => {
                let resolver =
                    |text: &str| text.parse().ok().or_else(|| Some((text.parse::<IpAddr>().ok()?, 53).into()));
                self.resolvers = list(value, resolver).ok_or_else(|| expected("addresses, such as 10.0.0.2"))?;
            }
            "kernel" => self.kernel = Some(value.into()),
            "firecracker" => self.firecracker = Some(value.into()),
            "firecracker-mirror" => self.firecracker_mirror = Some(value.to_owned()),
            "criu" => self.criu = Some(value.into()),
            "cache-dir" => self.cache_dir = Some(value.into()),
            "debian-mirror" => self.debian_mirror = Some(value.to_owned()),
            "block-transport" => {
                self.block_transport = match value {
                    "auto" => None,
                    "ublk" => Some(Transport::Ublk),
                    "fuse" => Some(Transport::Fuse),
                    _ => return Err(expected("auto, ublk or fuse")),
                }
            }
            "merge-pages" if !["on", "off"].contains(&value) => return Err(expected("on or off")),
            "merge-pages" => self.merge_pages = value == "on",
            "spare-disks" => self.spare_disks = value.parse().map_err(|_| expected("a count"))?,
            "max-sandboxes" => self.capacity.max_sandboxes = Some(value.parse().map_err(|_| expected("a count"))?),
            "reserve-memory" => self.capacity.reserve_memory_mib = Some(aenv_dsl::parse_size(value)?),
            "reserve-disk" => self.capacity.reserve_disk_mib = aenv_dsl::parse_size(value)?,
            "volume-size" if value == "unlimited" => self.volume_size = VolumeSize::Unlimited,
            "volume-size" => {
                let mib = Some(aenv_dsl::parse_size(value)?).filter(|mib| VolumeSize::RANGE_MIB.contains(mib));
                self.volume_size = VolumeSize::Mib(mib.ok_or_else(|| expected("16MiB to 8TiB, or unlimited"))?);
            }
            "hang-timeout" => self.hang_timeout = Duration::from_secs(aenv_dsl::parse_duration(value)?.max(1)),
            "min-free-disk" => self.min_free_bytes = Some(aenv_dsl::parse_size(value)?.saturating_mul(1 << 20)),
            _ => crate::image_settings::set(&mut self.images, name, value)?,
        }
        Ok(())
    }

    /// These settings for a server of its own, in another home and on any free port.
    pub fn for_private_server(&self, home: PathBuf) -> Self {
        let mut written = self.written.clone();
        written.insert("listen".into(), "127.0.0.1:0".into());
        Self { home, url: None, api_key: None, project: None, written, ..self.clone() }
    }

    /// Gives another run of `aenv` this home and these server settings, and none of the client's.
    pub fn pass_to(&self, command: &mut std::process::Command) {
        for setting in SETTINGS {
            match self.written.get(setting.name).filter(|_| setting.for_server) {
                Some(value) => command.env(variable(setting.name), value),
                None => command.env_remove(variable(setting.name)),
            };
        }
        command.env("AENV_HOME", &self.home);
    }
}

fn list<T>(text: &str, parse: impl Fn(&str) -> Option<T>) -> Option<Vec<T>> {
    text.split([',', ' ']).filter(|item| !item.is_empty()).map(parse).collect()
}

/// The variable's name and value. An empty one counts as unset.
fn from_environment(name: &str) -> Result<Option<(String, String)>> {
    let variable = variable(name);
    let Some(value) = std::env::var_os(&variable).filter(|value| !value.is_empty()) else { return Ok(None) };
    let value = value.into_string().map_err(|_| anyhow!("{variable} is not UTF-8"))?;
    Ok(Some((variable, value)))
}

fn absolute(name: &str, value: String, base: &Path) -> Result<String> {
    if !PATHS.contains(&name) {
        return Ok(value);
    }
    let path = std::path::absolute(base.join(&value)).with_context(|| format!("cannot resolve {value:?}"))?;
    path.into_os_string().into_string().map_err(|path| anyhow!("{path:?} is not UTF-8"))
}

fn default_home() -> Result<PathBuf> {
    if nix::unistd::geteuid().is_root() {
        return Ok("/var/lib/aenv".into());
    }
    let data = std::env::var_os("XDG_DATA_HOME").map(PathBuf::from).filter(|data| data.is_absolute());
    let data = data.or_else(|| Some(std::env::home_dir()?.join(".local/share")));
    Ok(data.context("you have no home folder: set AENV_HOME")?.join("aenv"))
}

fn read_config(home: &Path) -> Result<Values> {
    let path = home.join("config.kdl");
    if !path.exists() {
        return Ok(Values::new());
    }
    let names: Vec<&str> = SETTINGS.iter().map(|setting| setting.name).collect();
    let values = aenv_dsl::load_settings(&path, &names, Settings::check)?;
    values.into_iter().map(|(name, value)| absolute(&name, value, home).map(|value| (name, value))).collect()
}
