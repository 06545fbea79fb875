//! The order of steps, and what is left when they are cut short.

use std::fs;
use std::mem::take;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use super::catalog::{Catalog, VolumeLock};
use super::error::Error;
use super::host::Host;
use super::key::Key;
use super::label::Label;
use super::rekey::Rekey;
use super::settings::{Filesystem, Format, MountOptions, Origin, Settings};
use super::size::Size;
use super::test_host::TestHost;
use crate::daemon::State;
use crate::error::{Categorized, Category};
use crate::volume::{Store, header};

const QUICK: &str = "--pbkdf pbkdf2 --pbkdf-force-iterations 1000";
const LARGER: Size = Size(48 << 20);

fn label(name: &str) -> Label {
    name.parse().unwrap()
}

/// A key's bytes are its name.
fn key(name: &str) -> Key {
    Key::read(name.as_bytes()).unwrap()
}

fn settings(origin: Origin) -> Settings {
    let (mount_options, tags) = Default::default();
    Settings { key: label("prod"), discard: false, origin, mount_options, tags }
}

fn created() -> Settings {
    let (uid, gid) = (nix::unistd::geteuid().as_raw(), nix::unistd::getegid().as_raw());
    let (size, fs) = (Size(16 << 20), Some(Filesystem::Ext4));
    settings(Origin::Created(Format { size, fs, uid, gid, mode: 0o755, sparse: true }))
}

fn changed(change: impl FnOnce(&mut Format)) -> Settings {
    let mut format = created().format().unwrap();
    change(&mut format);
    settings(Origin::Created(format))
}

fn v(catalog: &Catalog) -> VolumeLock<'_> {
    catalog.lock(&label("v")).unwrap()
}

fn attach(catalog: &Catalog) -> PathBuf {
    let volume = v(catalog);
    volume.unlock(&key(&volume.metadata().unwrap().settings.key)).unwrap();
    volume.mount(&MountOptions::default()).unwrap()
}

/// With the mounted volume `v`, which holds `file`.
fn host_with_volume() -> (Arc<TestHost>, Catalog) {
    let host = TestHost::new();
    let catalog = host.catalog();
    v(&catalog).create(created(), &key("prod")).unwrap();
    fs::write(attach(&catalog).join("file"), "kept").unwrap();
    (host, catalog)
}

/// Calls `attempt` with each moment to be killed at, for as long as it says that it was killed.
fn kill_at_each(attempt: impl Fn(usize) -> bool) {
    assert!((0..).take_while(|nth| attempt(*nth)).count() >= 4);
}

fn rekey(catalog: &Catalog, new: &str, at_hand: &[&str]) -> Result<Vec<Label>, Error> {
    let volume = v(catalog);
    let metadata = volume.metadata().unwrap();
    let find = |name: &Label| at_hand.contains(&&**name).then(|| key(name));
    let (current, retired) =
        (find(&metadata.settings.key), metadata.retired_key.as_ref().and_then(find));
    let (current, retired) = (current.as_ref(), retired.as_ref());
    volume.rekey(Rekey { name: label(new), new: &key(new), current, retired })
}

/// From `v` to `copy`.
fn snapshot(catalog: &Catalog, key_name: Option<&str>) -> Result<(), Error> {
    let (source, copy) = (v(catalog), catalog.lock(&label("copy")).unwrap());
    copy.snapshot_of(&source, source.metadata()?.settings, key_name.map(key).as_ref())
}

fn opens(catalog: &Catalog, key: &str) -> bool {
    let header = header::read(&catalog.image(&label("v")).unwrap()).unwrap();
    crate::luks::unlock(&header.candidates(None).unwrap(), key.as_bytes(), |_| ()).is_ok()
}

fn keyslots(image: &Path) -> Vec<String> {
    let slots = header::describe(image).unwrap().keyslots;
    slots.iter().map(|slot| slot.recipe.as_ref().unwrap().kdf.to_string()).collect()
}

/// A catalog whose cryptsetup runs `script` first.
fn with_wrapped_cryptsetup(host: &Arc<TestHost>, script: &str) -> Catalog {
    // Written by another process, or one of our children could hold it open while it is run.
    host.shell(&format!(
        "cat >wrapper <<'END'\n#!/bin/bash\n{script}\nexec /usr/sbin/cryptsetup \"$@\"\nEND\nchmod +x wrapper"
    ));
    host.catalog_with(host.path("wrapper"))
}

#[test]
fn each_step_is_taken_once_however_often_it_is_asked_for() {
    let host = TestHost::new();
    let catalog = host.catalog();
    let twice = |call: &dyn Fn()| {
        call();
        call();
        take(&mut host.kernel().steps).join(", ")
    };
    assert_eq!(
        twice(&|| v(&catalog).create(created(), &key("prod")).unwrap()),
        "open draft-v, mkfs, mount, unmount, close draft-v"
    );
    let other = Settings { discard: true, ..created() };
    assert!(matches!(v(&catalog).create(other, &key("prod")), Err(Error::Exists(_))));
    assert_eq!(twice(&|| assert!(attach(&catalog).ends_with("_data"))), "open volume-v, mount");
    assert_eq!(twice(&|| assert!(v(&catalog).grow(LARGER).unwrap())), "resize volume-v, growfs");
    assert_eq!(twice(&|| v(&catalog).remove().unwrap()), "unmount, close volume-v");
    assert_eq!(host.shell("find volumes run/* -mindepth 1"), "");
}

#[test]
fn a_lock_excludes_others_though_its_file_comes_and_goes() {
    let (catalog, holder) = (TestHost::new().catalog(), Mutex::new(()));
    let contend = || {
        for _ in 0..300 {
            let _volume = v(&catalog);
            let _alone = holder.try_lock().unwrap();
            assert!(catalog.try_lock(&label("v")).unwrap().is_none());
        }
    };
    std::thread::scope(|scope| (0..4).for_each(|_| drop(scope.spawn(contend))));
}

#[test]
fn a_blank_volume_is_formatted_once_however_that_is_cut_short() {
    kill_at_each(|nth| {
        let host = TestHost::new();
        let catalog = host.catalog();
        v(&catalog).create_blank(created()).unwrap();
        assert!(!v(&catalog).grow(LARGER).unwrap());
        let killed = host.kill_at(nth, || v(&catalog).format(&key("prod")).unwrap());
        catalog.clear_drafts().unwrap();
        assert!(host.is_idle() && v(&catalog).metadata().unwrap().blank == killed);
        v(&catalog).format(&key("prod")).unwrap();
        assert_eq!(v(&catalog).metadata().unwrap().filesystem_size, Some(LARGER));
        fs::write(attach(&catalog).join("file"), "kept").unwrap();
        v(&catalog).detach().unwrap();
        v(&catalog).create_blank(created()).unwrap();
        v(&catalog).format(&key("other")).unwrap();
        assert!(attach(&catalog).join("file").exists() && host.shell("ls -A volumes") == "v");
        killed
    });
}

#[test]
fn a_raw_volume_gets_no_filesystem() {
    let host = TestHost::new();
    let catalog = host.catalog();
    v(&catalog).create(changed(|format| format.fs = None), &key("prod")).unwrap();
    v(&catalog).unlock(&key("prod")).unwrap();
    assert!(matches!(v(&catalog).mount(&MountOptions::default()), Err(Error::Raw(_))));
    assert!(v(&catalog).grow(LARGER).unwrap());
    snapshot(&catalog, Some("prod")).unwrap();
    assert_eq!(host.kernel().steps, ["open volume-v", "resize volume-v", "snapshot volume-v"]);
    host.kernel().cannot_resize = true;
    assert!(!v(&catalog).grow(Size(64 << 20)).unwrap());
}

#[test]
fn a_snapshot_has_its_journal_replayed_if_there_is_a_key() {
    let replay = "open draft-copy, mount, unmount, close draft-copy";
    for (in_use, key, steps) in [
        (true, Some("prod"), &*format!("snapshot volume-v, {replay}")),
        (true, None, "snapshot volume-v"),
        (false, Some("prod"), replay),
        (false, None, ""),
    ] {
        let (host, catalog) = host_with_volume();
        if !in_use {
            v(&catalog).detach().unwrap();
        }
        host.kernel().steps.clear();
        snapshot(&catalog, key).unwrap();
        assert!(matches!(snapshot(&catalog, key), Err(Error::Exists(_))));
        assert_eq!(host.kernel().steps.join(", "), steps);
        host.shell(
            "cd volumes; cmp v/volume.luks copy/volume.luks; cmp v/volume.json copy/volume.json",
        );
    }
}

#[test]
fn a_killed_snapshot_leaves_no_copy_and_the_source_in_use() {
    kill_at_each(|nth| {
        let (host, catalog) = host_with_volume();
        let killed = host.kill_at(nth, || snapshot(&catalog, Some("prod")).unwrap());
        assert_eq!(catalog.list().unwrap().len(), if killed { 1 } else { 2 });
        assert_eq!(snapshot(&catalog, Some("prod")).is_ok(), killed);
        assert_eq!(host.shell("echo $(ls -A volumes run/mounts)"), "run/mounts: v volumes: copy v");
        assert_eq!(host.kernel().devices.len(), 1);
        killed
    });
}

#[test]
fn a_refused_snapshot_leaves_nothing_and_waits_for_no_server() {
    let (host, catalog) = host_with_volume();
    assert_eq!(snapshot(&catalog, Some("wrong")).unwrap_err().category(), Category::Denied);
    let huge = changed(|format| (format.size, format.sparse) = (Size(1 << 50), false));
    let refused = catalog.lock(&label("copy")).unwrap().snapshot_of(&v(&catalog), huge, None);
    assert!(matches!(refused, Err(Error::NoSpace { .. })));
    host.kernel().steps.clear();
    host.kernel().devices.values_mut().for_each(|device| device.state = State::Suspended);
    assert!(matches!(snapshot(&catalog, None), Err(Error::Unavailable { .. })));
    assert!(host.kernel().steps.is_empty());

    // Someone has opened the file by hand.
    host.kernel().devices.clear();
    let _claim = Store::claim(&catalog.image(&label("v")).unwrap(), false).unwrap();
    assert_eq!(snapshot(&catalog, None).unwrap_err().category(), Category::Busy);
    assert_eq!(host.shell("ls -A volumes"), "v");
}

#[test]
fn a_snapshot_may_be_larger_and_have_its_space_reserved() {
    let (host, catalog) = host_with_volume();
    v(&catalog).detach().unwrap();
    let copy = catalog.lock(&label("copy")).unwrap();
    let larger = changed(|format| (format.size, format.sparse) = (LARGER, false));
    copy.snapshot_of(&v(&catalog), larger, None).unwrap();
    assert!(host.shell("du -m volumes/copy/volume.luks | cut -f1").parse::<u64>().unwrap() >= 64);
    copy.unlock(&key("prod")).unwrap();
    copy.mount(&MountOptions::default()).unwrap();
    assert_eq!(host.shell("cat run/mounts/copy/size"), LARGER.0.to_string());
}

#[test]
fn a_snapshot_of_an_adopted_volume_has_a_file_of_its_own() {
    let host = TestHost::new();
    let (catalog, image) = (host.catalog(), host.foreign_image("disk", QUICK));
    v(&catalog).create(settings(Origin::Adopted(image)), &key("prod")).unwrap();
    snapshot(&catalog, Some("prod")).unwrap();
    let copy = catalog.lock(&label("copy")).unwrap();
    assert_eq!(copy.unlock(&key("prod")).unwrap().image, host.path("volumes/copy/volume.luks"));
    copy.remove().unwrap();
    assert_eq!(host.shell("test -s disk; ls -A volumes"), "v");
}

#[test]
fn a_killed_create_or_adoption_leaves_a_whole_volume_or_none() {
    for adopt in [false, true] {
        kill_at_each(|nth| {
            let host = TestHost::new();
            let catalog = host.catalog();
            let wanted = match adopt {
                true => settings(Origin::Adopted(host.foreign_image("disk", QUICK))),
                false => created(),
            };
            let killed = host.kill_at(nth, || v(&catalog).create(wanted, &key("prod")).unwrap());
            catalog.clear_drafts().unwrap();
            assert!(host.is_idle());
            assert_eq!(host.shell("ls -A volumes"), if killed { "" } else { "v" });
            assert_eq!(host.path("disk").exists(), adopt);
            killed
        });
    }
}

#[test]
fn a_killed_remove_of_a_mounted_volume_leaves_it_whole() {
    kill_at_each(|nth| {
        let (host, catalog) = host_with_volume();
        let killed = host.kill_at(nth, || v(&catalog).remove().unwrap());
        if killed {
            assert!(attach(&catalog).join("file").exists());
            v(&catalog).remove().unwrap();
        }
        assert!(host.is_idle() && catalog.list().unwrap().is_empty());
        killed
    });
}

#[test]
fn a_killed_grow_is_finished_by_repeating_it() {
    kill_at_each(|nth| {
        let (host, catalog) = host_with_volume();
        let killed = host.kill_at(nth, || assert!(v(&catalog).grow(LARGER).unwrap()));
        assert!(v(&catalog).grow(LARGER).unwrap());
        assert_eq!(host.shell("cat run/mounts/v/size"), LARGER.0.to_string());
        killed
    });
}

#[test]
fn a_volume_that_cannot_grow_now_does_when_it_is_next_mounted() {
    let (host, catalog) = host_with_volume();
    host.kernel().cannot_resize = true;
    assert!(!v(&catalog).grow(LARGER).unwrap());
    v(&catalog).detach().unwrap();
    assert!(!v(&catalog).grow(LARGER).unwrap());
    assert!(matches!(v(&catalog).grow(Size(32 << 20)), Err(Error::CannotShrink { .. })));
    attach(&catalog);
    assert_eq!(host.shell("cat run/mounts/v/size"), LARGER.0.to_string());
}

#[test]
fn a_failed_create_leaves_nothing() {
    let host = TestHost::new();
    let catalog = host.catalog();
    let mount_options = "nonsense".to_owned().try_into().unwrap();
    assert!(v(&catalog).create(Settings { mount_options, ..created() }, &key("prod")).is_err());
    let adopted = settings(Origin::Adopted(host.foreign_image("disk", QUICK)));
    let error = v(&catalog).create(adopted, &key("wrong")).unwrap_err();
    assert_eq!(error.category(), Category::Denied);
    assert!(host.is_idle() && host.shell("ls -A volumes").is_empty());
}

#[test]
fn a_volume_is_not_unmounted_while_a_container_has_it_or_it_has_no_server() {
    let (host, catalog) = host_with_volume();
    let device = v(&catalog).device().unwrap().unwrap();
    host.kernel().steps.clear();
    host.kernel().mounts.insert("/in/container".into(), device.number.unwrap());
    assert!(matches!(v(&catalog).remove(), Err(Error::InUse(_))));
    host.kernel().mounts.remove(Path::new("/in/container"));
    host.kernel().devices.get_mut(&device.name).unwrap().state = State::Dead;
    assert!(matches!(v(&catalog).detach(), Err(Error::Unavailable { .. })));
    attach(&catalog);
    assert_eq!(host.kernel().steps, ["open volume-v"]);
}

#[test]
fn what_an_adopted_volume_hands_out_is_decided_once() {
    for (files, later, shown) in [
        ("file", "mkdir _data", "_data file"),
        ("_data/a file", "rmdir file", "_data"),
        ("_data/a lost+found", "mkdir file", "a"),
    ] {
        let host = TestHost::new();
        let (catalog, image) = (host.catalog(), host.foreign_image("disk", QUICK));
        host.shell(&format!("cd filesystem-*; mkdir -p {files}"));
        v(&catalog).create(settings(Origin::Adopted(image)), &key("prod")).unwrap();
        host.shell(&format!("cd filesystem-*; {later}"));
        assert_eq!(host.shell(&format!("cd {}; echo *", attach(&catalog).display())), shown);
    }
}

#[test]
fn a_volume_with_no_recorded_layout_goes_on_showing_what_it_showed() {
    for (files, root) in [("file", "v"), ("_data file", "v/_data")] {
        let host = TestHost::new();
        let (catalog, image) = (host.catalog(), host.foreign_image("disk", QUICK));
        let json = serde_json::json!({ "version": 1, "key": "prod", "discard": false,
            "origin": { "adopted": image }, "filesystem_size": null, "retired_key": null });
        host.shell(&format!(
            "mkdir volumes/v; echo '{json}' >volumes/v/volume.json; cd filesystem-*; mkdir {files}"
        ));
        assert!(attach(&catalog).ends_with(root));
        host.shell("cd filesystem-*; mkdir -p _data");
        assert!(attach(&catalog).ends_with(root));
    }
}

#[test]
fn unrelated_devices_under_our_names_are_left_alone() {
    let host = TestHost::new();
    let catalog = host.catalog();
    let disk = host.foreign_image("disk", QUICK);
    let open = |name: &str| host.open(&disk, &name.parse().unwrap(), &key("prod"), false).unwrap();
    v(&catalog).create(created(), &key("prod")).unwrap();
    open("volume-v");
    open("draft-v");
    assert!(matches!(v(&catalog).unlock(&key("prod")), Err(Error::NameTaken { .. })));
    assert!(matches!(v(&catalog).mount(&MountOptions::default()), Err(Error::Locked(_))));
    assert!(!v(&catalog).grow(LARGER).unwrap());
    v(&catalog).detach().unwrap();
    v(&catalog).remove().unwrap();
    assert!(v(&catalog).create(created(), &key("prod")).is_err());
    assert_eq!(host.kernel().devices.len(), 2);
}

#[test]
fn the_filesystem_of_a_device_closed_by_force_is_never_handed_out() {
    for reopened_by_hand in [false, true] {
        let (host, catalog) = host_with_volume();
        let dead = v(&catalog).device().unwrap().unwrap();
        host.close(&dead.name, true).unwrap();
        if reopened_by_hand {
            host.open(&dead.image, &dead.name, &key("prod"), false).unwrap();
        }
        let mounted = host.mounted(attach(&catalog).parent().unwrap()).unwrap();
        assert_eq!(mounted, v(&catalog).device().unwrap().unwrap().number);
    }
}

#[test]
fn rekey_keeps_the_kind_of_keyslot_and_never_lowers_its_cost() {
    for options in [
        "--type luks1 --hash sha512 --pbkdf-force-iterations 1234",
        "--pbkdf pbkdf2 --hash sha512 --pbkdf-force-iterations 1234",
        "--pbkdf argon2i --pbkdf-memory 3000 --pbkdf-force-iterations 5",
    ] {
        let host = TestHost::new();
        let (catalog, image) = (host.catalog(), host.foreign_image("disk", options));
        let before = keyslots(&image);
        v(&catalog).create(settings(Origin::Adopted(image.clone())), &key("prod")).unwrap();
        assert_eq!(rekey(&catalog, "next", &["prod"]).unwrap(), []);
        assert!(opens(&catalog, "next") && !opens(&catalog, "prod"));
        assert_eq!(keyslots(&image), before);
    }
}

#[test]
fn rekey_is_refused_if_cryptsetup_lowers_the_cost() {
    let (host, catalog) = host_with_volume();
    let lowering = with_wrapped_cryptsetup(&host, r#"set -- "${@/memory=1024/memory=512}""#);
    assert!(matches!(rekey(&lowering, "next", &["prod"]), Err(Error::WeakerKeyslot(_))));
    assert!(opens(&catalog, "prod") && !opens(&catalog, "next"));
}

#[test]
fn rekey_never_hides_that_the_old_key_still_works() {
    let (host, catalog) = host_with_volume();
    let hindered = with_wrapped_cryptsetup(&host, "[ $1 != luksKillSlot ] || exit");
    let interrupt = || {
        let error = rekey(&hindered, "next", &["prod", "next"]).unwrap_err();
        assert!(matches!(error, Error::OldKeyRemains { key, .. } if &*key == "prod"));
    };
    interrupt();
    interrupt();
    assert_eq!(rekey(&catalog, "next", &["next"]).unwrap(), [label("prod")]);
    assert_eq!(rekey(&catalog, "next", &["prod"]).unwrap(), []);
    assert!(!opens(&catalog, "prod"));
    assert!(matches!(rekey(&catalog, "prod", &[]), Err(Error::KeyNeeded(_))));
    rekey(&catalog, "prod", &["next"]).unwrap();

    // Going back needs only the old key.
    interrupt();
    assert_eq!(rekey(&catalog, "prod", &[]).unwrap(), [label("next")]);

    // An old key that is gone for good does not block the next change.
    interrupt();
    assert_eq!(rekey(&catalog, "third", &["next"]).unwrap(), [label("prod")]);
    assert!(opens(&catalog, "third") && !opens(&catalog, "next"));
}

#[test]
fn a_key_reaches_cryptsetup_byte_for_byte() {
    let host = TestHost::new();
    let catalog = host.catalog();
    let (first, second) = ("one\n\0two\r\n".repeat(9000), "three\nfour\n");
    let (current, new) = (key(&first), key(second));
    v(&catalog).create(created(), &current).unwrap();
    assert!(opens(&catalog, &first));
    let change = Rekey { name: label("next"), new: &new, current: Some(&current), retired: None };
    v(&catalog).rekey(change).unwrap();
    assert!(opens(&catalog, second) && !opens(&catalog, &first));
}
