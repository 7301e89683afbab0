//! Inspecting, listing, pulling, tagging, committing and removing images.

use std::sync::Arc;

use aenv_model::ErrorKind;
use axum::response::{IntoResponse, Response};
use bollard_stubs::models::{
    ContainerConfig, ImageConfig, ImageDeleteResponseItem, ImageInspect, ImageSummary,
};
use globset::GlobBuilder;
use http::{StatusCode, header};

use crate::container::Status;
use crate::error::{Error, Result, if_found};
use crate::filters::Filters;
use crate::images::{
    ARCHITECTURE, Image, Listed, OWN_PREFIX, check_platform, familiar, in_full, reference_of,
};
use crate::inspect::{keep_nulls, timestamp};
use crate::request::{Query, Request, created, json, read_json};
use crate::{Front, create, new_id};

/// Tags, and then references by digest.
fn split(names: Vec<String>) -> (Vec<String>, Vec<String>) {
    names.into_iter().partition(|name| !name.contains('@'))
}

pub(crate) async fn inspect(front: &Front, name: &str) -> Result<Response> {
    let image = front.image(name).await?;
    let (tags, digests) = split(front.tags_of(&image).await?);
    let config = image.config;
    let mut body = serde_json::json!(ImageInspect {
        id: Some(image.id),
        repo_tags: Some(tags),
        repo_digests: Some(digests),
        created: timestamp(Some(image.created_at)),
        config: Some(ImageConfig {
            user: config.user,
            env: config.env,
            cmd: config.cmd,
            entrypoint: config.entrypoint,
            working_dir: config.working_dir,
            labels: config.labels,
            ..Default::default()
        }),
        architecture: Some(ARCHITECTURE.into()),
        os: Some("linux".into()),
        size: Some(0),
        ..Default::default()
    });
    keep_nulls(&mut body);
    Ok(json(body))
}

pub(crate) async fn list(front: &Front, query: &Query) -> Result<Response> {
    let filters = Filters::of(query, &["dangling", "label", "reference"])?;
    let is_called = |tag: &str, pattern: &str| {
        let repository = tag
            .rsplit_once(':')
            .map_or(tag, |(repository, _)| repository);
        let glob = GlobBuilder::new(pattern).literal_separator(true).build();
        glob.map(|glob| glob.compile_matcher())
            .is_ok_and(|glob| glob.is_match(tag) || glob.is_match(repository))
    };
    let mut summaries = Vec::new();
    for Listed { image, mut tags } in front.images().await? {
        let is_dangling = tags.is_empty();
        tags.retain(|tag| filters.admits("reference", |pattern| is_called(tag, pattern)));
        if filters.admits_labels(&image.config.labels)
            && filters.admits("reference", |_| !tags.is_empty())
            && filters.admits("dangling", |it| matches!(it, "true" | "1") == is_dangling)
        {
            let (repo_tags, repo_digests) = split(tags);
            summaries.push(ImageSummary {
                id: image.id,
                repo_tags,
                repo_digests,
                created: image.created_at.timestamp(),
                labels: image.config.labels.unwrap_or_default(),
                shared_size: -1,
                containers: -1,
                ..Default::default()
            });
        }
    }
    Ok(json(summaries))
}

/// It answers only at its end, so that a failure has a status.
pub(crate) async fn pull(front: &Front, query: &Query) -> Result<Response> {
    check_platform(query)?;
    let text = reference_of(query, "fromImage")
        .ok_or_else(|| Error::unsupported("`docker import`: use `aenv pull`"))?;
    let reference = in_full(&text)?;
    let short = familiar(&reference);
    let status = if front.image_on_server(short).await?.is_some() {
        format!("Status: the server has {short}. To ask its registry again, remove it first")
    } else {
        front
            .server
            .pull(&reference)
            .await
            .map_err(|error| match error.kind {
                ErrorKind::NotFound | ErrorKind::Invalid => {
                    Error::not_found(format!("No such image: {short}: {error}"))
                }
                _ => error.into(),
            })?;
        format!("Status: Downloaded newer image for {short}")
    };
    let mut tags = front.tags.lock();
    if tags.tags.remove(&reference).is_some() {
        tags.save()?;
    }
    let line = format!("{}\r\n", serde_json::json!({"status": status}));
    // docker-py reads messages only from a chunked body.
    let body = futures::stream::iter([std::io::Result::Ok(line)]);
    let kind = [(header::CONTENT_TYPE, "application/json")];
    Ok((kind, axum::body::Body::from_stream(body)).into_response())
}

pub(crate) fn new_tag(text: &str) -> Result<String> {
    match text.contains('@') {
        true => Err(Error::invalid(
            "refusing to create a tag with a digest reference",
        )),
        false => in_full(text),
    }
}

pub(crate) async fn tag(front: &Front, name: &str, query: &Query) -> Result<Response> {
    let tag = new_tag(&reference_of(query, "repo").unwrap_or_default())?;
    let image = front.image(name).await?;
    front.tags.lock().add(image, vec![tag])?;
    Ok(StatusCode::CREATED.into_response())
}

pub(crate) async fn commit(
    front: &Arc<Front>,
    query: &Query,
    mut request: Request,
) -> Result<Response> {
    let container = front.container(query.text("container").unwrap_or_default())?;
    if query.text("changes").is_some() {
        return Err(Error::unsupported(
            "a commit's `changes`: give the container those settings",
        ));
    }
    let asked = create::read_config(read_json(&mut request).await?)?;
    let tag = reference_of(query, "repo")
        .map(|it| new_tag(&it))
        .transpose()?;
    let this = front.clone();
    let commit = async move {
        let lock = container.operations.lock().await;
        let record = container.record();
        let sandbox = match record.sandbox {
            _ if record.status == Status::Removed => return Err(container.gone()),
            Some(sandbox) => sandbox,
            None => this.wake(&container, &lock).await?,
        };
        let name = format!("{OWN_PREFIX}{}", &new_id()[..20]);
        this.server.snapshot_files(&sandbox, &name).await?;
        let config = create::merge(asked, &record.config);
        let image = Image {
            config: ContainerConfig {
                image: None,
                ..config
            },
            has_own_size: record.image.has_own_size,
            ..this.server.image(&name).await?.into()
        };
        let id = image.id.clone();
        this.tags.lock().add(image, Vec::from_iter(tag))?;
        Ok(created(serde_json::json!({"Id": id})))
    };
    front.finish(commit).await
}

pub(crate) async fn remove(front: &Front, name: &str, query: &Query) -> Result<Response> {
    let image = front.image(name).await?;
    let force = query.flag("force");
    let all = front.tags_of(&image).await?;
    let is_by_id = image.has_id(name);
    if is_by_id && all.len() > 1 && !force {
        return Err(Error::conflict(format!(
            "conflict: unable to delete {name} (must be forced) - image is referenced in multiple repositories"
        )));
    }
    let is_local = |tag: &str| front.tags.lock().get(tag).is_some();
    let (untagged, kept): (Vec<_>, Vec<_>) = all.into_iter().partition(|tag| {
        is_by_id
            || match is_local(name) {
                true => in_full(tag).ok() == in_full(name).ok(),
                false => !is_local(tag),
            }
    });
    let user = front
        .listed()
        .into_iter()
        .map(|it| (it.id.clone(), it.record()));
    let mut users = user.filter(|(_, record)| record.image.id == image.id);
    // One that has no sandbox yet cannot do without its image.
    if let Some((id, _)) = users.find(|(_, it)| kept.is_empty() && (!force || it.sandbox.is_none()))
    {
        return Err(Error::conflict(format!(
            "conflict: unable to remove {name} - container {id} is using its referenced image"
        )));
    }

    let ends_template = match image.is_own() {
        true => kept.is_empty(),
        false => untagged.iter().any(|tag| !is_local(tag)),
    };
    // A registry's image is pulled again for its other tags. A name's snapshot would be gone.
    if ends_template && !kept.is_empty() && !image.is_of_registry() {
        return Err(Error::conflict(format!(
            "conflict: unable to remove {name} - remove its tags first: {}",
            kept.join(", ")
        )));
    }
    let is_shared = |other: &Image| other.template == image.template && other.id != image.id;
    let is_shared = image.is_own() && front.tags.lock().images.values().any(is_shared);
    if ends_template && !is_shared {
        if_found(front.server.remove_template(&image.template).await)?;
    }
    let mut local = front.tags.lock();
    for tag in untagged.iter().filter_map(|tag| in_full(tag).ok()) {
        local.tags.remove(&tag);
    }
    if kept.is_empty() {
        local.images.remove(&image.id);
    }
    local.save()?;
    let items = untagged.into_iter().map(|tag| (Some(tag), None));
    let items = items.chain(kept.is_empty().then_some((None, Some(image.id))));
    let items = items.map(|(untagged, deleted)| ImageDeleteResponseItem { untagged, deleted });
    Ok(json(items.collect::<Vec<_>>()))
}
