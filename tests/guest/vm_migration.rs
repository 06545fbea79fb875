//! A real VM that verifies its disk while it is moved or saved.
//!
//! It has the kernel and the root of `scripts/guest`, whose shared folders would forbid migration.
#![cfg(target_arch = "x86_64")]

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::process::Child;

use serde_json::{Value, json};
use testkit::{Lab, eventually, example, noise};

use crate::FIO;

const SCRIPTS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/scripts");
/// The start of the disk holds fixed data, and fio has the rest.
const FIXED_MIB: usize = 8;

/// The volume `image`, the guest's files in `guest`, and its kernel's command line in `cmdline`.
fn prepare() -> Lab {
    let lab = Lab::on_disk();
    lab.write("fixed", noise(1, FIXED_MIB << 20));
    let sum = lab.run(&format!(
        "ln -s \"$('{SCRIPTS}/guest' --prepare)\" guest; touch console
         format image 40M; ublk-crypt import -q fixed image -d key; md5sum <fixed | cut -c1-32"
    ));
    // Only the disk writes to the page cache, so that is stale after a move unless it was logged.
    let script = format!(
        "export PATH=/usr/sbin:/usr/bin; \
         {FIO} --filename=/dev/vdb --offset={FIXED_MIB}M --offset_increment=16M --size=16M --loops=99999 --eta=never & \
         read_fixed() {{ dd if=/dev/vdb bs=1M count={FIXED_MIB} status=none; }}; \
         while blockdev --flushbufs /dev/vdb && read_fixed >/dev/null && read_fixed | md5sum | grep -q {sum} && kill -0 $!; \
         do echo verified $(blockdev --getsize64 /dev/vdb); done; echo FAILED"
    );
    let parameters =
        "console=ttyS0 quiet panic=0 oops=panic mitigations=off norandmaps init=/bin/bash";
    lab.write("cmdline", format!("{parameters} PROMPT_COMMAND=\"{script}\""));
    lab
}

/// Waits until the guest has checked all that it had read, and fio has written more to `volume`.
#[track_caller]
fn assert_healthy(lab: &Lab, volume: &str) {
    let progress = || {
        let console = String::from_utf8_lossy(&lab.read("console")).into_owned();
        let signs = ["FAILED", "rror", "panic", "is not a head"];
        assert!(!signs.iter().any(|sign| console.contains(sign)), "{console}");
        let stats = lab.json(&format!("ublk-crypt stats {volume} --json"));
        assert_eq!(stats["errors"], 0);
        (console.matches("verified").count(), stats["write"]["requests"].as_u64().unwrap())
    };
    let (checks, writes) = progress();
    // A boot can take minutes on a busy host.
    let went_on = (0..1500).any(|_| {
        std::thread::sleep(std::time::Duration::from_millis(200));
        let now = progress();
        now.0 >= checks + 2 && now.1 >= writes + 100
    });
    assert!(went_on, "the guest is stuck: {}", lab.run("tail -n 40 console"));
}

struct Qemu {
    process: Child,
    monitor: BufReader<UnixStream>,
    /// The name of its volume, and of that volume's socket.
    volume: &'static str,
}

impl Qemu {
    fn start(lab: &Lab, volume: &'static str, options: &str) -> Self {
        let script = format!(
            r#"exec qemu-system-x86_64 -M q35,memory-backend=ram -accel tcg,thread=single -cpu max -smp 2 -m 256 \
            -nodefaults -display none -object memory-backend-memfd,id=ram,size=256M,share=on \
            -kernel guest/backports.vmlinuz -initrd guest/backports.initrd -append "$(cat cmdline)" \
            -chardev file,id=console,path=console,append=on -serial chardev:console \
            -drive file=guest/root.img,format=raw,if=none,id=root,readonly=on -device virtio-blk-pci,drive=root \
            -chardev socket,id=disk,path={volume} -device vhost-user-blk-pci,chardev=disk,num-queues=2 \
            -qmp unix:{volume}.qmp,server=on,wait=off {options}"#
        );
        let process = lab.command(&script).spawn().unwrap();
        let path = lab.path(&format!("{volume}.qmp"));
        let monitor =
            BufReader::new(eventually("QEMU listens", || UnixStream::connect(&path).ok()));
        let mut qemu = Self { process, monitor, volume };
        qemu.ask("qmp_capabilities", json!({}));
        qemu
    }

    #[track_caller]
    fn ask(&mut self, command: &str, arguments: Value) -> Value {
        let line = format!("{}\n", json!({ "execute": command, "arguments": arguments }));
        self.monitor.get_ref().write_all(line.as_bytes()).unwrap();
        let parse =
            |line: std::io::Result<String>| serde_json::from_str::<Value>(&line.unwrap()).unwrap();
        let is_answer = |it: &Value| it.get("return").or(it.get("error")).is_some();
        let answer = (&mut self.monitor).lines().map(parse).find(is_answer).expect("QEMU lives");
        answer.get("return").unwrap_or_else(|| panic!("{command}: {answer}")).clone()
    }

    #[track_caller]
    fn await_migration(&mut self, wanted: &str) {
        eventually(&format!("the migration is {wanted}"), || {
            let status = self.ask("query-migrate", json!({}));
            assert_ne!(status["status"], "failed", "{status}");
            (status["status"] == wanted).then_some(())
        })
    }

    /// Returns the destination once the source has stopped, and is about to hand over.
    fn migrate(&mut self, lab: &Lab, meanwhile: impl FnOnce()) -> Self {
        let volume = if self.volume == "a" { "b" } else { "a" };
        lab.run(&format!(
            "[ -S {volume} ] || ublk-crypt open image {volume} -d key --vhost-user {volume} --incoming"
        ));
        let mut destination = Self::start(lab, volume, "-incoming defer");
        destination.ask("migrate-incoming", json!({ "uri": "unix:stream" }));
        let pause = json!({ "capability": "pause-before-switchover", "state": true });
        self.ask("migrate-set-capabilities", json!({ "capabilities": [pause] }));
        self.ask("migrate-set-parameters", json!({ "max-bandwidth": 1 << 20 }));
        self.ask("migrate", json!({ "uri": "unix:stream" }));
        self.await_migration("active");
        meanwhile();
        // Slow enough that the disk writes to many pages after they have been sent.
        self.ask(
            "migrate-set-parameters",
            json!({ "max-bandwidth": 64 << 20, "downtime-limit": 1000 }),
        );
        self.await_migration("pre-switchover");
        destination
    }
}

impl Drop for Qemu {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

fn move_back_and_forth(moves: usize) {
    let lab = prepare();
    lab.run("ublk-crypt open image a -d key --vhost-user a");
    let mut vm = Qemu::start(&lab, "a", "");
    assert_healthy(&lab, "a");
    for number in 0..moves {
        let source = vm.volume;
        if number % 5 == 1 {
            let destination = vm.migrate(&lab, || {});
            vm.ask("migrate_cancel", json!({}));
            vm.await_migration("cancelled");
            drop(destination);
            assert_healthy(&lab, source);
        }
        let destination = vm.migrate(&lab, || match number % 4 {
            0 => lab.kill(source, "server"),
            1 => _ = lab.run(&format!("ublk-crypt refresh {source}")),
            _ => {}
        });
        vm.ask("migrate-continue", json!({ "state": "pre-switchover" }));
        vm.await_migration("completed");
        // The source is still connected, so it has to give way.
        assert_healthy(&lab, destination.volume);
        vm = destination;
        if number % 3 == 2 {
            lab.run(&format!("ublk-crypt close {source}"));
        }
    }

    vm.ask("stop", json!({}));
    lab.run(&format!("truncate -s +8M image; ublk-crypt resize {}", vm.volume));
    vm.ask("cont", json!({}));
    lab.run(&format!("await grep 'verified {}' console", 48 << 20));
}

#[test]
fn a_vm_moves_there_and_back_and_learns_of_a_resize_while_paused() {
    move_back_and_forth(2);
}

#[test]
#[ignore = "takes minutes; run it by name"]
fn a_vm_moves_twenty_times() {
    move_back_and_forth(20);
}

#[test]
#[ignore = "installs libvirt; run it by name"]
fn libvirt_saves_and_starts_a_vm() {
    /// libvirt's QEMU driver runs inside virsh, with all its state in the lab. As root it would
    /// need the system's libvirt to be set up.
    const VIRSH: &str = r#"HOME=$PWD unshare --map-user=65534 --map-group=65534 virsh -q -c "qemu:///embed?root=$PWD/libvirt""#;
    struct Destroy<'a>(&'a Lab);
    impl Drop for Destroy<'_> {
        fn drop(&mut self) {
            self.0.outcome(&format!("{VIRSH} destroy vm"));
        }
    }
    let lab = prepare();
    let folder = lab.run("pwd");
    let from_manual = example(include_str!("../../docs/virtual-machines.md"), "libvirt")
        .replace("/run/vm.sock", &format!("{folder}/socket"))
        .replace("vda", "vdb")
        .replace("</devices>", "");
    let cmdline = lab.run("sed 's/&/&amp;/g' cmdline");
    lab.write(
        "vm.xml",
        format!(
            "<domain type='qemu'><name>vm</name><memory unit='MiB'>256</memory><vcpu>2</vcpu>
             <os><type arch='x86_64' machine='q35'>hvm</type><kernel>{folder}/guest/backports.vmlinuz</kernel>
             <initrd>{folder}/guest/backports.initrd</initrd><cmdline>{cmdline}</cmdline></os>
             <features><acpi/></features><cpu mode='maximum'/>
             {from_manual}
             <disk type='file'><source file='{folder}/guest/root.img'/><target dev='vda' bus='virtio'/><readonly/></disk>
             <serial type='file'><source path='{folder}/console' append='on'/></serial>
             <controller type='usb' model='none'/><memballoon model='none'/></devices>
             <commandline xmlns='http://libvirt.org/schemas/domain/qemu/1.0'>
             <arg value='-global'/><arg value='tcg-accel.thread=single'/></commandline></domain>"
        ),
    );
    let open = "ublk-crypt open image vm -d key --vhost-user socket";
    let _destroy = Destroy(&lab);
    lab.run(&format!(
        r#". '{SCRIPTS}/lib/common.sh'; need_packages libvirt-daemon libvirt-daemon-driver-qemu libvirt-clients
        mkdir -p libvirt/etc; echo 'stdio_handler="file"' >libvirt/etc/qemu.conf
        {open}; {VIRSH} define vm.xml; {VIRSH} start vm"#
    ));
    assert_healthy(&lab, "vm");
    // The second time, as if the host had been restarted.
    for meanwhile in ["true".into(), format!("ublk-crypt close vm; {open}")] {
        lab.run(&format!("{VIRSH} managedsave vm; {meanwhile}; {VIRSH} start vm"));
        assert_eq!(lab.run(&format!("{VIRSH} domstate vm --reason")), "running (restored)");
        assert_healthy(&lab, "vm");
    }
}
