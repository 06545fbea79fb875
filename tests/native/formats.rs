//! Every kind of volume that people have, made by cryptsetup or qemu-img.

use testkit::{Lab, noise};

/// Makes `image` hold `plain`, under a header with the given options. cryptsetup does all of the
/// encryption: first with a detached header, whose volume key the new header then takes.
fn volume_with_known_plaintext(lab: &Lab, sector: u32, key_bits: u32, options: &str) {
    lab.write("plain", noise(sector.into(), 256 << 10));
    lab.run(&format!(
        "rm -f header image volume-key; cp plain data
         encrypt data header --sector-size {sector} --key-size {key_bits} --luks2-keyslots-size 1M
         cryptsetup luksDump -q --dump-volume-key --volume-key-file volume-key -d key header
         truncate -s 12M image; cat data >>image
         cryptsetup luksFormat $QUICK -d key --offset 24576 --volume-key-file volume-key --key-size {key_bits} {options} image"
    ));
}

const READS_BACK: &str = "ublk-crypt export image - -d key | cmp - plain";

#[test]
fn a_seeded_matrix_of_volumes_reads_back() {
    let lab = Lab::in_memory();
    let mut random = fastrand::Rng::with_seed(6);
    let hashes = [
        "sha1",
        "sha224",
        "sha256",
        "sha384",
        "sha512",
        "sha3-224",
        "sha3-256",
        "sha3-384",
        "sha3-512",
        "ripemd160",
        "whirlpool",
        "blake2b-512",
        "blake2s-256",
        "sm3",
        "SHA2-256",
    ];
    let keyslot_ciphers = [
        ("aes-xts-plain64", 256),
        ("aes-xts-plain64", 512),
        ("aes-xts-plain", 512),
        ("aes-cbc-essiv:sha256", 128),
        ("aes-cbc-essiv:sha256", 256),
        ("aes-cbc-plain64", 192),
        ("aes-cbc-plain", 256),
    ];
    let argon2 = "--pbkdf-force-iterations 4 --pbkdf-memory 1024 --pbkdf";
    let kdfs = [
        String::new(),
        format!("{argon2} argon2i --pbkdf-parallel 1"),
        format!("{argon2} argon2id --pbkdf-parallel 2"),
    ];
    for (index, hash) in hashes.into_iter().enumerate() {
        let (sector, metadata) = (512 << random.u32(..4), 16 << (index % 9));
        let key_bits = [256, 512][random.usize(..2)];
        let ((cipher, cipher_bits), kdf) =
            (keyslot_ciphers[index % keyslot_ciphers.len()], &kdfs[index % kdfs.len()]);
        let common = format!("--hash {hash} --key-slot {}", random.u32(..8));
        let luks2 = format!(
            "{common} {kdf} --sector-size {sector} --luks2-metadata-size {metadata}k --keyslot-cipher {cipher} --keyslot-key-size {cipher_bits}"
        );
        for (sector, options) in [(sector, luks2), (512, format!("{common} --type luks1"))] {
            volume_with_known_plaintext(&lab, sector, key_bits, &options);
            assert!(lab.try_run(READS_BACK).is_ok(), "{options}: {:?}", lab.outcome(READS_BACK));
        }
    }
}

#[test]
fn a_volume_converted_from_luks1_opens() {
    let lab = Lab::in_memory();
    volume_with_known_plaintext(&lab, 512, 512, "--type luks1");
    lab.run(&format!("cryptsetup convert -q --type luks2 image; {READS_BACK}"));
    lab.refuses("ublk-crypt export image out -d key --type luks1", 1, "LUKS2 volume");
}

#[test]
fn qemu_images_read_back() {
    let lab = Lab::in_memory();
    lab.write("plain", noise(1, 1 << 20));
    for cipher in ["aes-128", "aes-192", "aes-256"] {
        // qemu-img times its KDF, and gives up when a coarse clock shows no time passing.
        let convert = format!(
            "qemu-img convert -O luks --object secret,id=k,file=key -o key-secret=k,iter-time=10,cipher-alg={cipher} plain image"
        );
        testkit::eventually("qemu-img makes the image", || lab.try_run(&convert).ok());
        lab.run(READS_BACK);
    }
}

#[test]
fn a_damaged_copy_of_the_header_is_passed_over_and_left_alone() {
    let lab = Lab::in_memory();
    for metadata in [16, 4096] {
        volume_with_known_plaintext(
            &lab,
            512,
            512,
            &format!("--sector-size 512 --luks2-metadata-size {metadata}k"),
        );
        lab.run("cp image whole");
        for block in [0, 1, metadata / 4] {
            lab.run(&format!("cp whole image; dd if=/dev/zero of=image bs=4k seek={block} count=1 conv=notrunc; cp image before"));
            let outcome = lab.outcome(READS_BACK);
            assert!(outcome.code == 0 && outcome.stderr.contains("copy is damaged"), "{outcome:?}");
            lab.run("cmp image before");
        }
    }
    lab.run("cp whole image; truncate -s 1M ext4; mkfs.ext4 -q ext4; dd if=ext4 of=image bs=4k count=1 conv=notrunc");
    lab.refuses("ublk-crypt export image out -d key", 1, "may have been reused");
}

#[test]
fn the_newer_copy_of_the_header_wins() {
    let lab = Lab::in_memory();
    lab.run("format image 1M; cp image old; cryptsetup config --label new image");
    for copy in [0, 1] {
        lab.run(&format!(
            "cp image mixed; dd if=old of=mixed bs=16k skip={copy} seek={copy} count=1 conv=notrunc"
        ));
        assert_eq!(lab.json("ublk-crypt inspect mixed --json")["label"], "new");
    }
}

#[test]
fn what_cannot_be_served_is_refused_by_name() {
    let lab = Lab::in_memory();
    for (make, cause) in [
        ("format image 1M --cipher aes-xts-benbi", "aes-xts-benbi is not supported"),
        ("format image 1M --cipher aes-cbc-essiv:sha256 --type luks1", "aes-cbc-essiv:sha256"),
        (
            // It is killed as soon as it has moved any data.
            "format image 8M; cryptsetup reencrypt $QUICK -d key --init-only --force-offline-reencrypt --disable-locks image
             for write in $(seq 99); do
                 cp image trial; strace -o /dev/null -e inject=write:signal=KILL:when=$write \\
                     cryptsetup reencrypt -q -d key --resume-only --force-offline-reencrypt --disable-locks --hotzone-size 1M trial || true
                 cmp -s -i 2M image trial || break
             done 2>/dev/null; mv trial image",
            "--resume-only",
        ),
        ("format image 1M --sector-size 4096; truncate -s +512 image", "512 stray bytes"),
        (
            "format whole 1M; cryptsetup luksHeaderBackup whole --header-backup-file image",
            "--header",
        ),
        (
            "truncate -s 1M data; cryptsetup luksFormat $QUICK -d key data --header image",
            "detached header",
        ),
    ] {
        lab.run(&format!("rm -f image; {make}; chmod u+w image"));
        lab.refuses("ublk-crypt export image out -d key", 1, cause);
        lab.refuses("ublk-crypt open image v -d key --vhost-user socket", 1, cause);
        let inspected = lab.json("ublk-crypt inspect image --json");
        assert!(
            inspected["can_open"] == false && inspected["reason"].as_str().unwrap().contains(cause),
            "{inspected}"
        );
    }
    lab.run("format whole 1M; head -c 5000 whole >short; head -c 40000 whole >keyless; : >empty; mkfifo fifo");
    for (device, code, cause) in [
        ("key", 1, "not a LUKS"),
        ("empty", 1, "not a LUKS"),
        ("short", 1, "cut short"),
        ("keyless", 1, "cut short"),
        ("absent", 4, "does not exist"),
        ("fifo", 4, "not a file"),
        ("UUID=ab", 4, "by-uuid/ab"),
    ] {
        lab.refuses(&format!("ublk-crypt open {device} v -d key --vhost-user socket"), code, cause);
    }
    lab.run("test ! -e run; test ! -e socket; test ! -e out");
}

#[test]
#[cfg_attr(not(has_images), ignore = "UBLK_CRYPT_TEST_IMAGES is not set")]
fn cryptsetups_compatibility_images() {
    let images = std::env::var_os("UBLK_CRYPT_TEST_IMAGES").unwrap();
    let lab = Lab::in_memory();
    std::os::unix::fs::symlink(images, lab.path("images")).unwrap();
    lab.run("for archive in images/*.tar.xz; do tar xf $archive; done; cp images/*.img.xz .; xz -d *.img.xz; chmod -R u+rwX .");

    let luks1 = lab.run("ls luks1-images/*.img");
    assert_eq!(luks1.lines().count(), 12);
    for image in luks1.lines() {
        let export = format!("ublk-crypt export {image} out -d luks1-images/keyfile1");
        match image.split_once('_').unwrap().1.get(..14).unwrap() {
            "aes-xts-plain6" | "aes-xts-plain_" | "aes-xts-plain-" => assert_eq!(
                lab.run(&format!("{export}; stat -c %s out; blkid -p -o value -s UUID out")),
                "6291456\nDEAD-BABE"
            ),
            cipher => lab.refuses(&export, 1, cipher.trim_end_matches(|last: char| last != '-')),
        }
    }
    let test = |image: &str, passphrase: &str| {
        format!("echo {passphrase} | ublk-crypt open --test-passphrase {image}")
    };
    lab.run(&test("luks2_keyslot_unassigned.img", "compatkey"));
    lab.refuses(&test("luks2_keyslot_unassigned.img", "93R4P4pIqAH8"), 2, "no key");
    lab.refuses(
        "echo compatkey | ublk-crypt export luks2_keyslot_unassigned.img out",
        1,
        "stray bytes",
    );
    lab.run(&test("luks2_header_requirements_free", "blablabl"));
    lab.refuses("echo blablabl | ublk-crypt open luks2_header_requirements v", 1, "req0, req1");
    assert!(lab.run("ublk-crypt inspect luks2_header_requirements").contains("req0, req1"));
    assert!(lab.run("ublk-crypt inspect compatimage2.img").contains("argon2id"));
    lab.refuses("echo compatkey | ublk-crypt open compatimage2.img v", 1, "aes-cbc-essiv:sha256");
}
