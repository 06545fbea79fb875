//! Turns the fuzzer's bytes into an image whose checksums are right, so that it gets past them.

use ublk_crypt::luks::Header;

const COPY: usize = 16 << 10;
const IMAGE: usize = 320 << 10;

/// The input is the first 512 bytes of a LUKS2 header and then its JSON, or a LUKS1 header.
pub fn header(input: &[u8]) -> Option<Header> {
    let mut image = vec![0; IMAGE];
    let (binary, json) = input.split_at_checked(512)?;
    image[..512].copy_from_slice(binary);
    let start = if binary[7] == 1 { 512 } else { 4096 };
    image[start..COPY].get_mut(..json.len())?.copy_from_slice(json);
    if binary[7] != 1 {
        // The second copy differs in a bit of the input's choosing, so that either can be the good one.
        image.copy_within(..COPY, COPY);
        image[COPY..][..6].copy_from_slice(b"SKUL\xba\xbe");
        image[COPY + 256..][..8].copy_from_slice(&(COPY as u64).to_be_bytes());
        image[COPY + 2 * usize::from(binary[448]) + 1] ^= binary[449] & 1;
        image[..2 * COPY].chunks_mut(COPY).for_each(testkit::seal_luks2);
    }
    Header::read(&image).ok()
}
