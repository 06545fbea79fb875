//! A catalog of encrypted volumes, for any container engine.
//!
//! [`Catalog::lock`] gives a [`VolumeLock`], whose methods are the steps: `create` (or
//! `create_blank` and `format`), `unlock`, `mount`, `detach`, `grow`, `rekey`, `snapshot_of` and
//! `remove`. Each is safe to repeat, and no state lives in the process, so it can be killed at any
//! moment. The caller chooses the folders, brings the keys, and knows who uses a volume. Whatever
//! needs root goes through a [`Host`].
//!
//! ```text
//! DATA-DIR/NAME/volume.luks    the LUKS2 file, unless the volume is adopted
//! DATA-DIR/NAME/volume.json    its settings
//! DATA-DIR/.draft-NAME         being created or removed; never listed, and deleted if found
//! RUNTIME-DIR/locks/NAME
//! RUNTIME-DIR/mounts/NAME
//! ```

mod attach;
mod catalog;
mod create;
mod cryptsetup;
mod draft;
mod error;
mod files;
mod grow;
mod host;
mod key;
mod label;
mod linux;
mod metadata;
mod mount_table;
mod program;
mod rekey;
mod remove;
mod settings;
mod size;
mod snapshot;
#[cfg(test)]
pub(crate) mod test_host;
#[cfg(test)]
mod tests;

pub use catalog::{Catalog, Config, VolumeLock};
pub use cryptsetup::{Cryptsetup, HEADER_SIZE};
pub use error::Error;
pub(crate) use files::{labels_in, private_folder};
pub use host::{Device, Host};
pub use key::Key;
pub use label::Label;
pub use linux::Linux;
pub use metadata::{Layout, Metadata};
pub use mount_table::MountTable;
pub use rekey::Rekey;
pub use settings::{Filesystem, Format, MountOptions, Origin, Settings};
pub use size::Size;
