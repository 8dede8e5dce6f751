//! Gathers settings from the command line, the environment or a file, as the flags they stand for.

use std::collections::BTreeMap;
use std::error::Error;
use std::ffi::{OsStr, OsString};
use std::path::Path;

use anyhow::Context;
use clap::parser::ValueSource;
use clap::{Arg, ArgMatches, Command};
use itertools::Itertools;

use super::lookalikes::{self, PROTECTIONS};
use super::report::Report;
use super::values::{asks_for_something, integer};
use super::yaml::{self, Entry};

const VARIABLE_PREFIX: &str = "ETCD_";
const CLIENT_SECTION: &str = "client-transport-security";
const PEER_SECTION: &str = "peer-transport-security";

/// The keys of those two sections, each with its flag in either.
const SECTION_KEYS: &[(&str, [&str; 2])] = &[
    ("allowed-cn", ["client-cert-allowed-cn", "peer-cert-allowed-cn"]),
    ("allowed-hostname", ["client-cert-allowed-hostname", "peer-cert-allowed-hostname"]),
    ("auto-tls", ["auto-tls", "peer-auto-tls"]),
    ("ca-file", ["ca-file", "peer-ca-file"]),
    ("cert-file", ["cert-file", "peer-cert-file"]),
    ("client-cert-auth", ["client-cert-auth", "peer-client-cert-auth"]),
    ("client-cert-file", ["client-cert-file", "peer-client-cert-file"]),
    ("client-key-file", ["client-key-file", "peer-client-key-file"]),
    ("crl-file", ["client-crl-file", "peer-crl-file"]),
    ("key-file", ["key-file", "peer-key-file"]),
    ("skip-client-san-verification", ["skip-client-san-verification", "peer-skip-client-san-verification"]),
    ("trusted-ca-file", ["trusted-ca-file", "peer-trusted-ca-file"]),
];

/// What was given for one flag. An empty value is as good as none.
pub(super) struct Setting {
    /// The flag, the variable, or the key and its line.
    pub origin: String,
    /// Several only for a list.
    pub values: Vec<OsString>,
}

/// A key or a variable that names no flag.
struct Stray {
    origin: String,
    values: Vec<OsString>,
    /// The flag that may have been meant.
    nearest: Option<String>,
    suggests_protection: bool,
}

pub(super) struct Given<'a> {
    command: &'a Command,
    /// By flag.
    pub settings: BTreeMap<String, Setting>,
    strays: Vec<Stray>,
    pub report: Report,
}

impl<'a> Given<'a> {
    /// A flag wins over its variable, and a file replaces both. Only a file that can't be read is an error here.
    pub fn gather(
        command: &'a Command,
        matches: &ArgMatches,
        environment: impl Iterator<Item = (OsString, OsString)>,
    ) -> anyhow::Result<Self> {
        let mut given = Self { command, settings: BTreeMap::new(), strays: Vec::new(), report: Report::default() };
        environment.for_each(|(variable, value)| given.add_variable(&variable.to_string_lossy(), &value));
        given.add_command_line(matches);
        if let Some(path) = given.settings.remove("config-file").and_then(|mut setting| setting.values.pop()) {
            let path = Path::new(&path);
            given.replace_by_file(yaml::read(path).with_context(|| format!("in the configuration file {path:?}"))?);
        }
        given.settings.retain(|_, setting| !setting.values.is_empty());
        given.judge_strays();
        for (name, setting) in &given.settings {
            given.report.spellings.insert(name.clone(), setting.origin.clone());
        }
        Ok(given)
    }

    /// Reports each value that its flag doesn't take, and gives the rest as arguments for the command.
    pub fn arguments(&mut self) -> Vec<OsString> {
        let mut arguments = Vec::new();
        for (name, Setting { origin, values }) in &self.settings {
            let flag = self.flag(name).expect("a setting has its flag");
            let alone = Command::new("serve").no_binary_name(true).arg(flag.clone().value_delimiter(None));
            for value in values {
                let argument = OsString::from_iter([format!("--{name}=").as_ref(), value.as_os_str()]);
                let Err(error) = alone.clone().try_get_matches_from([&argument]) else {
                    arguments.push(argument);
                    continue;
                };
                let choices = flag.get_possible_values().into_iter().filter(|choice| !choice.is_hide_set());
                let choices = choices.map(|choice| choice.get_name().to_owned()).join(" or ");
                let cause = match error.source() {
                    _ if !choices.is_empty() => format!("expected {choices}"),
                    Some(cause) => cause.to_string(),
                    None => error.kind().to_string(),
                };
                self.report.problems.push(format!("{origin} can't be {value:?}: {cause}"));
            }
        }
        arguments
    }

    fn flag(&self, name: &str) -> Option<&'a Arg> {
        let is_named = |flag: &&Arg| {
            flag.get_long() == Some(name) || flag.get_all_aliases().is_some_and(|all| all.contains(&name))
        };
        self.command.get_arguments().find(is_named)
    }

    fn nearest_flag(&self, name: &str) -> Option<String> {
        lookalikes::nearest(name, self.command.get_arguments().map(long)).map(str::to_owned)
    }

    fn add_variable(&mut self, variable: &str, value: &OsStr) {
        let Some(name) = variable.strip_prefix(VARIABLE_PREFIX).filter(|_| !value.is_empty()) else { return };
        let (name, origin) = (name.to_ascii_lowercase().replace('_', "-"), variable.escape_debug().to_string());
        match self.flag(&name) {
            Some(flag) => _ = self.settings.insert(long(flag).into(), Setting { origin, values: split(flag, value) }),
            None => self.strays.push(Stray {
                origin,
                values: vec![value.to_owned()],
                nearest: self.nearest_flag(&name),
                suggests_protection: lookalikes::variable_suggests_protection(&name),
            }),
        }
    }

    fn add_command_line(&mut self, matches: &ArgMatches) {
        for flag in self.command.get_arguments() {
            let id = flag.get_id().as_str();
            if matches.value_source(id) == Some(ValueSource::CommandLine) {
                let values = matches.get_raw(id).into_iter().flatten().flat_map(|value| split(flag, value)).collect();
                let setting = Setting { origin: format!("--{}", long(flag)), values };
                if let Some(variable) = self.settings.insert(long(flag).into(), setting) {
                    self.report.notes.push(format!("--{} overrides {}", long(flag), variable.origin));
                }
            }
        }
    }

    fn replace_by_file(&mut self, entries: Vec<Entry>) {
        let others = std::mem::take(&mut self.settings);
        entries.into_iter().for_each(|entry| self.add_entry(entry));
        let mut replaced = Vec::new();
        for (name, setting) in others {
            let is_set = self.settings.get(&name).is_some_and(|own| any_asks(&own.values));
            if PROTECTIONS.contains(&name.as_str()) && any_asks(&setting.values) && !is_set {
                self.report
                    .notes
                    .push(format!("{} counts beside the file, since it protects the node", setting.origin));
                self.settings.insert(name, setting);
            } else {
                replaced.push(setting.origin);
            }
        }
        if !replaced.is_empty() {
            self.report.notes.push(format!("the configuration file replaces {}", replaced.join(", ")));
        }
        let spellings = &mut self.report.spellings;
        spellings.extend(self.command.get_arguments().map(|flag| (long(flag).into(), long(flag).into())));
        for (key, flags) in SECTION_KEYS {
            let sections = flags.iter().zip([CLIENT_SECTION, PEER_SECTION]);
            spellings.extend(sections.map(|(flag, section)| ((*flag).into(), format!("{section}.{key}"))));
        }
    }

    fn add_entry(&mut self, Entry { path, line, texts, is_list, is_in_first_document }: Entry) {
        let origin = format!("{} (line {line})", path.join(".").escape_debug());
        // Go matches keys whatever their case.
        let keys = path.iter().map(|key| key.to_ascii_lowercase()).collect_vec();
        let name = match &keys.iter().map(String::as_str).collect_vec()[..] {
            [CLIENT_SECTION | PEER_SECTION] if texts.is_empty() => return,
            [key] => Some((*key).to_owned()),
            [CLIENT_SECTION, key] => flag_in_section(0, key),
            [PEER_SECTION, key] => flag_in_section(1, key),
            ["socket-options", key] => Some(format!("socket-{key}")),
            ["discovery-config", key] => Some(format!("discovery-{key}")),
            _ => None,
        };
        let flag = name.and_then(|name| self.flag(&name)).filter(|_| is_in_first_document);
        let values = texts.iter().map(|text| OsString::from(&**text)).collect_vec();
        let Some(flag) = flag else { return self.add_stray_key(origin, &keys, values) };
        let is_duration = flag.get_value_names().is_some_and(|names| names == ["DURATION"]);
        let values = match &texts[..] {
            // etcd's files give durations as Go counts them.
            [text] if is_duration && let Ok(nanoseconds) = integer::<i64>(text) => {
                vec![format!("{nanoseconds}ns").into()]
            }
            _ if is_list && flag.get_value_delimiter().is_some() => values,
            _ => split(flag, &values.join(OsStr::new(","))),
        };
        let (name, setting) = (long(flag), Setting { origin, values });
        if let Some(earlier) = self.settings.get(name).filter(|earlier| earlier.values != setting.values) {
            let (first, last) = (&earlier.origin, &setting.origin);
            if PROTECTIONS.contains(&name) && any_asks(&earlier.values) {
                self.report.problems.push(format!("{first} and {last} are one security setting: remove one"));
            } else {
                self.report.notes.push(format!("{last} overrides {first}"));
            }
        }
        self.settings.insert(name.to_owned(), setting);
    }

    fn add_stray_key(&mut self, origin: String, keys: &[String], mut values: Vec<OsString>) {
        let key = keys.last().expect("an entry has a key");
        // Between braces, `name:value` with no space is one key that has no value.
        values.extend(key.split_once([':', '=']).map(|(_, value)| value.into()));
        let is_harmless = match self.flag(key) {
            Some(flag) => !PROTECTIONS.contains(&long(flag)) && keys.len() > 1,
            // The discovery client has certificates and a password of its own, which protect nothing here.
            None => {
                keys[0] == "discovery-config" && !keys.iter().any(|key| lookalikes::variable_suggests_protection(key))
            }
        };
        let nearest = match [CLIENT_SECTION, PEER_SECTION].iter().position(|section| keys[0] == *section) {
            Some(side) => lookalikes::nearest(key, SECTION_KEYS.iter().map(|(key, _)| *key))
                .and_then(|key| flag_in_section(side, key)),
            None => self.nearest_flag(key).filter(|_| keys.len() == 1),
        };
        self.strays.push(Stray {
            origin,
            values,
            nearest: nearest.filter(|_| !is_harmless),
            suggests_protection: !is_harmless && keys.iter().any(|key| lookalikes::key_suggests_protection(key)),
        });
    }

    fn judge_strays(&mut self) {
        let mut ignored = Vec::new();
        for Stray { origin, values, nearest, suggests_protection } in std::mem::take(&mut self.strays) {
            let meant = nearest.as_deref().unwrap_or_default();
            let is_met = self.settings.get(meant).is_some_and(|setting| setting.values == values);
            let protects = (suggests_protection || PROTECTIONS.contains(&meant)) && any_asks(&values) && !is_met;
            let hint = if meant.is_empty() { String::new() } else { format!(" (is --{meant} meant?)") };
            if protects {
                self.report.refuse(format!(
                    "{origin} looks like a security setting, but is misspelt or misplaced{hint}: correct it or remove it"
                ));
            } else {
                ignored.push(format!("{origin}{hint}"));
            }
        }
        if !ignored.is_empty() {
            // Kubernetes sets such variables for any service named etcd, and older releases had other settings.
            self.report.warn(format!("these name no setting, and are ignored: {}", ignored.join(", ")));
        }
    }
}

fn long(flag: &Arg) -> &str {
    flag.get_long().expect("every flag has a long name")
}

fn any_asks(values: &[OsString]) -> bool {
    values.iter().any(|value| asks_for_something(&value.to_string_lossy()))
}

/// The items of a list, or else the one value. None is empty.
fn split(flag: &Arg, value: &OsStr) -> Vec<OsString> {
    let items = match (flag.get_value_delimiter(), value.to_str()) {
        (Some(delimiter), Some(list)) => list.split(delimiter).map(|item| item.trim().into()).collect(),
        _ => vec![value.to_owned()],
    };
    items.into_iter().filter(|item| !item.is_empty()).collect()
}

/// `side` is 0 for clients and 1 for members. A flag's own name will do for its key, and so will one of both sides.
fn flag_in_section(side: usize, key: &str) -> Option<String> {
    let own =
        SECTION_KEYS.iter().find(|(known, flags)| key == *known || key == flags[side]).map(|(_, flags)| flags[side]);
    own.or(["cipher-suites", "tls-min-version", "tls-max-version"].into_iter().find(|flag| *flag == key))
        .map(str::to_owned)
}
