//! `txn`: three blocks of lines, with an empty line after each.

use std::io::{self, BufRead};

use anyhow::{Context, anyhow, bail, ensure};
use clap::{ArgAction, Args, Parser};

use super::kv::{KvCommand, Style, read_input, result_json};
use super::lease::parse_lease;
use crate::api::{Compare, CompareOperator, CompareTarget, Op, OpResult, Revision, Span, Txn};
use crate::cli::output::Printer;
use crate::client::Client;

pub const EXAMPLE: &str = r#"The input has the compares, the requests to run if all hold, and the requests to run otherwise,
with an empty line after each block:

  value("door") = "open"
  mod("door") > "0"

  put door shut
  add closings 1

  get door

A compare is of value, version, create, mod or lease, with =, !=, < or >. Words are quoted as in a shell."#;

#[derive(Args)]
pub struct TxnArguments {
    /// Prompt for each block
    #[arg(short, long, action = ArgAction::Set, num_args = 0..=1, require_equals = true)]
    #[arg(default_value_t = false, default_missing_value = "true")]
    interactive: bool,
}

#[derive(Parser)]
#[command(no_binary_name = true, name = "", disable_help_subcommand = true)]
struct Line {
    #[command(subcommand)]
    command: KvCommand,
}

fn words(line: &str) -> anyhow::Result<Vec<String>> {
    shlex::split(line).context("a quote is not closed")
}

fn parse_compare(line: &str) -> anyhow::Result<Compare> {
    const SHAPE: &str = r#"expected TARGET("KEY") OPERATOR "OPERAND""#;
    let [subject, operator, operand] = <[String; 3]>::try_from(words(line)?).map_err(|_| anyhow!(SHAPE))?;
    let (target, key) = subject.strip_suffix(')').and_then(|subject| subject.split_once('(')).context(SHAPE)?;
    let operator = match operator.as_str() {
        "=" => CompareOperator::Equal,
        "!=" => CompareOperator::NotEqual,
        "<" => CompareOperator::Less,
        ">" => CompareOperator::Greater,
        _ => bail!("the operator must be =, !=, < or >"),
    };
    let target = match target {
        "val" | "value" => CompareTarget::Value(operand.into()),
        "ver" | "version" => CompareTarget::Version(operand.parse()?),
        "c" | "create" => CompareTarget::Create(Revision(operand.parse()?)),
        "m" | "mod" => CompareTarget::Mod(Revision(operand.parse()?)),
        "lease" => CompareTarget::Lease(parse_lease(&operand)?),
        _ => bail!("the target must be value, version, create, mod or lease"),
    };
    Ok(Compare { span: Span::key(key.to_owned()), operator, target })
}

fn parse_request(line: &str) -> anyhow::Result<(Op, Style)> {
    Line::try_parse_from(words(line)?)?.command.into_op(|| bail!("a put needs a value"))
}

/// The lines up to the next empty one.
fn parse_block<T>(input: &mut dyn BufRead, parse: fn(&str) -> anyhow::Result<T>) -> anyhow::Result<Vec<T>> {
    let lines = input.lines().take_while(|line| !line.as_ref().is_ok_and(|line| line.trim().is_empty()));
    lines
        .map(|line| line.map_err(Into::into).and_then(|line| parse(&line).with_context(|| format!("in {line:?}"))))
        .collect()
}

impl TxnArguments {
    pub async fn run(self, client: &Client, out: &mut Printer) -> anyhow::Result<()> {
        let mut input: Box<dyn BufRead> =
            if self.interactive { Box::new(io::stdin().lock()) } else { Box::new(io::Cursor::new(read_input()?)) };
        let mut prompt = |text| if self.interactive { out.line(text).and_then(|()| out.flush()) } else { Ok(()) };
        prompt("compares:")?;
        let compare = parse_block(&mut input, parse_compare)?;
        prompt("success requests (get, put, del, add):")?;
        let (success, success_styles): (_, Vec<_>) = parse_block(&mut input, parse_request)?.into_iter().unzip();
        prompt("failure requests (get, put, del, add):")?;
        let (failure, failure_styles): (_, Vec<_>) = parse_block(&mut input, parse_request)?.into_iter().unzip();
        if !self.interactive {
            let is_spent = input.lines().all(|line| line.is_ok_and(|line| line.trim().is_empty()));
            ensure!(is_spent, "the input goes on after its third block");
        }

        let answer = client.execute(Txn { compare, success, failure }).await?;
        let styles = if answer.succeeded { success_styles } else { failure_styles };
        let whole = OpResult::Txn(answer.result.clone());
        let print = |out: &mut Printer| {
            Style::default().print(&whole, out)?;
            answer
                .steps
                .iter()
                .zip(styles)
                .try_for_each(|(step, style)| out.line("").and_then(|()| style.print(&step.result, out)))
        };
        Ok(out.show(|| result_json(answer.header, &whole), print)?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::api::Put;

    #[test]
    fn lines_parse_with_their_quotes() {
        let compare = parse_compare(r#"val("a (b)") != "x y""#).unwrap();
        let expected = Compare::equal("a (b)", CompareTarget::Value("x y".into()));
        assert_eq!(compare, Compare { operator: CompareOperator::NotEqual, ..expected });
        assert_eq!(parse_request(r#"put "a b" -1"#).unwrap().0, Put::new("a b", "-1").into());
    }

    #[test]
    fn bad_lines_are_refused() {
        for line in [r#"mod("a") >= "1""#, r#"size("a") = "1""#, r#"mod("a") = "x""#, r#"mod("a) = 1"#, "mod = 1"] {
            assert!(parse_compare(line).is_err(), "{line}");
        }
        for line in ["put a", "watch a", "get"] {
            assert!(parse_request(line).is_err(), "{line}");
        }
    }
}
