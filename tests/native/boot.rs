//! The systemd generator, and the command that its units run. The guest tests boot with them.

use std::io::Write;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{UnixDatagram, UnixListener};
use std::time::Duration;

use testkit::Lab;

#[test]
fn units_hold_no_raw_text_and_refused_lines_are_named() {
    let lab = Lab::in_memory();
    lab.write("crypttab", "my-data /srv/100%\\040\"odd\"/disk.img /etc/key discard\nvm UUID=ab none vhost-user=/run/vm.sock,nofail\nlater /dev/sdc - noauto\n");
    lab.run("mkdir units; ublk-crypt generator units --crypttab crypttab");
    let unit = String::from_utf8(lab.read(r"units/ublk-crypt@my\x2ddata.service")).unwrap();
    assert!(
        unit.contains(r"After=srv-100\x25\x20\x22odd\x22.mount") && !unit.contains('%'),
        "{unit}"
    );
    let unit = String::from_utf8(lab.read("units/ublk-crypt@vm.service")).unwrap();
    assert!(
        unit.contains("Before=libvirtd.service")
            && unit.contains(r"BindsTo=dev-disk-by\x2duuid-ab.device"),
        "{unit}"
    );
    assert_eq!(
        lab.run("ls units/multi-user.target.wants"),
        "ublk-crypt@my\\x2ddata.service\nublk-crypt@vm.service"
    );

    lab.write("crypttab", "a /dev/sdb none tmp\nb /dev/sdc none logical-block-size=many\n");
    lab.refuses("ublk-crypt attach a --crypttab crypttab", 1, "line 1: the option tmp");
    lab.refuses("ublk-crypt attach b --crypttab crypttab", 1, "line 2: invalid value 'many'");
}

/// Runs the unit's command for the volume `v`, whose line ends with `key_and_options`. Returns what
/// it has said by the time that the volume is open.
fn attach(lab: &Lab, key_and_options: &str) -> String {
    lab.run(&format!(
        r#"echo "v $PWD/image {key_and_options},headless,vhost-user=$PWD/socket" >crypttab
        CREDENTIALS_DIRECTORY=$PWD ublk-crypt attach v --crypttab crypttab >/dev/null 2>said &
        settled() {{ ublk-crypt status v --json | grep '"active"' || ! kill -0 $!; }}; await settled
        cat said; ublk-crypt close v; wait $!"#
    ))
}

#[test]
fn an_option_that_cannot_change_the_data_never_fails_a_line() {
    let lab = Lab::in_memory();
    lab.run("format image 1M; cp image before");
    let known = "luks,x-initrd.attach,initramfs,noearly,password-echo=no,cipher=serpent-cbc-plain,\
                 size=128,offset=8,timeout=1min30s,keyfile-size=4096,queue-depth=8";
    assert_eq!(attach(&lab, &format!("$PWD/key {known}")), "");
    let said = attach(&lab, "$PWD/key dicsard,x-systemd.makefs,tries=few,queues=many,cpus=1000");
    for ignored in ["dicsard", "x-systemd.makefs", "tries=few", "'many'", "CPU 1000"] {
        let is_warning = |line: &str| line.contains("ignoring") && line.contains(ignored);
        assert!(said.lines().any(is_warning), "{ignored}: {said}");
    }
    lab.run("cmp image before");
}

#[test]
fn a_key_service_learns_which_volume_is_asking() {
    let lab = Lab::in_memory();
    lab.run("format image 1M");
    let listener = UnixListener::bind(lab.path("service")).unwrap();
    let service = std::thread::spawn(move || {
        let (mut client, address) = listener.accept().unwrap();
        client.write_all(b"skipcorrect horse").unwrap();
        address.as_abstract_name().map(<[u8]>::to_vec)
    });
    attach(&lab, "$PWD/service keyfile-offset=4");
    assert!(service.join().unwrap().unwrap().ends_with(b"/cryptsetup/v"));
}

#[test]
fn a_key_that_fails_at_boot_gives_way_to_the_next() {
    let lab = Lab::in_memory();
    lab.run(r"format image 1M; printf stale >ublk-crypt.v; printf 'wrong\0correct horse' >cryptsetup.passphrase");
    assert!(attach(&lab, "none luks").contains("ublk-crypt.v: no key available"));
    assert!(attach(&lab, "/lost.key luks").contains("cannot read the key from /lost.key"));
    lab.run("rm cryptsetup.passphrase; cp key once; : >empty; cryptsetup luksAddKey $QUICK -d key image empty");
    attach(&lab, "none try-empty-password");
    attach(&lab, "$PWD/once keyfile-erase");
    assert!(!lab.path("once").exists());
    lab.refuses("ublk-crypt attach v --crypttab crypttab 2>&1 | tail -1 >&2", 1, "nobody to ask");
}

#[test]
fn a_key_file_is_erased_even_if_it_is_never_tried() {
    let lab = Lab::in_memory();
    lab.run(r#"cp key once; truncate -s 1M image; echo "v $PWD/image $PWD/once keyfile-erase,vhost-user=$PWD/socket" >crypttab"#);
    lab.refuses("ublk-crypt attach v --crypttab crypttab", 1, "not a LUKS volume");
    assert!(!lab.path("once").exists());
}

#[test]
fn a_pinned_volume_opens_and_one_that_is_swapped_for_it_does_not() {
    /// From `openssl dgst -sha256 -hmac`, of `cryptsetup:v:UUID`.
    const HASH: &str = "279a6fb55a54a8ee80657e74485320939d6ab65199e73eb2e4d0702f9a12228a";
    let lab = Lab::in_memory();
    let uuid = "--uuid 5b0f1e0c-9f0e-4a55-b7a2-0d5c1f3c8e11";
    lab.write("volume-key", "0123456789abcdef".repeat(2) + &"fedcba9876543210".repeat(2));
    lab.run(&format!("format image 1M {uuid} --volume-key-file volume-key"));
    assert_eq!(attach(&lab, &format!("$PWD/key fixate-volume-key={HASH}")), "");
    lab.run(&format!("format image 1M {uuid}"));
    lab.refuses("ublk-crypt attach v --crypttab crypttab", 2, "may have been swapped");
    lab.run("test ! -e socket");
}

#[test]
fn a_unit_stands_for_a_volume_that_is_open_already_but_not_for_another() {
    let lab = Lab::in_memory();
    lab.run(
        r#"format image 1M; cp image other; ublk-crypt open image v -d key --vhost-user socket
        echo "v $PWD/other $PWD/key vhost-user=$PWD/socket" >crypttab"#,
    );
    lab.refuses("ublk-crypt attach v --crypttab crypttab", 5, "open already");
    let notifications = UnixDatagram::bind(lab.path("notify")).unwrap();
    notifications.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
    let script = "sed -i s/other/image/ crypttab; NOTIFY_SOCKET=$PWD/notify exec ublk-crypt attach v --crypttab crypttab";
    let mut unit = lab.command(script).spawn().unwrap();
    let mut message = [0; 7];
    assert!(notifications.recv(&mut message).is_ok() && message == *b"READY=1");
    lab.run(&format!("test -S socket; kill {}", unit.id()));
    assert!(unit.wait().unwrap().success() && !lab.path("socket").exists());
}
