//! Lists the web page's files to embed.

use std::{env, error::Error, fs, path::PathBuf};

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=page");
    let (root, mut list) = (fs::canonicalize("page")?, String::new());
    for entry in walkdir::WalkDir::new(&root).sort_by_file_name() {
        let path = entry?.into_path();
        if path.extension().is_some_and(|extension| {
            ["css", "html", "js", "svg"]
                .map(Some)
                .contains(&extension.to_str())
        }) {
            list += &format!("({:?}, include_str!({path:?})),", path.strip_prefix(&root)?);
        }
    }
    Ok(fs::write(
        PathBuf::from(env::var("OUT_DIR")?).join("page.rs"),
        format!("&[{list}]"),
    )?)
}
