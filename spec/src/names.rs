//! The rules for names. Each check returns the rule that a name breaks.

pub type Rule = fn(&str) -> Result<(), String>;

/// In the order of their numbers in a `Recurrence`, which start at 1.
pub const WEEK_DAYS: [&str; 7] = [
    "monday",
    "tuesday",
    "wednesday",
    "thursday",
    "friday",
    "saturday",
    "sunday",
];

fn require(is_valid: bool, name: &str, what: &str, rule: &str) -> Result<(), String> {
    if is_valid {
        Ok(())
    } else {
        Err(format!(
            "`{}` cannot be {what}: use {rule}",
            runyard_text::shorten(name, 80)
        ))
    }
}

fn made_of(name: &str, max: usize, first: fn(&char) -> bool, punctuation: &str) -> bool {
    name.len() <= max
        && name.chars().next().is_some_and(|c| first(&c))
        && name
            .chars()
            .all(|c| c.is_ascii_alphanumeric() || punctuation.contains(c))
}

/// A job's name is also its MLflow run id, so it follows MLflow's pattern.
pub fn run(name: &str) -> Result<(), String> {
    let rule = "up to 255 letters, digits, `-` and `_`, starting with a letter or digit";
    require(
        made_of(name, 255, char::is_ascii_alphanumeric, "-_"),
        name,
        "a job's name",
        rule,
    )
}

pub fn asset(name: &str) -> Result<(), String> {
    let rule = "up to 255 letters, digits, `-`, `_` and `.`, starting with a letter or digit";
    require(
        made_of(name, 255, char::is_ascii_alphanumeric, "-_."),
        name,
        "an asset's name",
        rule,
    )
}

pub fn version(version: &str) -> Result<(), String> {
    let is_valid = (1..=100).contains(&version.len())
        && version
            .chars()
            .all(|c| c.is_ascii_graphic() && !":@/".contains(c));
    require(
        is_valid,
        version,
        "a version",
        "up to 100 ASCII characters, with no space, `:`, `@` or `/`",
    )
}

pub fn label(label: &str) -> Result<(), String> {
    let is_valid = made_of(label, 255, char::is_ascii_alphanumeric, "-_.")
        && !label.eq_ignore_ascii_case("latest");
    require(
        is_valid,
        label,
        "a label",
        "up to 255 letters, digits, `-`, `_` and `.`, and not the word `latest`",
    )
}

pub fn workspace(name: &str) -> Result<(), String> {
    let rule = "up to 63 letters, digits, `-` and `_`, starting with a letter or digit";
    require(
        made_of(name, 63, char::is_ascii_alphanumeric, "-_"),
        name,
        "a workspace's name",
        rule,
    )
}

pub fn size(name: &str) -> Result<(), String> {
    let rule = "up to 50 letters, digits, `-` and `_`, starting with a letter";
    require(
        made_of(name, 50, char::is_ascii_alphabetic, "-_"),
        name,
        "a size",
        rule,
    )
}

pub fn compute(name: &str) -> Result<(), String> {
    let rule = "up to 63 letters, digits, `-` and `_`, starting with a letter";
    require(
        made_of(name, 63, char::is_ascii_alphabetic, "-_"),
        name,
        "a compute's name",
        rule,
    )
}

pub fn node(name: &str) -> Result<(), String> {
    host_like_name(name, "a node's name")
}

pub(crate) fn service(name: &str) -> Result<(), String> {
    host_like_name(name, "a service's name")
}

fn host_like_name(name: &str, what: &str) -> Result<(), String> {
    let rule = "up to 63 letters, digits, `-`, `_` and `.`, starting with a letter or digit";
    require(
        made_of(name, 63, char::is_ascii_alphanumeric, "-_."),
        name,
        what,
        rule,
    )
}

/// An input's or output's name, which becomes a folder's name and part of a variable's.
pub fn port(name: &str) -> Result<(), String> {
    let rule = "up to 200 letters, digits and `_`, not starting with a digit";
    require(
        made_of(name, 200, |c| !c.is_ascii_digit(), "_"),
        name,
        "the name of an input or output",
        rule,
    )
}

/// An input or output of a pipeline, a step or a component, where dots name groups.
pub fn pipeline_port(name: &str) -> Result<(), String> {
    let rule = "up to 200 letters, digits, `_` and `.`, not starting with a digit";
    require(
        made_of(name, 200, |c| !c.is_ascii_digit() && *c != '.', "_."),
        name,
        "the name of an input or output",
        rule,
    )
}

pub(crate) fn step(name: &str) -> Result<(), String> {
    let is_valid = made_of(name, 255, |c| !c.is_ascii_digit(), "_") && name == name.to_lowercase();
    require(
        is_valid,
        name,
        "a step's name",
        "small letters, digits and `_`, not starting with a digit",
    )
}

pub fn component(name: &str) -> Result<(), String> {
    let is_valid =
        made_of(name, 255, char::is_ascii_alphabetic, "_") && name == name.to_lowercase();
    require(
        is_valid,
        name,
        "a component's name",
        "small letters, digits and `_`, starting with a letter",
    )
}

pub fn endpoint(name: &str) -> Result<(), String> {
    let is_valid = made_of(name, 255, char::is_ascii_alphabetic, "-") && !name.ends_with('-');
    require(
        is_valid,
        name,
        "the name of an endpoint or a deployment",
        "letters, digits and `-`, starting with a letter",
    )
}

pub fn variable(name: &str) -> Result<(), String> {
    require(
        !name.is_empty() && !name.contains(['=', '\0']),
        name,
        "a variable's name",
        "a name without `=`",
    )
}

/// A build gets the secret as a variable of this name.
pub fn secret(name: &str) -> Result<(), String> {
    shell_name(name, "a secret's name")
}

pub(crate) fn cache(name: &str) -> Result<(), String> {
    shell_name(name, "a cache's variable")
}

fn shell_name(name: &str, what: &str) -> Result<(), String> {
    let is_valid = made_of(name, 100, |c| !c.is_ascii_digit(), "_");
    require(
        is_valid,
        name,
        what,
        "up to 100 letters, digits and `_`, not starting with a digit",
    )
}

pub fn user(name: &str) -> Result<(), String> {
    let rule = "up to 100 letters, digits, `-`, `_`, `.` and `@`, starting with a letter or digit";
    require(
        made_of(name, 100, char::is_ascii_alphanumeric, "-_.@"),
        name,
        "a user's name",
        rule,
    )
}

/// The address must not pass for an option of `ssh`, nor carry anything into a `ProxyCommand`.
pub fn ssh_destination(name: &str) -> Result<(), String> {
    let is_valid = made_of(name, 300, |c| *c != '-', "-_.@:") && !name.contains("@-");
    require(
        is_valid,
        name,
        "a machine's address",
        "`host` or `user@host`, as for ssh",
    )
}

/// A namespace, a claim or a secret.
pub(crate) fn kubernetes_object(name: &str) -> Result<(), String> {
    let is_valid =
        made_of(name, 253, char::is_ascii_alphanumeric, "-.") && name == name.to_lowercase();
    require(
        is_valid,
        name,
        "a name in Kubernetes",
        "small letters, digits, `-` and `.`, starting with a letter or digit",
    )
}

/// The name goes into the path of requests to Docker.
pub fn image(name: &str) -> Result<(), String> {
    let is_valid = made_of(name, 512, char::is_ascii_alphanumeric, "-_./:@")
        && !name.contains("..")
        && !name.contains("//");
    require(
        is_valid,
        name,
        "an image's name",
        "the form `registry/name:tag`, with no `https://`",
    )
}
