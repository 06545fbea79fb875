//! Lets a test that lacks its outside input show as ignored.

fn main() {
    for (variable, flag) in
        [("UBLK_CRYPT_TEST_IMAGES", "has_images"), ("UBLK_CRYPT_TEST_UBLK", "has_ublksrv")]
    {
        println!("cargo::rerun-if-env-changed={variable}\ncargo::rustc-check-cfg=cfg({flag})");
        if std::env::var_os(variable).is_some() {
            println!("cargo::rustc-cfg={flag}");
        }
    }
}
