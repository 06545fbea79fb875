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
