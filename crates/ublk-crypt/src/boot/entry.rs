//! What a line of the crypttab asks for.
//!
//! As with systemd-cryptsetup, an option that is unknown or has a bad value gives a warning and is
//! ignored. A line is refused only if going on would give its data or its key another meaning, or would
//! drop a safeguard that it asks for.

use std::ffi::{CString, OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::time::Duration;

use super::agent::{Cache, Echo, Manners};
use super::crypttab::{Line, device_path};
use super::error::{Error, Fault};
use super::time_span::parse_timeout;
use crate::daemon::Name;
use crate::luks::{Header, VolumeKey};
use crate::unlock::{GivenKey, Policy, TPM2};

const MOUNT_POINTS: &str = "/run/ublk-crypt-mounts";
const TOKEN_TIMEOUT: Duration = Duration::from_secs(30);

/// Options that mean the same as `open`'s option of that name.
const OF_OPEN: &[&str] = &[
    "vhost-user",
    "logical-block-size",
    "socket-owner",
    "socket-group",
    "socket-mode",
    "queues",
    "queue-depth",
    "cpus",
    "poll",
    "realtime",
    "engine",
];

const NO_EFFECT: &[&str] = &[
    // What always happens.
    "luks",
    "defaults",
    "verify",
    // What a LUKS header or its token records.
    "cipher",
    "hash",
    "size",
    "sector-size",
    "offset",
    "skip",
    "tpm2-pcrs",
    "tpm2-pin",
    "fido2-rp",
    "fido2-pin",
    "fido2-up",
    "fido2-uv",
    // For an initramfs, or Debian's init scripts.
    "x-initrd.attach",
    "initramfs",
    "noearly",
    "loud",
    "quiet",
    // dm-crypt's queues.
    "same-cpu-crypt",
    "submit-from-crypt-cpus",
    "no-read-workqueue",
    "no-write-workqueue",
    "high-priority",
];

/// The way forward, for an option that is refused.
fn remedy(option: &str) -> Option<&'static str> {
    Some(match option {
        "swap" => {
            "it erases the volume at each boot; run mkswap once, and list the disk in /etc/fstab"
        }
        "tmp" => "it erases the volume at each boot, so keep this line in /etc/crypttab",
        "keyscript" => {
            "serve the script's output on a socket and name that as the key file, \
             or keep this line in /etc/crypttab"
        }
        "check" | "checkargs" => "pin the volume with fixate-volume-key= instead, or remove it",
        "tpm2-measure-pcr" | "tpm2-measure-keyslot-nvpcr" => {
            "nothing would be measured; pin the volume with fixate-volume-key= instead, \
             or keep this line in /etc/crypttab"
        }
        "plain" | "bitlk" | "fvault2" | "loopaes" | "veracrypt" | "veracrypt-pim" => ONLY_LUKS,
        _ if option.starts_with("tcrypt") => ONLY_LUKS,
        _ => return None,
    })
}

/// A bad value of one of these fails the line, since ignoring it would drop a safeguard.
const SAFEGUARDS: &[&str] = &["fixate-volume-key", "readonly", "read-only", "ro"];

const ONLY_LUKS: &str = "only LUKS volumes open, so keep this line in /etc/crypttab";

/// A key file or a header.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Place {
    pub path: PathBuf,
    pub(super) mount: Option<Mount>,
}

/// A filesystem that is mounted only while the volume is being opened.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Mount {
    pub device: PathBuf,
    pub point: PathBuf,
}

impl Place {
    /// `field` is `PATH` or `PATH:DEVICE`.
    fn parse(field: &OsStr, volume: &Name, role: &str) -> Result<Self, Fault> {
        let bytes = field.as_bytes();
        let colons = (0..bytes.len()).rev().filter(|&at| bytes[at] == b':');
        let mut splits = colons.map(|at| (at, device_path(OsStr::from_bytes(&bytes[at + 1..]))));
        let Some((colon, device)) = splits.find(|(_, device)| device.starts_with("/dev")) else {
            let path = device_path(field);
            return match path.is_absolute() {
                true => Ok(Self { path, mount: None }),
                false => Err(Fault::RelativePath(path)),
            };
        };
        let is_plain =
            |text: &str| !text.ends_with(['\\', ' ']) && !text.contains(char::is_control);
        if !device.to_str().is_some_and(is_plain) {
            return Err(Fault::UnmountableDevice(device));
        }
        let file = Path::new(OsStr::from_bytes(&bytes[..colon]));
        let point = PathBuf::from(format!("{MOUNT_POINTS}/{volume}.{role}"));
        let path = point.join(file.strip_prefix("/").unwrap_or(file));
        Ok(Self { path, mount: Some(Mount { device, point }) })
    }
}

#[derive(Debug)]
pub struct Entry {
    pub name: Name,
    pub device: PathBuf,
    pub header: Option<Place>,
    pub read_only: bool,
    pub allow_discards: bool,
    /// What [`check_volume_key`](Self::check_volume_key) expects.
    key_hash: Option<String>,
    /// Names and values for `open`, which alone can judge them.
    pub open_options: Vec<(String, OsString)>,
    pub unlock: Policy,
    pub manners: Manners,
    pub warnings: Vec<String>,
    pub(super) fault: Option<Fault>,
    pub(super) key_file: Option<Place>,
    pub(super) noauto: bool,
    pub(super) nofail: bool,
    pub(super) needs_network: bool,
    pub(super) device_timeout: Option<Duration>,
    pub(super) key_file_timeout: Option<Duration>,
}

impl Entry {
    /// A line that is refused still has an entry, so that its unit can fail with the reason.
    pub(super) fn new(line: Line) -> Self {
        let mut unlock =
            Policy { at_boot: Some(line.name.to_string()), take_turns: true, ..Policy::default() };
        unlock.extent.may_be_shorter = true;
        unlock.tokens.timeout = TOKEN_TIMEOUT;
        let mut entry = Self {
            fault: line.device.is_relative().then(|| Fault::RelativePath(line.device.clone())),
            name: line.name,
            device: line.device,
            header: None,
            read_only: false,
            allow_discards: false,
            key_hash: None,
            open_options: Vec::new(),
            unlock,
            manners: Manners::default(),
            warnings: Vec::new(),
            key_file: None,
            noauto: false,
            nofail: false,
            needs_network: false,
            device_timeout: None,
            key_file_timeout: None,
        };
        for (option, value) in &line.options {
            if entry.apply(option, value.as_deref()).is_none() {
                let value = value.as_deref().unwrap_or_default().display();
                match SAFEGUARDS.contains(&&**option) {
                    true => entry.refuse(Fault::BadSafeguard(format!("{option}={value}"))),
                    false => entry
                        .warnings
                        .push(format!("ignoring {option}={value}, whose value is not valid")),
                }
            }
        }
        if let Some(field) = &line.key_file {
            entry.use_key_file(field);
        }
        if line.has_extra_fields {
            entry.warnings.push(
                "ignoring all after the fourth field; separate options with commas alone, \
                 and write a space in a path as \\040"
                    .into(),
            );
        }
        entry
    }

    /// Refuses a volume that has been swapped for another, as `fixate-volume-key=` does in systemd.
    pub fn check_volume_key(&self, header: &Header, key: &VolumeKey) -> Result<(), Error> {
        let Some(expected) = &self.key_hash else { return Ok(()) };
        let name = self.name.bytes().map(|byte| match byte {
            b':' | 0x80.. => format!("\\x{byte:02x}"),
            _ => char::from(byte).to_string(),
        });
        let message = format!("cryptsetup:{}:{}", name.collect::<String>(), header.uuid);
        let hash = key.authenticate(message.as_bytes())?;
        let found: String = hash.iter().map(|byte| format!("{byte:02x}")).collect();
        match found == *expected {
            true => Ok(()),
            false => Err(Error::OtherVolumeKey { device: self.device.clone(), found }),
        }
    }

    pub fn vhost_user_socket(&self) -> Option<&Path> {
        let option = self.open_options.iter().rfind(|(name, _)| name == "vhost-user");
        option.map(|(_, socket)| socket.as_ref())
    }

    fn refuse(&mut self, fault: Fault) {
        self.fault.get_or_insert(fault);
    }

    fn use_key_file(&mut self, field: &OsStr) {
        match Place::parse(field, &self.name, "key") {
            Ok(place) => {
                self.unlock.key = Some(GivenKey::File(place.path.clone()));
                self.key_file = Some(place);
            }
            Err(fault) => return self.warnings.push(format!("ignoring the key file: {fault}")),
        }
        if !self.unlock.tokens.awaited.is_empty() {
            self.warnings.push(
                "the key file is taken as it is, and no hardware decrypts it; \
                 for that, enroll the hardware with systemd-cryptenroll and name no key file"
                    .into(),
            );
        }
    }

    /// `None` if the value is not valid.
    fn apply(&mut self, option: &str, value: Option<&OsStr>) -> Option<()> {
        let text = || value.and_then(OsStr::to_str);
        let switch = || value.map_or(Some(true), |_| boolean(text()?));
        let path = || CString::new(value?.as_bytes()).ok();
        let (unlock, manners) = (&mut self.unlock, &mut self.manners);
        match option {
            "auto" | "noauto" => self.noauto = option == "noauto",
            "fail" | "nofail" => self.nofail = option == "nofail",
            "_netdev" => self.needs_network = true,
            "x-systemd.device-timeout" => self.device_timeout = Some(parse_timeout(text()?)?),
            "keyfile-timeout" => self.key_file_timeout = Some(parse_timeout(text()?)?),
            "discard" | "allow-discards" => self.allow_discards = switch()?,
            "readonly" | "read-only" | "ro" => self.read_only = switch()?,
            "header" => match Place::parse(value.unwrap_or_default(), &self.name, "header") {
                Ok(place) => self.header = Some(place),
                Err(fault) => self.refuse(fault),
            },
            "key-slot" | "keyslot" => unlock.key_slot = number::<i32>(value)?.try_into().ok(),
            "keyfile-offset" => unlock.extent.offset = number(value)?,
            "keyfile-size" => unlock.extent.size = number(value)?,
            "keyfile-erase" => unlock.erase_key_file = switch()?,
            "try-empty-password" => unlock.try_empty_passphrase = switch()?,
            "tries" => unlock.tries = Some(number(value)?).filter(|&n| n > 0).unwrap_or(u32::MAX),
            "timeout" => manners.timeout = parse_timeout(text()?)?,
            "headless" => manners.headless = switch()?,
            "password-echo" if text() == Some("masked") => manners.echo = Echo::Masked,
            "password-echo" => manners.echo = if switch()? { Echo::Shown } else { Echo::Hidden },
            "password-cache" if text() == Some("read-only") => manners.cache = Cache::ReadOnly,
            "password-cache" => manners.cache = if switch()? { Cache::Shared } else { Cache::Off },
            "token-timeout" => unlock.tokens.timeout = parse_timeout(text()?)?,
            "tpm2-device" => {
                unlock.tokens.tpm2.device = Some(path()?).filter(|path| **path != *c"auto");
                unlock.tokens.awaited.push(TPM2);
            }
            "tpm2-signature" => unlock.tokens.tpm2.signature = Some(path()?),
            "tpm2-pcrlock" => unlock.tokens.tpm2.pcrlock = Some(path()?),
            "fido2-device" | "fido2-cid" => unlock.tokens.awaited.push("systemd-fido2"),
            "pkcs11-uri" => {
                // A smart card locks after a few wrong PINs, so it gets none that is another's.
                manners.cache = Cache::Off;
                unlock.tokens.awaited.push("systemd-pkcs11");
            }
            "x-systemd.makefs" | "x-systemd.growfs" => {
                self.warnings.push(format!("ignoring {option}, which belongs in /etc/fstab"))
            }
            "fixate-volume-key" => {
                let is_hash =
                    |it: &&str| it.len() == 64 && it.bytes().all(|it| it.is_ascii_hexdigit());
                self.key_hash = Some(text().filter(is_hash)?.to_ascii_lowercase());
            }
            "tpm2-measure-pcr" | "tpm2-measure-keyslot-nvpcr" if switch() == Some(false) => {}
            "tpm2-measure-bank" | "link-volume-key" => {
                self.warnings.push(format!("ignoring {option}, which is not supported"))
            }
            _ if OF_OPEN.contains(&option) => {
                let value = value.unwrap_or_default();
                if option == "vhost-user" && Path::new(value).is_relative() {
                    self.refuse(Fault::RelativePath(value.into()));
                }
                self.open_options.push((option.into(), value.into()));
            }
            _ if NO_EFFECT.contains(&option.replace('_', "-").trim_start_matches("perf-")) => {}
            _ => match remedy(option) {
                Some(remedy) => self.refuse(Fault::Unsupported { option: option.into(), remedy }),
                None => self.warnings.push(format!("ignoring the unknown option {option}")),
            },
        }
        Some(())
    }
}

fn number<T: FromStr>(value: Option<&OsStr>) -> Option<T> {
    value?.to_str()?.parse().ok()
}

fn boolean(text: &str) -> Option<bool> {
    match &*text.to_ascii_lowercase() {
        "1" | "yes" | "y" | "true" | "t" | "on" => Some(true),
        "0" | "no" | "n" | "false" | "f" | "off" => Some(false),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::super::crypttab::parse;
    use super::*;

    fn entry(text: &str) -> Entry {
        Entry::new(parse(text.as_bytes()).remove(0).1.unwrap())
    }

    #[test]
    fn options_reach_their_settings() {
        let it = entry(
            "v /dev/sdb none luks,keyslot=2,tries=0,timeout=1min30s,read-only,discard,noauto,auto,\
             headless=no,password-echo=no,tpm2-device=auto,cipher=aes-xts-plain64,x-initrd.attach,\
             tpm2-measure-pcr=no",
        );
        assert_eq!((it.fault, it.warnings), (None, vec![]));
        assert_eq!((it.unlock.key_slot, it.unlock.tries), (Some(2), u32::MAX));
        assert_eq!((it.unlock.tokens.awaited, it.unlock.tokens.tpm2.device), (vec![TPM2], None));
        assert_eq!((it.manners.timeout.as_secs(), it.manners.echo), (90, Echo::Hidden));
        assert!(it.read_only && it.allow_discards && !it.noauto && !it.manners.headless);
    }

    #[test]
    fn a_file_may_lie_on_another_device() {
        for (field, path, device) in [
            ("/k:LABEL=keys", "/run/ublk-crypt-mounts/v.key/k", Some("/dev/disk/by-label/keys")),
            (
                "k:UUID=AB12-CD34",
                "/run/ublk-crypt-mounts/v.key/k",
                Some("/dev/disk/by-uuid/AB12-CD34"),
            ),
            ("/k:/dev/usb-0:0", "/run/ublk-crypt-mounts/v.key/k", Some("/dev/usb-0:0")),
            ("/etc/a:b", "/etc/a:b", None),
            ("/dev/usb-0:0", "/dev/usb-0:0", None),
        ] {
            let place = entry(&format!("v /dev/sdb {field}")).key_file.unwrap();
            assert_eq!(place.path, Path::new(path));
            assert_eq!(place.mount.map(|mount| mount.device), device.map(PathBuf::from));
        }
    }

    #[test]
    fn what_cannot_change_the_data_only_warns() {
        for (rest, warning) in [
            ("none dicsard", "unknown option dicsard"),
            ("none timeout=soon", "timeout=soon"),
            ("none x-systemd.makefs", "belongs in /etc/fstab"),
            ("none luks, discard", "after the fourth field"),
            ("discard", "discard is not an absolute path"),
            ("/k tpm2-device=auto", "no hardware decrypts it"),
        ] {
            let it = entry(&format!("v /dev/sdb {rest}"));
            assert!(it.fault.is_none() && it.warnings.concat().contains(warning), "{it:?}");
        }
    }

    #[test]
    fn what_would_change_the_data_is_refused_with_a_way_forward() {
        for (options, cause) in [
            ("plain", "keep this line in /etc/crypttab"),
            ("swap,cipher=aes-xts-plain64", "option swap"),
            ("tmp=ext4", "option tmp"),
            ("luks,keyscript=decrypt_keyctl", "on a socket"),
            ("tpm2-measure-pcr=yes", "nothing would be measured"),
            ("tpm2-measure-pcr=15", "nothing would be measured"),
            ("check=blkid", "option check"),
            ("fixate-volume-key=12ab", "fixate-volume-key=12ab"),
            ("readonly=maybe", "readonly=maybe"),
            ("tcrypt-veracrypt", "only LUKS"),
            ("header=header.img", "not an absolute path"),
            ("vhost-user", "not an absolute path"),
        ] {
            let fault = entry(&format!("v /dev/sdb none {options}")).fault.unwrap().to_string();
            assert!(fault.contains(cause), "{options}: {fault}");
        }
    }
}
