//! The rules that hold between nodes: unique names, parents of the right kind, and no cycle.

use std::collections::{HashMap, HashSet};

use aenv_model::Place;

use crate::diagnostic::Severity;
use crate::names::{BUILT_IN_TEMPLATES, check_name, quote, suggest};
use crate::spec::{Action, Body, Kind, Node, Reference, SPEC_VERSION, Spec, Step};
use crate::{limits, services};

/// Comparing a name with all the others is slow, so it is done for only this many.
const SUGGESTIONS: usize = 20;
/// Longer cycles are shown with their middle left out.
const SHOWN_LINKS: usize = 50;

pub(crate) struct Problem {
    pub severity: Severity,
    pub message: String,
    pub place: Place,
    pub related: Vec<(Place, String)>,
    pub help: Option<String>,
}

impl Problem {
    pub fn new(place: Place, message: String) -> Self {
        Self {
            severity: Severity::Error,
            message,
            place,
            related: Vec::new(),
            help: None,
        }
    }

    pub fn help(self, help: impl Into<String>) -> Self {
        Self {
            help: Some(help.into()),
            ..self
        }
    }
}

/// Volumes have names of their own, so the key says whether it is one.
type Index<'a> = HashMap<(bool, &'a str), usize>;

pub(crate) fn check(nodes: &[Node]) -> Vec<Problem> {
    let mut problems = Vec::new();
    let mut index = Index::with_capacity(nodes.len());
    for (position, node) in nodes.iter().enumerate() {
        let first = *index
            .entry((node.kind() == Kind::Volume, &node.name))
            .or_insert(position);
        if first != position {
            problems.push(duplicate(node, &nodes[first]));
        }
    }
    let parents: Vec<Option<usize>> = nodes
        .iter()
        .map(|node| index.get(&(false, node.parent()?.name.as_str())).copied())
        .collect();
    for (node, parent) in nodes.iter().zip(&parents) {
        problems.extend(parent.and_then(|parent| check_parent(node, &nodes[parent])));
        problems.extend(services::check(node.services()));
        problems.extend(node.grader().and_then(|from| {
            let grader = index.get(&(false, from.name.as_str()))?;
            let message = format!(
                "{} is a fork, in which nothing can be graded",
                quote(&from.name)
            );
            let problem =
                Problem::new(from.place, message).help("name a template, a snapshot or a pool");
            (nodes[*grader].kind() == Kind::Fork).then_some(problem)
        }));
        for from in node
            .services()
            .iter()
            .filter_map(|service| service.source.template())
        {
            let parent = index.get(&(false, from.name.as_str()));
            problems
                .extend(parent.and_then(|parent| check_source_of_service(from, &nodes[*parent])));
        }
    }
    find_cycles(nodes, &parents, &mut problems);
    find_typos(nodes, &index, &mut problems);
    problems
}

fn duplicate(node: &Node, first: &Node) -> Problem {
    let mut problem = Problem::new(
        node.place,
        format!("the name {} is declared twice", quote(&node.name)),
    );
    problem
        .related
        .push((first.place, "first declared".to_owned()));
    if (node.place.file, node.place.offset) == (first.place.file, first.place.offset) {
        return problem
            .help("items may share a name only if they declare the same: put a field in it that no two items share");
    }
    problem.help("templates, groups, snapshots, pools and forks share one set of names")
}

fn check_source_of_service(from: &Reference, parent: &Node) -> Option<Problem> {
    let kind = parent.kind();
    (kind != Kind::Template).then(|| {
        let message = format!(
            "a service cannot start from the {kind} {}",
            quote(&parent.name)
        );
        Problem::new(from.place, message).help("a service starts from a template or an image")
    })
}

fn check_parent(node: &Node, parent: &Node) -> Option<Problem> {
    let kind = node.kind();
    let name = quote(&parent.name);
    let place = node.parent()?.place;
    let refuse = |message: String, help: &str| Some(Problem::new(place, message).help(help));
    let (pick, keep) = match &node.body {
        Body::Snapshot(snapshot) => (snapshot.pick, 1),
        Body::Fork(fork) => (fork.pick, fork.keep),
        _ => (None, 1),
    };
    let wrong_kind = || format!("a {kind} cannot start from the {} {name}", parent.kind());
    match (kind, &parent.body) {
        (Kind::Template, Body::Template(_)) => None,
        (Kind::Template, Body::Group(_)) => refuse(
            wrong_kind(),
            "a template is one machine; a `snapshot` adds steps to a group's main service",
        ),
        (Kind::Template, _) => refuse(
            wrong_kind(),
            "a template starts from a template; a `snapshot` adds steps to the rest",
        ),
        (Kind::Pool | Kind::Snapshot, Body::Pool(_)) => {
            refuse(wrong_kind(), "name what that pool starts from")
        }
        (Kind::Pool, Body::Fork(_)) => refuse(
            wrong_kind(),
            "choose a child with `snapshot \"best\" from=… pick=\"highest\"`, and name that",
        ),
        (_, Body::Fork(fork)) if fork.score.is_none() => refuse(
            format!("the fork {name} has no `score`, so no child can be picked"),
            "add `score \"command\"` to it",
        ),
        (_, Body::Fork(_)) if pick.is_none() => refuse(
            format!("{name} is a fork: say which of its children"),
            "add `pick=\"highest\"` or `pick=\"lowest\"`",
        ),
        (_, Body::Fork(fork)) => {
            let children = fork.count.saturating_mul(fork.keep);
            (keep > children).then(|| {
                Problem::new(
                    place,
                    format!("`keep` is {keep}, but {name} has only {children} children"),
                )
            })
        }
        _ if pick.is_some() => refuse(
            format!(
                "`pick` chooses among a fork's children, and {name} is a {}",
                parent.kind()
            ),
            "remove `pick`",
        ),
        _ => None,
    }
}

/// A node has one parent, so a walk upwards either ends or runs into a cycle. A group has several, but they
/// are templates, which are from no group.
fn find_cycles(nodes: &[Node], parents: &[Option<usize>], problems: &mut Vec<Problem>) {
    let mut reached_from = vec![None; nodes.len()];
    for start in 0..nodes.len() {
        let mut at = Some(start);
        while let Some(node) = at.filter(|node| reached_from[*node].is_none()) {
            reached_from[node] = Some(start);
            at = parents[node];
        }
        let Some(first) = at.filter(|node| reached_from[*node] == Some(start)) else {
            continue;
        };
        let members = std::iter::successors(Some(first), |node| {
            parents[*node].filter(|parent| *parent != first)
        });
        let members: Vec<&Node> = members.map(|node| &nodes[node]).collect();
        let mut names: Vec<&str> = members
            .iter()
            .take(SHOWN_LINKS)
            .map(|node| node.name.as_str())
            .collect();
        names.extend((members.len() > SHOWN_LINKS).then_some("…"));
        names.push(&nodes[first].name);
        let links = members.iter().take(SHOWN_LINKS).filter_map(|node| {
            let parent = node.parent()?;
            Some((
                parent.place,
                format!("{} starts from {}", quote(&node.name), quote(&parent.name)),
            ))
        });
        let related: Vec<_> = links.collect();
        let problem = Problem::new(
            related[0].0,
            format!("these nodes form a cycle: {}", names.join(" → ")),
        );
        problems.push(
            Problem { related, ..problem }.help("one of them must start from something else"),
        );
    }
}

fn find_typos(nodes: &[Node], index: &Index, problems: &mut Vec<Problem>) {
    let uses = nodes.iter().flat_map(|node| {
        let volumes = node
            .mounts()
            .iter()
            .map(move |mount| (node, true, &mount.volume));
        node.parents()
            .map(move |parent| (node, false, parent))
            .chain(volumes)
    });
    let mut examined = HashSet::new();
    for (node, is_volume, Reference { name, place }) in uses {
        let built_in = if is_volume {
            &[][..]
        } else {
            &BUILT_IN_TEMPLATES[..]
        };
        let is_known =
            index.contains_key(&(is_volume, name.as_str())) || built_in.contains(&name.as_str());
        if is_known
            || examined.len() == SUGGESTIONS
            || examined.contains(&(place.file, place.offset))
        {
            continue;
        }
        examined.insert((place.file, place.offset));
        // `py311` beside `py312` is a sibling, not a slip.
        let letters = |name: &'_ str| {
            name.chars()
                .filter(|c| !c.is_ascii_digit())
                .collect::<String>()
        };
        let declared = index
            .keys()
            .filter(|key| key.0 == is_volume && key.1 != node.name)
            .map(|key| key.1);
        let meant = suggest(name, declared.chain(built_in.iter().copied()));
        let Some(meant) =
            meant.filter(|meant| meant.len() != name.len() || letters(meant) != letters(name))
        else {
            continue;
        };
        let problem = Problem::new(
            *place,
            format!("{} is not declared in this file", quote(name)),
        );
        problems.push(
            Problem {
                severity: Severity::LikelyTypo,
                ..problem
            }
            .help(format!("did you mean `{meant}`?")),
        );
    }
}

impl Spec {
    /// For a Spec from elsewhere: checks its version, its names, its counts and the rules between its nodes.
    pub fn validate(&self) -> Result<(), String> {
        // An earlier format is a part of this one.
        if !(1..=SPEC_VERSION).contains(&self.version) {
            return Err(format!(
                "the file was read as format {}, and this server knows format {SPEC_VERSION}: use the same version of \
                 aenv on both sides",
                self.version
            ));
        }
        if self.nodes.len() > limits::NODES {
            return Err(format!(
                "there are more nodes than the limit of {}",
                limits::NODES
            ));
        }
        self.project
            .iter()
            .try_for_each(|project| check_name(&project.name))?;
        for node in &self.nodes {
            check_name(&node.name)
                .and_then(|()| check_node(node))
                .map_err(|why| format!("{}: {why}", self.describe(node.place)))?;
        }
        match check(&self.nodes)
            .into_iter()
            .find(|problem| problem.severity == Severity::Error)
        {
            Some(problem) => Err(format!(
                "{}: {}",
                self.describe(problem.place),
                problem.message
            )),
            None => Ok(()),
        }
    }
}

fn check_node(node: &Node) -> Result<(), String> {
    let in_range = match &node.body {
        Body::Group(group) => !group.services.is_empty(),
        Body::Pool(pool) => pool.warm <= limits::CHILDREN && pool.max != Some(0),
        Body::Fork(fork) => {
            (1..=limits::CHILDREN).contains(&fork.count.saturating_mul(fork.keep))
                && fork.parallel != Some(0)
                && fork.retries <= limits::RETRIES
        }
        _ => true,
    };
    let mut upstreams = node.settings().into_iter().flat_map(|it| &it.upstreams);
    upstreams.try_for_each(aenv_model::Upstream::check)?;
    let has_secrets =
        |step: &Step| matches!(&step.action, Action::Run { secrets, .. } if !secrets.is_empty());
    if !node.kind().is_built_from_files() && node.all_steps().any(has_secrets) {
        return Err("a secret is only for a template's steps".to_owned());
    }
    if in_range {
        Ok(())
    } else {
        Err(format!(
            "a count of the {} {} is out of range",
            node.kind(),
            quote(&node.name)
        ))
    }
}
