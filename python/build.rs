//! Lists the Python files to embed.

use std::{env, error::Error, fs, path::PathBuf};

fn main() -> Result<(), Box<dyn Error>> {
    for folder in ["sdk_v1", "programs"] {
        println!("cargo::rerun-if-changed={folder}");
        let root = fs::canonicalize(folder)?;
        let mut list = String::new();
        for entry in walkdir::WalkDir::new(&root).sort_by_file_name() {
            let path = entry?.into_path();
            if path.extension().is_some_and(|extension| extension == "py") {
                list += &format!("({:?}, include_str!({path:?})),", path.strip_prefix(&root)?);
            }
        }
        let out_dir = PathBuf::from(env::var("OUT_DIR")?);
        fs::write(out_dir.join(format!("{folder}.rs")), format!("&[{list}]"))?;
    }
    Ok(())
}
