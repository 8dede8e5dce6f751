//! Compiles etcd's API from `schema/etcd`. It needs no `protoc`.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=schema/etcd");
    #[cfg(feature = "server")]
    compile_etcd_api()?;
    Ok(())
}

#[cfg(feature = "server")]
fn compile_etcd_api() -> Result<(), Box<dyn std::error::Error>> {
    let files = ["kv", "watch", "lease", "cluster", "maintenance", "auth", "lock", "election", "health"];
    let mut compiler = protox::Compiler::new(["schema/etcd"])?;
    compiler.include_imports(true).open_files(files.map(|name| format!("{name}.proto")))?;
    let out = std::path::PathBuf::from(std::env::var("OUT_DIR")?);
    std::fs::write(out.join("etcd_descriptors.bin"), compiler.encode_file_descriptor_set())?;
    prost_build::Config::new().bytes(["."]).include_file("etcd.rs").compile_fds(compiler.file_descriptor_set())?;
    Ok(())
}
