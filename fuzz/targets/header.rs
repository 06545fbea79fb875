//! Both header parsers. Whatever they accept must keep the data clear of the header.
#![no_main]

mod forge;

use ublk_crypt::volume::Geometry;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some(header) = forge::header(input) else { return };
    let Ok(geometry) = Geometry::new(&header, false) else { return };
    assert!(geometry.data_offset >= header.end && header.segment.cipher == "aes-xts-plain64");
    for store in [0, 1 << 30, u64::MAX >> 1] {
        if let Ok(size) = geometry.size_in(store) {
            assert!(
                geometry.data_offset + size <= store && size % u64::from(geometry.sector_size) == 0
            );
        }
    }
});
