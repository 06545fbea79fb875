//! The syntax of crypttab(5): `NAME DEVICE [KEY-FILE] [OPTIONS]` on each line.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};

use super::error::Fault;
use crate::daemon::Name;
use crate::sys::unescape_octal;
use crate::volume::locate;

#[derive(Debug, PartialEq, Eq)]
pub(super) struct Line {
    pub name: Name,
    pub device: PathBuf,
    pub key_file: Option<OsString>,
    pub options: Vec<(String, Option<OsString>)>,
    pub has_extra_fields: bool,
}

/// Every line that is not blank or a comment, or what is wrong with it, by its number.
pub(super) fn parse(text: &[u8]) -> Vec<(usize, Result<Line, Fault>)> {
    if text.contains(&0) {
        return vec![(1, Err(Fault::NotText))];
    }
    let text = text.strip_prefix(b"\xef\xbb\xbf").unwrap_or(text);
    let separator = if text.contains(&b'\n') { b'\n' } else { b'\r' };
    let mut lines = Vec::new();
    let mut first_use = BTreeMap::new();
    for (number, line) in (1..).zip(text.split(|&byte| byte == separator)) {
        let words = line.split(u8::is_ascii_whitespace).filter(|word| !word.is_empty());
        let fields: Vec<_> = words.take_while(|word| !word.starts_with(b"#")).collect();
        if !fields.is_empty() {
            let line = parse_fields(&fields).and_then(|line| {
                match *first_use.entry(line.name.clone()).or_insert(number) {
                    first if first < number => Err(Fault::NameRepeated { name: line.name, first }),
                    _ => Ok(line),
                }
            });
            lines.push((number, line));
        }
    }
    lines
}

fn parse_fields(fields: &[&[u8]]) -> Result<Line, Fault> {
    if fields.iter().any(|field| field.windows(2).any(|pair| pair == "\u{a0}".as_bytes())) {
        return Err(Fault::NoBreakSpace);
    }
    let [name, device, rest @ ..] = fields else { return Err(Fault::NoDevice) };
    let name = String::from_utf8_lossy(name);
    let key_file = rest.first().filter(|key| !matches!(**key, b"none" | b"-"));
    Ok(Line {
        name: name.parse().map_err(|rule| Fault::BadName { name: name.to_string(), rule })?,
        device: device_path(&unescape_octal(device)),
        key_file: key_file.map(|key| unescape_octal(key)),
        options: rest.get(1).map_or(Vec::new(), |field| split_options(field)),
        has_extra_fields: rest.len() > 2,
    })
}

/// A comma ends an option unless a backslash stands before it.
fn split_options(field: &[u8]) -> Vec<(String, Option<OsString>)> {
    let mut options = vec![Vec::new()];
    for &byte in field {
        let option = options.last_mut().expect("it starts with one");
        match (byte, option.last_mut()) {
            (b',', Some(last @ b'\\')) => *last = b',',
            (b',', _) => options.push(Vec::new()),
            _ => option.push(byte),
        }
    }
    options.retain(|option| !matches!(&**option, b"" | b"-" | b"none"));
    let split = |option: &Vec<u8>| {
        let mut parts = option.splitn(2, |&byte| byte == b'=');
        let name = String::from_utf8_lossy(parts.next().unwrap_or_default());
        (name.into_owned(), parts.next().map(unescape_octal))
    };
    options.iter().map(split).collect()
}

/// The path that udev gives a device that is named as in fstab.
pub(super) fn device_path(field: &OsStr) -> PathBuf {
    let Some((tag @ ("UUID" | "LABEL" | "PARTUUID" | "PARTLABEL"), value)) =
        field.to_str().and_then(|text| text.split_once('='))
    else {
        return field.into();
    };
    let within = |quote| value.strip_prefix(quote)?.strip_suffix(quote);
    let value = within('"').or(within('\'')).unwrap_or(value);
    // The serial number of a FAT or NTFS filesystem keeps its capitals, unlike a true UUID.
    let is_serial = matches!(value.len(), 9 | 16)
        && value.bytes().all(|byte| byte.is_ascii_hexdigit() || byte == b'-');
    match tag == "UUID" && is_serial {
        true => Path::new("/dev/disk/by-uuid").join(value),
        false => locate(format!("{tag}={value}").as_ref()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn lines(text: &str) -> Result<Vec<Line>, Fault> {
        parse(text.as_bytes()).into_iter().map(|(_, line)| line).collect()
    }

    #[test]
    fn a_file_as_people_type_it_reads_like_a_clean_one() {
        let clean = lines("a /dev/sdb /k luks,discard\nb /dev/disk/by-uuid/ab\n").unwrap();
        for text in [
            "\u{feff}# comment\r\n\r\n  a\t/dev/sdb \t/k\tluks,discard, # why\r\nb UUID=AB\r\n",
            "a /dev/sdb /k luks,,discard\rb UUID=\"ab\" - -",
            "a /dev/sdb /k luks,discard\nb UUID='ab' none none",
        ] {
            assert_eq!(lines(text).unwrap(), clean, "{text:?}");
        }
    }

    #[test]
    fn spaces_and_commas_can_be_escaped() {
        let line = lines(r"v /my\040disk none header=/h\054x,cpus=1\,3,ro").unwrap().remove(0);
        assert_eq!(line.device, Path::new("/my disk"));
        let values: Vec<_> = line.options.into_iter().map(|(_, value)| value).collect();
        assert_eq!(values, [Some("/h,x".into()), Some("1,3".into()), None]);
    }

    #[test]
    fn what_is_not_a_line_is_named() {
        for (text, cause) in [
            ("\na", "names no device"),
            ("../a /dev/sdb", "not a name"),
            ("a /dev/sdb\na /dev/sdc", "on line 1 already"),
            ("a\u{a0}/dev/sdb none", "no-break space"),
            ("a\0 \0/\0", "UTF-8"),
        ] {
            let error = lines(text).unwrap_err().to_string();
            assert!(error.contains(cause), "{text:?}: {error}");
        }
    }
}
