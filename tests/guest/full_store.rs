//! A VM's disk on a filesystem that fills up.

use std::time::Duration;

use testkit::{Client, Io, eventually, noise};

use crate::lab;

const WRITES: usize = 40;
const LEN: usize = 16 << 10;

#[test]
#[ignore = "runs in the guest"]
fn writes_wait_for_space_while_reads_are_served() {
    for mount in [
        "mount -t tmpfs -o size=12M tmpfs small",
        "truncate -s 16M outer; mkfs.ext4 -q -m0 -b 4096 outer; mount outer small",
    ] {
        let lab = lab();
        lab.run(&format!(
            "mkdir small; {mount}; format small/image 64M; ublk-crypt open small/image v -d key --vhost-user socket --queue-depth 8"
        ));
        let mut client = Client::new(&lab.path("socket"));
        let data = noise(1, WRITES * LEN);
        assert!(client.write(0, &[1; 4096]));
        let fill_and_write = |client: &mut Client, start: usize| {
            lab.run("fails dd if=/dev/zero of=small/filler bs=64k; sync");
            client.memory()[LEN..][..data.len()].copy_from_slice(&data);
            (0..WRITES).for_each(|n| {
                client.start(Io::Write, (start + n * LEN) as u64, LEN + n * LEN, LEN)
            });
            let mut ended = Vec::new();
            eventually("status says why", || {
                let _ = client.wait_for(Duration::from_millis(50), &mut ended);
                lab.status("v")["reason"].as_str()?.contains("wait for space").then_some(())
            });
            ended
        };

        // More writes wait than the queue has room for.
        let mut ended = fill_and_write(&mut client, 1 << 20);
        lab.run("ublk-crypt refresh v");
        lab.kill("v", "server");
        client.start(Io::Read, 0, 0, 4096);
        while !ended.contains(&(0, true)) {
            client.wait(&mut ended).unwrap();
        }
        assert!(ended.len() < 20 && client.memory()[..4096] == [1; 4096]);
        lab.run("rm small/filler");
        while ended.len() <= WRITES {
            client.wait(&mut ended).unwrap();
        }
        assert!(ended.iter().all(|&(_, succeeded)| succeeded) && client.request(Io::Flush, 0, 0));
        assert!(client.read(1 << 20, data.len()).unwrap() == data, "{mount}");
        eventually("the reason goes", || {
            (!lab.status("v")["reason"].to_string().contains("wait")).then_some(())
        });

        fill_and_write(&mut client, 32 << 20);
        lab.run("timeout 60 ublk-crypt close --force v");
    }
}
