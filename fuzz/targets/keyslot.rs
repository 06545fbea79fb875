//! Opening whatever keyslots a header describes. Their areas are zeros, so none may open.
#![no_main]

mod forge;

use ublk_crypt::luks::Kdf;

fn is_quick(kdf: &Kdf) -> bool {
    match kdf {
        Kdf::Pbkdf2 { iterations, .. } => *iterations <= 1000,
        Kdf::Argon2 { params, .. } => {
            u64::from(params.m_cost()) * u64::from(params.t_cost()) <= 2048
        }
    }
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some(header) = forge::header(input) else { return };
    for slot in &header.keyslots {
        if slot
            .recipe
            .as_ref()
            .is_ok_and(|recipe| is_quick(&recipe.kdf) && is_quick(&recipe.digest.kdf))
        {
            assert!(!matches!(slot.open(b"passphrase"), Ok(Some(_))));
        }
    }
});
