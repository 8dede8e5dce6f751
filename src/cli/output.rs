//! Standard output, in etcdctl's three formats.

use std::borrow::Cow;
use std::fmt::{Display, Write as _};
use std::io::{self, BufWriter, IsTerminal, Stdout, Write};

use base64::prelude::{BASE64_STANDARD, Engine};
use clap::ValueEnum;
use serde_json::{Value, json};

use crate::api::{Header, KeyValue};

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Format {
    Simple,
    /// For lists of members, endpoints and shards; all else is printed as simple
    Table,
    Json,
}

pub struct Printer {
    pub format: Format,
    out: BufWriter<Stdout>,
    is_terminal: bool,
}

/// Text that can't drive a terminal: control characters and bytes that aren't UTF-8 become escapes. Tabs and
/// newlines stay.
pub fn printable(bytes: &[u8]) -> Cow<'_, str> {
    let is_harmless = |character: char| !character.is_control() || matches!(character, '\n' | '\t');
    if let Some(text) = str::from_utf8(bytes).ok().filter(|text| text.chars().all(is_harmless)) {
        return text.into();
    }
    let mut text = String::new();
    for chunk in bytes.utf8_chunks() {
        for character in chunk.valid().chars() {
            if is_harmless(character) {
                text.push(character);
            } else {
                text.push_str(&hex(character.encode_utf8(&mut [0; 4]).as_bytes()));
            }
        }
        text.push_str(&hex(chunk.invalid()));
    }
    text.into()
}

/// Every byte as `\xNN`.
pub fn hex(bytes: &[u8]) -> String {
    bytes.iter().fold(String::new(), |mut text, byte| {
        write!(text, "\\x{byte:02x}").expect("a string takes any text");
        text
    })
}

impl Printer {
    pub fn new(format: Format) -> Self {
        Self { format, is_terminal: io::stdout().is_terminal(), out: BufWriter::new(io::stdout()) }
    }

    /// A line of bytes: exact in a pipe or a file, and [`printable`] on a terminal.
    pub fn bytes(&mut self, line: &[u8]) -> io::Result<()> {
        if self.is_terminal { self.out.write_all(printable(line).as_bytes()) } else { self.out.write_all(line) }?;
        self.out.write_all(b"\n")
    }

    pub fn line(&mut self, line: impl Display) -> io::Result<()> {
        self.bytes(line.to_string().as_bytes())
    }

    pub fn flush(&mut self) -> io::Result<()> {
        self.out.flush()
    }

    pub fn is_json(&self) -> bool {
        self.format == Format::Json
    }

    /// Prints one result and flushes it: `json` in that format, and otherwise what `simple` prints.
    pub fn show(
        &mut self,
        json: impl FnOnce() -> Value,
        simple: impl FnOnce(&mut Self) -> io::Result<()>,
    ) -> io::Result<()> {
        if self.is_json() { self.line(without_defaults(json())) } else { simple(self) }?;
        self.flush()
    }

    /// A result that has nothing to say but its header and a sentence.
    pub fn done(&mut self, header: Header, sentence: impl Display) -> io::Result<()> {
        self.show(|| json!({ "header": header_json(header) }), |out| out.line(sentence))
    }

    /// A table in that format, and otherwise a line of comma-separated cells for each row.
    pub fn rows<const N: usize>(
        &mut self,
        titles: [&str; N],
        rows: impl IntoIterator<Item = [String; N]>,
    ) -> io::Result<()> {
        let mut rows = rows.into_iter().map(|row| row.map(|cell| printable(cell.as_bytes()).replace('\n', "\\x0a")));
        if self.format != Format::Table {
            return rows.try_for_each(|row| self.line(row.join(", ")));
        }
        let mut table = comfy_table::Table::new();
        table.load_preset("||--+-++|    ++++++").set_header(titles).add_rows(rows);
        self.line(table)
    }
}

/// etcdctl's JSON leaves out fields that are zero, false or empty, except in the objects that it makes itself.
fn without_defaults(mut value: Value) -> Value {
    match &mut value {
        Value::Array(items) => items.iter_mut().for_each(|item| *item = without_defaults(item.take())),
        Value::Object(fields) => fields.retain(|name, field| {
            *field = without_defaults(field.take());
            let is_default = field.is_null() || *field == 0 || *field == false || *field == "" || *field == json!([]);
            !is_default || matches!(name.as_str(), "health" | "sum") || name.starts_with(char::is_uppercase)
        }),
        _ => {}
    }
    value
}

pub fn header_json(header: Header) -> Value {
    let Header { cluster, member, revision, term } = header;
    json!({ "cluster_id": cluster.0, "member_id": member.0, "revision": revision.0, "raft_term": term.0 })
}

pub fn bytes_json(bytes: &[u8]) -> Value {
    BASE64_STANDARD.encode(bytes).into()
}

pub fn kv_json(kv: &KeyValue) -> Value {
    json!({
        "key": bytes_json(kv.key()),
        "value": bytes_json(kv.value()),
        "create_revision": kv.create_revision().0,
        "mod_revision": kv.mod_revision().0,
        "version": kv.version(),
        "lease": kv.lease().0,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_control_byte_is_printable() {
        assert_eq!(
            printable(b"a\x1b[2J\r\x00\xff\xc2\x9b\xc3\xa9\n\t"),
            "a\\x1b[2J\\x0d\\x00\\xff\\xc2\\x9b\u{e9}\n\t"
        );
    }

    #[test]
    fn json_leaves_out_defaults_at_every_depth() {
        let full = json!({ "a": 0, "b": [{ "c": false, "d": 1, "e": "" }], "f": [], "g": null, "health": false });
        assert_eq!(without_defaults(full), json!({ "b": [{ "d": 1 }], "health": false }));
    }
}
