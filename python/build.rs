//! Lists the Python files to embed.

use std::{env, error::Error, fs, path::PathBuf};

fn main() -> Result<(), Box<dyn Error>> {
    for folder in ["sdk_v1", "programs"] {
        println!("cargo::rerun-if-changed={folder}");
        let (root, mut list) = (fs::canonicalize(folder)?, String::new());
        for entry in walkdir::WalkDir::new(&root).sort_by_file_name() {
            let path = entry?.into_path();
            if path.extension().is_some_and(|extension| extension == "py") {
                list += &format!("({:?}, include_str!({path:?})),", path.strip_prefix(&root)?);
            }
        }
        fs::write(
            PathBuf::from(env::var("OUT_DIR")?).join(format!("{folder}.rs")),
            format!("&[{list}]"),
        )?;
    }
    Ok(())
}
