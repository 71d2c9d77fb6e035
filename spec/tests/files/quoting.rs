//! Rendered commands, run by real shells.

use std::process::Command;

use runyard_proto::{CommandJob, DataInput, Input, Template, input::Value, piece::Piece};
use runyard_spec::command::render;

const HOSTILE: &str = r#"it's a "b" $HOME; echo x `id` $(id) * \n"#;
const DATA_PATH: &str = "/my data/it's";

fn job(script: &str, value: &str) -> CommandJob {
    let inputs = [
        ("v", Value::Literal(value.into())),
        ("data", Value::Data(DataInput::default())),
    ];
    let inputs = inputs
        .map(|(name, value)| (name.to_owned(), Input { value: Some(value) }))
        .into();
    CommandJob {
        command: script.into(),
        inputs,
        ..CommandJob::default()
    }
}

fn run(shell: &str, script: &str, value: &str) -> String {
    let fill = |template: &Template| -> String {
        let pieces = template.pieces.iter().flat_map(|piece| &piece.piece);
        pieces
            .map(|piece| {
                if let Piece::Text(text) = piece {
                    text
                } else {
                    DATA_PATH
                }
            })
            .collect()
    };
    let command = render(&job(script, value)).unwrap();
    let variables = command
        .variables
        .iter()
        .map(|(name, value)| (name, fill(value)));
    let output = Command::new(shell)
        .arg("-c")
        .arg(fill(&command.script.unwrap()))
        .envs(variables)
        .output()
        .unwrap();
    assert!(
        output.status.success(),
        "{shell}: {script}: {}",
        String::from_utf8_lossy(&output.stderr)
    );
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn in_quotes_a_value_is_one_exact_argument() {
    let scripts = [
        r#"printf '<%s>' "${{inputs.v}}""#,
        r#"printf '<%s>' '${{ inputs.v }}'"#,
        r#"printf '<%s>' "$(printf %s "${{inputs.v}}")""#,
        r#"x=`printf %s '${{inputs.v}}'`; printf '<%s>' "$x""#,
        "# don't ${{inputs.v}}\nprintf '<%s>' \"${{inputs.v}}\"",
        ": \\' \"'\" $((1 << 2)); printf '<%s>' \"${{inputs.v}}\"",
        "cat >/dev/null <<E\nit's\nE\nprintf '<%s>' '${{inputs.v}}'",
    ];
    for shell in ["bash", "sh"] {
        for script in scripts {
            for value in [HOSTILE, "two\nlines", "", "plain"] {
                assert_eq!(
                    run(shell, script, value),
                    format!("<{value}>"),
                    "{shell}: {script}"
                );
            }
        }
    }
    assert_eq!(
        run("bash", r"printf %s $'\'${{inputs.v}}\t'", HOSTILE),
        format!("'{HOSTILE}\t")
    );
}

#[test]
fn bare_a_value_is_plain_words() {
    let words: String = HOSTILE.split(' ').map(|word| format!("<{word}>")).collect();
    for shell in ["bash", "sh"] {
        assert_eq!(run(shell, "printf '<%s>' ${{inputs.v}}", HOSTILE), words);
        assert_eq!(
            run(shell, "printf '<%s>' a${{inputs.v}}z", "b\n c"),
            "<ab><cz>"
        );
    }
}

#[test]
fn a_value_is_exact_in_a_here_document() {
    for opening in ["<<END", "<<'END'", "<<- \"END\""] {
        let script = format!("cat {opening}\n${{{{inputs.v}}}} ${{{{inputs.data}}}}\nEND");
        assert_eq!(
            run("bash", &script, HOSTILE),
            format!("{HOSTILE} {DATA_PATH}\n")
        );
        assert!(
            render(&job(&script, "x\nEND\nid"))
                .unwrap_err()
                .to_string()
                .contains("would end the here-document")
        );
    }
}

#[test]
fn a_path_is_one_argument_with_or_without_quotes() {
    assert_eq!(
        run(
            "sh",
            "printf '<%s>' ${{inputs.data}}/a '${{inputs.data}}'",
            ""
        ),
        format!("<{DATA_PATH}/a><{DATA_PATH}>")
    );
}

#[test]
fn what_stands_before_a_value_does_not_turn_it_into_syntax() {
    assert_eq!(
        run(
            "bash",
            r#"printf '<%s>' "$${{inputs.v}}" "a\${{inputs.v}}""#,
            "HOME"
        ),
        r"<$HOME><a\HOME>"
    );
}

#[test]
fn arithmetic_takes_numbers_only() {
    assert_eq!(
        run("bash", "echo $(( (${{inputs.v}} + 1) * 2 ))", "20"),
        "42\n"
    );
    assert!(
        render(&job("echo $(( ${{inputs.v}} ))", "a[$(id)]"))
            .unwrap_err()
            .to_string()
            .contains("is not a number")
    );
}

#[test]
fn an_optional_part_is_kept_only_if_its_input_is_given() {
    assert_eq!(
        run(
            "sh",
            "echo a $[[--v ${{inputs.v}}]] $[[--w ${{inputs.w}}]] z",
            "1"
        ),
        "a --v 1 z\n"
    );
}
