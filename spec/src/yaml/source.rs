//! Reading a text file as editors and shells save it.

use std::{
    fs::File,
    io::{self, Read},
    path::Path,
};

use runyard_text as text;

use crate::diagnostic::{Result, Source, Span};

const MAX_FILE_BYTES: u64 = 4 << 20;

pub(crate) fn read_source(path: &Path) -> Result<Span> {
    let folder = path
        .parent()
        .filter(|folder| !folder.as_os_str().is_empty())
        .unwrap_or(Path::new("."));
    read_text(&path.display().to_string(), folder, File::open(path))
}

/// The text is UTF-8, unless a byte order mark says that it is UTF-16. Every line end becomes `\n`.
pub(crate) fn read_text(name: &str, folder: &Path, from: io::Result<impl Read>) -> Result<Span> {
    let file_with = |text| {
        Span::whole(Source {
            name: name.into(),
            text,
            folder: folder.into(),
            is_flag: false,
        })
    };
    let bytes = read_bytes(&file_with(String::new()), from)?;
    let (decoded, encoding, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
    let file = file_with(decoded.replace("\r\n", "\n").replace('\r', "\n"));

    // The parser would take a NUL for the end of the file. UTF-16 with no byte order mark is full of them.
    let is_damaged = |line: &str| {
        line.contains('\0') || (is_malformed && line.contains(char::REPLACEMENT_CHARACTER))
    };
    if let Some(index) = file.source.text.lines().position(is_damaged) {
        let message = format!("this line is not {} text", encoding.name());
        let error = file.at_line(index + 1).error(message);
        return Err(error.with_hint("save the file as UTF-8"));
    }
    Ok(file)
}

/// `file` is blamed for errors.
fn read_bytes(file: &Span, from: io::Result<impl Read>) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let result = from.and_then(|from| from.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes));
    if let Err(why) = result {
        let error = file.error(format!("cannot read it: {why}"));
        return Err(error.with_hint("give the path of a YAML file"));
    }
    if bytes.len() as u64 > MAX_FILE_BYTES {
        let error = file.error(format!("it is larger than {}", text::bytes(MAX_FILE_BYTES)));
        return Err(error.with_hint("pass large values to the job as data"));
    }
    Ok(bytes)
}
