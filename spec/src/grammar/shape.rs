//! What a value may look like, and checking one against that.

use super::{Context, Restriction, slips};
use crate::{
    diagnostic::{DiagnosticKind, Result, suggest},
    names,
    yaml::{Node, Value},
};

/// Present in what `az ml` shows, and dropped so that such output can be submitted.
pub(super) const READ_ONLY: &[&str] = &[
    "$schema",
    "id",
    "status",
    "creation_context",
    "log_files",
    "provisioning_state",
    "resourceGroup",
];

pub(super) type Check = fn(&mut Context, &Node) -> Result<()>;

/// A name that ends in `*` is required.
pub(crate) type Keys = &'static [(&'static str, Shape)];

pub(crate) enum Shape {
    Any,
    Text,
    /// A whole number, 0 or more.
    Count,
    Between(i64, i64),
    Number,
    Boolean,
    /// In any letter case, with or without underscores, as Azure takes `LightGBM` for `light_gbm`.
    Choice(&'static [&'static str]),
    Name(names::Rule),
    List(&'static Shape),
    /// A mapping with any keys.
    Map(&'static Shape),
    Is(Object),
    /// A mapping whose `type` says which object it is.
    Typed(&'static [(&'static str, Object)]),
    /// The first shape that is of the value's form (a scalar, a list or a mapping) and accepts it.
    Either(&'static [Shape]),
    /// Accepted with a notice, since it means something only inside Azure.
    AzureOnly,
    /// Ignoring the key would change the result, so it is refused by name at submit.
    Unsupported,
    /// A description for docs/yaml.md, and a custom check.
    By(&'static str, Check),
    /// A description for docs/yaml.md. The value is checked only as it is read.
    Read(&'static str),
}

pub(crate) struct Object {
    /// What messages call the mapping, as in "not a key of a sweep job".
    pub(crate) title: &'static str,
    /// Of two keys with one name, the first counts.
    parts: &'static [Keys],
    is_lenient: bool,
    is_open: bool,
    may_have_type: bool,
    /// For rules that span several keys.
    then: Option<Check>,
}

#[derive(Clone, Copy)]
pub(crate) struct Key {
    pub name: &'static str,
    pub is_required: bool,
    pub shape: &'static Shape,
}

impl Object {
    pub(crate) const fn new(title: &'static str, parts: &'static [Keys]) -> Self {
        Self {
            title,
            parts,
            is_lenient: false,
            is_open: false,
            may_have_type: true,
            then: None,
        }
    }

    /// An object whose keys are all left to `check`.
    pub(super) const fn open(check: Check) -> Self {
        Self {
            is_open: true,
            ..Self::new("", &[]).then(check)
        }
    }

    /// Where Azure tolerates an unknown key, it gets a warning, unless it is a misspelling.
    pub(super) const fn lenient(self) -> Self {
        Self {
            is_lenient: true,
            ..self
        }
    }

    /// Azure lets most mappings have a `type`. In this one it could only be a mistake.
    pub(super) const fn untyped(self) -> Self {
        Self {
            may_have_type: false,
            ..self
        }
    }

    pub(super) const fn then(self, check: Check) -> Self {
        Self {
            then: Some(check),
            ..self
        }
    }

    pub(crate) fn keys(&self) -> impl Iterator<Item = Key> {
        self.parts
            .iter()
            .copied()
            .flatten()
            .map(|(name, shape)| Key {
                name: name.trim_end_matches('*'),
                is_required: name.ends_with('*'),
                shape,
            })
    }

    fn names(&self) -> impl Iterator<Item = &'static str> {
        self.keys().map(|key| key.name)
    }

    fn find(&self, name: &str) -> Option<Key> {
        self.keys().find(|key| key.name == name)
    }

    /// Unknown keys are reported first: a missing key is usually a misspelt one.
    pub(crate) fn check(&self, context: &mut Context, node: &Node) -> Result<()> {
        let also_known: &[&str] = if self.may_have_type { &["type"] } else { &[] };
        self.check_names(context, node, also_known)?;
        let is_required = |name: &&str| self.find(name).is_some_and(|key| key.is_required);
        let mut required = self.names().filter(is_required);
        if let Some(missing) = required.find(|name| node.get(name).is_none()) {
            return Err(node
                .error(format!("{} needs `{missing}`", self.title))
                .with_kind(DiagnosticKind::MissingKey)
                .with_hint(format!("add a line `{missing}: …`")));
        }
        self.check_values(context, node, |_| true)?;
        self.then.map_or(Ok(()), |check| check(context, node))
    }

    /// Leaves out what reading the mapping will find anyway: missing keys, and values with checks of their own.
    pub(crate) fn check_before_reading(&self, context: &mut Context, node: &Node) -> Result<()> {
        self.check_names(context, node, &[])?;
        self.check_values(context, node, |shape| !matches!(shape, Shape::By(..)))
    }

    fn check_names(&self, context: &mut Context, node: &Node, also_known: &[&str]) -> Result<()> {
        let is_known =
            |key| self.find(key).is_some() || also_known.contains(&key) || READ_ONLY.contains(&key);
        for entry in node
            .entries()?
            .iter()
            .filter(|entry| !self.is_open && !is_known(entry.key.as_str()))
        {
            let error = entry
                .span
                .error(format!("`{}` is not a key of {}", entry.key, self.title));
            let error = error.with_hint(suggest(&entry.key, self.names()));
            if !self.is_lenient {
                return Err(error);
            }
            slips::note_unknown_key(context, node, entry, self.names(), error);
        }
        Ok(())
    }

    fn check_values(
        &self,
        context: &mut Context,
        node: &Node,
        is_checked: fn(&Shape) -> bool,
    ) -> Result<()> {
        for entry in node
            .entries()?
            .iter()
            .filter(|entry| node.is_effective(entry))
        {
            let Some(Key { shape, .. }) = self.find(&entry.key) else {
                continue;
            };
            let mut restricts = false;
            if let Some(restriction) = Restriction::of(entry) {
                context.restrictions.push(restriction);
                restricts = true;
            }
            match shape {
                Shape::AzureOnly if restricts => {}
                Shape::AzureOnly => context.azure_only(entry),
                Shape::Unsupported => {
                    context.unsupported(
                        &entry.span,
                        &format!("`{}`", entry.key),
                        "remove the key to run the rest",
                    );
                }
                _ if is_checked(shape) => shape.check(context, &entry.node)?,
                _ => {}
            }
        }
        Ok(())
    }
}

impl Shape {
    pub(crate) fn check(&self, context: &mut Context, node: &Node) -> Result<()> {
        // A binding's value is known only when the pipeline runs.
        if context.is_binding(node) {
            return Ok(());
        }
        match self {
            Self::Any | Self::AzureOnly | Self::Unsupported | Self::Read(_) => {}
            Self::Text => {
                node.text()?;
            }
            Self::Count => {
                node.whole_number::<u64>()?;
            }
            Self::Between(min, max) => check_between(node, *min, *max)?,
            Self::Number => {
                number(node)?;
            }
            Self::Boolean => {
                node.boolean()?;
            }
            Self::Choice(choices) => {
                choose(node, choices.iter().copied())?;
            }
            Self::Name(rule) => {
                context.name_for_submit(node, node.text()?.trim(), *rule);
            }
            Self::List(shape) => {
                for item in node.items()? {
                    shape.check(context, item)?;
                }
            }
            Self::Map(shape) => {
                for entry in node.entries()?.iter().filter(|entry| !entry.node.is_null()) {
                    shape.check(context, &entry.node)?;
                }
            }
            Self::Is(object) => object.check(context, node)?,
            Self::Typed(types) => {
                check_tagged(context, node, "type", None, types)?;
            }
            Self::Either(shapes) => check_either(context, node, shapes)?,
            Self::By(_, check) => check(context, node)?,
        }
        Ok(())
    }

    fn has_form_of(&self, node: &Node) -> bool {
        match self {
            Self::List(_) => matches!(node.value, Value::List(_)),
            Self::Map(_) | Self::Is(_) | Self::Typed(_) => node.is_mapping(),
            Self::Either(shapes) => shapes.iter().any(|shape| shape.has_form_of(node)),
            _ => node.scalar().is_ok(),
        }
    }
}

fn check_between(node: &Node, min: i64, max: i64) -> Result<()> {
    match node.whole_number::<i64>() {
        Ok(number) if (min..=max).contains(&number) => Ok(()),
        _ if max == i64::MAX => Err(node.mismatch(&format!("a whole number, {min} or more"))),
        _ => Err(node.mismatch(&format!("a whole number from {min} to {max}"))),
    }
}

/// If no shape accepts the value, the error is that of the first shape of its form.
fn check_either(context: &mut Context, node: &Node, shapes: &[Shape]) -> Result<()> {
    let mut fitting = shapes.iter().filter(|shape| shape.has_form_of(node));
    let first = fitting.next().unwrap_or(&shapes[0]);
    let Err(error) = first.check(context, node) else {
        return Ok(());
    };
    for shape in fitting {
        if shape.check(context, node).is_ok() {
            return Ok(());
        }
    }
    Err(error)
}

pub(crate) fn number(node: &Node) -> Result<f64> {
    let parsed = node.text()?.trim().replace('_', "").parse::<f64>().ok();
    parsed
        .filter(|number| number.is_finite())
        .ok_or_else(|| node.mismatch("a number"))
}

pub(crate) fn choose(
    node: &Node,
    choices: impl Iterator<Item = &'static str> + Clone,
) -> Result<&'static str> {
    let folded = |text: &str| text.trim().replace('_', "").to_lowercase();
    let wanted = folded(node.text()?);
    match choices.clone().find(|choice| folded(choice) == wanted) {
        Some(choice) => Ok(choice),
        None => node.choice(&choices.collect::<Vec<_>>()),
    }
}

/// Checks the mapping as the object that its key `tag` names, and returns that name.
pub(crate) fn check_tagged(
    context: &mut Context,
    node: &Node,
    tag: &str,
    default: Option<&'static str>,
    objects: &'static [(&'static str, Object)],
) -> Result<&'static str> {
    node.entries()?;
    let names = objects.iter().map(|(name, _)| *name);
    let chosen = match (node.get(tag), default) {
        (Some(value), _) => choose(value, names)?,
        (None, Some(default)) => default,
        (None, None) => {
            return Err(node
                .error(format!("this needs `{tag}`"))
                .with_kind(DiagnosticKind::MissingKey)
                .with_hint(suggest("", names)));
        }
    };
    if let Some((_, object)) = objects.iter().find(|(name, _)| *name == chosen) {
        object.check(context, node)?;
    }
    Ok(chosen)
}

/// Blames `key` if that is there, and else the mapping.
pub(super) fn require(
    is_valid: bool,
    node: &Node,
    key: &str,
    message: &str,
    hint: &str,
) -> Result<()> {
    if is_valid {
        Ok(())
    } else {
        Err(node.get(key).unwrap_or(node).error(message).with_hint(hint))
    }
}
