//! `graph`, which needs no server. Names hold nothing that DOT or Mermaid would read as syntax.

use std::collections::{BTreeSet, HashMap};
use std::process::ExitCode;

use aenv_dsl::{Body, Kind, Node, Pick, Source, Spec, main_service};
use anyhow::Result;
use clap::{Args, ValueEnum};
use serde::Serialize;

use super::FileArgs;
use crate::output;

/// Longer chains are drawn no further to the right.
const DEEPEST_INDENT: usize = 30;

#[derive(Clone, Copy, ValueEnum)]
enum Format {
    Text,
    Dot,
    Mermaid,
}

#[derive(Args)]
pub struct Graph {
    #[command(flatten)]
    file: FileArgs,
    /// How to draw it
    #[arg(long, value_enum, default_value = "text")]
    format: Format,
    /// Print the nodes as JSON
    #[arg(long, conflicts_with = "format")]
    json: bool,
}

#[derive(Serialize)]
struct Vertex<'a> {
    /// Absent for a name that the file uses but does not declare.
    kind: Option<Kind>,
    name: &'a str,
    from: Option<&'a str>,
    volumes: Vec<&'a str>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    services: Vec<&'a str>,
    #[serde(skip)]
    detail: String,
    #[serde(skip)]
    parent: Option<usize>,
    #[serde(skip)]
    mounted: Vec<usize>,
    /// The templates of a group's services, but for `parent`.
    #[serde(skip)]
    other_parents: BTreeSet<usize>,
}

impl Graph {
    pub fn run(self) -> Result<ExitCode> {
        let (spec, _) = self.file.load()?;
        let vertices = vertices(&spec);
        match self.format {
            _ if self.json => output::json(&&vertices[..spec.nodes.len()])?,
            Format::Text => output::write(text(&vertices).as_bytes()),
            Format::Dot => output::write(dot(&vertices).as_bytes()),
            Format::Mermaid => output::write(mermaid(&vertices).as_bytes()),
        }
        Ok(ExitCode::SUCCESS)
    }
}

/// The file's nodes, then the names from elsewhere.
fn vertices(spec: &Spec) -> Vec<Vertex<'_>> {
    let vertex = |kind, name, detail| Vertex {
        kind,
        name,
        from: None,
        volumes: Vec::new(),
        detail,
        parent: None,
        mounted: Vec::new(),
        services: Vec::new(),
        other_parents: BTreeSet::new(),
    };
    let mut vertices: Vec<_> = spec
        .nodes
        .iter()
        .map(|it| vertex(Some(it.kind()), it.name.as_str(), detail(it)))
        .collect();
    let mut index: HashMap<_, _> = spec
        .nodes
        .iter()
        .enumerate()
        .map(|(at, node)| ((node.kind() == Kind::Volume, node.name.as_str()), at))
        .collect();
    for (at, node) in spec.nodes.iter().enumerate() {
        let services: Vec<_> = node
            .services()
            .iter()
            .map(|service| service.member.name.as_str())
            .collect();
        // A group is drawn below the template whose settings it has.
        let main = node.services().get(main_service(services.iter().copied()));
        let from = main.map_or(node.parent(), |main| main.source.template());
        let from = from.map(|parent| parent.name.as_str());
        let volumes: Vec<&str> = node
            .mounts()
            .iter()
            .map(|mount| mount.volume.name.as_str())
            .collect();
        let mut find = |is_volume, name| {
            *index.entry((is_volume, name)).or_insert_with(|| {
                vertices.push(vertex(None, name, "on the server".to_owned()));
                vertices.len() - 1
            })
        };
        let parent = from.map(|name| find(false, name));
        let mut other_parents: BTreeSet<_> = node
            .parents()
            .map(|parent| find(false, &parent.name))
            .collect();
        other_parents.retain(|other| Some(*other) != parent);
        let mounted = volumes.iter().map(|name| find(true, name)).collect();
        let vertex = &mut vertices[at];
        vertex.from = from;
        vertex.volumes = volumes;
        vertex.parent = parent;
        vertex.mounted = mounted;
        vertex.services = services;
        vertex.other_parents = other_parents;
    }
    vertices
}

fn source(source: &Source) -> String {
    match source {
        Source::Image { reference } => reference.clone(),
        Source::Debian { suite, .. } => format!("Debian {suite}"),
        Source::Dockerfile { .. } => "Dockerfile".to_owned(),
        Source::Template(parent) => parent.name.clone(),
        _ => "local image".to_owned(),
    }
}

fn detail(node: &Node) -> String {
    let direction = |pick| {
        if pick == Pick::Highest {
            "highest"
        } else {
            "lowest"
        }
    };
    let mut parts = Vec::new();
    match &node.body {
        Body::Template(template) if template.source.template().is_some() => {}
        Body::Template(template) => parts.push(source(&template.source)),
        Body::Group(group) => parts
            .extend((group.services.iter()).map(|service| {
                format!("{} from {}", service.member.name, source(&service.source))
            })),
        Body::Snapshot(snapshot) => {
            parts.extend(snapshot.pick.map(|pick| format!("the {}", direction(pick))))
        }
        Body::Pool(pool) => {
            parts.push(format!("{} warm", pool.warm));
            parts.extend(pool.max.map(|max| format!("at most {max}")));
        }
        Body::Fork(fork) => parts.push(match fork.pick {
            Some(pick) => format!(
                "{} of each of the {} {}",
                fork.count,
                fork.keep,
                direction(pick)
            ),
            None => format!("count {}", fork.count),
        }),
        Body::Volume => {}
    }
    parts.extend((!node.steps().is_empty()).then(|| output::count(node.steps().len(), "step")));
    parts.extend(node.is_lazy().then(|| "lazy".to_owned()));
    parts.join(", ")
}

impl Vertex<'_> {
    fn parents(&self) -> impl Iterator<Item = usize> {
        self.parent.iter().chain(&self.other_parents).copied()
    }

    fn title(&self) -> String {
        self.kind.map_or_else(
            || self.name.to_owned(),
            |kind| format!("{kind} {}", self.name),
        )
    }

    fn label(&self, line_break: &str) -> String {
        if self.detail.is_empty() {
            self.title()
        } else {
            format!("{}{line_break}{}", self.title(), self.detail)
        }
    }
}

fn text(vertices: &[Vertex]) -> String {
    let mut children = vec![Vec::new(); vertices.len()];
    let mut stack = Vec::new();
    for (at, vertex) in vertices.iter().enumerate().rev() {
        match vertex.parent {
            Some(parent) => children[parent].push(at),
            None => stack.push((at, String::new(), "")),
        }
    }
    let mut out = String::new();
    while let Some((at, mut indent, branch)) = stack.pop() {
        let vertex = &vertices[at];
        let mounts = vertex
            .volumes
            .iter()
            .map(|volume| format!("mounts {volume}"));
        let notes: Vec<String> = [vertex.detail.clone()]
            .into_iter()
            .chain(mounts)
            .filter(|it| !it.is_empty())
            .collect();
        let notes = if notes.is_empty() {
            String::new()
        } else {
            format!("  ({})", notes.join(", "))
        };
        out += &format!("{indent}{branch}{}{notes}\n", vertex.title());
        if !branch.is_empty() && indent.chars().count() < 3 * DEEPEST_INDENT {
            indent += if branch == "└─ " { "   " } else { "│  " };
        }
        let branches = std::iter::once("└─ ").chain(std::iter::repeat("├─ "));
        stack.extend(
            children[at]
                .iter()
                .zip(branches)
                .map(|(child, branch)| (*child, indent.clone(), branch)),
        );
    }
    out
}

fn dot(vertices: &[Vertex]) -> String {
    let is_mounted: std::collections::HashSet<_> =
        vertices.iter().flat_map(|vertex| &vertex.mounted).collect();
    let id = |at: usize| match vertices[at].kind == Some(Kind::Volume) || is_mounted.contains(&at) {
        true => format!("\"volume {}\"", vertices[at].name),
        false => format!("\"{}\"", vertices[at].name),
    };
    let mut out = "digraph aenv {\n    rankdir=LR;\n".to_owned();
    for (at, vertex) in vertices.iter().enumerate() {
        let shape = match vertex.kind {
            Some(Kind::Template | Kind::Group | Kind::Snapshot) => "box",
            Some(Kind::Pool) => "ellipse",
            Some(Kind::Fork) => "hexagon",
            Some(Kind::Volume | Kind::Project) => "cylinder",
            None => "plaintext",
        };
        out += &format!(
            "    {} [label=\"{}\", shape={shape}];\n",
            id(at),
            vertex.label("\\n")
        );
        out.extend(
            vertex
                .parents()
                .map(|parent| format!("    {} -> {};\n", id(parent), id(at))),
        );
        out.extend(
            vertex
                .mounted
                .iter()
                .map(|volume| format!("    {} -> {} [style=dashed];\n", id(*volume), id(at))),
        );
    }
    out + "}\n"
}

/// Nodes are numbered, since a name such as `end` is a keyword there.
fn mermaid(vertices: &[Vertex]) -> String {
    let mut out = "flowchart LR\n".to_owned();
    for (at, vertex) in vertices.iter().enumerate() {
        let (open, close) = match vertex.kind {
            Some(Kind::Template | Kind::Group | Kind::Snapshot) => ("[", "]"),
            Some(Kind::Pool) => ("([", "])"),
            Some(Kind::Fork) => ("{{", "}}"),
            Some(Kind::Volume | Kind::Project) => ("[(", ")]"),
            None => ("(", ")"),
        };
        out += &format!("    n{at}{open}\"{}\"{close}\n", vertex.label("<br>"));
    }
    for (at, vertex) in vertices.iter().enumerate() {
        out.extend(
            vertex
                .parents()
                .map(|parent| format!("    n{parent} --> n{at}\n")),
        );
        out.extend(
            vertex
                .mounted
                .iter()
                .map(|volume| format!("    n{volume} -.-> n{at}\n")),
        );
    }
    out
}
