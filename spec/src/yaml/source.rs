//! Reading a text file as editors and shells save it.

use std::{
    fs::File,
    io::{self, Read},
    path::Path,
};

use runyard_proto::text;

use crate::diagnostic::{Result, Source, Span};

const MAX_FILE_BYTES: u64 = 4 << 20;

pub(crate) fn read_source(path: &Path) -> Result<Span> {
    let folder = path
        .parent()
        .filter(|folder| !folder.as_os_str().is_empty())
        .unwrap_or(Path::new("."));
    read_text(&path.display().to_string(), folder, File::open(path))
}

/// With `\n` for every line end.
pub(crate) fn read_text(name: &str, folder: &Path, from: io::Result<impl Read>) -> Result<Span> {
    let span = |text| {
        Span::whole(Source {
            name: name.into(),
            text,
            folder: folder.into(),
            is_flag: false,
        })
    };
    let mut bytes = Vec::new();
    if let Err(error) = from.and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes))
    {
        return Err(span(String::new())
            .error(format!("cannot read it: {error}"))
            .with_hint("give the path of a YAML file"));
    }
    if bytes.len() as u64 > MAX_FILE_BYTES {
        let error =
            span(String::new()).error(format!("it is larger than {}", text::bytes(MAX_FILE_BYTES)));
        return Err(error.with_hint("pass large values to the job as data"));
    }
    let (decoded, encoding, malformed) = encoding_rs::UTF_8.decode(&bytes);
    let span = span(decoded.replace("\r\n", "\n").replace('\r', "\n"));
    // The parser would take a NUL for the end of the file.
    let is_damaged = |line: &str| {
        line.contains('\0') || (malformed && line.contains(char::REPLACEMENT_CHARACTER))
    };
    match span.source.text.lines().position(is_damaged) {
        Some(index) => {
            let error = span
                .at_line(index + 1)
                .error(format!("this line is not {} text", encoding.name()));
            Err(error.with_hint("save the file as UTF-8"))
        }
        None => Ok(span),
    }
}
