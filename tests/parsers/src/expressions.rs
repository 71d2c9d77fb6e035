//! `${{…}}` and `$[[…]]`.

use arbitrary::{Result, Unstructured};
use runyard_proto::{CommandJob, Input, Template, piece::Piece};
use runyard_spec::command::render;

use crate::random_text;

const SYNTAX: &str =
    "${{¦}}¦$[[¦]]¦$¦{¦}¦[¦]¦ ¦\n¦.¦inputs.¦outputs.¦secrets.¦search_space.¦v¦w¦${{inputs.v}}";

/// A job with one input, `v`.
pub fn job(command: &str, value: &str) -> CommandJob {
    let inputs = [("v".into(), Input::literal(value))].into();
    CommandJob {
        command: command.into(),
        inputs,
        ..CommandJob::default()
    }
}

pub fn text_of(template: &Template) -> String {
    let pieces = template.pieces.iter().flat_map(|piece| &piece.piece);
    pieces
        .map(|piece| {
            if let Piece::Text(text) = piece {
                text
            } else {
                "/path"
            }
        })
        .collect()
}

fn expand(text: &str, value: &str) -> Option<String> {
    let job = CommandJob {
        environment_variables: [("X".into(), text.into())].into(),
        ..job("true", value)
    };
    Some(text_of(&render(&job).ok()?.variables["X"]))
}

pub fn holds(random: &mut Unstructured) -> Result<()> {
    let anything = random_text(random, SYNTAX, 20)?.replace('\0', "");
    let value = random_text(random, SYNTAX, 6)?.replace('\0', "");
    let expanded = expand(&anything, &value);
    if !anything.contains("${{") && !anything.contains("$[[") {
        assert_eq!(
            expanded,
            Some(anything),
            "text with no expression stays as it is"
        );
    }

    // A value is never read as an expression, although it looks like one.
    let mut written = String::new();
    let mut expected = String::new();
    for _ in 0..random.int_in_range(0..=6)? {
        let plain = random_text(random, "a¦ ¦}}¦{¦[", 3)?.replace(['$', ']', '\0'], "");
        let (part, meaning) = match random.int_in_range(0..=3)? {
            0 => (plain.clone(), plain),
            1 => ("${{ inputs.v\t}}".into(), value.clone()),
            2 => (format!("$[[{plain}${{{{inputs.v}}}}]]"), plain + &value),
            _ => (
                format!("$[[${{{{inputs.v}}}}{plain}${{{{inputs.w}}}}]]"),
                String::new(),
            ),
        };
        written += &part;
        expected += &meaning;
    }
    assert_eq!(expand(&written, &value), Some(expected), "{written:?}");
    Ok(())
}
