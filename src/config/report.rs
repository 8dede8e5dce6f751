//! All that is wrong or doubtful in a configuration, gathered so that one start tells it all.

use std::collections::BTreeMap;

use anyhow::bail;
use itertools::Itertools;

/// The most problems that are shown, and the most characters of each.
const PROBLEMS_MAX: usize = 50;
const PROBLEM_LETTERS_MAX: usize = 1000;

#[derive(Default)]
pub(super) struct Report {
    pub problems: Vec<String>,
    /// Warnings for the log, once there is one.
    pub notes: Vec<String>,
    /// By flag: the variable or the key that stands for it, where the operator uses one.
    pub spellings: BTreeMap<String, String>,
}

impl Report {
    /// Each `--flag` in `text` is shown as the operator spells it.
    pub fn refuse(&mut self, text: impl AsRef<str>) {
        self.problems.push(self.respell(text.as_ref()));
    }

    /// Likewise.
    pub fn warn(&mut self, text: impl AsRef<str>) {
        self.notes.push(self.respell(text.as_ref()));
    }

    fn respell(&self, text: &str) -> String {
        let words = text.split_inclusive(|letter: char| !letter.is_ascii_alphanumeric() && letter != '-');
        let respell = |word: &str| {
            let flag = word.trim_end_matches(|letter: char| !letter.is_ascii_alphanumeric());
            let spelling = flag.strip_prefix("--").and_then(|name| self.spellings.get(name));
            spelling.map_or_else(|| word.to_owned(), |spelling| word.replacen(flag, spelling, 1))
        };
        words.map(respell).collect()
    }

    /// The notes, unless there is a problem.
    pub fn conclude(self) -> anyhow::Result<Vec<String>> {
        let mut shown = self.problems.iter().take(PROBLEMS_MAX).map(|text| format!("{text:.PROBLEM_LETTERS_MAX$}"));
        match self.problems.len() {
            0 => Ok(self.notes),
            1 => bail!("{}", shown.join("")),
            count => bail!("the configuration has {count} problems:\n  - {}", shown.join("\n  - ")),
        }
    }
}
