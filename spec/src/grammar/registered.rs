//! Registered components, which the caller fetches, read as if they were files.

use runyard_proto::{AssetRef, ComponentSpec, Content, EnvironmentSpec};
use serde_json::Value as Json;

use crate::{
    diagnostic::{Result, Source, Span},
    yaml::{Entry, Node, Scalar, Value},
};

#[derive(Clone, Default)]
pub(crate) struct Registered {
    fetched: Vec<(AssetRef, ComponentSpec)>,
    /// The first component that was asked for and has not been fetched.
    pub wanted: Option<(AssetRef, Span)>,
}

impl Registered {
    pub fn add(&mut self, reference: AssetRef, component: ComponentSpec) {
        self.fetched.push((reference, component));
        self.wanted = None;
    }

    pub fn read(&mut self, reference: AssetRef, at: &Node) -> Result<Node> {
        let Some(index) = self
            .fetched
            .iter()
            .position(|(known, _)| *known == reference)
        else {
            self.wanted = Some((reference, at.span.clone()));
            return Err(at.error("the component has not been fetched"));
        };
        let component = &self.fetched[index].1;
        let mut definition: Json = serde_json::from_str(&component.definition)
            .map_err(|why| at.error(format!("{reference} is damaged: {why}")))?;
        for pointer in component.code.keys().chain(component.environments.keys()) {
            // This marker cannot be mistaken for a user's text, since no file can hold a NUL.
            if let Some(value) = definition.pointer_mut(pointer) {
                *value = format!("\0{index}\0{pointer}").into();
            }
        }
        let source = Source {
            name: format!("the component {reference}"),
            text: String::new(),
            folder: at.span.source.folder.clone(),
            is_flag: false,
        };
        Ok(node(&definition, &Span::whole(source)))
    }

    /// What the node stands for, if it is the code of a registered component.
    pub fn code(&self, node: &Node) -> Option<Content> {
        self.find(node)
            .and_then(|(component, pointer)| component.code.get(pointer).cloned())
    }

    pub fn environment(&self, node: &Node) -> Option<EnvironmentSpec> {
        self.find(node)
            .and_then(|(component, pointer)| component.environments.get(pointer).cloned())
    }

    fn find<'a>(&self, node: &'a Node) -> Option<(&ComponentSpec, &'a str)> {
        let (index, pointer) = node.text().ok()?.strip_prefix('\0')?.split_once('\0')?;
        let (_, component) = self.fetched.get(index.parse::<usize>().ok()?)?;
        Some((component, pointer))
    }
}

fn node(json: &Json, span: &Span) -> Node {
    let entry = |(key, json): (&String, &Json)| Entry {
        key: key.clone(),
        span: span.clone(),
        node: node(json, span),
    };
    let value = match json {
        Json::String(text) => return Node::text_at(span, text),
        Json::Array(items) => Value::List(items.iter().map(|item| node(item, span)).collect()),
        Json::Object(keys) => Value::Mapping(keys.iter().map(entry).collect()),
        other => Value::Scalar(Scalar::plain(&other.to_string())),
    };
    Node {
        value,
        span: span.clone(),
    }
}
