//! Gathers settings from the command line, the environment or a file, as the flags they stand for.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, anyhow, bail, ensure};
use clap::parser::ValueSource;
use clap::{ArgMatches, Command};
use itertools::Itertools;
use yaml_rust2::Yaml;
use yaml_rust2::yaml::{LoadError, YamlDecoder};

const FILE_BYTES_MAX: u64 = 1 << 20;
const VARIABLE_PREFIX: &str = "ETCD_";

/// Values by the name of their flag. An empty value is as good as none.
#[derive(Default)]
pub(super) struct Given {
    pub values: BTreeMap<String, OsString>,
    /// What the operator should be told about them.
    pub notes: Vec<String>,
}

impl Given {
    /// A flag wins over its variable, and a file replaces both.
    pub fn gather(
        command: &Command,
        matches: &ArgMatches,
        environment: impl Iterator<Item = (OsString, OsString)>,
    ) -> anyhow::Result<Self> {
        let mut given = Self::default();
        given.add_environment(command, environment);
        given.add_command_line(command, matches);
        if let Some(path) = given.values.remove("config-file").filter(|path| !path.is_empty()) {
            if !given.values.is_empty() {
                let names = std::mem::take(&mut given.values).into_keys().join(", --");
                given.notes.push(format!("--config-file replaces these flags and their variables: --{names}"));
            }
            let path = Path::new(&path);
            given.add_file(command, path).with_context(|| format!("in the configuration file {path:?}"))?;
        }
        given.values.retain(|_, value| !value.is_empty());
        Ok(given)
    }

    fn add_environment(&mut self, command: &Command, environment: impl Iterator<Item = (OsString, OsString)>) {
        let mut unknown = Vec::new();
        for (variable, value) in environment {
            let Some(rest) = variable.to_str().and_then(|variable| variable.strip_prefix(VARIABLE_PREFIX)) else {
                continue;
            };
            match flag_named(command, &rest.to_ascii_lowercase().replace('_', "-")) {
                Some(name) => drop(self.values.insert(name, value)),
                // Kubernetes sets such variables for any service named etcd, so they can't be errors.
                None => unknown.push(variable),
            }
        }
        if !unknown.is_empty() {
            self.notes.push(format!("these variables name no flag, and are ignored: {unknown:?}"));
        }
    }

    fn add_command_line(&mut self, command: &Command, matches: &ArgMatches) {
        for flag in command.get_arguments() {
            let id = flag.get_id().as_str();
            if let (Some(name), Some(ValueSource::CommandLine)) = (flag.get_long(), matches.value_source(id)) {
                let value = matches.get_raw(id).into_iter().flatten().collect_vec().join(OsStr::new(","));
                if self.values.insert(name.to_owned(), value).is_some_and(|variable| !variable.is_empty()) {
                    self.notes.push(format!("--{name} overrides its {VARIABLE_PREFIX}* variable"));
                }
            }
        }
    }

    fn add_file(&mut self, command: &Command, path: &Path) -> anyhow::Result<()> {
        let mut bytes = Vec::new();
        File::open(path)?.take(FILE_BYTES_MAX + 1).read_to_end(&mut bytes)?;
        ensure!(bytes.len() as u64 <= FILE_BYTES_MAX, "it is larger than {FILE_BYTES_MAX} bytes");
        let documents = YamlDecoder::read(bytes.as_slice()).decode().map_err(|error| match error {
            LoadError::Scan(error) => anyhow!("it is not YAML: {error}"),
            LoadError::Decode(error) => anyhow!("it is not text in UTF-8 or UTF-16: {error}"),
            LoadError::IO(error) => error.into(),
        })?;
        let Ok(Yaml::Hash(settings)) = documents.iter().filter(|document| !document.is_null()).exactly_one() else {
            bail!("expected one YAML document of `name: value` lines");
        };
        for (key, value) in settings {
            match (scalar(key)?.as_str(), value) {
                (section @ ("client-transport-security" | "peer-transport-security"), Yaml::Hash(_) | Yaml::Null) => {
                    for (key, value) in value.as_hash().into_iter().flatten() {
                        self.add_setting(command, &flag_in_section(section, &scalar(key)?), value)?;
                    }
                }
                (key, value) => self.add_setting(command, key, value)?,
            }
        }
        Ok(())
    }

    fn add_setting(&mut self, command: &Command, key: &str, value: &Yaml) -> anyhow::Result<()> {
        let name = flag_named(command, key).with_context(|| format!("there is no setting {key:?}"))?;
        let is_duration = command.get_arguments().any(|flag| {
            flag.get_long() == Some(&name) && flag.get_value_names().is_some_and(|names| names == ["DURATION"])
        });
        let text = match value {
            // etcd's files give durations as Go counts them.
            Yaml::Integer(nanoseconds) if is_duration => Ok(format!("{nanoseconds}ns")),
            Yaml::Array(items) => items.iter().map(scalar).process_results(|mut items| items.join(",")),
            value => scalar(value),
        };
        let text = text.with_context(|| format!("at {key:?}"))?;
        ensure!(self.values.insert(name, text.into()).is_none(), "{key:?} is set twice");
        Ok(())
    }
}

fn flag_named(command: &Command, name: &str) -> Option<String> {
    let mut flags = command.get_arguments();
    let flag = flags
        .find(|flag| flag.get_long() == Some(name) || flag.get_all_aliases().is_some_and(|all| all.contains(&name)));
    flag?.get_long().map(str::to_owned)
}

fn flag_in_section(section: &str, key: &str) -> String {
    match (section, key) {
        ("peer-transport-security", "allowed-cn" | "allowed-hostname") => format!("peer-cert-{key}"),
        ("peer-transport-security", _) => format!("peer-{key}"),
        (_, "allowed-cn" | "allowed-hostname") => format!("client-cert-{key}"),
        (_, "crl-file") => "client-crl-file".to_owned(),
        _ => key.to_owned(),
    }
}

fn scalar(value: &Yaml) -> anyhow::Result<String> {
    Ok(match value {
        Yaml::String(text) | Yaml::Real(text) => text.clone(),
        Yaml::Integer(number) => number.to_string(),
        Yaml::Boolean(truth) => truth.to_string(),
        Yaml::Null => String::new(),
        _ => bail!("expected text, a number or a list of them"),
    })
}
