//! Values in a shell script.

use std::process::Command;

use arbitrary::{Result, Unstructured};
use runyard_spec::command::render;

use crate::{
    expressions::{job, text_of},
    random_text,
};

const SYNTAX: &str = "'¦\"¦`¦\\¦$¦$(¦$((¦(¦)¦$'¦${¦}¦#¦\n¦\t¦ ¦<<¦<<-¦<<<¦E¦;¦|¦*¦~¦a¦é";
const VALUE: &str = "${{inputs.v}}";

/// Each prints nothing, and leaves no quote open.
const NOISE: [&str; 12] = [
    ": \\' \\\" \\` \\\\\n",
    ": '\"' \"'\" '\\' \"\\\"\"\n",
    ": $'\\'' a#b\n",
    "# don't \" ` $(\n",
    ": $((1 << 2)); ((1 << (2)))\n",
    ": \"$(: ')' \")\")\"\n",
    ": <<E\nit's \"\nE\n",
    ": <<'A' <<-B\n'\nA\n\t\"\n\tB\n",
    ": <<<\"'\"\n",
    "case a in a) : ;; esac\n",
    ": ${#x} \"${x:-\"a\"}\" $#\n",
    ": `: '\"'`\n",
];

/// Each prints the value as it is, where `@` stands for it.
const USES: [&str; 8] = [
    "printf %s \"@\"\n",
    "printf %s '@'\n",
    "printf %s $'@'\n",
    "printf %s \"${x:-@}\"\n",
    "y=\"$(printf %s. '@')\"; printf %s \"${y%.}\"\n",
    "y=`printf %s. \"@\"`; printf %s \"${y%.}\"\n",
    "(printf %s \"@\") # @\n",
    "IFS= read -rd '' y <<THE_END\n@.\nTHE_END\nprintf %s \"${y%.?}\"\n",
];

pub fn holds(random: &mut Unstructured) -> Result<()> {
    let value = random_text(random, SYNTAX, 10)?
        .replace('\0', "")
        .replace("THE_END", "");
    // A process takes a thousand times as long.
    if random.ratio(1, 8)? {
        bash_gets_the_value(random, &value)
    } else {
        the_value_is_never_syntax(random, &value)
    }
}

fn the_value_is_never_syntax(random: &mut Unstructured, value: &str) -> Result<()> {
    let script = random_text(random, &format!("{SYNTAX}¦{VALUE}¦{VALUE}"), 24)?;
    let Ok(command) = render(&job(&script, &format!("{value}$(marked)"))) else {
        return Ok(());
    };
    // Only a here-document that expands nothing takes a value as it is.
    if !script.contains("<<") && !script.contains("marked") {
        assert!(
            !text_of(&command.script.unwrap()).contains("marked"),
            "{script:?}"
        );
    }
    Ok(())
}

fn bash_gets_the_value(random: &mut Unstructured, value: &str) -> Result<()> {
    // If a value were run, it could do no harm.
    let mut script = String::from("enable -n kill\n");
    let count = random.int_in_range(1..=4)?;
    for _ in 0..count {
        script += random.choose(&NOISE)?;
        script += &random.choose(&USES)?.replace('@', VALUE);
    }
    let command = render(&job(&script, value)).unwrap();
    let variables = command
        .variables
        .iter()
        .map(|(name, value)| (name, text_of(value)));
    let mut bash = Command::new("/bin/bash");
    bash.env_clear()
        .env("PATH", "/nowhere")
        .envs(variables)
        .args(["--norc", "--restricted", "-c"]);
    let output = bash
        .arg(text_of(&command.script.unwrap()))
        .output()
        .unwrap();
    assert_eq!(String::from_utf8_lossy(&output.stderr), "", "{script}");
    assert_eq!(
        String::from_utf8_lossy(&output.stdout),
        value.repeat(count),
        "{script}"
    );
    Ok(())
}
