//! Our generator against systemd's, on the same crypttab.

use std::collections::BTreeSet;
use std::fs;

use testkit::Lab;

use crate::admin;

/// In the forms that installers write and manuals show.
const LINES: &str = r#"
bare /dev/sda1
debian UUID=5b0f1e0c-9f0e-4a55-b7a2-0d5c1f3c8e11 none luks,discard,initramfs,noearly,loud
fedora UUID="6b0f1e0c-9f0e-4a55-b7a2-0d5c1f3c8e11" none discard,x-initrd.attach
tpm PARTUUID=0d5c1f3c-01 - tpm2-device=auto,tpm2-pcrs=0+7,token-timeout=10s
fido PARTLABEL=home none fido2-device=auto,password-echo=no,timeout=1min30s,tries=0
cipher LABEL=old/disk /etc/keys/old luks,cipher=aes-xts-plain64,size=512,hash=sha256
misspelt /dev/sda2 none dicsard,x-systemd.makefs,timeout=soon
spaced /dev/sda3 none luks, nofail
nofail /dev/disk/by-id/usb-Disk-0:0 /root/key nofail,x-systemd.device-timeout=1min30s
forever /dev/sda4 none x-systemd.device-timeout=0
fraction /dev/sda5 none x-systemd.device-timeout=1.5h2ms
noauto /dev/mapper/vg-lv none noauto
undone /dev/sda6 none noauto,nofail,auto,fail
clevis /dev/sda7 none _netdev
iscsi /dev/sda8 none _netdev,nofail
image /srv/disks/a.img /boot/keys/a.key header=/media/usb/a.header
rawkey /dev/sda9 /dev/sdk1 keyfile-size=4096,keyfile-offset=512
latekey /dev/sdb1 /dev/sdk2 keyfile-timeout=5s
sparekey /dev/sdb2 /dev/sdk3 nofail,header=/dev/sdh1
nullkey /dev/sdb3 /dev/null try-empty-password
stick /dev/sdb4 /keys/a:UUID=AB12-CD34
latestick /dev/sdb5 a.key:LABEL=keys keyfile-timeout=10s
header /dev/sdb6 none header=/a.header:/dev/sdh2
"#;

pub fn agrees_with_systemds(lab: &Lab) {
    lab.write("lines", LINES);
    admin(
        lab,
        "mkdir theirs ours; ublk-crypt generator ours --crypttab lines
         SYSTEMD_CRYPTTAB=$PWD/lines /usr/lib/systemd/system-generators/systemd-cryptsetup-generator $PWD/theirs",
    );
    for name in LINES.lines().filter_map(|line| line.split_whitespace().next()) {
        let theirs = relations(lab, "theirs", &format!("systemd-cryptsetup@{name}.service"));
        let ours = relations(lab, "ours", &format!("ublk-crypt@{name}.service"));
        let theirs: BTreeSet<_> = theirs.iter().filter_map(|it| translate(it, name)).collect();
        assert!(theirs.len() >= 8 && theirs.is_subset(&ours), "{name}: {theirs:#?} {ours:#?}");
        // We may wait for more, but must not hold up or fail anything that they do not.
        let is_binding = |it: &&String| {
            it.starts_with("Requires=")
                || it.starts_with("BindsTo=")
                || it.ends_with("cryptsetup.target")
        };
        assert_eq!(ours.difference(&theirs).find(is_binding), None, "{name}");
    }
    let [theirs, ours] = ["theirs", "ours"].map(|folder| {
        lab.run(&format!(
            r"cd {folder}; sed -n 's/^What=//p' *.mount | sort
            limits=$(ls dev-{{disk,sd}}*.device.d/*); dirname $limits
            systemd-analyze timespan $(sed -n 's/^JobRunningTimeoutSec=//p' $limits | sed 's/^0$/infinity/') | grep Human"
        ))
    });
    assert!(ours == theirs && ours.contains("1min 30s"), "{theirs}\n{ours}");
}

/// The unit's dependencies and ordering, with the links to it as `requires=` and `wants=`.
fn relations(lab: &Lab, folder: &str, unit: &str) -> BTreeSet<String> {
    const KINDS: [&str; 7] =
        ["After", "Before", "BindsTo", "Requires", "RequiresMountsFor", "Wants", "WantsMountsFor"];
    let text = fs::read_to_string(lab.path(folder).join(unit)).unwrap();
    let settings = text.lines().filter_map(|line| line.split_once('='));
    let mut all = BTreeSet::new();
    for (kind, units) in settings.filter(|(kind, _)| KINDS.contains(kind)) {
        all.extend(units.split_whitespace().map(|unit| format!("{kind}={unit}")));
    }
    for entry in fs::read_dir(lab.path(folder)).unwrap().map(Result::unwrap) {
        if entry.path().join(unit).exists() {
            let links = entry.file_name().into_string().unwrap();
            let (from, kind) = links.rsplit_once('.').unwrap();
            all.insert(format!("{kind}={from}"));
        }
    }
    all
}

/// One of systemd's relations in our names, if it applies to us.
fn translate(relation: &str, name: &str) -> Option<String> {
    if let Some((_, path)) = relation.split_once("MountsFor=/") {
        return Some(format!("After={}.mount", path.rsplit_once('/')?.0.replace('/', "-")));
    }
    let mut ours = relation.replace("%i", name).replace("dev-mapper-vg", "source-vg");
    ours = ours.replace("dev-mapper-", r"dev-ublk\x2dcrypt-").replace("source-vg", "dev-mapper-vg");
    for role in ["key", "header"] {
        let point = format!(r"run-ublk\x2dcrypt\x2dmounts-{name}.{role}");
        ours = ours.replace(&format!(r"run-systemd-cryptsetup-{role}dev\x2d{name}"), &point);
        ours = ours.replace(&format!("{role}dev-{name}"), &point);
    }
    // We need no loop device for a file.
    (!ours.contains("modprobe@loop")).then_some(ours)
}
