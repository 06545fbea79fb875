//! Compiles the protocol, with no `protoc`.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=proto/csi.proto");
    let mut protocol = protox::compile(["csi.proto"], ["proto"])?;
    // Its comments are not Markdown.
    protocol.file.iter_mut().for_each(|file| file.source_code_info = None);
    // A request that may hold a key cannot be printed, so it cannot be logged.
    let messages = protocol.file.iter().flat_map(|file| &file.message_type);
    let with_secrets: Vec<_> = messages
        .filter(|message| message.field.iter().any(|field| field.name() == "secrets"))
        .map(|message| format!(".csi.v1.{}", message.name()))
        .collect();
    let builder = tonic_prost_build::configure().build_client(false).generate_default_stubs(true);
    Ok(builder.skip_debug(with_secrets).compile_fds(protocol)?)
}
