//! Killing the keeper or the server at each step of a command, on a store with latency.
//!
//! A step is a message between our processes, a command to the kernel, a flush or a new program.
//! strace reports each, and holds its process for a moment so that the kill lands there.

use std::fs;
use std::io::{BufRead, BufReader};
use std::process::Stdio;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use testkit::{Lab, eventually, noise};

use crate::{is_old_kernel, lab};

const STEPS: &str = "sendmsg,io_uring_setup,bpf,ioctl,fsync,fdatasync,execve,pidfd_send_signal";
const OPEN: &str = "ublk-crypt open /dev/mapper/slow v -d key";
const COMMANDS: [&str; 4] =
    [OPEN, "ublk-crypt close v", "ublk-crypt refresh v", "ublk-crypt resume v -d key"];
const VICTIMS: [&[&str]; 3] = [&["server"], &["keeper"], &["keeper", "server"]];

/// The volume holds a GPT, and the bytes of `data` in its partition.
fn lab_with_slow_store(delay_ms: u32) -> Lab {
    let lab = lab();
    lab.write("data", noise(1, 4096));
    lab.run(&format!(
        r#"truncate -s 3M plain; printf 'label: gpt\n2048,2048\n' | sfdisk -q plain; dd if=data of=plain bs=1M seek=1 conv=notrunc
        format image 3M --sector-size 512; ublk-crypt import -q plain image -d key; modprobe dm_delay
        dmsetup create slow --table "0 10240 delay $(losetup -f --show image) 0 {delay_ms}"; dmsetup mknodes"#,
    ));
    lab
}

fn remove_slow_store(lab: &Lab) {
    lab.run("dmsetup remove slow; losetup -d $(losetup -nO NAME -j image)");
}

fn processes(role: &str) -> Vec<Pid> {
    let ending = format!("\0{role}\0v\0");
    let pids = fs::read_dir("/proc").unwrap().flatten();
    let pids = pids.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).map(Pid::from_raw);
    pids.filter(|pid| {
        fs::read(format!("/proc/{pid}/cmdline")).is_ok_and(|it| it.ends_with(ending.as_bytes()))
    })
    .collect()
}

fn kill_all(victims: &[&str]) -> usize {
    let pids: Vec<_> = victims.iter().flat_map(|role| processes(role)).collect();
    pids.into_iter().filter(|&pid| kill(pid, Signal::SIGKILL).is_ok()).count()
}

/// Kills at a step, counted from the first call of `first`. Returns whether the command succeeded, or
/// `None` if it has fewer steps and met no kill.
fn interrupt(lab: &Lab, command: &str, victims: &[&str], first: &str, step: usize) -> Option<bool> {
    let running = ["keeper", "server"].into_iter().flat_map(processes);
    let attach: String = running.map(|pid| format!("-p {pid} ")).collect();
    let script = format!(
        "rm -f code; exec strace -f -qq -e signal=none -e trace={STEPS} -e inject={STEPS}:delay_exit=30000 {attach} \
             sh -c 'timeout 50 {command} >said 2>&1; echo $? >code; exec true the-end'"
    );
    let mut strace = lab.command(&script).stderr(Stdio::piped()).spawn().unwrap();
    let trace = BufReader::new(strace.stderr.take().unwrap()).lines().map(Result::unwrap);
    let mut steps = trace
        .take_while(|line| !line.contains("the-end\"]"))
        .filter(|line| line.contains("(DELAYED)"));
    let mut steps = steps.by_ref().skip_while(|line| !line.contains(first));
    let was_reached = steps.nth(step).map(|_| kill_all(victims)).is_some();
    strace.kill().and(strace.wait()).unwrap();
    let code = eventually("the command ends", || {
        fs::read_to_string(lab.path("code")).ok().filter(|code| code.ends_with('\n'))
    });
    assert!(
        code != "124\n",
        "it hangs: {}",
        lab.run("ps -eLo pid,stat,wchan:20,args | grep ublk-crypt; cat run/v/record.json")
    );
    assert!(was_reached || code == "0\n", "{}", lab.run("cat said"));
    was_reached.then_some(code == "0\n")
}

fn assert_nothing_is_left(lab: &Lab) {
    eventually("nothing is left", || {
        let entries =
            ["/sys/class/ublk-char", "/dev/ublk-crypt"].map(|it| fs::read_dir(it).unwrap().count());
        let has_process = !processes("keeper").is_empty() || !processes("server").is_empty();
        (entries == [0, 0] && !has_process && !lab.path("run/v").exists()).then_some(())
    });
}

/// Does what the manual says for each state, until the volume serves its data.
fn bring_back(lab: &Lab) {
    eventually("the volume is back", || {
        let status = lab.outcome("ublk-crypt status v --json").stdout;
        let status: serde_json::Value = serde_json::from_str(&status).unwrap_or_default();
        let remedy = match status["state"].as_str() {
            Some("active") => return Some(()),
            None | Some("unsupervised" | "dead") => OPEN,
            Some("suspended") => "ublk-crypt resume v -d key",
            // That kernel cannot begin a recovery twice.
            Some("failed") if is_old_kernel() => "ublk-crypt close --force v",
            Some("failed") => panic!("{status}"),
            Some(_) => "",
        };
        lab.outcome(remedy);
        None
    });
    lab.run("dd if=$(realpath /dev/ublk-crypt/v)p1 bs=4k count=1 iflag=direct | cmp - data");
}

/// Plays one step in `stride`, starting from a different one for each command and victim.
fn interrupt_each_command(stride: usize) {
    let lab = lab_with_slow_store(20);
    let pairs = COMMANDS.into_iter().flat_map(|command| VICTIMS.map(|victims| (command, victims)));
    lab.run(OPEN);
    for (index, (command, victims)) in pairs.enumerate() {
        for step in (index % stride..).step_by(stride) {
            println!("{command}: killing {victims:?} at step {step}");
            if command == OPEN {
                lab.run("ublk-crypt close v");
                assert_nothing_is_left(&lab);
            } else if command.contains("resume") {
                lab.run("ublk-crypt suspend v");
            }
            // Before the first message, there is no process to kill.
            let outcome = interrupt(&lab, command, victims, "sendmsg", step);
            if outcome == Some(false) && command == OPEN {
                assert_nothing_is_left(&lab);
            }
            bring_back(&lab);
            if outcome.is_none() {
                break;
            }
        }
    }
    lab.run("ublk-crypt close v");
    assert_nothing_is_left(&lab);
    remove_slow_store(&lab);
}

#[test]
#[ignore = "runs in the guest"]
fn some_steps_of_each_command() {
    interrupt_each_command(13);
}

#[test]
#[ignore = "runs in the guest"]
fn every_step_of_each_command() {
    interrupt_each_command(1);
}

#[test]
#[ignore = "takes too long for every run"]
fn kills_at_every_step_on_both_kernels() {
    for kernel in ["stable", "backports"] {
        crate::boot(&["--kernel", kernel], &["interruptions::every_step"]);
    }
}

#[test]
#[ignore = "runs in the guest"]
fn a_kill_while_partitions_are_scanned_for_leaves_a_working_disk_or_none() {
    let lab = lab_with_slow_store(300);
    for victims in VICTIMS {
        let mut open = lab.command(OPEN).stdout(Stdio::null()).spawn().unwrap();
        eventually("the disk has a read in flight", || {
            let in_flight = fs::read_to_string("/sys/block/ublkb0/inflight").ok();
            let has_ended = open.try_wait().unwrap().is_some();
            (has_ended || in_flight?.split_whitespace().next() != Some("0")).then_some(())
        });
        assert!(kill_all(victims) > 0);
        if !eventually("`open` ends", || open.try_wait().unwrap()).success() {
            assert_nothing_is_left(&lab);
        }
        bring_back(&lab);
        lab.run("ublk-crypt close v");
    }
    remove_slow_store(&lab);
}

/// Old kernels scan for partitions as the disk starts, unless a device filter is there until the end.
#[test]
#[ignore = "runs in the guest"]
fn the_servers_death_just_as_its_disk_starts_leaves_nothing() {
    let lab = lab_with_slow_store(20);
    for _ in 0..12 {
        // Two calls make the filter, and the third makes the ring for the command that starts the disk.
        if interrupt(&lab, OPEN, &["server"], "bpf", 2).expect("there is a filter") {
            bring_back(&lab);
            lab.run("ublk-crypt close v");
        }
        assert_nothing_is_left(&lab);
    }
    remove_slow_store(&lab);
}

#[test]
#[ignore = "runs in the guest"]
fn close_without_a_keeper_ends_if_the_server_dies_under_its_flush() {
    let lab = lab_with_slow_store(0);
    for is_reopened in [true, false] {
        lab.run(OPEN);
        lab.kill("v", "keeper");
        lab.run("dmsetup suspend --nolockfs --noflush slow");
        // A pipe, since whoever waits for the output must not be held up either.
        let mut close = lab.command("ublk-crypt close v 2>&1 | cat >said").spawn().unwrap();
        lab.run("await sh -c 'cat /proc/[0-9]*/task/*/stack | grep blkdev_fsync'");
        assert_eq!(kill_all(&["server"]), 1);
        lab.run("dmsetup resume slow");
        assert!(!eventually("`close` ends", || close.try_wait().unwrap()).success());
        lab.run("grep 'has no server' said");
        if is_reopened {
            bring_back(&lab);
            lab.run("ublk-crypt close v");
        } else {
            lab.outcome("ublk-crypt close --force v");
        }
        assert_nothing_is_left(&lab);
        lab.run("await fails pgrep -f '^ublk-crypt close'");
    }
    remove_slow_store(&lab);
}
