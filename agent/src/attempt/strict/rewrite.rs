//! Finding the places in a script where `set -e` would pass over a failure. The checks are in functions.sh.

use std::collections::HashSet;

use brush_parser::{
    SourcePosition, Token,
    ast::{
        AndOr, AndOrList, Command, CommandPrefixOrSuffixItem, CompoundCommand, CompoundList,
        CompoundListItem, Pipeline, Program, SeparatorOperator, SimpleCommand, SourceLocation,
    },
};

use super::syntax::{is_too_deep, parse, start_of, start_of_pipeline, words_of};

/// With these on the left of `&&`, a failure is the answer to a test, and no error.
const QUESTIONS: [&str; 11] = [
    "[", "test", "grep", "cmp", "diff", "command", "which", "type", "hash", "pgrep", "false",
];
/// With these on the right of `&&`, the script goes on from a failure on purpose, as a loop of retries does.
const JUMPS: [&str; 4] = ["break", "continue", "return", "exit"];

/// These may end before their input does. What feeds them then fails, if it ignores SIGPIPE as Python does.
const EARLY_READERS: [&str; 3] = ["head", "sed", "awk"];

/// An argument that leaves `$_` as it was.
const LAST_WORD: &str = r#""${_:-}""#;

/// For a script that cannot be parsed. It errs on the side of failing.
const PIPEFAIL: &str = "if (set -o pipefail) 2>/dev/null; then set -o pipefail; fi; ";

/// `None` if the script's own exit code already tells of every failure, as that of one plain command does.
pub(super) fn add_checks(script: &str) -> Option<String> {
    let unchecked = || format!("{PIPEFAIL}{script}");
    if is_too_deep(script) {
        return Some(unchecked());
    }
    let Some((tokens, program)) = parse(script) else {
        return Some(unchecked());
    };
    let statements: Vec<_> = program
        .complete_commands
        .iter()
        .flat_map(|list| &list.0)
        .collect();
    let is_plain = |pipeline: &Pipeline| match &pipeline.seq[..] {
        [command @ Command::Simple(_)] => !words_of(command).is_empty(),
        _ => false,
    };
    if let [CompoundListItem(only, SeparatorOperator::Sequence)] = statements[..]
        && only.iter().all(|(_, pipeline)| is_plain(pipeline))
    {
        return None;
    }
    let checked = Rewriter::new(script, tokens).rewrite(&program, Failure::EndsCommand);
    Some(if parse(&checked).is_some() {
        checked
    } else {
        unchecked()
    })
}

/// What a failure leads to at a place in the script.
#[derive(Clone, Copy, PartialEq)]
enum Failure {
    EndsCommand,
    /// In a condition or before `||`, and so perhaps in a function.
    MayBeHandled,
}

struct Rewriter<'a> {
    script: &'a str,
    lines: Vec<&'a str>,
    tokens: Vec<Token>,
    /// Each text goes before the character with that index.
    insertions: Vec<(usize, String)>,
    /// The script may end its background jobs by itself.
    kills: bool,
    /// The script's functions that end in a question.
    questions: HashSet<String>,
}

impl<'a> Rewriter<'a> {
    fn new(script: &'a str, tokens: Vec<Token>) -> Self {
        // Also within the text of a trap.
        let kills = tokens.iter().any(|token| token.to_str().contains("kill"));
        Self {
            script,
            lines: script.lines().collect(),
            tokens,
            insertions: Vec::new(),
            kills,
            questions: HashSet::new(),
        }
    }

    fn rewrite(mut self, program: &Program, failure: Failure) -> String {
        if self.kills {
            self.insertions.push((0, "_runyard_kills=yes; ".into()));
        }
        for list in &program.complete_commands {
            self.visit_list(list, failure);
        }
        self.insertions.sort_by_key(|(place, _)| *place);
        let mut insertions = self.insertions.into_iter().peekable();
        let mut checked = String::new();
        for (place, character) in self.script.chars().enumerate() {
            while let Some((_, text)) = insertions.next_if(|(at, _)| *at == place) {
                checked += &text;
            }
            checked.push(character);
        }
        checked.extend(insertions.map(|(_, text)| text));
        checked
    }

    fn visit_list(&mut self, list: &CompoundList, failure: Failure) {
        for (place, CompoundListItem(statement, separator)) in list.0.iter().enumerate() {
            match separator {
                SeparatorOperator::Sequence
                    if self.is_followed_by_true(statement, list.0.get(place + 1)) =>
                {
                    for (_, pipeline) in statement.iter() {
                        self.visit_pipeline(pipeline, Failure::MayBeHandled);
                    }
                    if let Some((_, last)) = statement.iter().last() {
                        self.insert_after(last, " || true");
                    }
                }
                SeparatorOperator::Sequence => self.visit_statement(statement, failure),
                SeparatorOperator::Async => self.visit_background_job(statement, failure),
            }
        }
    }

    /// `a; true` is written for no other reason than to let `a` fail.
    fn is_followed_by_true(&self, statement: &AndOrList, next: Option<&CompoundListItem>) -> bool {
        let is_true = |next: &AndOrList| match &next.first.seq[..] {
            [command] => {
                next.additional.is_empty() && matches!(command.to_string().as_str(), "true" | ":")
            }
            _ => false,
        };
        let last = statement
            .iter()
            .last()
            .and_then(|(_, pipeline)| pipeline.seq.last());
        let separator = last.and_then(|command| self.operator_after(command));
        next.is_some_and(|next| is_true(&next.0))
            && separator.is_some_and(|at| self.tokens[at].to_str() == ";")
    }

    fn visit_statement(&mut self, statement: &AndOrList, failure: Failure) {
        // What comes before `||` is allowed to fail.
        let last_or = statement
            .additional
            .iter()
            .rposition(|next| matches!(next, AndOr::Or(_)));
        let pipelines: Vec<_> = statement.iter().map(|(_, pipeline)| pipeline).collect();
        let jumps = words_of(&pipelines[pipelines.len() - 1].seq[0])
            .first()
            .is_some_and(|name| JUMPS.contains(name));
        for (place, pipeline) in pipelines.iter().enumerate() {
            let is_last = place + 1 == pipelines.len();
            let is_asked = !is_last && (jumps || self.is_question(pipeline));
            let is_handled = is_asked || pipeline.bang || last_or.is_some_and(|last| place <= last);
            let on_failure = if is_handled {
                Failure::MayBeHandled
            } else {
                failure
            };
            self.visit_pipeline(pipeline, on_failure);
            if !is_handled && !is_last {
                // As a statement of its own, the pipeline and all within it are under `set -e`.
                self.insert_after(pipeline, &format!("; {} ", call("_runyard_pass $?")));
            }
        }
    }

    fn is_question(&self, pipeline: &Pipeline) -> bool {
        let simple = match pipeline.seq.last() {
            Some(Command::Simple(simple)) => simple,
            Some(
                Command::ExtendedTest(..) | Command::Compound(CompoundCommand::Arithmetic(_), _),
            ) => return true,
            _ => return false,
        };
        // As in `nvidia-smi >/dev/null 2>&1 && echo gpu`.
        let written = simple.to_string().replace(' ', "");
        if [">/dev/null2>&1", "&>/dev/null", ">/dev/null2>/dev/null"]
            .iter()
            .any(|redirection| written.contains(redirection))
        {
            return true;
        }
        match words_of(&pipeline.seq[pipeline.seq.len() - 1])[..] {
            // A grep that prints only filters what the stages before it have printed.
            ["grep", ref arguments @ ..] if pipeline.seq.len() > 1 => {
                let is_quiet = |argument: &&str| {
                    *argument == "--quiet"
                        || (argument.starts_with('-')
                            && !argument.starts_with("--")
                            && argument.contains('q'))
                };
                arguments.iter().any(is_quiet) || written.contains(">/dev/null")
            }
            // As in `DEBUG=false; $DEBUG && set -x`.
            [variable] if variable.trim_start_matches('"').starts_with('$') => {
                self.script.contains("false")
            }
            [name, ..] => QUESTIONS.contains(&name) || self.questions.contains(name),
            [] => false,
        }
    }

    fn visit_background_job(&mut self, statement: &AndOrList, failure: Failure) {
        let Some((_, last)) = statement.iter().last() else {
            return;
        };
        if statement.first.bang {
            return;
        }
        let start = start_of_pipeline(&statement.first);
        let sign = last
            .seq
            .last()
            .and_then(|command| self.operator_after(command));
        let (Some(start), Some(sign)) = (start, sign) else {
            return;
        };
        let after_sign = self.tokens[sign].location().end.index;
        // A check would put another process behind `$!`.
        let is_killed_by_id =
            self.kills && self.is_read_next("$!", self.tokens[sign].location().start.line);
        if statement.additional.is_empty() && !is_killed_by_id {
            self.visit_statement(statement, failure);
        } else if !is_killed_by_id {
            self.insertions.push((start.index, "{ ".into()));
            self.visit_statement(statement, failure);
            self.insert_after(last, "; }");
        }
        let note = format!(
            " {{ _runyard_jobs=\"${{_runyard_jobs:-}} $!:{}\"; }} 2>/dev/null; ",
            start.line
        );
        self.insertions.push((after_sign, note));
    }

    fn visit_pipeline(&mut self, pipeline: &Pipeline, failure: Failure) {
        let Some(stages) = self.stages_to_check(pipeline) else {
            for command in &pipeline.seq {
                self.visit_command(command, failure);
            }
            return;
        };
        self.insertions.push((
            stages[0].0.index,
            format!("{{ {} ", call_keeping_status("_runyard_open $?")),
        ));
        for (place, (command, (start, end))) in (1..).zip(pipeline.seq.iter().zip(stages)) {
            let kind = match words_of(command).first() {
                Some(&"grep") => "grep",
                Some(name) if EARLY_READERS.contains(name) => "reader",
                _ => "other",
            };
            if place == pipeline.seq.len() && kind == "other" {
                self.visit_command(command, failure);
                continue;
            }
            let line = if failure == Failure::EndsCommand {
                start.line
            } else {
                0
            };
            let guard = call_keeping_status(&format!("_runyard_stage $? {place} {line} {kind}"));
            // Its own trap on EXIT must not take the guard's place.
            let (open, close) = if matches!(command, Command::Compound(..)) {
                ("( ", " )")
            } else {
                ("", "")
            };
            self.insertions
                .push((start.index, format!("( {guard} {open}")));
            self.visit_command(command, failure);
            self.insertions.push((end, format!("{close} )")));
        }
        self.insert_after(pipeline, &format!("; {}; }}", call("_runyard_close $?")));
    }

    /// Whether the line with that number, or the next that is no comment, has `text`.
    fn is_read_next(&self, text: &str, line: usize) -> bool {
        let lines = self
            .lines
            .iter()
            .skip(line - 1)
            .map(|line| line.trim_start());
        lines
            .filter(|line| !line.is_empty() && !line.starts_with('#'))
            .take(2)
            .any(|line| line.contains(text))
    }

    /// Where each stage begins and ends. `None` if it is no pipe, or the script looks at `PIPESTATUS` right after it.
    fn stages_to_check(&self, pipeline: &Pipeline) -> Option<Vec<(SourcePosition, usize)>> {
        let [_, later @ .., last] = &pipeline.seq[..] else {
            return None;
        };
        if self.is_read_next("PIPESTATUS", self.last_token_of(last)?.location().end.line) {
            return None;
        }
        let starts = [start_of_pipeline(pipeline)]
            .into_iter()
            .chain(later.iter().chain([last]).map(start_of));
        let span =
            |(start, command)| Some((start?, self.last_token_of(command)?.location().end.index));
        starts.zip(&pipeline.seq).map(span).collect()
    }

    fn visit_command(&mut self, command: &Command, failure: Failure) {
        match command {
            Command::Compound(compound, _) => self.visit_compound(compound, failure),
            Command::Function(function) => {
                self.visit_function(&function.fname.value, &function.body.0)
            }
            Command::Simple(simple) => {
                self.check_wait(command, simple);
                self.check_assignment(simple);
            }
            Command::ExtendedTest(..) => {}
        }
    }

    fn visit_function(&mut self, name: &str, body: &CompoundCommand) {
        if let CompoundCommand::BraceGroup(group) = body
            && let Some((_, last)) = group.list.0.last().and_then(|item| item.0.iter().last())
            && self.is_question(last)
        {
            self.questions.insert(name.into());
        }
        // Another shell would get an exported function without the functions that the checks call.
        let exports_it = |line: &&str| {
            ["export -f", "declare -f", "typeset -f"]
                .iter()
                .any(|command| line.contains(command))
                && line.contains(name)
        };
        if !self.lines.iter().any(exports_it) {
            self.visit_compound(body, Failure::MayBeHandled);
        }
    }

    fn visit_compound(&mut self, compound: &CompoundCommand, failure: Failure) {
        let mut conditions = Vec::new();
        let bodies = match compound {
            CompoundCommand::BraceGroup(group) => vec![&group.list],
            CompoundCommand::Subshell(subshell) => vec![&subshell.list],
            CompoundCommand::ForClause(clause) => vec![&clause.body.list],
            CompoundCommand::ArithmeticForClause(clause) => vec![&clause.body.list],
            CompoundCommand::WhileClause(clause) | CompoundCommand::UntilClause(clause) => {
                conditions.push(&clause.0);
                vec![&clause.1.list]
            }
            CompoundCommand::CaseClause(clause) => {
                clause.cases.iter().flat_map(|case| &case.cmd).collect()
            }
            CompoundCommand::IfClause(clause) => {
                let branches = clause.elses.iter().flatten();
                conditions.push(&clause.condition);
                conditions.extend(branches.clone().flat_map(|branch| &branch.condition));
                [&clause.then]
                    .into_iter()
                    .chain(branches.map(|branch| &branch.body))
                    .collect()
            }
            CompoundCommand::Arithmetic(_) | CompoundCommand::Coprocess(_) => Vec::new(),
        };
        for condition in conditions {
            self.visit_list(condition, Failure::MayBeHandled);
        }
        for body in bodies {
            self.visit_list(body, failure);
        }
    }

    fn check_wait(&mut self, command: &Command, simple: &SimpleCommand) {
        let ["wait", arguments @ ..] = &words_of(command)[..] else {
            return;
        };
        if !arguments.iter().any(|argument| argument.starts_with('-')) {
            let name = simple
                .word_or_name
                .as_ref()
                .and_then(SourceLocation::location);
            if let Some(name) = name {
                self.insertions.push((name.start.index, "_runyard_".into()));
            }
        }
    }

    /// For `NAME=$(a | b)`. With `2>/dev/null` the script expects a failure there.
    fn check_assignment(&mut self, simple: &SimpleCommand) -> Option<()> {
        if simple.word_or_name.is_some() {
            return None;
        }
        let items = &simple.prefix.as_ref()?.0;
        let [CommandPrefixOrSuffixItem::AssignmentWord(_, word)] = &items[..] else {
            return None;
        };
        let span = word.location()?;
        let written: String = self
            .script
            .chars()
            .take(span.end.index)
            .skip(span.start.index)
            .collect();
        let (name, rest) = written
            .split_once("$(")
            .filter(|(name, _)| name.ends_with('=') || name.ends_with("=\""))?;
        let inner = rest
            .trim_end_matches('"')
            .strip_suffix(')')
            .filter(|inner| !inner.contains("2>/dev/null"))?;

        let (tokens, program) = parse(inner)?;
        let [CompoundList(statements)] = &program.complete_commands[..] else {
            return None;
        };
        let [CompoundListItem(AndOrList { first, additional }, SeparatorOperator::Sequence)] =
            &statements[..]
        else {
            return None;
        };
        if first.seq.len() <= 1 || !additional.is_empty() {
            return None;
        }

        let mut within = Rewriter::new(inner, tokens);
        within.visit_pipeline(first, Failure::MayBeHandled);
        let offset = span.start.index + name.chars().count() + "$(".len();
        self.insertions
            .push((span.start.index, "_runyard_flags=$- ".into()));
        self.insertions
            .push((offset, format!("{}; ", call("_runyard_inherit"))));
        self.insertions.extend(
            within
                .insertions
                .into_iter()
                .map(|(place, text)| (offset + place, text)),
        );
        Some(())
    }

    fn insert_after(&mut self, pipeline: &Pipeline, text: &str) {
        let last = pipeline
            .seq
            .last()
            .and_then(|command| self.last_token_of(command));
        if let Some(token) = last {
            self.insertions
                .push((token.location().end.index, text.into()));
        }
    }

    fn last_token_of(&self, command: &Command) -> Option<&Token> {
        self.tokens
            .get(self.operator_after(command)?.checked_sub(1)?)
    }

    /// The number of the token that ends `command`. It is past the last one if the script ends there.
    fn operator_after(&self, command: &Command) -> Option<usize> {
        let from = match command {
            Command::Compound(compound, _) => compound.location()?.end.index,
            _ => start_of(command)?.index,
        };
        let first = self
            .tokens
            .partition_point(|token| token.location().start.index < from);
        let mut depth = 0;
        for (number, token) in self.tokens.iter().enumerate().skip(first) {
            let Token::Operator(operator, _) = token else {
                continue;
            };
            match operator.as_str() {
                "(" => depth += 1,
                ")" if depth > 0 => depth -= 1,
                ")" | "|" | "|&" | "&&" | "||" | "&" | ";" | ";;" | ";&" | ";;&" | "\n"
                    if depth == 0 =>
                {
                    return Some(number);
                }
                _ => {}
            }
        }
        Some(self.tokens.len())
    }
}

fn call(function: &str) -> String {
    format!("{{ {function} {LAST_WORD}; }} 2>/dev/null")
}

/// For a function that returns the `$?` which it was given. On the left of `&&` that does not end the command.
fn call_keeping_status(function: &str) -> String {
    format!("{{ {function} {LAST_WORD} && : {LAST_WORD}; }} 2>/dev/null;")
}
