//! Refusing, by name, what a sandbox cannot honour. Any option that is not listed here is refused.

use serde_json::Value;

use crate::error::{Error, Result};

const CONFIG: &[&str] = &[
    "AttachStderr",
    "AttachStdin",
    "AttachStdout",
    "Cmd",
    "Entrypoint",
    "Env",
    "ExposedPorts",
    "HostConfig",
    "Image",
    "Labels",
    "NetworkDisabled",
    "OpenStdin",
    "StdinOnce",
    "StopSignal",
    "StopTimeout",
    "Tty",
    "User",
    "WorkingDir",
];

const HOST_CONFIG: &[&str] = &[
    "AutoRemove",
    "ConsoleSize",
    "CpuPeriod",
    "CpuQuota",
    "Memory",
    "MemoryReservation",
    "NanoCpus",
    "PortBindings",
    "ShmSize",
    // The client writes this file.
    "ContainerIDFile",
    // A sandbox always has an init, and never swaps.
    "Init",
    "MemorySwap",
    "MemorySwappiness",
];

/// Those that every sandbox has, and two that harnesses ask for in passing, which add nothing.
const CAPABILITIES: &[&str] = &[
    "AUDIT_WRITE",
    "CHOWN",
    "DAC_OVERRIDE",
    "FOWNER",
    "FSETID",
    "KILL",
    "NET_BIND_SERVICE",
    "NET_RAW",
    "SETFCAP",
    "SETGID",
    "SETPCAP",
    "SETUID",
    "SYS_CHROOT",
    "SYS_ADMIN",
    "SYS_PTRACE",
];

/// Checks the body of a create.
pub(crate) fn check(body: &Value) -> Result<()> {
    if let Some((name, _)) = asked(body).find(|(name, _)| !CONFIG.contains(name)) {
        return Err(refusal(name));
    }
    for (name, value) in asked(&body["HostConfig"]) {
        let is_among = |value: &Value, words: &[&str]| {
            is_unset(value) || value.as_str().is_some_and(|text| words.contains(&text))
        };
        let is_supported = match name {
            "NetworkMode" => is_among(value, &["default", "bridge", "none"]),
            "RestartPolicy" => is_among(&value["Name"], &["no"]),
            "LogConfig" => is_among(&value["Type"], &["json-file"]) && is_unset(&value["Config"]),
            "IpcMode" | "CgroupnsMode" => is_among(value, &["private"]),
            "PidsLimit" => *value == -1,
            "CapAdd" => {
                check_capabilities(value)?;
                true
            }
            _ => HOST_CONFIG.contains(&name),
        };
        if !is_supported {
            return Err(refusal(name));
        }
    }
    Ok(())
}

fn check_capabilities(list: &Value) -> Result<()> {
    let names = list.as_array().into_iter().flatten();
    for name in names.filter_map(Value::as_str).map(str::to_uppercase) {
        if !CAPABILITIES.contains(&name.trim_start_matches("CAP_")) {
            return Err(Error::unsupported(format!(
                "the capability {name} (CapAdd): a container has only the power of a sandbox"
            )));
        }
    }
    Ok(())
}

fn asked(object: &Value) -> impl Iterator<Item = (&str, &Value)> {
    let fields = object.as_object().into_iter().flatten();
    fields
        .filter(|(_, value)| !is_unset(value))
        .map(|(name, value)| (name.as_str(), value))
}

/// Clients send every field, with Go's zero for those that are not set. A path as a key asks for a mount there.
pub(crate) fn is_unset(value: &Value) -> bool {
    match value {
        Value::Null => true,
        Value::Bool(on) => !on,
        Value::Number(number) => number.as_f64() == Some(0.0),
        Value::String(text) => text.is_empty(),
        Value::Array(items) => items.is_empty(),
        Value::Object(fields) => fields
            .iter()
            .all(|(key, value)| !key.starts_with('/') && is_unset(value)),
    }
}

fn refusal(field: &str) -> Error {
    let (what, instead) = match field {
        "Binds" | "Mounts" | "Volumes" | "VolumesFrom" => (
            "bind mounts and volumes",
            "a sandbox cannot see this host's files, so copy them with `docker cp`",
        ),
        "Privileged" => (
            "privileged containers",
            "to run Docker inside, use a template with `nesting`",
        ),
        "NetworkMode" | "NetworkingConfig" | "Links" => (
            "networks other than bridge and none",
            "publish a port, or declare a group of services",
        ),
        "PublishAllPorts" => ("publishing all ports", "name each with -p"),
        "Hostname" => ("choosing a hostname", "it is the sandbox's id"),
        "Devices" | "DeviceRequests" => ("devices and GPUs", "leave them out"),
        _ => ("this option", "leave it out"),
    };
    Error::unsupported(format!("{what} ({field}): {instead}"))
}
