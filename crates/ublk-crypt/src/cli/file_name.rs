//! Arguments that name a file.

use std::path::PathBuf;

use clap::builder::{PathBufValueParser, TypedValueParser};

/// For every path but those where `-` stands for standard input or output.
pub fn file_name() -> impl TypedValueParser<Value = PathBuf> {
    PathBufValueParser::new().try_map(|path| match path.as_os_str() == "-" {
        true => Err("this must be a file, and cannot be standard input or output"),
        false => Ok(path),
    })
}
