//! End-to-end tests that need neither root nor a kernel driver.

mod boot;
mod broken_clients;
mod commands;
mod descriptors;
mod formats;
mod hostile_headers;
mod keys;
mod layers;
mod migration;
mod other_programs;
mod recovery;
mod snapshot;
mod transfer;
mod upgrade;
mod vhost_user;
mod vmm_habits;

use testkit::{Client, Lab, raw_guest};

/// Serves a new volume, `v`, from the file `image` on the socket `socket`.
fn serve(lab: &Lab, size: &str, options: &str) {
    lab.run(&format!(
        "format image {size}; ublk-crypt open image v -d key --vhost-user socket {options}"
    ));
}

fn connect(lab: &Lab) -> Client {
    Client::new(&lab.path("socket"))
}
