//! Finding the places in a script where `set -e` would pass over a failure. The checks are in functions.sh.

use brush_parser::{
    ParserOptions, SourcePosition, Token,
    ast::{
        AndOr, Command, CommandPrefixOrSuffixItem, CompoundCommand, CompoundList, CompoundListItem, Pipeline, Program,
        SeparatorOperator, SimpleCommand, SourceLocation,
    },
};

/// The parser recurses, and backtracks at every level.
const MAX_DEPTH: i32 = 12;

/// With these on the left of `&&`, a failure is an answer.
const QUESTIONS: [&str; 10] = ["[", "test", "grep", "cmp", "diff", "command", "which", "type", "hash", "pgrep"];

/// `None` if the script's own exit code already tells of every failure, as that of one plain command does.
pub(super) fn add_checks(script: &str) -> Option<String> {
    let Some((mut tokens, program)) = parse(script) else { return Some(script.into()) };
    let statements: Vec<_> = program.complete_commands.iter().flat_map(|list| &list.0).collect();
    if let [CompoundListItem(only, SeparatorOperator::Sequence)] = statements[..]
        && only.iter().all(|(_, pipeline)| matches!(pipeline.seq[..], [Command::Simple(_)]))
    {
        return None;
    }
    // A here-document's tokens come before the rest of its line.
    tokens.sort_by_key(|token| token.location().start.index);
    let mut rewriter = Rewriter { tokens, insertions: Vec::new(), waits: Waits::default(), is_in_function: false };
    program.complete_commands.iter().for_each(|list| rewriter.visit_list(list));
    let checked = rewriter.apply(script);
    Some(if parse(&checked).is_some() { checked } else { script.into() })
}

fn parse(script: &str) -> Option<(Vec<Token>, Program)> {
    if depth(script) > MAX_DEPTH {
        return None;
    }
    let options = ParserOptions::default();
    let tokens = brush_parser::uncached_tokenize_str(script, &options.tokenizer_options()).ok()?;
    let program = brush_parser::parse_tokens(&tokens, &options).ok()?;
    Some((tokens, program))
}

/// An estimate, since quotes are not looked at.
fn depth(script: &str) -> i32 {
    let words = script.split(|character: char| !character.is_ascii_alphanumeric());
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

struct Rewriter {
    tokens: Vec<Token>,
    /// Each goes before the character with that number.
    insertions: Vec<(usize, String)>,
    waits: Waits,
    is_in_function: bool,
}

/// What makes a plain `wait` report its jobs.
#[derive(Default)]
struct Waits {
    insertions: Vec<(usize, String)>,
    /// The script waits for jobs by number, or kills them, so how they end is its own affair.
    are_handled: bool,
}

impl Rewriter {
    fn visit_list(&mut self, list: &CompoundList) {
        for CompoundListItem(statement, separator) in &list.0 {
            let pipelines: Vec<_> = statement.iter().map(|(_, pipeline)| pipeline).collect();
            // What comes before `||` is allowed to fail.
            let first_unhandled = statement.additional.iter().rposition(|next| matches!(next, AndOr::Or(_)));
            let first_unhandled = first_unhandled.map_or(0, |place| place + 1);
            for (place, pipeline) in pipelines.iter().enumerate() {
                self.note_job_control(pipeline);
                let is_last = place + 1 == pipelines.len();
                if place < first_unhandled || pipeline.bang || (!is_last && self.is_question(pipeline)) {
                    continue;
                }
                if !is_last && !self.is_in_function {
                    self.check_step(pipeline);
                }
                self.visit_pipeline(pipeline);
            }
            if matches!(separator, SeparatorOperator::Async) {
                self.note_background_job(pipelines[pipelines.len() - 1]);
            }
        }
    }

    fn visit_pipeline(&mut self, pipeline: &Pipeline) {
        let Some((last, earlier)) = pipeline.seq.split_last() else { return };
        let only_asks = words_of(last).first() == Some(&"grep") && words_of(last).iter().any(|it| it.starts_with("-q"));
        for stage in earlier {
            let span = start_of(stage).zip(self.operator_after(stage, &["|", "|&"]));
            if let Some((start, pipe)) = span.filter(|_| !only_asks) {
                self.insertions.push((start.index, format!("( trap '_runyard_stage $? {}' EXIT; ", start.line)));
                self.visit_command(stage);
                self.insertions.push((pipe, " ) ".into()));
            }
        }
        self.visit_command(last);
    }

    /// Conditions are passed over.
    fn visit_command(&mut self, command: &Command) {
        match command {
            Command::Compound(compound, _) => self.visit_compound(compound),
            Command::Function(function) => {
                let was_in_function = std::mem::replace(&mut self.is_in_function, true);
                self.visit_compound(&function.body.0);
                self.is_in_function = was_in_function;
            }
            Command::Simple(_) | Command::ExtendedTest(..) => {}
        }
    }

    fn visit_compound(&mut self, compound: &CompoundCommand) {
        let bodies = match compound {
            CompoundCommand::BraceGroup(group) => vec![&group.list],
            CompoundCommand::Subshell(subshell) => vec![&subshell.list],
            CompoundCommand::ForClause(clause) => vec![&clause.body.list],
            CompoundCommand::ArithmeticForClause(clause) => vec![&clause.body.list],
            CompoundCommand::WhileClause(clause) | CompoundCommand::UntilClause(clause) => vec![&clause.1.list],
            CompoundCommand::CaseClause(clause) => clause.cases.iter().flat_map(|case| &case.cmd).collect(),
            CompoundCommand::IfClause(clause) => {
                let others = clause.elses.iter().flatten().map(|branch| &branch.body);
                [&clause.then].into_iter().chain(others).collect()
            }
            CompoundCommand::Arithmetic(_) | CompoundCommand::Coprocess(_) => Vec::new(),
        };
        bodies.into_iter().for_each(|body| self.visit_list(body));
    }

    /// `pipeline` is followed by `&&`.
    fn check_step(&mut self, pipeline: &Pipeline) {
        let start = pipeline.seq.first().and_then(start_of).filter(|_| pipeline.timed.is_none());
        let end = pipeline.seq.last().and_then(|last| self.operator_after(last, &["&&"]));
        if let Some((start, end)) = start.zip(end) {
            self.insertions.push((start.index, "{ ".into()));
            self.insertions.push((end, format!(" || _runyard_step $? {}; }} ", start.line)));
        }
    }

    /// Also one whose output is thrown away, as in `nvidia-smi >/dev/null 2>&1 && echo gpu`.
    fn is_question(&self, pipeline: &Pipeline) -> bool {
        match pipeline.seq.last() {
            Some(last @ Command::Simple(simple)) => {
                words_of(last).first().is_some_and(|name| QUESTIONS.contains(name))
                    || simple.to_string().contains("/dev/null")
            }
            Some(Command::ExtendedTest(..) | Command::Compound(CompoundCommand::Arithmetic(_), _)) => true,
            _ => false,
        }
    }

    fn note_background_job(&mut self, pipeline: &Pipeline) {
        let last = pipeline.seq.last();
        if let Some((start, sign)) = last.and_then(|last| start_of(last).zip(self.operator_after(last, &["&"]))) {
            let note = format!(" _runyard_jobs=\"${{_runyard_jobs:-}} $!:{}\"; ", start.line);
            self.waits.insertions.push((sign + 1, note));
        }
    }

    fn note_job_control(&mut self, pipeline: &Pipeline) {
        let [command] = &pipeline.seq[..] else { return };
        match (&words_of(command)[..], start_of(command)) {
            (["wait"], Some(start)) => self.waits.insertions.push((start.index, "_runyard_".into())),
            (["wait" | "kill" | "pkill" | "killall", ..], _) => self.waits.are_handled = true,
            _ => {}
        }
    }

    /// Where the operator that ends `command` begins.
    fn operator_after(&self, command: &Command, wanted: &[&str]) -> Option<usize> {
        let from = match command {
            Command::Compound(compound, _) => compound.location()?.end.index,
            _ => start_of(command)?.index,
        };
        let first = self.tokens.partition_point(|token| token.location().start.index < from);
        let mut depth = 0;
        for token in &self.tokens[first..] {
            let Token::Operator(operator, span) = token else { continue };
            match operator.as_str() {
                "(" => depth += 1,
                ")" => depth -= 1,
                found if depth == 0 && wanted.contains(&found) => return Some(span.start.index),
                _ => {}
            }
        }
        None
    }

    fn apply(mut self, script: &str) -> String {
        if !self.waits.are_handled {
            self.insertions.append(&mut self.waits.insertions);
        }
        self.insertions.sort_by_key(|(place, _)| *place);
        let mut insertions = self.insertions.into_iter().peekable();
        let mut checked = String::new();
        for (place, character) in script.chars().enumerate() {
            while let Some((_, text)) = insertions.next_if(|(at, _)| *at == place) {
                checked += &text;
            }
            checked.push(character);
        }
        checked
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
