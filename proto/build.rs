use std::{env, error::Error, fs, path::PathBuf};

use prost::Message;

const SERDE: &str = "#[derive(serde::Serialize, serde::Deserialize)]";
const ONLY_IF_TRUE: &str = r#"#[serde(skip_serializing_if = "std::ops::Not::not")]"#;
const MESSAGE_SERDE: &str = "#[derive(serde::Serialize, serde::Deserialize)] #[serde(default)]";

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=runyard");
    let mut files = fs::read_dir("runyard/v1")?
        .map(|entry| Ok(entry?.path()))
        .collect::<std::io::Result<Vec<_>>>()?;
    files.sort();
    let descriptors = protox::compile(files, ["."])?;
    let out_dir = PathBuf::from(env::var("OUT_DIR")?);
    fs::write(out_dir.join("descriptors.bin"), descriptors.encode_to_vec())?;

    tonic_prost_build::configure()
        // Ordered maps make equal messages encode to equal bytes, which hashing relies on.
        .btree_map(".")
        .bytes(".")
        // The planner's stored records hold these.
        .message_attribute("runyard.v1.Contact", MESSAGE_SERDE)
        .message_attribute("runyard.v1.Outcome", MESSAGE_SERDE)
        .field_attribute("runyard.v1.Outcome.home_is_unsaved", ONLY_IF_TRUE)
        // An agent's upload index holds these.
        .message_attribute("runyard.v1.File", MESSAGE_SERDE)
        .enum_attribute("runyard.v1.Priority", SERDE)
        .enum_attribute("runyard.v1.Standing", SERDE)
        .enum_attribute("runyard.v1.Phase", SERDE)
        .enum_attribute("runyard.v1.RunStatus", SERDE)
        .compile_fds(descriptors)?;
    Ok(())
}
