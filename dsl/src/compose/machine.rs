//! A service's limits, as its machine.

use super::reader::Reader;
use super::yaml::Node;
use super::{DEFAULT_MEMORY_MIB, keys};
use crate::spec::Machine;
use crate::units::parse_size;

const ONE_COPY: &str = "a service runs once. Declare another, with `<<: *anchor` for its keys";

pub(super) fn read(reader: &mut Reader, service: &Node) -> Machine {
    let deploy = section(reader, Some(service), "deploy", &keys::DEPLOY);
    let resources = section(reader, deploy, "resources", &keys::RESOURCES);
    let limits = section(reader, resources, "limits", &keys::LIMITS);
    let reservations = section(reader, resources, "reservations", &keys::RESERVATIONS);
    reader.allow_only(service, "scale", &["1"], ONE_COPY);
    if let Some(deploy) = deploy {
        reader.allow_only(deploy, "replicas", &["1"], ONE_COPY);
    }

    let cpus = cpus(reader, limits).or(cpus(reader, Some(service)));
    let limit = memory(reader, limits, "memory").or(memory(reader, Some(service), "mem_limit"));
    let reserved = mebibytes(reader, reservations, "memory").max(mebibytes(
        reader,
        Some(service),
        "mem_reservation",
    ));
    // A sandbox's /dev/shm holds half of its memory.
    let for_shm = mebibytes(reader, Some(service), "shm_size").map(|mib| 2 * mib);
    if let (Some(limit), Some(needed), Some(size)) = (limit, for_shm, service.get("shm_size"))
        && needed > limit
    {
        let message = "a `shm_size` of more than half the service's memory is not supported";
        reader.error(
            size.place,
            message,
            format!("lower it, or raise the limit to {needed}m"),
        );
    }
    let needed = reserved.max(for_shm).map(|mib| mib.max(DEFAULT_MEMORY_MIB));
    Machine {
        cpus,
        memory_mib: limit.or(needed),
        ..Machine::default()
    }
}

fn section<'a>(
    reader: &mut Reader,
    parent: Option<&'a Node>,
    key: &str,
    keys: &keys::Keys,
) -> Option<&'a Node> {
    let section = parent?.get(key)?;
    reader.check_keys(section, keys);
    Some(section)
}

/// Rounded up. Zero is no limit.
fn cpus(reader: &mut Reader, map: Option<&Node>) -> Option<u32> {
    let most = f64::from(*aenv_model::Machine::CPUS.end());
    let cpus = reader.parsed_at(
        map?,
        "cpus",
        "a number up to 1024, such as 0.5 or 2",
        |text| {
            text.parse::<f64>()
                .ok()
                .filter(|cpus| (0.0..=most).contains(cpus))
        },
    );
    Some(cpus?.ceil() as u32).filter(|cpus| *cpus > 0)
}

fn memory(reader: &mut Reader, map: Option<&Node>, key: &str) -> Option<u64> {
    let mib = mebibytes(reader, map, key)?;
    if !aenv_model::Machine::MEMORY_MIB.contains(&mib) {
        let message = format!("a sandbox has at least 32 MiB of memory, not {mib}");
        return reader.refuse(map?.get(key)?.place, message, "raise the limit");
    }
    Some(mib)
}

/// A number alone counts bytes. Zero is no limit.
fn mebibytes(reader: &mut Reader, map: Option<&Node>, key: &str) -> Option<u64> {
    // So that twice the size is still a machine's.
    let most = aenv_model::Machine::MEMORY_MIB.end() / 2;
    let mib = reader.parsed_at(map?, key, "a size such as 512m or 2g", |text| {
        let mib = match text.parse::<u64>() {
            Ok(bytes) => bytes.div_ceil(1 << 20),
            Err(_) => parse_size(text).ok()?,
        };
        (mib <= most).then_some(mib)
    });
    mib.filter(|mib| *mib > 0)
}
