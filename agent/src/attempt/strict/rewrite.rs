//! Finding the places in a script where `set -e` would pass over a failure. The checks are in functions.sh.

use brush_parser::{
    ParserOptions, SourcePosition, Token,
    ast::{
        AndOr, AndOrList, Command, CommandPrefixOrSuffixItem, CompoundCommand, CompoundList, CompoundListItem,
        Pipeline, Program, SeparatorOperator, SimpleCommand, SourceLocation,
    },
};

/// The parser recurses, and backtracks at every level.
const MAX_DEPTH: i32 = 12;

/// With these on the left of `&&`, a failure is an answer.
const QUESTIONS: [&str; 10] = ["[", "test", "grep", "cmp", "diff", "command", "which", "type", "hash", "pgrep"];

/// These may end before their input does. What feeds them then fails, if it ignores SIGPIPE as Python does.
const EARLY_READERS: [&str; 6] = ["head", "grep", "sed", "awk", "read", "less"];

/// For a script that cannot be parsed. It errs on the side of failing.
const PIPEFAIL: &str = "if (set -o pipefail) 2>/dev/null; then set -o pipefail; fi; ";

/// `None` if the script's own exit code already tells of every failure, as that of one plain command does.
pub(super) fn add_checks(script: &str) -> Option<String> {
    let unchecked = || format!("{PIPEFAIL}{script}");
    let Some((mut tokens, program)) = (depth(script) <= MAX_DEPTH).then(|| parse(script)).flatten() else {
        return Some(unchecked());
    };
    let statements: Vec<_> = program.complete_commands.iter().flat_map(|list| &list.0).collect();
    if let [CompoundListItem(only, SeparatorOperator::Sequence)] = statements[..]
        && only.iter().all(|(_, pipeline)| matches!(pipeline.seq[..], [Command::Simple(_)]))
    {
        return None;
    }
    // A here-document's tokens come before the rest of its line.
    tokens.sort_by_key(|token| token.location().start.index);
    // Also within the text of a trap.
    let mut words = script.split(|character: char| character.is_whitespace() || ";&|('\"".contains(character));
    let kills = words.any(|word| ["kill", "pkill", "killall"].contains(&word));
    let mut rewriter = Rewriter { lines: script.lines().collect(), tokens, insertions: Vec::new(), kills };
    program.complete_commands.iter().for_each(|list| rewriter.visit_list(list, Failure::EndsCommand));
    let checked = rewriter.apply(script);
    Some(if parse(&checked).is_some() { checked } else { unchecked() })
}

fn parse(script: &str) -> Option<(Vec<Token>, Program)> {
    let options = ParserOptions::default();
    let tokens = brush_parser::uncached_tokenize_str(script, &options.tokenizer_options()).ok()?;
    let program = brush_parser::parse_tokens(&tokens, &options).ok()?;
    Some((tokens, program))
}

/// An estimate, since quotes are not looked at.
fn depth(script: &str) -> i32 {
    let code = script.lines().filter(|line| !line.trim_start().starts_with('#'));
    let words = code.flat_map(|line| line.split(|it: char| it.is_whitespace() || ";&|()`".contains(it)));
    let of_words = deepest(words.map(|word| match word {
        "do" | "then" | "case" => 1,
        "done" | "fi" | "elif" | "esac" => -1,
        _ => 0,
    }));
    let of_brackets = deepest(script.chars().map(|character| match character {
        '(' | '{' => 1,
        ')' | '}' => -1,
        _ => 0,
    }));
    of_words.max(of_brackets)
}

fn deepest(steps: impl Iterator<Item = i32>) -> i32 {
    let depths = steps.scan(0, |depth, step| {
        *depth = (*depth + step).max(0);
        Some(*depth)
    });
    depths.max().unwrap_or(0)
}

/// What a failure leads to at a place in the script.
#[derive(Clone, Copy, PartialEq)]
enum Failure {
    EndsCommand,
    /// In a condition or before `||`, and so perhaps in a function.
    MayBeHandled,
}

struct Rewriter<'a> {
    lines: Vec<&'a str>,
    tokens: Vec<Token>,
    /// Each goes before the character with that number.
    insertions: Vec<(usize, String)>,
    /// The script kills processes, so how its background jobs end is its own affair.
    kills: bool,
}

impl Rewriter<'_> {
    fn visit_list(&mut self, list: &CompoundList, failure: Failure) {
        for CompoundListItem(statement, separator) in &list.0 {
            match separator {
                SeparatorOperator::Sequence => self.visit_statement(statement, failure),
                SeparatorOperator::Async if self.kills => {}
                SeparatorOperator::Async => self.visit_background_job(statement, failure),
            }
        }
    }

    fn visit_statement(&mut self, statement: &AndOrList, failure: Failure) {
        // What comes before `||` is allowed to fail.
        let last_or = statement.additional.iter().rposition(|next| matches!(next, AndOr::Or(_)));
        for (place, (_, pipeline)) in statement.iter().enumerate() {
            let is_last = place == statement.additional.len();
            let is_handled =
                last_or.is_some_and(|last| place <= last) || pipeline.bang || (!is_last && is_question(pipeline));
            self.visit_pipeline(pipeline, if is_handled { Failure::MayBeHandled } else { failure });
            if !is_handled && !is_last {
                // As a statement of its own it is under `set -e`, and so is all that it holds.
                self.insert_after(pipeline, "; _runyard_pass $? ");
            }
        }
    }

    fn visit_background_job(&mut self, statement: &AndOrList, failure: Failure) {
        let Some((_, last)) = statement.iter().last() else { return };
        let start = start_of_pipeline(&statement.first).filter(|_| !statement.first.bang);
        let sign = last.seq.last().and_then(|command| self.operator_after(command));
        let Some((start, sign)) = start.zip(sign) else { return };
        let after_sign = self.tokens[sign].location().end.index;
        if statement.additional.is_empty() {
            self.visit_statement(statement, failure);
        } else {
            self.insertions.push((start.index, "{ ".into()));
            self.visit_statement(statement, failure);
            self.insert_after(last, "; }");
        }
        let note = format!(" _runyard_jobs=\"${{_runyard_jobs:-}} $!:{}\"; ", start.line);
        self.insertions.push((after_sign, note));
    }

    fn visit_pipeline(&mut self, pipeline: &Pipeline, failure: Failure) {
        let Some(stages) = self.stages_to_check(pipeline) else {
            return pipeline.seq.iter().for_each(|command| self.visit_command(command, failure));
        };
        // `&& :` hands the status on, for a `$?` in the pipe, without ending the command.
        self.insertions.push((stages[0].0.index, "{ _runyard_open $? && :; ".into()));
        for (place, (command, (start, end))) in (1..).zip(pipeline.seq.iter().zip(stages)) {
            let stops_reading = words_of(command).first().is_some_and(|name| EARLY_READERS.contains(name));
            if place == pipeline.seq.len() && !stops_reading {
                self.visit_command(command, failure);
                continue;
            }
            let line = if failure == Failure::EndsCommand { start.line } else { 0 };
            self.insertions.push((start.index, format!("( _runyard_stage $? {place} {line} {stops_reading} && :; ")));
            self.visit_command(command, failure);
            self.insertions.push((end, " )".into()));
        }
        self.insert_after(pipeline, "; _runyard_close $?; }");
    }

    /// Where each stage begins and ends. `None` if it is no pipe, or the script looks at `PIPESTATUS` right after it.
    fn stages_to_check(&self, pipeline: &Pipeline) -> Option<Vec<(SourcePosition, usize)>> {
        let [_, later @ .., last] = &pipeline.seq[..] else { return None };
        let last_line = self.last_token_of(last)?.location().end.line;
        let mut following = self.lines.iter().skip(last_line - 1).filter(|line| !line.trim().is_empty()).take(2);
        if following.any(|line| line.contains("PIPESTATUS")) {
            return None;
        }
        let starts = [start_of_pipeline(pipeline)].into_iter().chain(later.iter().chain([last]).map(start_of));
        let span = |(start, command)| Some((start?, self.last_token_of(command)?.location().end.index));
        starts.zip(&pipeline.seq).map(span).collect()
    }

    fn visit_command(&mut self, command: &Command, failure: Failure) {
        match command {
            Command::Compound(compound, _) => self.visit_compound(compound, failure),
            Command::Function(function) => self.visit_compound(&function.body.0, Failure::MayBeHandled),
            Command::Simple(simple) => self.check_wait(command, simple),
            Command::ExtendedTest(..) => {}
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
            CompoundCommand::CaseClause(clause) => clause.cases.iter().flat_map(|case| &case.cmd).collect(),
            CompoundCommand::IfClause(clause) => {
                let branches = clause.elses.iter().flatten();
                conditions.push(&clause.condition);
                conditions.extend(branches.clone().flat_map(|branch| &branch.condition));
                [&clause.then].into_iter().chain(branches.map(|branch| &branch.body)).collect()
            }
            CompoundCommand::Arithmetic(_) | CompoundCommand::Coprocess(_) => Vec::new(),
        };
        conditions.into_iter().for_each(|condition| self.visit_list(condition, Failure::MayBeHandled));
        bodies.into_iter().for_each(|body| self.visit_list(body, failure));
    }

    fn check_wait(&mut self, command: &Command, simple: &SimpleCommand) {
        let ["wait", arguments @ ..] = &words_of(command)[..] else { return };
        if !self.kills && !arguments.iter().any(|argument| argument.starts_with('-')) {
            let name = simple.word_or_name.as_ref().and_then(SourceLocation::location);
            self.insertions.extend(name.map(|name| (name.start.index, "_runyard_".into())));
        }
    }

    fn insert_after(&mut self, pipeline: &Pipeline, text: &str) {
        let last = pipeline.seq.last().and_then(|command| self.last_token_of(command));
        let end = last.map(|token| token.location().end.index);
        self.insertions.extend(end.map(|end| (end, text.into())));
    }

    fn last_token_of(&self, command: &Command) -> Option<&Token> {
        self.tokens.get(self.operator_after(command)?.checked_sub(1)?)
    }

    /// The number of the token that ends `command`. It is past the last one if the script ends there.
    fn operator_after(&self, command: &Command) -> Option<usize> {
        let from = match command {
            Command::Compound(compound, _) => compound.location()?.end.index,
            _ => start_of(command)?.index,
        };
        let first = self.tokens.partition_point(|token| token.location().start.index < from);
        let mut depth = 0;
        for (number, token) in self.tokens.iter().enumerate().skip(first) {
            let Token::Operator(operator, _) = token else { continue };
            match operator.as_str() {
                "(" => depth += 1,
                ")" if depth > 0 => depth -= 1,
                ")" | "|" | "|&" | "&&" | "||" | "&" | ";" | ";;" | ";&" | ";;&" | "\n" if depth == 0 => {
                    return Some(number);
                }
                _ => {}
            }
        }
        Some(self.tokens.len())
    }

    fn apply(mut self, script: &str) -> String {
        self.insertions.sort_by_key(|(place, _)| *place);
        let mut insertions = self.insertions.into_iter().peekable();
        let mut checked = String::new();
        for (place, character) in script.chars().enumerate() {
            while let Some((_, text)) = insertions.next_if(|(at, _)| *at == place) {
                checked += &text;
            }
            checked.push(character);
        }
        checked.extend(insertions.map(|(_, text)| text));
        checked
    }
}

/// Also one that is told to print nothing at all, as in `nvidia-smi >/dev/null 2>&1 && echo gpu`.
fn is_question(pipeline: &Pipeline) -> bool {
    match pipeline.seq.last() {
        Some(last @ Command::Simple(simple)) => {
            let written = simple.to_string().replace(' ', "");
            let is_silenced =
                [">/dev/null2>&1", "&>/dev/null", ">/dev/null2>/dev/null"].iter().any(|it| written.contains(it));
            is_silenced || words_of(last).first().is_some_and(|name| QUESTIONS.contains(name))
        }
        Some(Command::ExtendedTest(..) | Command::Compound(CompoundCommand::Arithmetic(_), _)) => true,
        _ => false,
    }
}

/// Only some shells know `time` as a keyword, so it stays with the first stage.
fn start_of_pipeline(pipeline: &Pipeline) -> Option<SourcePosition> {
    match &pipeline.timed {
        Some(timed) => Some(SourcePosition::clone(&timed.location()?.start)),
        None => start_of(pipeline.seq.first()?),
    }
}

/// `None` for one that begins with a redirection, whose place the parser does not record.
fn start_of(command: &Command) -> Option<SourcePosition> {
    let span = match command {
        Command::Compound(compound, _) => compound.location(),
        Command::Simple(SimpleCommand { prefix: Some(prefix), .. }) => match prefix.0.first()? {
            CommandPrefixOrSuffixItem::AssignmentWord(_, word) => word.location(),
            _ => None,
        },
        Command::Simple(simple) => simple.word_or_name.as_ref()?.location(),
        Command::Function(_) | Command::ExtendedTest(..) => None,
    };
    Some(SourcePosition::clone(&span?.start))
}

/// A simple command's name and arguments.
fn words_of(command: &Command) -> Vec<&str> {
    let Command::Simple(simple) = command else { return Vec::new() };
    let arguments = simple.suffix.iter().flat_map(|suffix| &suffix.0).filter_map(|item| match item {
        CommandPrefixOrSuffixItem::Word(word) => Some(word),
        _ => None,
    });
    simple.word_or_name.iter().chain(arguments).map(|word| word.value.as_str()).collect()
}
