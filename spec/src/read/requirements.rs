//! The lines under `pip:`, and the files beside the conda file that they name.

use runyard_proto::CondaSpec;

use crate::{
    Paths,
    diagnostic::{Result, Span},
    grammar::Context,
    yaml::read_source,
};

const MAX_INCLUDE_DEPTH: usize = 8;
const MAX_LINES: usize = 20_000;

pub(crate) fn add_line(
    context: &mut Context,
    conda: &mut CondaSpec,
    span: &Span,
    line: &str,
    depth: usize,
) -> Result<()> {
    let words: Vec<_> = line
        .split_whitespace()
        .take_while(|word| !word.starts_with('#'))
        .collect();
    let line = words.join(" ");
    let local = |short, long| option_value(&line, short, long).filter(|value| !is_url(value));
    if let Some(file) = local("-r", "--requirement") {
        return include(context, conda, span, file, depth);
    }
    let line = if let Some(file) = local("-c", "--constraint") {
        format!("-c {}", attach(context, conda, span, file)?)
    } else if let Some(folder) = local("-f", "--find-links") {
        format!("-f {}", attach(context, conda, span, folder)?)
    } else {
        // The source is not there when the job runs, so an editable install becomes an ordinary one.
        let requirement = option_value(&line, "-e", "--editable").unwrap_or(&line);
        let is_path = requirement.starts_with(['.', '/'])
            || requirement.ends_with(".whl")
            || requirement.ends_with(".tar.gz");
        if !is_url(requirement) && (is_path || requirement != line) {
            let (path, extras) =
                requirement.split_at(requirement.find('[').unwrap_or(requirement.len()));
            attach(context, conda, span, path)? + extras
        } else {
            requirement.into()
        }
    };
    if !line.is_empty() {
        conda.pip.push(line);
    }
    Ok(())
}

fn option_value<'a>(line: &'a str, short: &str, long: &str) -> Option<&'a str> {
    let value = line.strip_prefix(long).or(line.strip_prefix(short))?;
    Some(
        value
            .trim_start_matches([' ', '='])
            .trim_matches(['"', '\'']),
    )
}

fn is_url(text: &str) -> bool {
    text.contains("://") && !text.starts_with("file:")
}

/// Reads a requirements file in, so that its comments and order do not count as changes.
fn include(
    context: &mut Context,
    conda: &mut CondaSpec,
    span: &Span,
    written: &str,
    depth: usize,
) -> Result<()> {
    if depth == MAX_INCLUDE_DEPTH || conda.pip.len() > MAX_LINES {
        return Err(span
            .error("requirement files include each other without end")
            .with_hint("remove one `-r` line"));
    }
    if context.paths == Paths::Unchecked && !context.resolve(span, written)?.exists() {
        conda.pip.push(format!("-r {written}"));
        return Ok(());
    }
    let (_, path) = context.local_content(span, written)?;
    let file = read_source(&path)?;
    let mut logical = String::new();
    for (index, line) in file.source.text.lines().chain([""]).enumerate() {
        match line.strip_suffix('\\') {
            Some(start) => logical += start,
            None => {
                logical += line;
                add_line(
                    context,
                    conda,
                    &file.at_line(index + 1),
                    &logical,
                    depth + 1,
                )?;
                logical.clear();
            }
        }
    }
    Ok(())
}

/// Makes a file or folder travel with the environment. Returns its path within the build.
fn attach(context: &Context, conda: &mut CondaSpec, span: &Span, written: &str) -> Result<String> {
    let (content, path) = context.local_content(span, written)?;
    let folder = format!(
        "local/{:.12}",
        runyard_proto::blob::hash(written.as_bytes())
    );
    let within = match path.file_name() {
        Some(name) if path.is_file() => format!("./{folder}/{}", name.to_string_lossy()),
        _ => format!("./{folder}"),
    };
    conda.local_files.insert(folder, content);
    Ok(within)
}
