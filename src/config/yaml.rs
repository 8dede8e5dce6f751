//! A configuration file as a flat list of keys.
//!
//! The parser's own loader follows YAML 1.2 and keeps no lines. etcd's takes merge keys and repeated keys too, and
//! which setting a key is decides how its text is read, so the tree is built here from the parser's events.

use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::rc::Rc;

use anyhow::{Context, bail, ensure};
use foldhash::HashMap;
use yaml_rust2::parser::{Event, Parser};
use yaml_rust2::scanner::TScalarStyle;

const FILE_BYTES_MAX: u64 = 1 << 20;
/// Aliases can make a small file a huge tree, so they count for what they stand for.
const NODES_MAX: usize = 10_000;
const DEPTH_MAX: usize = 32;

/// A key that holds no further keys.
pub(super) struct Entry {
    /// The keys that lead to it, and its own.
    pub path: Vec<String>,
    pub line: usize,
    /// None for a null or an empty text.
    pub texts: Vec<Rc<str>>,
    pub is_list: bool,
    /// etcd reads only one document.
    pub is_in_first_document: bool,
}

#[derive(Clone)]
struct Node {
    line: usize,
    size: usize,
    content: Content,
}

#[derive(Clone)]
enum Content {
    /// Empty for a null.
    Text(Rc<str>),
    List(Rc<[Node]>),
    /// Keys and values in turn.
    Map(Rc<[Node]>),
}

pub(super) fn read(path: &Path) -> anyhow::Result<Vec<Entry>> {
    let mut bytes = Vec::new();
    File::open(path)?.take(FILE_BYTES_MAX + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= FILE_BYTES_MAX, "it is larger than {FILE_BYTES_MAX} bytes");
    // A byte order mark chooses UTF-16. Bytes that are not text matter only outside comments.
    let text = encoding_rs::UTF_8.decode(&bytes).0;
    ensure!(!text.contains('\0'), "it is not text in UTF-8, or in UTF-16 with a byte order mark");
    let mut loader = Loader { parser: Parser::new_from_str(&text), anchors: HashMap::default(), nodes: 0 };
    let mut entries = Vec::new();
    while let Some(document) = loader.next_node(0)? {
        match &document.content {
            Content::Map(_) => {
                let is_first = entries.is_empty();
                flatten(&document, &[], document.line, is_first, &mut entries)?;
            }
            Content::Text(text) if text.is_empty() => {}
            _ => bail!("line {}: expected lines of the form `name: value`", document.line),
        }
    }
    Ok(entries)
}

struct Loader<'a> {
    parser: Parser<std::str::Chars<'a>>,
    anchors: HashMap<usize, Node>,
    nodes: usize,
}

impl Loader<'_> {
    /// `None` at the end of a list, a map or the file.
    fn next_node(&mut self, depth: usize) -> anyhow::Result<Option<Node>> {
        let (event, mark) = loop {
            match self.parser.next_token().context("it is not YAML")? {
                (Event::Nothing | Event::StreamStart | Event::DocumentStart | Event::DocumentEnd, _) => {}
                next => break next,
            }
        };
        let (line, nodes_before) = (mark.line(), self.nodes);
        ensure!(self.nodes < NODES_MAX && depth < DEPTH_MAX, "line {line}: it has too many values, or nests too deep");
        let mut children = || std::iter::from_fn(|| self.next_node(depth + 1).transpose()).collect::<Result<_, _>>();
        let (content, anchor) = match event {
            Event::Scalar(text, style, anchor, _) => {
                ensure!(!text.contains(char::REPLACEMENT_CHARACTER), "line {line} is not text in UTF-8");
                let is_null = style == TScalarStyle::Plain && ["~", "null", "Null", "NULL"].contains(&text.as_str());
                (Content::Text(if is_null { "" } else { &text }.into()), anchor)
            }
            Event::SequenceStart(anchor, _) => (Content::List(children()?), anchor),
            Event::MappingStart(anchor, _) => (Content::Map(children()?), anchor),
            Event::Alias(anchor) => {
                let node = self.anchors.get(&anchor).with_context(|| format!("line {line}: an alias holds itself"))?;
                self.nodes += node.size;
                return Ok(Some(node.clone()));
            }
            _ => return Ok(None),
        };
        self.nodes += 1;
        let node = Node { line, size: self.nodes - nodes_before, content };
        self.anchors.insert(anchor, node.clone());
        Ok(Some(node))
    }
}

/// A map's keys with their lines and values. Its own keys hide those that `<<` merges in, and earlier merges later ones.
fn pairs(map: &[Node]) -> anyhow::Result<Vec<(&str, usize, &Node)>> {
    let (mut own, mut merged) = (Vec::new(), Vec::new());
    for [key, value] in map.as_chunks().0 {
        let Content::Text(name) = &key.content else { bail!("line {}: a key must be a name", key.line) };
        match (&**name, &value.content) {
            ("<<", Content::List(sources)) => merged.extend(sources.iter()),
            ("<<", _) => merged.push(value),
            (name, _) => own.push((name, key.line, value)),
        }
    }
    for source in merged {
        let Content::Map(source) = &source.content else { bail!("line {}: only a map can be merged", source.line) };
        let mut added = pairs(source)?;
        added.retain(|(name, ..)| own.iter().all(|(other, ..)| other != name));
        own.extend(added);
    }
    Ok(own)
}

fn flatten(node: &Node, path: &[String], line: usize, is_first: bool, entries: &mut Vec<Entry>) -> anyhow::Result<()> {
    ensure!(path.len() < DEPTH_MAX, "line {line}: it nests too deep");
    let (items, is_list) = match &node.content {
        Content::Map(map) => {
            for (name, line, value) in pairs(map)? {
                let name = name.chars().take(100).collect();
                flatten(value, &[path, &[name]].concat(), line, is_first, entries)?;
            }
            return Ok(());
        }
        Content::List(items) => (&items[..], true),
        Content::Text(_) => (std::slice::from_ref(node), false),
    };
    let mut texts = Vec::new();
    for item in items {
        match &item.content {
            Content::Text(text) if text.is_empty() => {}
            Content::Text(text) => texts.push(text.clone()),
            _ => flatten(item, &[path, &["-".into()]].concat(), item.line, is_first, entries)?,
        }
    }
    entries.push(Entry { path: path.to_vec(), line, texts, is_list, is_in_first_document: is_first });
    Ok(())
}
