//! A header is untrusted input. These are forged, with good checksums.

use serde_json::{Value, json};
use testkit::{Lab, seal_luks2};

const COPY: usize = 16 << 10;

/// Writes `image` as `whole`, with other JSON in both copies.
fn forge(lab: &Lab, change: impl Fn(Value) -> String) {
    let mut image = lab.read("whole");
    for copy in image[..2 * COPY].chunks_mut(COPY) {
        let text = change(
            serde_json::from_slice(copy[4096..].split(|&byte| byte == 0).next().unwrap()).unwrap(),
        );
        copy[4096..].fill(0);
        copy[4096..][..text.len()].copy_from_slice(text.as_bytes());
        seal_luks2(copy);
    }
    lab.write("image", image);
}

fn set(lab: &Lab, path: &str, value: &Value) {
    forge(lab, |mut metadata| {
        *path.split('.').fold(&mut metadata, |object, field| &mut object[field]) = value.clone();
        metadata.to_string()
    });
}

#[test]
fn absurd_or_unsafe_metadata_is_refused_at_once() {
    let lab = Lab::in_memory();
    lab.run("format whole 1M --pbkdf argon2id --pbkdf-force-iterations 4 --pbkdf-memory 1024");
    let open = "timeout 20 ublk-crypt export image out -d key";
    for (path, value, cause) in [
        ("keyslots.0.kdf.memory", json!(u32::MAX), "limit of 16 GiB"),
        ("keyslots.0.kdf.time", json!(u32::MAX), "passes"),
        ("keyslots.0.kdf.cpus", json!(100_000), "lanes"),
        ("keyslots.0.kdf.cpus", json!(0), "Argon2"),
        ("keyslots.0.kdf.salt", json!(""), "Argon2"),
        ("keyslots.0.kdf.type", json!("scrypt"), "scrypt"),
        ("keyslots.0.af.stripes", json!(u32::MAX), "stripes"),
        ("keyslots.0.af.stripes", json!(0), "stripes"),
        ("keyslots.0.af.hash", json!("md5"), "md5"),
        ("keyslots.0.key_size", json!(1 << 30), "-bit key"),
        ("keyslots.0.area.offset", json!(u64::MAX.to_string()), "does not fit"),
        ("keyslots.0.area.key_size", json!(1 << 30), "keyslot cipher"),
        ("keyslots.0.area.encryption", json!("cipher_null-ecb"), "null cipher"),
        ("keyslots.0.area.encryption", json!("serpent-xts-plain64"), "serpent"),
        ("digests.0.iterations", json!(u32::MAX), "iterations"),
        ("digests.0.digest", json!(""), "0 bytes"),
        ("digests.0.segments", json!([]), "no digest"),
        ("segments.0.offset", json!("32768"), "overlaps"),
        ("segments.0.offset", json!((u64::MAX - 511).to_string()), "too small"),
        ("segments.0.offset", json!(2097152), "damaged"),
        ("segments.0.size", json!((u64::MAX - 4095).to_string()), "too small"),
        ("segments.0.sector_size", json!(0), "sector size"),
        ("segments.0.encryption", json!("cipher_null-ecb"), "cipher_null"),
        ("segments.0.iv_tweak", json!("8"), "iv_tweak"),
        ("segments.0.type", json!("linear"), "linear"),
        ("segments.0.integrity", json!({ "type": "hmac(sha256)" }), "hmac(sha256)"),
        ("segments.1", json!({ "type": "linear" }), "several data segments"),
        ("config.keyslots_size", json!(u64::MAX.to_string()), "too large"),
        ("config.requirements", json!({ "mandatory": ["opal"] }), "opal"),
        ("config.requirements", json!(["future"]), "future"),
    ] {
        set(&lab, path, &value);
        lab.refuses(open, 1, cause);
    }
    forge(&lab, |_| "[".repeat(12_000));
    lab.refuses(open, 1, "recursion limit");

    for (path, value) in [
        ("config.flags", json!(["novel"])),
        ("tokens.3", json!({ "type": "novel", "keyslots": [] })),
        ("novel", json!(1)),
    ] {
        set(&lab, path, &value);
        lab.run(open);
    }
}

#[test]
fn text_from_a_header_cannot_control_the_terminal() {
    let lab = Lab::in_memory();
    lab.run(r"format whole 1M --label $'a\e[2Jb\xc2\x9b\n' --subsystem $'\a'");
    set(&lab, "segments.0.encryption", &json!("\u{1b}]0;x\u{7}\u{9b}\u{202e}"));
    for command in ["inspect image", "inspect image --json", "export image out -d key"] {
        let outcome = lab.outcome(&format!("ublk-crypt {command}"));
        let shown = outcome.stdout + &outcome.stderr;
        assert!(
            shown.contains("]0;x") && !shown.chars().any(|it| it.is_control() && it != '\n'),
            "{shown:?}"
        );
    }
    assert_eq!(lab.json("ublk-crypt inspect image --json")["label"], "a\u{1b}[2Jb\u{9b}\n");
}
