//! `export` and `import`: what may be overwritten, and with what. Each is checked in full before it
//! needs a key.

mod error;
mod export;
mod formats;
mod import;
mod plain_file;

pub use error::Error;
pub use export::Export;
pub use import::Import;
pub use plain_file::PlainFile;
