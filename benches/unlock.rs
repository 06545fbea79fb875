//! Opening a keyslot that cryptsetup made.

use criterion::{Criterion, criterion_group, criterion_main};
use testkit::Lab;
use ublk_crypt::luks::Header;

fn keyslots(criterion: &mut Criterion) {
    let lab = Lab::in_memory();
    let passphrase = lab.read("key");
    for (name, options) in [
        ("pbkdf2-sha256/1000", ""),
        ("pbkdf2-sha256/100000", "--pbkdf-force-iterations 100000"),
        ("pbkdf2-sha512/100000", "--pbkdf-force-iterations 100000 --hash sha512"),
        ("argon2id/64MiB", "--pbkdf argon2id --pbkdf-force-iterations 4 --pbkdf-memory 65536"),
    ] {
        lab.run(&format!("format image 1M {options}"));
        let header = Header::read(&lab.read("image")).unwrap();
        criterion.bench_function(&format!("unlock/{name}"), |timer| {
            timer.iter(|| {
                header.keyslots[0].open(&passphrase).unwrap().expect("it is the passphrase")
            });
        });
    }
}

criterion_group! {
    name = benches;
    config = Criterion::default().sample_size(10);
    targets = keyslots
}
criterion_main!(benches);
