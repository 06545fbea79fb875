//! The systemd generator. The guest tests boot with its units.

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
            && unit.contains(r"Requires=dev-disk-by\x2duuid-ab.device"),
        "{unit}"
    );
    assert_eq!(
        lab.run("ls units/multi-user.target.wants"),
        "ublk-crypt@my\\x2ddata.service\nublk-crypt@vm.service"
    );

    lab.write("crypttab", "a /dev/sdb none tmp\nb /dev/sdc none queues=many\n");
    lab.refuses("ublk-crypt attach a --crypttab crypttab", 1, "line 1: the option tmp");
    lab.refuses("ublk-crypt attach b --crypttab crypttab", 1, "line 2: invalid value 'many'");
}
