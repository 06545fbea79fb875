//! `export` and `import`.

use testkit::{DATA_OFFSET, Lab, noise};

#[test]
fn export_and_import_agree_with_cryptsetup() {
    for (lab, sector) in [(Lab::on_disk(), 512), (Lab::on_disk(), 4096), (Lab::in_memory(), 4096)] {
        lab.write("plain", noise(1, (9 << 20) + 4096));
        lab.write("other", noise(2, (9 << 20) + 4096));
        lab.run(&format!(
            "cp plain image; encrypt image header --sector-size {sector}; cp header header.before
             ublk-crypt export image out --header header -d key; cmp out plain
             ublk-crypt export image - --header header -d key | cmp - plain
             cat other | ublk-crypt import -q - image --header header -d key
             cmp header header.before; fails cmp -s image other
             decrypt image header; cmp image other"
        ));
        assert_eq!(lab.run("stat -c %a out"), "600");
    }
}

#[test]
fn an_input_that_ends_inside_a_sector_leaves_the_rest_alone() {
    let lab = Lab::on_disk();
    let mut expected = noise(1, 2 << 20);
    lab.write("plain", &expected);
    lab.run("format image 2M; ublk-crypt import -q plain image -d key");
    for len in [(1 << 20) + 700, 1 << 19, 5, 0] {
        expected[..len].copy_from_slice(&noise(len as u64, len));
        lab.write("short", &expected[..len]);
        lab.run("ublk-crypt import -q short image -d key; ublk-crypt export image out -d key");
        assert!(lab.read("out") == expected, "{len} bytes");
    }
}

#[test]
fn import_writes_nothing_that_it_should_not() {
    let lab = Lab::on_disk();
    lab.write("large", noise(1, (1 << 20) + 1));
    lab.run("format image 1M; cp image before; echo small >small");
    lab.refuses("ublk-crypt import -q large image -d key", 1, "nothing was written");
    lab.refuses("ublk-crypt import small image -d key", 1, "-q");
    lab.refuses("echo no | ublk-crypt import small image -d key", 1, "-q");
    lab.refuses("ublk-crypt import -q image image -d key", 1, "itself");
    lab.refuses("ublk-crypt import -q - image -d - <small", 1, "--key-file");
    lab.refuses("ublk-crypt import -q small image -d small", 2, "no key");
    lab.run("cmp image before");

    lab.refuses("cat large | ublk-crypt import -q - image -d key", 1, "first 1048576 bytes");
    assert_eq!(lab.read("image").len(), DATA_OFFSET + (1 << 20));
    lab.run("ublk-crypt export image - -d key | cmp - <(head -c 1M large)");
}

#[test]
fn export_overwrites_neither_its_source_nor_an_open_volume() {
    let lab = Lab::on_disk();
    lab.run("format image 1M; cp image before; ln image hard; ln -s image soft; cp image open");
    for target in ["image", "hard", "soft", "key", "- >>image"] {
        lab.refuses(&format!("ublk-crypt export -d key image {target}"), 1, "itself");
    }
    lab.refuses("ublk-crypt export image key -d - <key", 1, "itself");
    lab.refuses("ublk-crypt export image open -d key", 1, "is a LUKS volume");
    lab.run("ublk-crypt open open v -d key --vhost-user socket");
    lab.refuses("ublk-crypt export image open -d key", 5, "in use");
    lab.refuses("ublk-crypt export open out -d key", 5, "in use");
    lab.refuses("ublk-crypt export image /dev/full -d key", 1, "No space");
    lab.run("cmp image before; cmp open before; test ! -e out");
}

#[test]
fn memory_does_not_grow_with_the_volume() {
    let lab = Lab::on_disk();
    lab.run("format image 1G; ulimit -v 150000; ublk-crypt export image - -d key | wc -c | grep -qx 1073741824");
}

/// The command that a refusal suggests.
fn advice(lab: &Lab, script: &str) -> String {
    let said = lab.outcome(script).stderr;
    said.split('`').nth(1).unwrap_or_else(|| panic!("no command in {said:?}")).to_owned()
}

#[test]
fn import_refuses_what_is_not_a_raw_disk_and_its_advice_works() {
    let lab = Lab::in_memory();
    lab.write("plain", noise(1, 1 << 20));
    lab.run(
        "format image 16M; cp image before; format luks 1M; ublk-crypt import -q plain luks -d key",
    );
    let convert = |options| format!("qemu-img convert -O {options} plain out");
    for (make, name) in [
        (convert("qcow2"), "qcow2"),
        (convert("vmdk"), "VMDK"),
        (convert("vmdk -o subformat=monolithicFlat"), "VMDK"),
        (convert("vpc"), "VHD"),
        (convert("vpc -o subformat=fixed"), "VHD"),
        (convert("vhdx"), "VHDX"),
        (convert("vdi"), "VDI"),
        ("cp luks out".into(), "LUKS"),
        ("gzip <plain >out".into(), "gzip"),
        ("xz -0 <plain >out".into(), "xz"),
        ("zstd <plain >out".into(), "zstd"),
        ("bzip2 <plain >out".into(), "bzip2"),
    ] {
        let file = r#""./-it's a:\$name""#;
        lab.run(&format!("rm -f back; cp before image; {make}; mv out {file}"));
        let import = format!("ublk-crypt import -q {file} image -d key");
        lab.refuses(&import, 1, name);
        // Only its last sector gives that one away.
        if !make.contains("fixed") {
            lab.refuses(&format!("ublk-crypt import -q - image -d key < <(cat {file})"), 1, name);
        }
        lab.run("cmp image before");

        let advice = advice(&lab, &import);
        lab.run(&match advice.starts_with("qemu-img") {
            true => format!("{advice}; ublk-crypt import -q {file}.raw image -d key"),
            false => advice.replace("ublk-crypt ", "ublk-crypt -q -d key "),
        });
        lab.run(&format!(
            "ublk-crypt export image back -d key; cmp -n 1M back plain
             {import} --raw; ublk-crypt export image back -d key; cmp -n $(stat -c %s {file}) back {file}"
        ));
    }
}

#[test]
fn import_names_the_size_that_it_needs_and_writes_holes_as_zeros() {
    let lab = Lab::on_disk();
    lab.run("format image 1M; truncate -s 5000000 holes");
    let import = "ublk-crypt import -q holes image -d key";
    let grow = advice(&lab, import);
    lab.run(&format!("{grow}; truncate -s -4096 image; fails {import}; {grow}; {import}"));
    lab.run("ublk-crypt export image out -d key; cmp -n 5000000 out holes; [ $(du -k out | cut -f1) -lt 100 ]");
}

#[test]
fn the_block_size_follows_a_gpt_and_an_mbr_is_warned_of() {
    let lab = Lab::in_memory();
    // The key of fdisk that makes the table, its block size, and the volume's sector size.
    for (table, block, sector, options, served, warning) in [
        ("g", 512, 4096, "", 512, false),
        ("g", 4096, 512, "", 4096, false),
        ("g", 4096, 4096, "", 4096, false),
        ("g", 512, 4096, "--logical-block-size 4096", 4096, false),
        ("o", 512, 4096, "", 4096, true),
        ("o", 512, 512, "", 512, false),
    ] {
        lab.run(&format!(
            r"rm -f disk image; truncate -s 8M disk; printf '{table}\nn\n\n\n\n\nw\n' | fdisk -b {block} disk
              format image 8M --sector-size {sector}"
        ));
        let said = lab.run("cat disk | ublk-crypt import -q - image -d key 2>&1");
        assert_eq!(said.contains("--logical-block-size 512"), warning, "{said}");
        lab.run(&format!("ublk-crypt open image v -d key --vhost-user socket {options}"));
        let alignment = crate::connect(&lab).device.get_i32("request-alignment").unwrap();
        assert_eq!(alignment, served, "{table} {block} {sector} {options}");
        lab.run("ublk-crypt close v");
    }
}

#[test]
fn an_export_that_fails_leaves_the_earlier_one() {
    let lab = Lab::on_disk();
    lab.run("format image 4M; mkdir out; echo earlier >out/file; chmod 644 out/file; ln -s out/file link");
    let export = "ublk-crypt export image link -d key";
    for fault in ["pwrite64:error=ENOSPC:when=3", "pwrite64:signal=INT:when=3", "fsync:error=EIO"] {
        lab.run(&format!(
            "fails env --default-signal strace -o /dev/null -e inject={fault} {export}"
        ));
        assert_eq!(lab.run("ls -A out; cat out/file"), "file\nearlier", "{fault}");
    }
    assert_eq!(
        lab.run(&format!("{export}; test -L link; stat -c '%s %a' out/file")),
        "4194304 600"
    );
    // Whoever passed a descriptor reads through it afterwards.
    lab.run("exec 3<>held; ublk-crypt export image /dev/fd/3 -d key; cmp /dev/fd/3 out/file");
    lab.refuses("ln -s circle circle; ublk-crypt export image circle -d key", 1, "cannot create");
}

#[test]
fn the_manual_encrypts_a_vm_disk() {
    let lab = Lab::on_disk();
    lab.write("plain", noise(1, 3 << 20));
    lab.run("qemu-img convert -O qcow2 plain vm.qcow2");
    lab.run(testkit::example(include_str!("../../docs/backup.md"), "Encrypting a VM's disk"));
    let mut client = testkit::Client::new(&lab.path("vm.sock"));
    assert!(client.capacity() == 3 << 20 && client.read(0, 3 << 20).unwrap() == lab.read("plain"));
}
