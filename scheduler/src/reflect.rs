//! Walking any message of the API, so that a rule covers fields that are added later too.

use anyhow::Context;
use prost::Message;
use prost_reflect::{DynamicMessage, Value};

use crate::auth::API;

/// Visits the message itself, and then every nested message.
pub(crate) fn visit_messages(
    message: &mut DynamicMessage,
    visit: &mut impl FnMut(&mut DynamicMessage),
) {
    visit(message);
    for (_, value) in message.fields_mut() {
        for item in items(value) {
            if let Value::Message(inner) = item {
                visit_messages(inner, visit);
            }
        }
    }
}

/// What a field holds: the items of a list, the values of a map, or its one value.
fn items(value: &mut Value) -> Vec<&mut Value> {
    match value {
        Value::List(items) => items.iter_mut().collect(),
        Value::Map(entries) => entries.values_mut().collect(),
        single => vec![single],
    }
}

/// Visits every string in the message, except the keys of maps.
pub(crate) fn visit_texts(message: &mut DynamicMessage, visit: &mut impl FnMut(&mut String)) {
    visit_messages(message, &mut |message| {
        for item in message.fields_mut().flat_map(|(_, value)| items(value)) {
            if let Value::String(text) = item {
                visit(text);
            }
        }
    });
}

/// Changes a message of the API through its descriptor. `name` is the message's type, such as `JobSpec`.
pub(crate) fn edit<M: Message + Default, T>(
    name: &str,
    message: &mut M,
    change: impl FnOnce(&mut DynamicMessage) -> T,
) -> anyhow::Result<T> {
    let descriptor = API
        .get_message_by_name(&format!("runyard.v1.{name}"))
        .context("the API has no such message")?;
    let mut dynamic = DynamicMessage::new(descriptor);
    dynamic.transcode_from(message)?;
    let result = change(&mut dynamic);
    *message = dynamic.transcode_to()?;
    Ok(result)
}
