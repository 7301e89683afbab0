//! Gathers the settings' text from flags, variables and `config.kdl`, and has clap parse what wins.
//!
//! Clap does not read the variables itself: it would refuse an empty one, blame the flag for a wrong one, and print a
//! wrong value that holds a key.

use std::collections::BTreeMap;
use std::error::Error;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use anyhow::{Context, Result, anyhow};
use clap::{Arg, ArgMatches, Command, CommandFactory, Parser, ValueHint};

use super::{SERVER, Settings};

/// By the setting's name.
pub type Values = BTreeMap<String, String>;

static DECLARED: LazyLock<Command> = LazyLock::new(Settings::command);

/// Each setting, with its name.
fn declared() -> impl Iterator<Item = (&'static str, &'static Arg)> {
    DECLARED
        .get_arguments()
        .filter_map(|setting| Some((setting.get_long()?, setting)))
}

fn is_for_server(setting: &Arg) -> bool {
    setting.get_help_heading() == Some(SERVER)
}

fn variable(name: &str) -> String {
    format!("AENV_{}", name.to_uppercase().replace('-', "_"))
}

/// The flags, which every verb takes. They hold text and have no defaults, which would hide the other two sources.
pub fn flags() -> impl Iterator<Item = Arg> {
    declared().map(|(name, setting)| {
        let mut help = setting
            .get_help()
            .map(ToString::to_string)
            .unwrap_or_default();
        for default in setting
            .get_default_values()
            .iter()
            .filter(|default| !default.is_empty())
        {
            help += &format!(" [default: {}]", default.display());
        }
        Arg::new(name)
            .long(name)
            .value_names(setting.get_value_names().unwrap_or_default())
            .help(format!("{help} [env: {}]", variable(name)))
            .help_heading(setting.get_help_heading())
            .hide_short_help(is_for_server(setting))
            .global(true)
    })
}

impl Settings {
    pub fn resolve(flags: &ArgMatches) -> Result<Self> {
        let mut given = from_flags_and_environment(flags)?;
        let (home, mut written) = read_home(given.remove("home"))?;
        written.extend(given);
        let mut arguments = vec![OsString::from("--home"), home.into()];
        arguments.extend(
            written
                .iter()
                .map(|(name, value)| format!("--{name}={value}").into()),
        );
        let settings =
            Self::try_parse_from(arguments).map_err(|error| anyhow!(complaint(&error)))?;
        Ok(Self {
            written,
            ..settings
        })
    }

    /// These settings for a server of its own, in another home and on any free port.
    pub fn for_private_server(&self, home: PathBuf) -> Self {
        let mut written = self.written.clone();
        written.insert("listen".into(), "127.0.0.1:0".into());
        Self {
            home,
            url: None,
            api_key: None,
            project: None,
            written,
            ..self.clone()
        }
    }

    /// Gives another run of `aenv` this home and these server settings, and none of the client's.
    pub fn pass_to(&self, command: &mut std::process::Command) {
        for (name, setting) in declared() {
            match self.written.get(name).filter(|_| is_for_server(setting)) {
                Some(value) => command.env(variable(name), value),
                None => command.env_remove(variable(name)),
            };
        }
        command.env("AENV_HOME", &self.home);
    }
}

/// Each value is checked where it is found, so that the complaint can name that place.
fn check(name: &str, value: &str) -> Result<(), String> {
    if value.is_empty() {
        return Err("the value is empty".to_owned());
    }
    let parsed = DECLARED
        .clone()
        .try_get_matches_from([format!("--{name}={value}")]);
    parsed.map(drop).map_err(|error| complaint(&error))
}

/// The parser's own words, without clap's copy of the value.
fn complaint(error: &clap::Error) -> String {
    error
        .source()
        .map_or_else(|| error.kind().to_string(), ToString::to_string)
}

fn from_flags_and_environment(flags: &ArgMatches) -> Result<Values> {
    let mut given = Values::new();
    for (name, _) in declared() {
        let (origin, value) = match flags.get_one::<String>(name) {
            Some(value) => (format!("--{name}"), Some(value.clone())),
            None => (variable(name), read_variable(&variable(name))?),
        };
        let Some(value) = value else { continue };
        check(name, &value).map_err(|why| anyhow!("{origin}: {why}"))?;
        given.insert(name.to_owned(), value);
    }
    with_absolute_paths(given, Path::new(""))
}

/// An empty one counts as unset.
fn read_variable(variable: &str) -> Result<Option<String>> {
    let value = std::env::var_os(variable).filter(|value| !value.is_empty());
    value
        .map(OsString::into_string)
        .transpose()
        .map_err(|_| anyhow!("{variable} is not UTF-8"))
}

/// The home, and what its file sets. The default home's file may move the home, and then that one's file counts too.
fn read_home(given: Option<String>) -> Result<(PathBuf, Values)> {
    let mut home = given
        .as_ref()
        .map_or_else(default_home, |home| Ok(home.into()))?;
    let mut values = read_config(&home)?;
    if let Some(moved) = values.get("home").filter(|_| given.is_none()) {
        home = moved.into();
        values.extend(read_config(&home)?);
    }
    values.remove("home");
    Ok((home, values))
}

fn default_home() -> Result<PathBuf> {
    if nix::unistd::geteuid().is_root() {
        return Ok("/var/lib/aenv".into());
    }
    let data = std::env::var_os("XDG_DATA_HOME")
        .map(PathBuf::from)
        .filter(|data| data.is_absolute());
    let data = data.or_else(|| Some(std::env::home_dir()?.join(".local/share")));
    Ok(data
        .context("you have no home folder: set AENV_HOME")?
        .join("aenv"))
}

fn read_config(home: &Path) -> Result<Values> {
    let path = home.join("config.kdl");
    if !path.exists() {
        return Ok(Values::new());
    }
    let names: Vec<&str> = declared().map(|(name, _)| name).collect();
    with_absolute_paths(aenv_dsl::load_settings(&path, &names, check)?, home)
}

fn with_absolute_paths(mut values: Values, base: &Path) -> Result<Values> {
    // Clap gives this hint to each field that is a path.
    for (name, _) in
        declared().filter(|(_, setting)| setting.get_value_hint() == ValueHint::AnyPath)
    {
        let Some(value) = values.get_mut(name) else {
            continue;
        };
        let path = std::path::absolute(base.join(&value))
            .with_context(|| format!("cannot resolve {value:?}"))?;
        *value = path
            .into_os_string()
            .into_string()
            .map_err(|path| anyhow!("{path:?} is not UTF-8"))?;
    }
    Ok(values)
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    fn resolve(home: &Path, config: &str, arguments: &[&str]) -> Result<Settings> {
        std::fs::write(home.join("config.kdl"), config)?;
        let start = ["aenv", "--home", home.to_str().unwrap()];
        Settings::resolve(
            &Command::new("aenv")
                .args(flags())
                .get_matches_from(start.iter().chain(arguments)),
        )
    }

    #[test]
    fn a_flag_wins_over_the_file_and_the_file_over_the_default() {
        let home = tempfile::tempdir().unwrap();
        let config = "spare-disks 1\nmerge-pages \"on\"\nresolvers \"10.0.0.2, 10.0.0.3:54\"\n";
        let settings = resolve(home.path(), config, &["--spare-disks", "2"]).unwrap();
        assert_eq!(settings.spare_disks, 2);
        assert!(settings.merge_pages);
        assert_eq!(
            settings.resolvers,
            [
                "10.0.0.2:53".parse().unwrap(),
                "10.0.0.3:54".parse().unwrap()
            ]
        );
        assert_eq!(settings.hang_timeout, Duration::from_secs(300));
    }

    #[test]
    fn a_path_starts_where_it_was_written() {
        let home = tempfile::tempdir().unwrap();
        let settings = resolve(
            home.path(),
            "tls-key \"key.pem\"\n",
            &["--registry-ca", "ca.pem"],
        )
        .unwrap();
        assert_eq!(settings.tls_key, Some(home.path().join("key.pem")));
        assert_eq!(
            settings.registry_ca,
            Some(std::env::current_dir().unwrap().join("ca.pem"))
        );
    }

    #[test]
    fn a_complaint_names_the_flag_and_repeats_no_key() {
        let home = tempfile::tempdir().unwrap();
        let refusal = |flag| resolve(home.path(), "", &[flag]).err().unwrap().to_string();
        assert_eq!(
            refusal("--merge-pages=yes"),
            "--merge-pages: expected on or off, not \"yes\""
        );
        assert_eq!(refusal("--domain="), "--domain: the value is empty");
        assert_eq!(
            refusal("--s3-endpoint=key:secret"),
            "--s3-endpoint: expected a URL such as https://s3.example.com"
        );
    }

    #[test]
    fn a_server_is_given_the_servers_settings_only() {
        let home = tempfile::tempdir().unwrap();
        let settings = resolve(
            home.path(),
            "cache-size \"1GiB\"\n",
            &["--api-key", "secret"],
        )
        .unwrap();
        let mut server = std::process::Command::new("aenv");
        settings.pass_to(&mut server);
        let passed: BTreeMap<_, _> = server
            .get_envs()
            .map(|(name, value)| (name.to_str().unwrap(), value))
            .collect();
        assert_eq!(passed["AENV_CACHE_SIZE"].unwrap(), "1GiB");
        assert_eq!(passed["AENV_HOME"].unwrap(), home.path());
        assert_eq!(passed["AENV_API_KEY"], None);
    }
}
