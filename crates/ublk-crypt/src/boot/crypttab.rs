//! /etc/ublk-crypt/crypttab: `NAME DEVICE [KEY-FILE] [OPTIONS]` on each line, as in crypttab(5).

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use crate::daemon::Name;
use crate::sys::unescape_octal;

/// Options that mean the same as `open`'s option of that name.
const PASSED_ON: &[&str] = &[
    "header",
    "key-slot",
    "keyfile-offset",
    "keyfile-size",
    "allow-discards",
    "readonly",
    "logical-block-size",
    "vhost-user",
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

/// dm-crypt's performance options, and those that describe what always happens.
const NO_EFFECT: &[&str] = &[
    "luks",
    "auto",
    "fail",
    "none",
    "defaults",
    "loud",
    "quiet",
    "same-cpu-crypt",
    "submit-from-crypt-cpus",
    "no-read-workqueue",
    "no-write-workqueue",
    "high-priority",
];

#[derive(Debug, PartialEq, Eq)]
pub struct Line {
    pub number: usize,
    pub name: Name,
    pub device: PathBuf,
    pub key_file: Option<PathBuf>,
    options: Vec<(String, Option<OsString>)>,
}

/// Every line that is not blank or a comment, or what is wrong with it.
pub fn parse(text: &[u8]) -> Vec<Result<Line, String>> {
    if text.contains(&0) {
        return vec![Err("the file is not plain text; save it as UTF-8".into())];
    }
    let text = text.strip_prefix(b"\xef\xbb\xbf").unwrap_or(text);
    let separator = if text.contains(&b'\n') { b'\n' } else { b'\r' };
    let mut lines: Vec<Result<Line, String>> = Vec::new();
    let mut first_use = std::collections::BTreeMap::new();
    for (number, line) in (1..).zip(text.split(|&byte| byte == separator)) {
        let words = line.split(u8::is_ascii_whitespace).filter(|word| !word.is_empty());
        let fields: Vec<_> = words.take_while(|word| !word.starts_with(b"#")).collect();
        if !fields.is_empty() {
            let line = Line::parse(number, &fields).and_then(|line| {
                match *first_use.entry(line.name.clone()).or_insert(number) {
                    first if first < number => {
                        Err(format!("the name {} is used on line {first} already", line.name))
                    }
                    _ => Ok(line),
                }
            });
            lines.push(line.map_err(|problem| format!("line {number}: {problem}")));
        }
    }
    lines
}

impl Line {
    fn parse(number: usize, fields: &[&[u8]]) -> Result<Self, String> {
        if fields.iter().any(|field| field.windows(2).any(|pair| pair == "\u{a0}".as_bytes())) {
            return Err("it has a no-break space; use a plain one".into());
        }
        let [name, device, rest @ ..] = fields else { return Err("it names no device".into()) };
        if rest.len() > 2 {
            return Err("it has more than four fields; separate options with commas alone, and write a space in a path as \\040".into());
        }
        let name = String::from_utf8_lossy(name);
        let split_option = |option: &[u8]| {
            let mut parts = option.splitn(2, |&byte| byte == b'=');
            (
                String::from_utf8_lossy(parts.next().unwrap_or_default()).into_owned(),
                parts.next().map(unescape_octal),
            )
        };
        let options =
            rest.get(1).into_iter().flat_map(|options| options.split(|&byte| byte == b','));
        Ok(Self {
            number,
            name: name.parse().map_err(|rule| format!("{name:?} is not a name: {rule}"))?,
            device: unescape_octal(device).into(),
            key_file: rest
                .first()
                .filter(|key| !matches!(**key, b"none" | b"-"))
                .map(|key| unescape_octal(key).into()),
            options: options
                .filter(|option| !matches!(*option, b"" | b"-"))
                .map(split_option)
                .collect(),
        })
    }

    pub fn has(&self, option: &str) -> bool {
        self.options.iter().any(|(name, _)| name == option)
    }

    pub fn value(&self, option: &str) -> Option<&OsStr> {
        self.options.iter().rev().find(|(name, _)| name == option)?.1.as_deref()
    }

    /// The files that must be reachable before the volume can open.
    pub fn paths(&self) -> impl Iterator<Item = PathBuf> {
        let named = ["header", "vhost-user"].map(|option| self.value(option).map(Path::new));
        let others =
            named.into_iter().chain([self.key_file.as_deref()]).flatten().map(PathBuf::from);
        [self.device.clone()].into_iter().chain(others).map(|path| crate::volume::locate(&path))
    }

    /// The arguments for `open`, or the name of what cannot be honoured.
    pub fn open_arguments(&self) -> Result<Vec<OsString>, String> {
        if let Some(path) = self.paths().find(|path| !path.is_absolute()) {
            return Err(format!(
                "{} is not an absolute path; a line is NAME DEVICE KEY-FILE OPTIONS",
                path.display()
            ));
        }
        let on_other_device = |path: &PathBuf| {
            [":UUID=", ":LABEL=", ":PARTUUID=", ":PARTLABEL=", ":/dev/"]
                .iter()
                .any(|tag| path.to_string_lossy().contains(tag))
        };
        if let Some(path) = self.paths().find(on_other_device) {
            return Err(format!(
                "{} is on a device to be mounted, which is not supported; mount it in fstab",
                path.display()
            ));
        }
        let flag = |name: &str, value: Option<&OsStr>| {
            let value = value.map_or(Vec::new(), |value| [b"=", value.as_bytes()].concat());
            OsString::from_vec([b"--", name.as_bytes(), &value].concat())
        };
        let mut arguments = vec![self.device.clone().into(), self.name.to_string().into()];
        arguments.extend(self.key_file.iter().map(|path| flag("key-file", Some(path.as_ref()))));
        for (name, value) in &self.options {
            let value = value.as_deref();
            arguments.push(match name.as_str() {
                "discard" => flag("allow-discards", value),
                "read-only" | "ro" => flag("readonly", value),
                "keyslot" => flag("key-slot", value),
                "tries" if value.is_some_and(|count| count == "0") => flag("tries", Some(u32::MAX.to_string().as_ref())),
                "tries" => flag(name, value),
                "timeout" => flag(name, Some(seconds(name, value)?.to_string().as_ref())),
                name if PASSED_ON.contains(&name) => flag(name, value),
                "noauto" | "nofail" | "_netdev" | "headless" => continue,
                "x-systemd.device-timeout" => {
                    seconds(name, value)?;
                    continue;
                }
                name if NO_EFFECT.contains(&name.replace('_', "-").trim_start_matches("perf-")) => continue,
                name => return Err(format!("the option {name} is not supported; remove it, or use /etc/crypttab for this volume")),
            });
        }
        Ok(arguments)
    }
}

/// A time span in one of systemd's units.
pub fn seconds(option: &str, value: Option<&OsStr>) -> Result<u64, String> {
    let text = value.and_then(OsStr::to_str).unwrap_or_default();
    let (count, unit) = text
        .split_at(text.find(|character: char| !character.is_ascii_digit()).unwrap_or(text.len()));
    let scale = match unit {
        "" | "s" | "sec" => Some(1),
        "m" | "min" => Some(60),
        "h" => Some(3600),
        _ => None,
    };
    let total = scale.and_then(|scale| count.parse::<u64>().ok()?.checked_mul(scale));
    total.ok_or_else(|| format!("{option}={text} is not a time, such as 30s or 2min"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn arguments(text: &str) -> Result<Vec<String>, String> {
        let mut all = Vec::new();
        for line in parse(text.as_bytes()) {
            let words = line?.open_arguments()?;
            all.push(words.iter().map(|word| word.to_str().unwrap()).collect::<Vec<_>>().join(" "));
        }
        Ok(all)
    }

    #[test]
    fn a_file_as_people_type_it_reads_like_a_clean_one() {
        let expected = ["/dev/sdb a --key-file=/k --allow-discards", "UUID=12 b"];
        for text in [
            "a /dev/sdb /k discard\nb UUID=12 none luks\n",
            "\u{feff}# comment\r\n\r\n  a\t/dev/sdb \t/k\tluks,discard, # why\r\nb UUID=12\r\n",
            "a /dev/sdb /k no-read-workqueue,,discard,perf-same_cpu_crypt,nofail\rb UUID=12 - -",
        ] {
            assert_eq!(arguments(text).unwrap(), expected, "{text:?}");
        }
    }

    #[test]
    fn options_become_arguments() {
        let line = r"v /my\040disk none header=/h\054x,keyfile-size=32,timeout=2min,read-only,vhost-user=/run/s";
        assert_eq!(
            arguments(line).unwrap(),
            [
                "/my disk v --header=/h,x --keyfile-size=32 --timeout=120 --readonly --vhost-user=/run/s"
            ]
        );
    }

    #[test]
    fn what_cannot_be_honoured_is_named() {
        for (text, cause) in [
            ("a /dev/sdb /dev/urandom swap", "option swap"),
            ("a /dev/sdb none tpm2-device=auto", "option tpm2-device"),
            ("a /dev/sdb discard", "discard is not an absolute path"),
            ("a /dev/sdb /k:LABEL=keys", "to be mounted"),
            ("a /dev/sdb none luks, discard", "more than four fields"),
            ("\na", "line 2: it names no device"),
            ("../a /dev/sdb", "not a name"),
            ("a /dev/sdb\na /dev/sdc", "on line 1 already"),
            ("a /dev/sdb none timeout=soon", "timeout=soon"),
            ("a\0 \0/\0", "UTF-8"),
        ] {
            let error = arguments(text).unwrap_err();
            assert!(error.contains(cause), "{text:?}: {error}");
        }
    }
}
