//! Walking any message of the API, so that a rule covers fields that are added later too.

use prost_reflect::{DynamicMessage, Value};

/// The message itself, and then every one within it.
pub(crate) fn visit_messages(message: &mut DynamicMessage, visit: &mut impl FnMut(&mut DynamicMessage)) {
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
pub(crate) fn items(value: &mut Value) -> Vec<&mut Value> {
    match value {
        Value::List(items) => items.iter_mut().collect(),
        Value::Map(entries) => entries.values_mut().collect(),
        single => vec![single],
    }
}
