//! From a request and an image to a container's record. Its sandbox starts later.

use std::collections::HashMap;
use std::sync::Arc;

use aenv_model::Machine;
use axum::response::{IntoResponse, Response};
use bollard_stubs::models::{
    ContainerConfig, ContainerCreateResponse, HostConfig, HostConfigLogConfig,
};
use chrono::Utc;
use http::StatusCode;
use serde_json::Value;

use crate::container::{Container, Record, Status};
use crate::error::{Error, Result};
use crate::images::{self, Image};
use crate::request::{Query, Request, created, given, read_json, typed};
use crate::{Front, lifecycle, new_id, ports, supported};

const MIB: u64 = 1 << 20;

pub(crate) async fn create(front: &Front, query: &Query, mut request: Request) -> Result<Response> {
    let mut body = read_json(&mut request).await?;
    supported::check(&body)?;
    images::check_platform(query)?;
    let host = body.get_mut("HostConfig").map(Value::take);
    let mut host = typed::<Option<HostConfig>>(host.unwrap_or_default())?.unwrap_or_default();
    let asked = read_config(body)?;
    let name = query.text("name").map(check_name).transpose()?;
    let reference = given(&asked.image)
        .ok_or_else(|| Error::invalid("Config cannot be empty in order to create a container"))?;
    let image = front.image(reference).await?;
    let (cpus, memory_mib) = size(&host, &image, front.config.memory_mib)?;
    let ports = ports::parse(&host.port_bindings.clone().unwrap_or_default())?;
    // docker-py reads a container's output only from this driver.
    host.log_config = Some(HostConfigLogConfig {
        typ: Some("json-file".into()),
        config: Some(HashMap::new()),
    });
    let id = new_id();
    let record = Record {
        name: name.unwrap_or_else(|| format!("aenv_{}", &id[..12])),
        created_at: Utc::now(),
        config: merge(asked, &image.config),
        image,
        host,
        cpus,
        memory_mib,
        ports,
        ..Record::default()
    };
    if record.argv().is_empty() {
        return Err(Error::invalid("No command specified"));
    }
    let mut containers = front.containers.lock();
    check_free(&containers, &record.name)?;
    let container = Container::new(&front.config.folder, id.clone(), record);
    container.save()?;
    containers.insert(id.clone(), Arc::new(container));
    Ok(created(ContainerCreateResponse {
        id,
        warnings: Vec::new(),
    }))
}

pub(crate) fn rename(front: &Front, container: &Container, query: &Query) -> Result<Response> {
    let name = check_name(query.text("name").unwrap_or_default())?;
    let containers = front.containers.lock();
    check_free(&containers, &name)?;
    container.update(|state| state.record.name = name);
    Ok(StatusCode::NO_CONTENT.into_response())
}

/// The body of a create or a commit.
pub(crate) fn read_config(mut body: Value) -> Result<ContainerConfig> {
    for field in ["Cmd", "Entrypoint"] {
        if let Some(word @ Value::String(_)) = body.get_mut(field) {
            *word = Value::Array(vec![word.take()]);
        }
    }
    let config: ContainerConfig = typed(body)?;
    check_variables(&config.env)?;
    if let Some(directory) = given(&config.working_dir).filter(|it| !it.starts_with('/')) {
        return Err(Error::invalid(format!(
            "the working directory '{directory}' is invalid, it needs to be an absolute path"
        )));
    }
    given(&config.stop_signal)
        .map(lifecycle::parse_signal)
        .transpose()?;
    Ok(config)
}

pub(crate) fn check_variables(env: &Option<Vec<String>>) -> Result<()> {
    let is_invalid = |it: &&String| it.is_empty() || it.starts_with('=') || it.contains('\0');
    match env.iter().flatten().find(is_invalid) {
        Some(variable) => Err(Error::invalid(format!(
            "invalid environment variable: {variable:?}"
        ))),
        None => Ok(()),
    }
}

/// What is not asked for comes from the image. An entrypoint drops the image's command too.
pub(crate) fn merge(asked: ContainerConfig, image: &ContainerConfig) -> ContainerConfig {
    let text = |asked: &Option<String>, image: &Option<String>| {
        Some(given(asked).or(given(image)).unwrap_or_default().to_owned())
    };
    let name = |variable: &str| variable.split('=').next().map(str::to_owned);
    let mut env = asked.env.clone().unwrap_or_default();
    let own: Vec<_> = env.iter().map(|it| name(it)).collect();
    let inherited = image.env.iter().flatten();
    env.extend(inherited.filter(|it| !own.contains(&name(it))).cloned());
    let mut labels = image.labels.clone().unwrap_or_default();
    labels.extend(asked.labels.clone().unwrap_or_default());
    let has_entrypoint = asked.entrypoint.as_ref().is_some_and(|it| !it.is_empty());
    let cmd = asked.cmd.clone().filter(|cmd| !cmd.is_empty());
    let entrypoint = asked.entrypoint.clone().or(image.entrypoint.clone());
    ContainerConfig {
        user: text(&asked.user, &image.user),
        working_dir: text(&asked.working_dir, &image.working_dir),
        env: Some(env),
        labels: Some(labels),
        cmd: cmd.or(image.cmd.clone().filter(|_| !has_entrypoint)),
        // `[""]` is Docker's spelling of no entrypoint.
        entrypoint: entrypoint.filter(|words| !words.is_empty() && *words != [""]),
        tty: Some(asked.tty == Some(true)),
        open_stdin: Some(asked.open_stdin == Some(true)),
        ..asked
    }
}

/// Processors, rounded up, and MiB.
fn size(host: &HostConfig, image: &Image, default_mib: u64) -> Result<(u32, u64)> {
    let amount = |value: Option<i64>| value.filter(|it| *it > 0).map(i64::unsigned_abs);
    if host.memory.is_some_and(|it| it < 0) || host.nano_cpus.is_some_and(|it| it < 0) {
        return Err(Error::invalid("Memory and NanoCpus cannot be negative"));
    }
    let period = amount(host.cpu_period).unwrap_or(100_000);
    let cpus = amount(host.nano_cpus)
        .map(|nanos| nanos.div_ceil(1_000_000_000))
        .or(amount(host.cpu_quota).map(|quota| quota.div_ceil(period)));
    let cpus = cpus.map_or(image.cpus, |cpus| cpus.try_into().unwrap_or(u32::MAX));

    let mib = |bytes| amount(bytes).map(|bytes| bytes.div_ceil(MIB));
    // `/dev/shm` holds half of a sandbox's memory.
    let for_shm = mib(host.shm_size).unwrap_or(0) * 2;
    let memory_mib = match mib(host.memory) {
        Some(limit) if limit < for_shm => {
            return Err(Error::unsupported("a ShmSize over half of Memory"));
        }
        Some(limit) => limit,
        None => {
            let usual = if image.has_own_size {
                image.memory_mib
            } else {
                default_mib
            };
            usual
                .max(for_shm)
                .max(mib(host.memory_reservation).unwrap_or(0))
        }
    };
    Machine::default().resized(Some(cpus), Some(memory_mib))?;
    Ok((cpus, memory_mib))
}

fn check_name(text: &str) -> Result<String> {
    let name = text.strip_prefix('/').unwrap_or(text);
    let is_allowed = |it: char| it.is_ascii_alphanumeric() || "_.-".contains(it);
    if name.len() > 1
        && name.starts_with(|it: char| it.is_ascii_alphanumeric())
        && name.chars().all(is_allowed)
    {
        return Ok(name.to_owned());
    }
    Err(Error::invalid(format!(
        "Invalid container name ({text}), only [a-zA-Z0-9][a-zA-Z0-9_.-] are allowed"
    )))
}

fn check_free(containers: &HashMap<String, Arc<Container>>, name: &str) -> Result<()> {
    let has_it = |container: &&Arc<Container>| {
        let record = &container.state.borrow().record;
        record.name == name && record.status != Status::Removed
    };
    match containers.values().find(has_it) {
        Some(other) => Err(Error::conflict(format!(
            "Conflict. The container name \"/{name}\" is already in use by container \"{}\". You have to remove (or \
             rename) that container to be able to reuse that name.",
            other.id
        ))),
        None => Ok(()),
    }
}
