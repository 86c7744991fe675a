//! Compiles the contracts with protox, so that no `protoc` is needed.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    // A link to `proto/`, which `cargo package` replaces with the files.
    let root = "contracts";
    println!("cargo::rerun-if-changed={root}");
    let files = ["coordinator", "peer", "startup", "status", "store"]
        .map(|name| format!("allrail/v1/{name}.proto"));
    let descriptors = protox::compile(files, [root])?;
    let out = std::path::PathBuf::from(std::env::var("OUT_DIR")?);
    let mut bare = descriptors.clone();
    bare.file.iter_mut().for_each(|file| file.source_code_info = None);
    std::fs::write(out.join("descriptors"), prost::Message::encode_to_vec(&bare))?;
    let stored = [
        "Fault",
        "RankReport",
        "GroupReport",
        "PendingCall",
        "FinishedCall",
        "RailReport",
        "Delay",
        "BlockedMessage",
    ];
    let derive = "#[derive(serde::Serialize, serde::Deserialize)] #[serde(default)]";
    let builder = stored
        .into_iter()
        .fold(tonic_prost_build::configure(), |builder, name| builder.type_attribute(name, derive));
    Ok(builder.btree_map(".").compile_fds(descriptors)?)
}
