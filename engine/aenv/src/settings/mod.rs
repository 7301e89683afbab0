//! Each field of [`Settings`] is a flag, an `AENV_*` variable and a line of `$AENV_HOME/config.kdl`. The first of
//! those wins. A new setting needs only its field here, and its row in `docs/cli.md`.

mod parse;
mod sources;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use aenv_block::Transport;
use aenv_dsl::Isolation;
use aenv_net::Ipv4Net;
use aenv_node::VolumeSize;
use clap::{ArgAction, Parser};

pub use self::sources::flags;

const CLIENT: &str = "Settings";
/// Read by the server when it starts, and so left out of the short help.
const SERVER: &str = "Server settings";

/// Several items in one value. Clap would take a `Vec` for a flag that is repeated.
type List<T> = Vec<T>;
/// `None` is `auto`. Clap would take an `Option` for a flag that is absent.
type AutoOr<T> = Option<T>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BackendChoice {
    Auto,
    Firecracker,
    Container,
}

/// Paths are absolute. It has no `Debug`, as it holds keys.
#[derive(Clone, Parser)]
#[command(no_binary_name = true, disable_help_flag = true, next_help_heading = SERVER)]
pub struct Settings {
    /// The folder for all state [default: /var/lib/aenv, or ~/.local/share/aenv unless root]
    #[arg(long, value_name = "DIR", required = false, help_heading = CLIENT)]
    pub home: PathBuf,
    /// The server to use [default: the home's own, started when needed]
    #[arg(long, value_name = "URL", value_parser = parse::server_url, help_heading = CLIENT)]
    pub url: Option<String>,
    /// The key to use [default: the administrator's, from the home]
    #[arg(long, value_name = "KEY", value_parser = parse::api_key, help_heading = CLIENT)]
    pub api_key: Option<String>,
    /// The project to act in, with the administrator's key
    #[arg(long, value_name = "NAME", value_parser = crate::arguments::name, help_heading = CLIENT)]
    pub project: Option<String>,

    /// Where the server listens
    #[arg(long, value_name = "ADDRESS:PORT", value_parser = parse::address, default_value = "127.0.0.1:8000")]
    pub listen: SocketAddr,
    /// auto, firecracker or container; auto keeps the one that the home has had
    #[arg(long, value_name = "NAME", value_parser = parse::backend, default_value = "auto")]
    pub backend: BackendChoice,
    /// With `vm`, the server never falls back to containers
    #[arg(long, value_name = "LEVEL", value_parser = parse::isolation)]
    pub isolation: Option<Isolation>,
    #[arg(
        long,
        value_name = "NAME",
        help = "Sandboxes' ports are served at <port>-<id>.<domain>"
    )]
    pub domain: Option<String>,
    /// A PEM certificate chain, with which the port speaks TLS
    #[arg(long, value_name = "FILE")]
    pub tls_certificate: Option<PathBuf>,
    /// That certificate's PEM key
    #[arg(long, value_name = "FILE")]
    pub tls_key: Option<PathBuf>,
    /// Private ranges that every sandbox may reach
    #[arg(long, value_name = "CIDR,…", value_parser = parse::private_ranges, default_value = "")]
    pub open_ranges: List<Ipv4Net>,
    /// The nameservers that sandboxes' queries go to [default: the host's]
    #[arg(long, value_name = "ADDRESS,…", value_parser = parse::resolvers, default_value = "")]
    pub resolvers: List<SocketAddr>,

    /// The kernel of microVMs
    #[arg(long, value_name = "FILE")]
    pub kernel: Option<PathBuf>,
    /// The Firecracker program
    #[arg(long, value_name = "FILE")]
    pub firecracker: Option<PathBuf>,
    /// Where `setup` finds Firecracker's releases [default: its makers' own]
    #[arg(long, value_name = "URL")]
    pub firecracker_mirror: Option<String>,
    /// The CRIU program
    #[arg(long, value_name = "FILE")]
    pub criu: Option<PathBuf>,
    /// Where downloads are kept; homes may share it
    #[arg(long, value_name = "DIR", default_value = "/var/cache/aenv")]
    pub cache_dir: PathBuf,
    /// auto, ublk or fuse: how layers are shown to the kernel
    #[arg(long, value_name = "NAME", value_parser = parse::block_transport, default_value = "auto")]
    pub block_transport: AutoOr<Transport>,
    /// How long a sandbox may stay silent before it is stopped
    #[arg(long, value_name = "DURATION", value_parser = parse::timeout, default_value = "5m")]
    pub hang_timeout: Duration,
    /// Let the kernel merge containers' equal pages, which leaks timing
    #[arg(long, value_name = "on|off", value_parser = parse::on_or_off, action = ArgAction::Set, default_value = "off")]
    pub merge_pages: bool,
    /// The most disks to make for containers ahead of time
    #[arg(long, value_name = "N", value_parser = parse::count::<usize>, default_value = "256")]
    pub spare_disks: usize,

    /// How many sandboxes may run at once [default: as many as the host has room for]
    #[arg(long, value_name = "N", value_parser = parse::count::<u64>)]
    pub max_sandboxes: Option<u64>,
    /// The memory that starts leave free [default: an eighth, from 256MiB to 1GiB]
    #[arg(long = "reserve-memory", value_name = "SIZE", value_parser = aenv_dsl::parse_size)]
    pub reserve_memory_mib: Option<u64>,
    /// The room on the home's disk below which nothing starts
    #[arg(long = "reserve-disk", value_name = "SIZE", value_parser = aenv_dsl::parse_size, default_value = "256MiB")]
    pub reserve_disk_mib: u64,
    /// The most that a volume may hold, or `unlimited` [default: a quarter of the disk]
    #[arg(long, value_name = "SIZE", value_parser = parse::volume_size)]
    pub volume_size: Option<VolumeSize>,
    /// What each sandbox may read and write of its disk in a second [default: no limit]
    #[arg(long, value_name = "SIZE", value_parser = parse::bandwidth)]
    pub disk_bandwidth: Option<u64>,
    /// What each sandbox may send in a second, and what it may receive [default: no limit]
    #[arg(long, value_name = "SIZE", value_parser = parse::bandwidth)]
    pub network_bandwidth: Option<u64>,
    /// The OpenTelemetry collector that gets traces, by OTLP over HTTP
    #[arg(long, value_name = "URL", value_parser = parse::collector_url)]
    pub otlp_endpoint: Option<String>,

    /// Where Debian packages come from
    #[arg(long, value_name = "URL")]
    pub debian_mirror: Option<String>,
    /// A buildkitd that builds Dockerfiles, in place of a sandbox
    #[arg(long, value_name = "ADDRESS", value_parser = parse::daemon_address)]
    pub buildkit_host: Option<String>,
    /// A Docker engine that does so
    #[arg(long, value_name = "ADDRESS", value_parser = parse::daemon_address)]
    pub docker_host: Option<String>,
    /// Registries' credentials [default: config.json in $DOCKER_CONFIG or ~/.docker]
    #[arg(long, value_name = "FILE")]
    pub docker_config: Option<PathBuf>,
    /// Mirrors to try before a registry
    #[arg(long, value_name = "REGISTRY=URL,…", value_parser = parse::mirrors, default_value = "")]
    pub registry_mirrors: parse::Mirrors,
    /// Authorities to trust beside the system's, in PEM
    #[arg(long, value_name = "FILE")]
    pub registry_ca: Option<PathBuf>,
    /// Registries that have no TLS
    #[arg(long, value_name = "REGISTRY,…", value_parser = parse::registries, default_value = "")]
    pub plain_http: List<String>,
    /// How long a registry or S3 may stay silent
    #[arg(long, value_name = "DURATION", value_parser = parse::timeout, default_value = "30s")]
    pub registry_timeout: Duration,
    /// The key of a sandbox's metadata that gives its image, when no template is named
    #[arg(long, value_name = "KEY")]
    pub image_metadata_key: Option<String>,
    /// How long an image that was started by its reference is kept unused
    #[arg(long, value_name = "DURATION", value_parser = parse::timeout, default_value = "24h")]
    pub image_retention: Duration,
    /// Registries whose overlaybd images are trusted, and read on demand
    #[arg(long, value_name = "REGISTRY,…", value_parser = parse::words, default_value = "")]
    pub overlaybd_registries: List<String>,
    /// s3://BUCKET/PREFIX, where layers are kept, shared and read from on demand
    #[arg(long, value_name = "URL", value_parser = parse::bucket_url)]
    pub object_store: Option<String>,
    /// The S3 server, perhaps with KEY:SECRET@ [default: from the AWS_* variables]
    #[arg(long, value_name = "URL", value_parser = parse::s3_endpoint)]
    pub s3_endpoint: Option<String>,
    /// The most disk that layers read on demand may take
    #[arg(long = "cache-size", value_name = "SIZE", value_parser = parse::cache_bytes, default_value = "20GiB")]
    pub cache_bytes: u64,
    /// With less free, what nothing uses is removed [default: 5%, at most 10GiB]
    #[arg(long = "min-free-disk", value_name = "SIZE", value_parser = parse::bytes)]
    pub min_free_bytes: Option<u64>,

    /// What was set, as it was written, for a server that this process starts.
    #[arg(skip)]
    written: sources::Values,
}
