//! A Compose file to a group's services.
//!
//! `project` reads the file and those that it includes (`yaml`, `variables`, `env_file`), and each service in them
//! (`service`). `group` then settles what lies between services. `keys` says what becomes of every key.
//!
//! The crates that model Compose stop at the first error, keep no places, and do not expand variables before they
//! choose types. So a crate parses the YAML, and the keys are read here.

mod env_file;
mod group;
mod keys;
mod machine;
mod mounts;
mod networks;
mod paths;
mod process;
mod project;
mod reader;
mod service;
mod variables;
mod words;
mod yaml;

use std::collections::{BTreeMap, HashSet};
use std::path::Path;
use std::rc::Rc;

use aenv_model::Place;

use self::paths::Paths;
use self::project::Project;
use self::reader::Reader;
use crate::Watched;
use crate::references::Problem;
use crate::spec::{Health, ImageCommand, Probe, Program, Reference, Restart, Service, Source};
use crate::text::SourceFile;

/// Docker gives a service without a limit the whole host, and a template's default is too little for many.
const DEFAULT_MEMORY_MIB: u64 = 2048;

pub(crate) struct Request<'a> {
    pub path: &'a Path,
    /// The `.aenv.kdl` file that names it.
    pub named_in: &'a Path,
    pub place: Place,
    /// They win over `.env`. The caller's environment is never read, as every value ends up in a snapshot.
    pub variables: BTreeMap<String, String>,
    /// What the service `main` is from, unless the file says.
    pub main: Option<Reference>,
}

pub(crate) struct Outcome {
    /// Even those with mistakes, as well as they can be read. They still need [`settle_image`].
    pub services: Vec<Service>,
    pub problems: Vec<Problem>,
    pub watched: Watched,
    /// Of the text that was read and expanded.
    pub bytes: usize,
}

/// `register` gives each YAML file its index in [`Spec::files`](crate::Spec::files).
pub(crate) fn load(request: Request, register: &mut dyn FnMut(&SourceFile) -> u32) -> Outcome {
    let folder = request.path.parent().unwrap_or(request.path);
    let roots = [Some(folder), request.named_in.parent()]
        .into_iter()
        .flatten();
    let mut reader = Reader {
        variables: Rc::new(request.variables),
        paths: Paths {
            folder: folder.to_owned(),
            roots: roots.filter_map(|root| root.canonicalize().ok()).collect(),
            is_confined: request.place.row.is_some(),
            watched: Watched::default(),
        },
        problems: Vec::new(),
        bytes_expanded: 0,
        main: request.main,
    };
    let project = Project::read(&mut reader, request.path, request.place, register);
    let services = group::assemble(&mut reader, project, request.place);
    Outcome {
        services,
        problems: reader.problems,
        watched: reader.paths.watched,
        bytes: reader.bytes_expanded,
    }
}

/// An `image` that is the name of one of `templates` stands for it. That is known only once every node is declared.
pub(crate) fn settle_image(service: &mut Service, templates: &HashSet<String>) -> Option<Problem> {
    let name = match &service.source {
        Source::Image { reference } if templates.contains(reference) => reference.clone(),
        _ => {
            service.machine.memory_mib.get_or_insert(DEFAULT_MEMORY_MIB);
            return None;
        }
    };
    let place = service.source_place;
    service.source = Source::Template(Reference { name, place });
    // A service with no `start` or no `ready` inherits the template's.
    let build = &mut service.build;
    build
        .ready
        .retain(|ready| ready.probe != Probe::Health(Health::default()));
    let start = build
        .starts
        .pop_if(|start| start.program == Program::Image(ImageCommand::default()))?;
    (start.restart != Restart::Never).then(|| {
        let message = "`restart` is not supported for what a template starts".to_owned();
        Problem::new(service.place, message)
            .help("give the service a `command`, or remove `restart`")
    })
}
