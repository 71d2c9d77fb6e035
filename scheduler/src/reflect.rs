//! Walking any message of the API, so that a rule covers fields that are added later too.

use std::sync::LazyLock;

use prost::{DecodeError, Message};
use prost_reflect::{DescriptorPool, DynamicMessage, Value};
use runyard_proto::DESCRIPTORS;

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

/// `name` is that of the message's type.
pub(crate) fn to_dynamic(
    name: &str,
    message: &impl Message,
) -> Result<DynamicMessage, DecodeError> {
    let descriptor = API
        .get_message_by_name(&format!("runyard.v1.{name}"))
        .expect("callers name messages of the API");
    let mut dynamic = DynamicMessage::new(descriptor);
    dynamic.transcode_from(message)?;
    Ok(dynamic)
}

pub(crate) static API: LazyLock<DescriptorPool> = LazyLock::new(|| {
    DescriptorPool::decode(DESCRIPTORS).expect("they were compiled with the program")
});
