//! `pull`, `build`, `template` and `warm`

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use aenv_api::native::{self, NameRow, Warmed};
use aenv_dsl::{Body, Machine, Source};
use aenv_graph::wire::Options;
use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::{Args, Subcommand};

use crate::arguments;
use crate::client::Api;
use crate::files::{self, Reporting};
use crate::output::{self, note, out};
use crate::settings::Settings;

#[derive(Args)]
struct NewTemplate {
    /// What to call the template [default: the image's or the folder's name]
    #[arg(long, value_parser = arguments::name)]
    name: Option<String>,
    /// Its sandboxes' processors
    #[arg(long, value_parser = clap::value_parser!(u32).range(1..=i64::from(*aenv_model::Machine::CPUS.end())))]
    cpus: Option<u32>,
    /// Its sandboxes' memory, such as 2GiB
    #[arg(long, value_name = "SIZE", value_parser = aenv_dsl::parse_size)]
    memory: Option<u64>,
    /// Its sandboxes' disk, such as 20GiB
    #[arg(long, value_name = "SIZE", value_parser = aenv_dsl::parse_size)]
    disk: Option<u64>,
    #[command(flatten)]
    reporting: Reporting,
}

impl NewTemplate {
    async fn make(
        self,
        settings: &Settings,
        source: Source,
        default_name: &str,
        refresh: bool,
        rerun: bool,
    ) -> Result<ExitCode> {
        let name = self.name.as_deref().unwrap_or(default_name);
        aenv_dsl::check_name(name).map_err(|why| anyhow!("{why}. Choose one with --name"))?;
        let machine = Machine {
            cpus: self.cpus,
            memory_mib: self.memory,
            disk_mib: self.disk,
            ..Machine::default()
        };
        let spec = aenv_graph::client::single(name, source, machine);
        let prepared = files::prepare(
            spec,
            Options {
                unowned: true,
                refresh,
                rerun: Vec::from_iter(rerun.then(|| name.to_owned())),
                ..Options::default()
            },
        )
        .await?;
        let api = Api::connect(settings).await?;
        let code = files::apply_until_interrupted(&api, prepared, None, self.reporting).await?;
        if code == ExitCode::SUCCESS && !self.reporting.json {
            out!("{name}");
        }
        Ok(code)
    }
}

#[derive(Args)]
pub struct Pull {
    /// A registry reference, oci:DIR, oci-archive:FILE or docker-archive:FILE
    image: String,
    #[command(flatten)]
    template: NewTemplate,
}

impl Pull {
    pub async fn run(self, settings: &Settings) -> Result<ExitCode> {
        let source = image_source(&self.image)?;
        let name = match &source {
            Source::OciLayout {
                directory: path, ..
            }
            | Source::OciArchive { file: path }
            | Source::DockerArchive { file: path } => path
                .file_stem()
                .unwrap_or_default()
                .to_string_lossy()
                .into_owned(),
            _ => self
                .image
                .rsplit('/')
                .next()
                .and_then(|last| last.split([':', '@']).next())
                .unwrap_or_default()
                .to_owned(),
        };
        self.template
            .make(settings, source, &name, true, false)
            .await
    }
}

/// What `from image=` would mean in a file in the working directory.
fn image_source(image: &str) -> Result<Source> {
    const FILE: &str = "var \"image\"\ntemplate \"it\" { from image=\"{{image}}\" }";
    let vars = BTreeMap::from([("image".to_owned(), image.to_owned())]);
    let spec = aenv_dsl::load_text(FILE, Path::new("<command line>"), &vars).into_result();
    let spec = spec.map_err(|errors| {
        anyhow!(
            errors
                .0
                .iter()
                .map(|it| it.message())
                .collect::<Vec<_>>()
                .join("; ")
        )
    })?;
    match spec.nodes.into_iter().next().map(|node| node.body) {
        Some(Body::Template(template)) => Ok(template.source),
        _ => bail!("{image:?} is not an image"),
    }
}

#[derive(Args)]
pub struct Build {
    /// The build's context
    #[arg(value_name = "DIR", default_value = ".")]
    context: PathBuf,
    /// The Dockerfile [default: DIR/Dockerfile]
    #[arg(short, long)]
    file: Option<PathBuf>,
    /// Set one of the Dockerfile's arguments
    #[arg(long = "build-arg", value_name = "NAME=VALUE", value_parser = arguments::pair)]
    args: Vec<(String, String)>,
    /// The stage to build [default: the last]
    #[arg(long, value_name = "STAGE")]
    target: Option<String>,
    /// Run every step again
    #[arg(long)]
    no_cache: bool,
    #[command(flatten)]
    template: NewTemplate,
}

impl Build {
    pub async fn run(self, settings: &Settings) -> Result<ExitCode> {
        let find = |path: &Path| {
            path.canonicalize()
                .with_context(|| format!("cannot read {}", path.display()))
        };
        let context = find(&self.context)?;
        ensure!(
            context.is_dir(),
            "{} is not a folder: name a Dockerfile with --file",
            self.context.display()
        );
        let dockerfile = find(&self.file.unwrap_or_else(|| self.context.join("Dockerfile")))?;
        let name = context
            .file_name()
            .unwrap_or_default()
            .to_string_lossy()
            .into_owned();
        let source = Source::Dockerfile {
            secrets: Vec::new(),
            dockerfile,
            context,
            args: self.args.into_iter().collect(),
            target: self.target,
        };
        self.template
            .make(settings, source, &name, false, self.no_cache)
            .await
    }
}

#[derive(Subcommand)]
pub enum Template {
    /// List the project's templates, snapshots, pools and forks
    #[command(alias = "list")]
    Ls {
        /// Print them as JSON
        #[arg(long)]
        json: bool,
    },
    /// Remove templates and snapshots that belong to no file
    #[command(alias = "delete")]
    Rm {
        #[arg(value_name = "NAME", required = true)]
        names: Vec<String>,
    },
}

impl Template {
    pub async fn run(self, settings: &Settings) -> Result<ExitCode> {
        let api = Api::connect(settings).await?;
        match self {
            Self::Ls { json } => {
                let rows: Vec<NameRow> = api.get("/aenv/v1/names", &[]).await?;
                if json {
                    output::json(&rows)?;
                } else {
                    let cells = |row: NameRow| {
                        [
                            row.name,
                            row.kind,
                            row.status,
                            output::age(row.updated_at),
                            row.file.unwrap_or_default(),
                        ]
                    };
                    output::table(
                        ["NAME", "KIND", "STATUS", "AGE", "FILE"],
                        rows.into_iter().map(cells),
                    );
                }
                Ok(ExitCode::SUCCESS)
            }
            Self::Rm { names } => {
                let mut succeeded = true;
                for name in names {
                    let removed = api.delete("/templates/{}", &[&name]).await;
                    succeeded &= removed
                        .inspect(|()| out!("{name}"))
                        .inspect_err(output::report)
                        .is_ok();
                }
                Ok(output::exit_code(succeeded))
            }
        }
    }
}

#[derive(Args)]
pub struct Warm {
    /// Templates, snapshots or images, or - to read names from standard input, one a line
    #[arg(value_name = "NAME", required = true)]
    names: Vec<String>,
    /// How many of each to have ready; 0 only builds
    #[arg(short = 'n', long, default_value_t = 1)]
    count: u32,
    /// When spares that nobody claimed are deleted [default: 15m]
    #[arg(long, value_name = "DURATION", value_parser = aenv_dsl::parse_duration)]
    ttl: Option<u64>,
    /// Return at once, and let the server carry on
    #[arg(short, long)]
    detach: bool,
    /// Print the outcome as JSON
    #[arg(long)]
    json: bool,
}

impl Warm {
    pub async fn run(self, settings: &Settings) -> Result<ExitCode> {
        let mut names = Vec::new();
        for name in self.names {
            if name == "-" {
                let text = std::io::read_to_string(std::io::stdin())
                    .context("cannot read names from standard input")?;
                let lines = text
                    .lines()
                    .map(|line| line.trim_start_matches('\u{feff}').trim());
                names.extend(lines.filter(|line| !line.is_empty()).map(str::to_owned));
            } else {
                names.push(name);
            }
        }
        let asked = names.len();
        let request = native::Warm {
            names,
            count: self.count,
            ttl: self.ttl,
            detach: self.detach,
        };
        let warmed: Vec<Warmed> = Api::connect(settings)
            .await?
            .post("/aenv/v1/warm", &[], &request)
            .await?;
        if self.json {
            output::json(&warmed)?;
        } else if self.detach {
            note!(
                "Warming {}: `aenv status` shows what is ready.",
                output::count(asked, "name")
            );
        } else {
            output::table(
                ["NAME", "READY"],
                warmed
                    .iter()
                    .map(|it| [it.name.clone(), it.ready.to_string()]),
            );
        }
        let errors = warmed
            .iter()
            .filter_map(|it| Some(anyhow!("{}: {}", it.name, it.error.as_ref()?)));
        Ok(output::exit_code(
            errors.inspect(output::report).count() == 0,
        ))
    }
}
