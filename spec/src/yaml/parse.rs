//! Parser events to a tree, with anchors and merge keys resolved.

use std::{
    collections::{HashMap, HashSet},
    path::Path,
};

use saphyr_parser::{Event, Parser, ScalarStyle, ScanError, StrInput};

use super::{Entry, Node, Scalar, Value, indent, read_source};
use crate::diagnostic::{Diagnostic, Result, Source, Span};

const MAX_DEPTH: usize = 64;
/// Bounds what aliases may expand to, in bytes of memory, roughly.
const MAX_WEIGHT: usize = 64 << 20;

pub(crate) fn parse_file(path: &Path) -> Result<Node> {
    parse(&read_source(path)?)
}

pub(crate) fn parse_built_in(name: &str, text: &str) -> Result<Node> {
    parse(&Span::whole(Source {
        name: name.into(),
        text: text.into(),
        folder: ".".into(),
        is_flag: false,
    }))
}

pub(crate) fn parse(file: &Span) -> Result<Node> {
    let text = &file.source.text;
    parse_text(file, text).or_else(|error| match indent::repaired(text) {
        Some(repaired) => parse_text(file, &repaired),
        None => Err(error),
    })
}

fn parse_text(file: &Span, text: &str) -> Result<Node> {
    let mut builder = Builder {
        parser: Parser::new_from_str(text),
        file,
        anchors: HashMap::new(),
        weight: 0,
    };
    let mut document = None;
    loop {
        match builder.next()? {
            (Event::StreamEnd, _) => break,
            (Event::StreamStart | Event::DocumentStart(_) | Event::DocumentEnd, _) => {}
            (event, span) => {
                let node = builder.node(event, span, 0)?;
                if node.is_null() {
                    continue;
                }
                if document.is_some() {
                    let error = node.error("a second YAML document starts here");
                    return Err(error.with_hint("put each document in a file of its own"));
                }
                document = Some(node);
            }
        }
    }
    document.ok_or_else(|| {
        file.error("it is empty")
            .with_hint("`runyard init DIR` writes example files")
    })
}

struct Builder<'a> {
    parser: Parser<'a, StrInput<'a>>,
    file: &'a Span,
    anchors: HashMap<usize, Anchor>,
    weight: usize,
}

struct Anchor {
    node: Node,
    weight: usize,
}

impl<'a> Builder<'a> {
    fn next(&mut self) -> Result<(Event<'a>, Span)> {
        match self.parser.next_event() {
            Some(Ok((event, span))) => Ok((event, self.file.at_line(span.start.line()))),
            Some(Err(error)) => Err(self.syntax_error(&error)),
            None => Ok((Event::StreamEnd, self.file.clone())),
        }
    }

    fn node(&mut self, event: Event<'a>, span: Span, depth: usize) -> Result<Node> {
        if depth > MAX_DEPTH {
            return Err(too_deep(&span));
        }
        let weight_before = self.weight;
        self.charge(size_of::<Entry>(), &span)?;
        let (value, anchor) = match event {
            Event::Scalar(text, style, anchor, tag) => {
                self.charge(text.len(), &span)?;
                let plain =
                    style == ScalarStyle::Plain && tag.is_none_or(|tag| tag.suffix != "str");
                let text = text.into_owned();
                (Value::Scalar(Scalar { text, plain }), anchor)
            }
            Event::SequenceStart(anchor, _) => (Value::List(self.items(depth)?), anchor),
            Event::MappingStart(anchor, _) => (Value::Mapping(self.entries(depth)?), anchor),
            Event::Alias(anchor) if self.anchors.contains_key(&anchor) => {
                self.charge(self.anchors[&anchor].weight, &span)?;
                let node = &self.anchors[&anchor].node;
                if depth + height(node) > MAX_DEPTH {
                    return Err(too_deep(&span));
                }
                return Ok(node.clone());
            }
            _ => {
                return Err(span
                    .error("an alias refers to the value that holds it")
                    .with_hint("write the value out"));
            }
        };
        let node = Node { value, span };
        if anchor != 0 {
            let weight = self.weight - weight_before;
            self.charge(weight, &node.span)?;
            self.anchors.insert(
                anchor,
                Anchor {
                    node: node.clone(),
                    weight,
                },
            );
        }
        Ok(node)
    }

    fn items(&mut self, depth: usize) -> Result<Vec<Node>> {
        let mut items = Vec::new();
        loop {
            match self.next()? {
                (Event::SequenceEnd, _) => return Ok(items),
                (event, span) => items.push(self.node(event, span, depth + 1)?),
            }
        }
    }

    fn entries(&mut self, depth: usize) -> Result<Vec<Entry>> {
        let mut entries = Vec::new();
        let mut merged = Vec::new();
        loop {
            let key = match self.next()? {
                (Event::MappingEnd, _) => break,
                (event, span) => self.node(event, span, depth + 1)?,
            };
            let (event, span) = self.next()?;
            let mut node = self.node(event, span, depth + 1)?;
            if node.is_null() {
                // The parser places an empty value at whatever follows it.
                node.span = key.span.clone();
            }
            match (key.scalar()?, &node.value) {
                (Scalar { text, plain: true }, Value::List(sources)) if text == "<<" => {
                    merged.extend_from_slice(sources)
                }
                (Scalar { text, plain: true }, _) if text == "<<" => merged.push(node),
                (Scalar { text, .. }, _) => entries.push(Entry {
                    key: text.clone(),
                    span: key.span.clone(),
                    node,
                }),
            }
        }

        let mut keys: HashSet<_> = entries.iter().map(|entry| entry.key.clone()).collect();
        for source in &merged {
            for entry in source.entries()?.iter().rev() {
                if keys.insert(entry.key.clone()) {
                    entries.push(entry.clone());
                }
            }
        }
        Ok(entries)
    }

    fn charge(&mut self, weight: usize, span: &Span) -> Result<()> {
        self.weight += weight;
        if self.weight > MAX_WEIGHT {
            let error = span.error(format!(
                "the file expands to more than {} MiB of values",
                MAX_WEIGHT >> 20
            ));
            return Err(error.with_hint("use fewer values, or fewer nested aliases"));
        }
        Ok(())
    }

    fn syntax_error(&self, error: &ScanError) -> Diagnostic {
        let lines: Vec<_> = self.file.source.text.lines().collect();
        let line = error.marker().line().clamp(1, lines.len().max(1));
        // The scanner reads brackets ahead, and so meets its own limit first.
        if error.info() == "recursion limit exceeded" {
            return too_deep(&self.file.at_line(line));
        }
        // What was pasted or typed by habit is the likelier cause, wherever the parser stumbled.
        let suspect = |text: &str| match text.trim_start_matches(' ') {
            rest if rest.starts_with('\t') => Some("indent with spaces, not tabs"),
            rest if rest.starts_with('\u{a0}') || rest.contains(":\u{a0}") => {
                Some("this line has a no-break space; type an ordinary one")
            }
            _ if text.starts_with("```") => Some("remove the Markdown fence"),
            _ if error.info().contains("flow")
                && (text.contains(": ${{") || text.contains("[${{")) =>
            {
                Some("within `{…}` or `[…]`, put quotes around `${{…}}`")
            }
            _ => None,
        };
        let nearby = [line, line + 1, line - 1, line.saturating_sub(2)];
        let found = nearby.into_iter().find_map(|number| {
            let text = lines.get(number.checked_sub(1)?)?;
            Some((number, suspect(text)?))
        });
        let (line, hint) = found.unwrap_or((
            line,
            "check the indentation and quotes here and just above; a value that holds `: ` needs quotes",
        ));
        self.file
            .at_line(line)
            .error(format!("this is not valid YAML: {}", error.info()))
            .with_hint(hint)
    }
}

fn too_deep(span: &Span) -> Diagnostic {
    span.error(format!("values are nested more than {MAX_DEPTH} deep"))
        .with_hint("flatten them")
}

fn height(node: &Node) -> usize {
    match &node.value {
        Value::Scalar(_) => 0,
        Value::List(items) => 1 + items.iter().map(height).max().unwrap_or(0),
        Value::Mapping(entries) => {
            1 + entries
                .iter()
                .map(|entry| height(&entry.node))
                .max()
                .unwrap_or(0)
        }
    }
}
