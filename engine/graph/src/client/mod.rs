//! The caller's side: from a Spec and the files that it names to a request that a remote server can serve.

mod ignore;
mod upload;

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::path::PathBuf;

use aenv_dsl::{Body, Machine, Node, SPEC_VERSION, Source, Spec, Template};
use aenv_model::Place;

use self::upload::Packing;
pub use self::upload::Upload;
use crate::content::Content;
use crate::wire::{Blobs, Options, Request, Secrets};
use crate::{Digest, Error, Result};

#[derive(Debug)]
pub struct Prepared {
    pub request: Request,
    uploads: BTreeMap<Digest, Upload>,
}

/// Hashes every file and folder that `spec` names, each once. It blocks.
pub fn prepare(spec: Spec, options: Options) -> Result<Prepared> {
    let mut contents = BTreeMap::new();
    let mut hashed: HashMap<Packing, Digest> = HashMap::new();
    let mut uploads = BTreeMap::new();
    for (content, place) in spec.nodes.iter().flat_map(Content::of) {
        let key = content.key();
        if contents.contains_key(&key) {
            continue;
        }
        let packing = Packing::of(content);
        let digest = match hashed.get(&packing) {
            Some(digest) => *digest,
            None => {
                let (digest, upload) = packing
                    .measure()
                    .map_err(|error| Error::invalid(error.to_string()).at(place))?;
                hashed.insert(packing, digest);
                uploads.insert(digest, upload);
                digest
            }
        };
        contents.insert(key, digest);
    }
    Ok(Prepared {
        request: Request {
            spec,
            contents,
            options,
            secrets: Secrets::default(),
            checkout: None,
        },
        uploads,
    })
}

/// What [`prepare`] or the server would refuse, as far as that shows without reading every file. It blocks.
pub fn check(spec: &Spec) -> Vec<Error> {
    let mut seen = HashSet::new();
    let contents = spec.nodes.iter().flat_map(Content::of);
    let packings = contents.map(|(content, place)| (Packing::of(content), place));
    let failures = packings.filter(|(packing, _)| seen.insert(packing.clone()));
    failures
        .filter_map(|(packing, place)| {
            Some(Error::invalid(packing.check().err()?.to_string()).at(place))
        })
        .collect()
}

impl Prepared {
    /// Adds the secrets that the file names. One that is unset fails only a step that has to run.
    pub fn read_secrets(&mut self, read: impl Fn(&str) -> Option<String>) {
        let names = self.request.spec.secrets();
        let values = names
            .into_iter()
            .filter_map(|name| Some((name.to_owned(), read(name)?)));
        self.request.secrets = Secrets(values.collect());
    }

    /// What an apply needs the server to have.
    pub fn blobs(&self) -> Blobs {
        let project = self
            .request
            .spec
            .project
            .as_ref()
            .map(|project| project.name.clone());
        Blobs {
            project,
            digests: self.uploads.keys().copied().collect(),
        }
    }

    pub fn upload(&self, digest: &Digest) -> Option<&Upload> {
        self.uploads.get(digest)
    }
}

/// A Spec of one template with no steps, to be applied with [`Options::unowned`].
pub fn single(name: &str, source: Source, machine: Machine) -> Spec {
    let place = Place {
        line: 1,
        ..Place::default()
    };
    let template = Template {
        source,
        source_place: place,
        lazy: false,
        machine,
        build: Default::default(),
        settings: Default::default(),
    };
    let file = PathBuf::from("<command line>");
    let nodes = vec![Node {
        name: name.to_owned(),
        place,
        body: Body::Template(Box::new(template)),
    }];
    Spec {
        version: SPEC_VERSION,
        files: vec![file.clone()],
        file,
        rows: Vec::new(),
        project: None,
        nodes,
        outputs: BTreeSet::new(),
    }
}
