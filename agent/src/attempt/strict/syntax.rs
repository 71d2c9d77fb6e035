//! Parsing a shell script, and finding one's way in the result.

use brush_parser::{
    ParserOptions, SourcePosition, Token,
    ast::{Command, CommandPrefixOrSuffixItem, Pipeline, Program, SimpleCommand, SourceLocation},
};

/// The parser recurses, and backtracks at every level.
const MAX_DEPTH: i32 = 12;

/// The tokens are in the order of the text.
pub(super) fn parse(script: &str) -> Option<(Vec<Token>, Program)> {
    let options = ParserOptions::default();
    let mut tokens =
        brush_parser::uncached_tokenize_str(script, &options.tokenizer_options()).ok()?;
    let program = brush_parser::parse_tokens(&tokens, &options).ok()?;
    // A here-document's tokens come before the rest of its line.
    tokens.sort_by_key(|token| token.location().start.index);
    Some((tokens, program))
}

/// An estimate, since quotes are not looked at.
pub(super) fn is_too_deep(script: &str) -> bool {
    let code = script
        .lines()
        .filter(|line| !line.trim_start().starts_with('#'));
    let words =
        code.flat_map(|line| line.split(|c: char| c.is_whitespace() || ";&|()`".contains(c)));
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
    of_words.max(of_brackets) > MAX_DEPTH
}

fn deepest(steps: impl Iterator<Item = i32>) -> i32 {
    let depths = steps.scan(0, |depth, step| {
        *depth = (*depth + step).max(0);
        Some(*depth)
    });
    depths.max().unwrap_or(0)
}

/// Only some shells know `time` as a keyword, so it stays with the first stage.
pub(super) fn start_of_pipeline(pipeline: &Pipeline) -> Option<SourcePosition> {
    match &pipeline.timed {
        Some(timed) => Some(SourcePosition::clone(&timed.location()?.start)),
        None => start_of(pipeline.seq.first()?),
    }
}

/// `None` for a command that begins with a redirection, whose position the parser does not record.
pub(super) fn start_of(command: &Command) -> Option<SourcePosition> {
    let span = match command {
        Command::Compound(compound, _) => compound.location(),
        Command::Simple(SimpleCommand {
            prefix: Some(prefix),
            ..
        }) => match prefix.0.first()? {
            CommandPrefixOrSuffixItem::AssignmentWord(_, word) => word.location(),
            _ => None,
        },
        Command::Simple(simple) => simple.word_or_name.as_ref()?.location(),
        Command::Function(_) | Command::ExtendedTest(..) => None,
    };
    Some(SourcePosition::clone(&span?.start))
}

/// A simple command's name and arguments.
pub(super) fn words_of(command: &Command) -> Vec<&str> {
    let Command::Simple(simple) = command else {
        return Vec::new();
    };
    let arguments = simple
        .suffix
        .iter()
        .flat_map(|suffix| &suffix.0)
        .filter_map(|item| match item {
            CommandPrefixOrSuffixItem::Word(word) => Some(word),
            _ => None,
        });
    simple
        .word_or_name
        .iter()
        .chain(arguments)
        .map(|word| word.value.as_str())
        .collect()
}
