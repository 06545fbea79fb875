//! The volume plugin without an engine: what engines do only by accident, and crashes.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::process::Child;

use serde_json::{Value, json};
use testkit::Lab;

use crate::lab;
use crate::virtual_machine::SHARED;

const FOLDERS: &str = "--data-dir volumes --names-dir names --key-dir keys --kdf-memory 1";
const OPENS: &str =
    "opens() { cryptsetup open --test-passphrase volumes/v/volume.luks -d keys/$1; }";

/// Killed when dropped.
struct Plugin(Child);

impl Plugin {
    /// Under `wrapper`, which may be empty.
    fn start(lab: &Lab, wrapper: &str) -> Self {
        let options = "--default-key prod --allow-adopt allowed";
        let script = format!("exec {wrapper} ublk-crypt volume-plugin {FOLDERS} {options}");
        Self(lab.command(&script).spawn().unwrap())
    }
}

impl Drop for Plugin {
    fn drop(&mut self) {
        self.0.kill().and(self.0.wait()).unwrap();
    }
}

fn lab_with_keys() -> Lab {
    let lab = lab();
    lab.run("mkdir keys allowed; cp key keys/prod; echo other >keys/next");
    lab
}

/// With the locked volume `v` as version 0.1.0 made it, and a copy of its folder in `saved`. Its one
/// file says `kept`.
fn lab_with_saved_volume() -> Lab {
    let lab = lab_with_keys();
    lab.run(
        "mkdir -p volumes/v files/_data; echo kept >files/_data/file; image=volumes/v/volume.luks; fallocate -l 32M $image
         cryptsetup luksFormat -q -d key $image --type=luks2 --cipher=aes-xts-plain64 --key-size=512 --sector-size=4096 \
             --offset=32768 --pbkdf=argon2id --pbkdf-force-iterations=4 --pbkdf-memory=1024
         cryptsetup open $image dm -d key; mkfs.ext4 -q -m0 -Enodiscard -d files /dev/mapper/dm; cryptsetup close dm",
    );
    lab.write("volumes/v/volume.json", include_str!("fixtures/volume-v1.json"));
    lab.run("cp -r volumes/v saved");
    lab
}

fn call(method: &str, body: Value) -> Result<Value, String> {
    let connect = || UnixStream::connect("/run/docker/plugins/ublk-crypt.sock").ok();
    let mut socket = testkit::eventually("the plugin listens", connect);
    let body = if body.is_null() { String::new() } else { body.to_string() };
    write!(
        socket,
        "POST /VolumeDriver.{method} HTTP/1.0\r\nContent-Length: {}\r\n\r\n{body}",
        body.len()
    )
    .unwrap();
    let mut response = String::new();
    let _ = socket.read_to_string(&mut response);
    let (head, reply) = response.split_once("\r\n\r\n").ok_or("the plugin hung up")?;
    let reply: Value = serde_json::from_str(reply).unwrap();
    if head.contains(" 200 ") { Ok(reply) } else { Err(reply["Err"].as_str().unwrap().to_owned()) }
}

fn create(name: &str, options: Value) -> Result<Value, String> {
    call("Create", json!({ "Name": name, "Opts": options }))
}

fn by_id(method: &str, name: &str, id: &str) -> Result<Value, String> {
    call(method, json!({ "Name": name, "ID": id }))
}

fn mount(name: &str, id: &str) -> String {
    by_id("Mount", name, id).unwrap()["Mountpoint"].as_str().unwrap().to_owned()
}

/// Calls `attempt` with a wrapper that kills a command at its first use of one of `system_calls`,
/// then at its second, and so on, for as long as `attempt` says that it was killed.
fn kill_at_each(system_calls: &[&str], mut attempt: impl FnMut(&str) -> bool) {
    for name in system_calls {
        let wrapper = |nth| {
            format!("strace -D -f -b execve -o /dev/null -e inject={name}:signal=KILL:when={nth}")
        };
        let kills = (1..).take_while(|nth| attempt(&wrapper(*nth))).count();
        assert!(kills > 0, "nothing called {name}");
    }
}

/// The programs that a killed command started live on.
fn await_orphans(lab: &Lab) {
    lab.run("await fails pgrep -f '^(cryptsetup|ublk-crypt open|mkfs.ext4|mount|resize2fs) '");
}

/// Runs `ublk-crypt volume` on a new copy of the saved volume. Returns whether it was killed.
fn was_killed(lab: &Lab, wrapper: &str, change: &str) -> bool {
    let outcome = lab.outcome(&format!(
        "rm -r volumes/v; cp -r saved volumes/v; {wrapper} ublk-crypt volume {change} {FOLDERS}"
    ));
    assert!(matches!(outcome.code, 0 | 137), "{outcome:?}");
    await_orphans(lab);
    outcome.code != 0
}

#[test]
#[ignore = "runs in the guest"]
fn a_volume_from_another_machine_is_adopted_and_its_mounts_are_counted() {
    let lab = lab_with_keys();
    lab.run(&format!("{SHARED}; cp $shared/volume.luks allowed/copy; cp allowed/copy forbidden"));
    let _plugin = Plugin::start(&lab, "");
    let is_open = |name: &str| lab.outcome(&format!("ublk-crypt status volume-{name}")).code == 0;

    assert!(create("../x", json!({})).is_err() && create("x", json!({ "key": "../key" })).is_err());
    assert!(create("x", json!({ "discard": "true" })).unwrap_err().contains("sparse"));
    assert!(
        create("x", json!({ "adopt": lab.path("allowed/../forbidden") }))
            .unwrap_err()
            .contains("--allow-adopt")
    );
    assert_eq!(lab.run("stat -c %a /run/docker/plugins/ublk-crypt.sock"), "600");

    create("copy", json!({ "adopt": lab.path("allowed/copy") })).unwrap();
    lab.run(&format!("grep known {}/file", mount("copy", "a")));
    mount("copy", "a");
    by_id("Unmount", "copy", "a").unwrap();
    assert!(is_open("copy") && by_id("Remove", "copy", "").unwrap_err().contains("in use"));
    by_id("Unmount", "copy", "a").unwrap();
    assert!(
        !is_open("copy")
            && by_id("Remove", "copy", "").is_ok()
            && lab.path("allowed/copy").exists()
    );
}

#[test]
#[ignore = "runs in the guest"]
fn a_version_1_volume_is_maintained_in_use_and_locked_when_abandoned() {
    let lab = lab_with_saved_volume();
    let _plugin = Plugin::start(&lab, "");
    lab.run(&format!("diff -r files/_data {}; keyctl link @u @s; printf third | keyctl padd user ublk-crypt:third @u", mount("v", "a")));
    lab.refuses(&format!("ublk-crypt volume grow v 48M {FOLDERS}"), 0, "next mounted");
    lab.run(&format!(
        "{OPENS}
         ublk-crypt volume rekey v next {FOLDERS}; opens next; fails opens prod
         cp keys/next keys/twin; ublk-crypt volume rekey v twin {FOLDERS}; opens next
         fails ublk-crypt volume rekey v absent {FOLDERS}; ublk-crypt volume rekey v third {FOLDERS}; fails opens next"
    ));
    // Its Unmount never comes.
    lab.run("touch -d '-1 hour' /run/ublk-crypt-plugin/users/v; await test ! -e run/volume-v");
    lab.run(&format!("cd {}; grep kept file; fallocate -l 30M large", mount("v", "b")));
    by_id("Unmount", "v", "b").unwrap();

    lab.run("mkdir volumes/n{1..1000}; touch volumes/n{1..1000}/volume.json");
    assert_eq!(call("List", Value::Null).unwrap()["Volumes"].as_array().unwrap().len(), 1001);
}

#[test]
#[ignore = "runs in the guest"]
fn a_killed_create_leaves_a_whole_volume_or_none() {
    let lab = lab_with_keys();
    kill_at_each(&["wait4", "rename"], |wrapper| {
        let doomed = Plugin::start(&lab, wrapper);
        let killed = create("crash", json!({ "size": "16M" })).is_err();
        drop(doomed);
        await_orphans(&lab);
        let _plugin = Plugin::start(&lab, "");
        create("crash", json!({ "size": "16M" })).unwrap();
        lab.run(&format!("touch {}/file", mount("crash", "a")));
        by_id("Unmount", "crash", "a").and(by_id("Remove", "crash", "")).unwrap();
        assert_eq!(lab.run("ls -A -I .keyslot-memory volumes run"), "run:\n\nvolumes:");
        killed
    });
}

#[test]
#[ignore = "runs in the guest"]
fn a_killed_remove_leaves_a_whole_volume_or_none() {
    let lab = lab_with_saved_volume();
    kill_at_each(&["rename", "unlinkat"], |wrapper| {
        lab.run("rm -rf volumes/v; cp -r saved volumes/v");
        let doomed = Plugin::start(&lab, wrapper);
        let killed = by_id("Remove", "v", "").is_err();
        drop(doomed);
        let _plugin = Plugin::start(&lab, "");
        match by_id("Get", "v", "") {
            Ok(_) => lab.run("diff -r saved volumes/v"),
            Err(_) => lab.run("await sh -c '[ -z \"$(ls -A volumes)\" ]'"),
        };
        killed
    });
}

#[test]
#[ignore = "runs in the guest"]
fn a_killed_rekey_leaves_the_named_key_working_and_is_finished_by_repeating_it() {
    let lab = lab_with_saved_volume();
    kill_at_each(&["fsync", "wait4"], |wrapper| {
        let killed = was_killed(&lab, wrapper, "rekey v next");
        let named = lab.json("cat volumes/v/volume.json")["key"].clone();
        lab.run(&format!(
            "{OPENS}; opens {named}; ublk-crypt volume rekey v next {FOLDERS}
             opens next; fails opens prod; cmp -i 16M saved/volume.luks volumes/v/volume.luks"
        ));
        killed
    });
}

#[test]
#[ignore = "runs in the guest"]
fn a_killed_grow_is_finished_by_repeating_it() {
    let lab = lab_with_saved_volume();
    let _plugin = Plugin::start(&lab, "");
    kill_at_each(&["ftruncate", "wait4", "fsync"], |wrapper| {
        let killed = was_killed(&lab, wrapper, "grow v 48M");
        lab.run(&format!("ublk-crypt volume grow v 48M {FOLDERS}; test ! -e run/volume-v"));
        lab.run(&format!("cd {}; grep kept file; fallocate -l 30M large", mount("v", "a")));
        by_id("Unmount", "v", "a").unwrap();
        killed
    });
}

#[test]
#[ignore = "runs in the guest"]
fn a_snapshot_of_a_volume_in_use_is_clean_and_has_what_was_only_cached() {
    let lab = lab_with_saved_volume();
    let _plugin = Plugin::start(&lab, "");
    let data = mount("v", "a");
    lab.run(&format!(
        "until [ -e stop ]; do head -c 64k /dev/zero >{data}/busy; rm {data}/busy; done &
         echo cached >{data}/new; ublk-crypt volume snapshot v copy {FOLDERS}; touch stop; wait $!
         cryptsetup open -r volumes/copy/volume.luks dm -d key; trap 'cryptsetup close dm' EXIT
         dumpe2fs -h /dev/mapper/dm >super; fails grep needs_recovery super; e2fsck -fn /dev/mapper/dm
         debugfs -R 'cat _data/new' /dev/mapper/dm | grep cached"
    ));
    lab.refuses(&format!("ublk-crypt volume snapshot v copy {FOLDERS}"), 5, "exists already");
    lab.run(&format!("grep kept {}/file", mount("copy", "b")));
    by_id("Unmount", "copy", "b").and(by_id("Unmount", "v", "a")).unwrap();
}
