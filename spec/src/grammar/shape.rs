//! What a value may look like, and checking one against that.

use crate::{
    Restriction,
    diagnostic::{Result, suggest},
    names,
    reader::Reader,
    slips,
    yaml::{Entry, Node, Value},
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

pub(super) type Check = fn(&mut Reader, &Node) -> Result<()>;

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
    /// With any keys.
    Map(&'static Shape),
    Is(Object),
    /// By its `type`.
    Typed(&'static [(&'static str, Object)]),
    /// The first that is of the value's form (a scalar, a list or a mapping) and accepts it.
    Either(&'static [Shape]),
    /// Accepted with a notice, since it means something only inside Azure.
    AzureOnly,
    /// It would change the result, so it is refused by name at submit.
    Unsupported,
    /// What it is, in the words of docs/yaml.md, and its check.
    By(&'static str, Check),
    /// The same for a value that is checked only as it is read.
    Read(&'static str),
}

pub(crate) struct Object {
    /// As in "not a key of a sweep job".
    pub(crate) of: &'static str,
    /// Of two keys with one name, the first counts.
    parts: &'static [Keys],
    is_lenient: bool,
    is_open: bool,
    may_have_type: bool,
    /// For rules that span several keys.
    then: Option<Check>,
}

impl Object {
    pub(crate) const fn new(of: &'static str, parts: &'static [Keys]) -> Self {
        Self {
            of,
            parts,
            is_lenient: false,
            is_open: false,
            may_have_type: true,
            then: None,
        }
    }

    /// One whose keys are all left to `check`.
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

    /// Each with whether it is required.
    pub(crate) fn keys(
        &self,
    ) -> impl Iterator<Item = (&'static str, bool, &'static Shape)> + Clone {
        let keys = self.parts.iter().copied().flatten();
        keys.map(|(key, shape)| (key.trim_end_matches('*'), key.ends_with('*'), shape))
    }

    fn find(&self, name: &str) -> Option<(bool, &'static Shape)> {
        self.keys()
            .find(|(key, ..)| *key == name)
            .map(|(_, is_required, shape)| (is_required, shape))
    }

    /// Unknown keys are reported first: a missing key is usually a misspelt one.
    pub(super) fn check(&self, reader: &mut Reader, node: &Node) -> Result<()> {
        self.check_names(
            reader,
            node,
            if self.may_have_type { &["type"] } else { &[] },
        )?;
        let is_required = |name: &&str| self.find(name).is_some_and(|(is_required, _)| is_required);
        let mut required = self.keys().map(|(key, ..)| key).filter(is_required);
        if let Some(missing) = required.find(|name| node.get(name).is_none()) {
            return Err(node
                .error(format!("{} needs `{missing}`", self.of))
                .with_hint(format!("add a line `{missing}: …`")));
        }
        self.check_values(reader, node, |_| true)?;
        self.then.map_or(Ok(()), |check| check(reader, node))
    }

    /// Leaves out what reading the mapping will find anyway: missing keys, and values with checks of their own.
    pub(crate) fn check_before_reading(&self, reader: &mut Reader, node: &Node) -> Result<()> {
        self.check_names(reader, node, &[])?;
        self.check_values(reader, node, |shape| !matches!(shape, Shape::By(..)))
    }

    fn check_names(&self, reader: &mut Reader, node: &Node, also_known: &[&str]) -> Result<()> {
        let is_known =
            |key| self.find(key).is_some() || also_known.contains(&key) || READ_ONLY.contains(&key);
        for entry in node
            .entries()?
            .iter()
            .filter(|entry| !self.is_open && !is_known(entry.key.as_str()))
        {
            let error = entry
                .place
                .error(format!("`{}` is not a key of {}", entry.key, self.of));
            let error = error.with_hint(suggest(&entry.key, self.keys().map(|(key, ..)| key)));
            if !self.is_lenient {
                return Err(error);
            }
            slips::note_unknown_key(
                reader,
                (node, entry),
                self.keys().map(|(key, ..)| key),
                error,
            );
        }
        Ok(())
    }

    fn check_values(
        &self,
        reader: &mut Reader,
        node: &Node,
        is_checked: fn(&Shape) -> bool,
    ) -> Result<()> {
        let counts = |entry: &&Entry| {
            node.get(&entry.key)
                .is_some_and(|last| std::ptr::eq(last, &entry.node))
        };
        for entry in node.entries()?.iter().filter(counts) {
            let shape = self.find(&entry.key).map(|(_, shape)| shape);
            let restriction = shape.and_then(|_| Restriction::of(entry));
            let restricts = restriction.is_some();
            reader.restrictions.extend(restriction);
            match shape {
                Some(Shape::AzureOnly) if restricts => {}
                Some(Shape::AzureOnly) => reader.azure_only(entry),
                Some(Shape::Unsupported) => {
                    reader.unsupported(
                        &entry.place,
                        &format!("`{}`", entry.key),
                        "remove the key to run the rest",
                    );
                }
                Some(shape) if is_checked(shape) => shape.check(reader, &entry.node)?,
                _ => {}
            }
        }
        Ok(())
    }
}

impl Shape {
    pub(crate) fn check(&self, reader: &mut Reader, node: &Node) -> Result<()> {
        // What fills it is known only when the pipeline runs.
        if reader.is_binding(node) {
            return Ok(());
        }
        match self {
            Self::Any | Self::AzureOnly | Self::Unsupported | Self::Read(_) => Ok(()),
            Self::Text => node.text().map(drop),
            Self::Count => node.whole_number::<u64>().map(drop),
            Self::Between(least, most) => match node.whole_number::<i64>() {
                Ok(number) if (*least..=*most).contains(&number) => Ok(()),
                _ if *most == i64::MAX => {
                    Err(node.mismatch(&format!("a whole number, {least} or more")))
                }
                _ => Err(node.mismatch(&format!("a whole number from {least} to {most}"))),
            },
            Self::Number => number(node).map(drop),
            Self::Boolean => node.boolean().map(drop),
            Self::Choice(choices) => choose(node, choices.iter().copied()).map(drop),
            Self::Name(rule) => node
                .text()
                .map(|name| drop(reader.name_for_submit(node, name.trim(), *rule))),
            Self::List(item) => node
                .items()?
                .iter()
                .try_for_each(|node| item.check(reader, node)),
            Self::Map(value) => {
                let values = node.entries()?.iter().map(|entry| &entry.node);
                values
                    .filter(|node| !node.is_null())
                    .try_for_each(|node| value.check(reader, node))
            }
            Self::Is(object) => object.check(reader, node),
            Self::Typed(types) => check_tagged(reader, node, "type", None, types).map(drop),
            Self::Either(shapes) => {
                let mut fitting = shapes.iter().filter(|shape| shape.has_form_of(node));
                let first = fitting.next().unwrap_or(&shapes[0]).check(reader, node);
                first.or_else(|error| {
                    if fitting.any(|shape| shape.check(reader, node).is_ok()) {
                        Ok(())
                    } else {
                        Err(error)
                    }
                })
            }
            Self::By(_, check) => check(reader, node),
        }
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
    let found = choices.clone().find(|choice| folded(choice) == wanted);
    found.map_or_else(|| node.choice(&choices.collect::<Vec<_>>()), Ok)
}

/// Checks the mapping as the object that its key `tag` names, and returns that name.
pub(super) fn check_tagged(
    reader: &mut Reader,
    node: &Node,
    tag: &str,
    default: Option<&'static str>,
    objects: &'static [(&'static str, Object)],
) -> Result<&'static str> {
    node.entries()?;
    let names = objects.iter().map(|(name, _)| *name);
    let missing = || {
        node.error(format!("this needs `{tag}`"))
            .with_hint(suggest("", names.clone()))
    };
    let chosen = node
        .get(tag)
        .map(|tag| choose(tag, names.clone()))
        .transpose()?
        .or(default)
        .ok_or_else(missing)?;
    objects
        .iter()
        .filter(|(name, _)| *name == chosen)
        .try_for_each(|(_, object)| object.check(reader, node))?;
    Ok(chosen)
}

/// Blames `key` if that is there, and else the mapping.
pub(super) fn require(
    holds: bool,
    node: &Node,
    key: &str,
    message: &str,
    hint: &str,
) -> Result<()> {
    if holds {
        Ok(())
    } else {
        Err(node.get(key).unwrap_or(node).error(message).with_hint(hint))
    }
}
