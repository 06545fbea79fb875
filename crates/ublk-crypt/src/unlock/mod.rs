//! Which sources of a key are tried, and in what order.

mod credential;
mod error;
mod key_file;
mod key_service;
mod keyslots;
mod plugins;
mod policy;
mod prompt;
mod reservation;
mod tokens;
mod tpm;

pub use credential::read_credential;
pub use error::Error;
pub use key_file::Extent;
pub use key_service::connect_as;
pub use plugins::TPM2;
pub use policy::{GivenKey, Policy};
pub use prompt::{Answer, Prompt, Question, output_of, start_piped};
pub use tokens::Tokens;
