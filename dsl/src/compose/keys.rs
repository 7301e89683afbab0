//! Every key of Compose's: read, ignored because it changes nothing in a sandbox, or refused with what to do instead.

pub(super) struct Keys {
    /// What has these keys, for messages.
    pub of: &'static str,
    pub read: &'static [&'static str],
    pub ignored: &'static [&'static str],
    /// Unless their value is `false` or empty.
    pub refused: &'static [(&'static [&'static str], &'static str)],
}

const NO_DEVICES: &str = "remove it: a sandbox has none of the host's devices, and no GPU";
const OWN_ADDRESSES: &str =
    "remove it: services find each other by name, and their addresses are not a file's to choose";
const OWN_STORAGE: &str = "remove it: each copy of the group has its own. For files that outlive it, write `mount` in the group's block";

pub(super) const FILE: Keys = Keys {
    of: "a Compose file",
    read: &[
        "services", "networks", "volumes", "configs", "secrets", "include",
    ],
    ignored: &["version", "name"],
    refused: &[(&["models"], "run the model's server as a service")],
};

pub(super) const INCLUDE: Keys = Keys {
    of: "`include`",
    read: &["path", "project_directory", "env_file"],
    ignored: &[],
    refused: &[],
};

pub(super) const SERVICE: Keys = Keys {
    of: "a service",
    read: &[
        "image",
        "build",
        "platform",
        "runtime",
        "profiles",
        "command",
        "entrypoint",
        "restart",
        "environment",
        "env_file",
        "user",
        "working_dir",
        "depends_on",
        "healthcheck",
        "volumes",
        "tmpfs",
        "configs",
        "secrets",
        "cpus",
        "mem_limit",
        "mem_reservation",
        "shm_size",
        "deploy",
        "scale",
        "networks",
        "network_mode",
        "hostname",
        "container_name",
        "links",
        "extra_hosts",
    ],
    ignored: &[
        "init",
        "tty",
        "stdin_open",
        "attach",
        "expose",
        "ports",
        "labels",
        "label_file",
        "annotations",
        "logging",
        "pull_policy",
        "pull_refresh_after",
        "stop_grace_period",
        "stop_signal",
        "cpu_shares",
        "develop",
    ],
    refused: &[
        (
            &[
                "privileged",
                "cap_add",
                "cap_drop",
                "security_opt",
                "userns_mode",
                "credential_spec",
                "isolation",
            ],
            "remove it: every sandbox has the same privileges",
        ),
        (&["devices", "device_cgroup_rules", "gpus"], NO_DEVICES),
        (
            &["pid", "ipc", "uts", "cgroup", "cgroup_parent"],
            "remove it: each service is a sandbox, and shares no namespace. Processes that must share one go in one service",
        ),
        (&["ulimits"], "run `ulimit` in the service's command"),
        (&["sysctls"], "run `sysctl` in the service's command"),
        (
            &["read_only"],
            "remove it, and give the service a `user` that cannot write",
        ),
        (&["group_add"], "add the user to the group in the image"),
        (
            &["extends"],
            "share keys through an anchor, as in `<<: *common`",
        ),
        (
            &["volumes_from"],
            "give both services the same named volume",
        ),
        (
            &["pre_start", "post_start", "pre_stop"],
            "put it in the service's command, or in a service that runs once",
        ),
        (
            &[
                "dns",
                "dns_opt",
                "dns_search",
                "domainname",
                "external_links",
            ],
            "remove it: the server resolves names. `extra_hosts` gives one an address",
        ),
        (&["mac_address"], OWN_ADDRESSES),
        (
            &[
                "cpuset",
                "cpu_count",
                "cpu_percent",
                "cpu_period",
                "cpu_quota",
                "cpu_rt_period",
                "cpu_rt_runtime",
                "memswap_limit",
                "mem_swappiness",
                "oom_kill_disable",
                "oom_score_adj",
                "pids_limit",
                "blkio_config",
                "storage_opt",
            ],
            "remove it: a service's limits are `cpus` and `mem_limit`",
        ),
        (
            &["provider", "models", "use_api_socket"],
            "remove it: it needs Docker on the host",
        ),
    ],
};

pub(super) const BUILD: Keys = Keys {
    of: "`build`",
    read: &["context", "dockerfile", "args", "target"],
    ignored: &[
        "tags",
        "labels",
        "cache_from",
        "cache_to",
        "no_cache",
        "pull",
        "provenance",
        "sbom",
    ],
    refused: &[
        (
            &["dockerfile_inline"],
            "save the text as a file, and name it in `dockerfile`",
        ),
        (
            &["network", "extra_hosts"],
            "remove it: `build-network` in the group's block says what a build reaches",
        ),
        (
            &["platforms"],
            "remove it: an image is built for the server's processor",
        ),
        (
            &[
                "secrets",
                "ssh",
                "additional_contexts",
                "privileged",
                "entitlements",
                "isolation",
                "shm_size",
                "ulimits",
            ],
            "build the image apart, and name it in `image`",
        ),
    ],
};

pub(super) const ENV_FILE: Keys = Keys {
    of: "`env_file`",
    read: &["path", "required"],
    ignored: &[],
    refused: &[(
        &["format"],
        "remove it, and put the values in single quotes",
    )],
};

pub(super) const DEPENDENCY: Keys = Keys {
    of: "`depends_on`",
    read: &["condition", "required"],
    ignored: &["restart"],
    refused: &[],
};

pub(super) const HEALTHCHECK: Keys = Keys {
    of: "`healthcheck`",
    read: &[
        "test",
        "interval",
        "timeout",
        "retries",
        "start_period",
        "disable",
    ],
    ignored: &["start_interval"],
    refused: &[],
};

pub(super) const DEPLOY: Keys = Keys {
    of: "`deploy`",
    read: &["resources", "replicas"],
    ignored: &[
        "mode",
        "labels",
        "placement",
        "endpoint_mode",
        "update_config",
        "rollback_config",
    ],
    refused: &[(&["restart_policy"], "write the service's `restart` instead")],
};

pub(super) const RESOURCES: Keys = Keys {
    of: "`resources`",
    read: &["limits", "reservations"],
    ignored: &[],
    refused: &[],
};

pub(super) const LIMITS: Keys = Keys {
    of: "`limits`",
    read: &["cpus", "memory"],
    ignored: &[],
    refused: &[(
        &["pids"],
        "remove it: a service's limits are `cpus` and `memory`",
    )],
};

pub(super) const RESERVATIONS: Keys = Keys {
    of: "`reservations`",
    read: &["memory"],
    ignored: &["cpus"],
    refused: &[(&["devices", "generic_resources"], NO_DEVICES)],
};

pub(super) const NETWORK: Keys = Keys {
    of: "a network",
    read: &["driver", "internal"],
    ignored: &["name", "labels", "attachable"],
    refused: &[
        (
            &["external"],
            "remove it: each copy of the group has its own networks",
        ),
        (&["ipam", "driver_opts"], OWN_ADDRESSES),
        (&["enable_ipv6"], "remove it: sandboxes have no IPv6"),
    ],
};

pub(super) const ATTACHMENT: Keys = Keys {
    of: "a service's network",
    read: &["aliases"],
    ignored: &["priority", "gw_priority"],
    refused: &[(
        &[
            "ipv4_address",
            "ipv6_address",
            "link_local_ips",
            "mac_address",
            "interface_name",
            "driver_opts",
        ],
        OWN_ADDRESSES,
    )],
};

pub(super) const VOLUME: Keys = Keys {
    of: "a volume",
    read: &["driver"],
    ignored: &["name", "labels"],
    refused: &[(&["external", "driver_opts"], OWN_STORAGE)],
};

pub(super) const MOUNT: Keys = Keys {
    of: "a mount",
    read: &["type", "source", "target", "read_only", "volume"],
    ignored: &["bind", "tmpfs", "consistency"],
    refused: &[],
};

pub(super) const MOUNT_VOLUME: Keys = Keys {
    of: "a mount's `volume`",
    read: &[],
    ignored: &["labels"],
    refused: &[(
        &["nocopy", "subpath"],
        "remove it: a volume is mounted whole, and begins with the image's files",
    )],
};

pub(super) const CONFIG: Keys = Keys {
    of: "a config or a secret",
    read: &["file", "content"],
    ignored: &["name", "labels"],
    refused: &[(
        &[
            "environment",
            "external",
            "driver",
            "driver_opts",
            "template_driver",
        ],
        "name a `file` instead",
    )],
};

pub(super) const CONFIG_MOUNT: Keys = Keys {
    of: "a service's config or secret",
    read: &["source", "target"],
    ignored: &[],
    refused: &[(
        &["uid", "gid", "mode"],
        "remove it: the copy has your file's mode, and is the service's user's",
    )],
};
