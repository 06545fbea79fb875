//! Volumes whose keys come from a TPM, a tang server, a key stick, a credential or one answer.

use testkit::Lab;

use crate::admin;

/// Shell functions that stand in for a person at a password agent.
const AGENT: &str = r#"
question() { grep -ls "^Message=Please enter $1:" /run/systemd/ask-password/ask.*; }
answer() { printf %s "$2" | /usr/lib/systemd/systemd-reply-password 1 "$(sed -n 's/^Socket=//p' "$(question "$1")")"; }
"#;

/// Waits until two volumes are asking, and answers one of them. A VM's disk asks later.
const PERSON: &str = r#"
asked() { until question "passphrase for disk $1"; do sleep 1; done; }
asked one; asked two; answer 'passphrase for disk one' shared
asked guest; answer 'passphrase for disk guest' own
"#;

pub fn configure(lab: &Lab) {
    lab.write("person", format!("{AGENT}{PERSON}"));
    admin(
        lab,
        r#"cp person /etc; cp key /srv; cd /srv
        for name in tpm pin twin clevis sealed stick; do format $name.img 4M; done
        mkdir shared; (cd shared; printf shared >key; format ../one.img 1M; format ../two.img 1M; printf own >key; format ../guest.img 1M)

        enroll() { systemd-cryptenroll --unlock-key-file key --tpm2-device=auto "$@"; }
        enroll --tpm2-pcrs=7 tpm.img; NEWPIN=1234 enroll --tpm2-pcrs= --tpm2-with-pin=yes pin.img
        NEWPIN=1234 enroll --tpm2-pcrs=7 --tpm2-with-pin=yes twin.img
        mkdir files; echo kept >files/note; mkfs.ext2 -q -b 4096 -d files plain 4M; ublk-crypt import -q plain tpm.img

        systemctl enable --now tangd.socket
        clevis luks bind -y -k key -d clevis.img tang '{"url":"http://127.0.0.1"}'
        ublk-crypt import -q plain clevis.img -d key

        mkdir -p /etc/credstore.encrypted; systemd-creds encrypt --with-key=host key /etc/credstore.encrypted/ublk-crypt.sealed
        cp key files; mkfs.ext2 -q -L keys -d files keys.img 1M

        early() { printf '[Unit]\nDefaultDependencies=no\nAfter=%s\n[Service]\nType=oneshot\nRemainAfterExit=yes\nExecStart=sh -c "%s"\n[Install]\nWantedBy=sysinit.target\n' "$2" "$3" >/etc/systemd/system/$1.service; }
        early loops systemd-remount-fs.service 'modprobe loop; losetup -f /srv/clevis.img; losetup -f /srv/keys.img'
        early person systemd-journald.socket '. /etc/person'
        early follower cryptsetup.target 'ls /dev/ublk-crypt >/run/open-before-follower'
        systemctl -q --no-reload enable loops person follower

        cat >>/etc/ublk-crypt/crypttab <<TAB
tpm /srv/tpm.img none luks,x-initrd.attach,x-systemd.makefs,timeout=15min
pin /srv/pin.img none noauto,tpm2-device=/dev/tpmrm0
twin /srv/twin.img none noauto
clevis UUID=$(cryptsetup luksUUID clevis.img) none _netdev,timeout=15min,x-systemd.device-timeout=0
sealed /srv/sealed.img none timeout=15min
stick /srv/stick.img /key:LABEL=keys timeout=15min,x-systemd.device-timeout=0
one /srv/one.img none timeout=15min
two /srv/two.img none timeout=15min,password-echo=no
guest /srv/guest.img none timeout=15min,vhost-user=/run/guest.sock
TAB
        printf '/dev/ublk-crypt/tpm /tpm ext4 x-systemd.makefs\n/dev/ublk-crypt/clevis /clevis ext4 _netdev\n' >>/etc/fstab"#,
    );
}

pub fn check(lab: &Lab) {
    let run = |script: &str| admin(lab, &format!("{AGENT}{script}"));
    run("systemctl is-active ublk-crypt@{tpm,clevis,sealed,stick,one,two,guest} | sort -u | xargs test active = ||
             { journalctl -b -u 'ublk-crypt@*' -u 'clevis*' -u person -u loops; false; }
         grep kept /tpm/note; grep kept /clevis/note; fails grep ublk-crypt-mounts /proc/mounts
         for name in tpm sealed stick one two; do grep -x $name /run/open-before-follower; done
         [ -z \"$(journalctl -q -b --grep 'ordering cycle')\" ]; fails ls /run/systemd/ask-password/sck.*
         fails grep libcryptsetup /proc/$(systemctl show -P MainPID ublk-crypt@tpm)/maps");
    commands_use_tokens(&run);

    run("pin='systemd-tpm2 PIN for disk pin'
         systemctl start --no-block ublk-crypt@pin; await question \"$pin\"; systemctl stop ublk-crypt@pin; await fails question \"$pin\"
         tpm2_dictionarylockout --clear-lockout; systemctl start --no-block ublk-crypt@{pin,twin}
         await question 'systemd-tpm2 PIN for disk twin'; await question \"$pin\"; first=$(question \"$pin\"); answer \"$pin\" 4321
         await test ! -e $first; await question \"$pin\"; answer \"$pin\" 1234
         for name in pin twin; do await systemctl is-active ublk-crypt@$name; done
         tpm2_getcap properties-variable | grep 'LOCKOUT_COUNTER: 0x1$'");

    // Another boot chain, and no tang server.
    run("tpm2_pcrextend 7:sha256=$(sha256sum <key | cut -c-64); systemctl stop tangd.socket ublk-crypt@{tpm,clevis}
         keyctl clear @u; systemctl start --no-block ublk-crypt@{tpm,clevis}
         await question 'passphrase for disk tpm'; await question 'passphrase for disk clevis'
         answer 'passphrase for disk tpm' 'correct horse'
         for name in tpm clevis; do await systemctl is-active ublk-crypt@$name; done; keyctl clear @u");

    // Each cause is named in one line, and the passphrase follows.
    run("with_pin() { printf '%s\\n' $2 'correct horse' | ublk-crypt open /srv/$1.img --test-passphrase --token-id 0 2>said; }
         says() { grep \"$1\" said && [ $(wc -l <said) = 1 ] || cat said /absent; }
         with_pin twin 1234; says 'a PCR has changed'
         tpm2_dictionarylockout --setup-parameters --max-tries=2; with_pin pin 4321; says 'locked out'
         with_pin pin ''; says 'locked out'");
}

fn commands_use_tokens(run: &dyn Fn(&str) -> String) {
    run("ublk-crypt suspend tpm; ublk-crypt resume tpm
         echo 1234 | ublk-crypt export /srv/pin.img - --token-only >exported; [ $(stat -c %s exported) = 4194304 ]
         # Without that option, what is piped in is not tried as a PIN.
         echo 1234 | fails ublk-crypt open /srv/pin.img --test-passphrase 2>said; grep 'needs a PIN' said

         # A session whose keyring does not link the user's.
         keyctl padd user for-ublk-crypt @u <key
         keyctl session - ublk-crypt open /srv/pin.img --test-passphrase --key-description for-ublk-crypt");
}
