//! Images on a real NFS server, with two clients that each have a network namespace.

use testkit::migration::*;
use testkit::raw_guest::*;
use testkit::{Lab, eventually, noise};

use crate::lab;

/// The folder `share` is mounted on `a` and `b`, and with local locks on `local`.
const SET_UP: &str = r#"
ip link set lo up; modprobe -a nfsd veth; mkdir share local; mount -t nfsd nfsd /proc/fs/nfsd
rpcbind; exportfs -o rw,no_root_squash,no_subtree_check,insecure,fsid=0 "*:$PWD/share"; rpc.mountd
rpc.nfsd --lease-time 10 --grace-time 10 4
subnet=0
for host in a b; do
    net=10.0.$((++subnet)); mkdir $host; ip netns add $host
    ip link add to-$host type veth peer name eth0 netns $host; ip addr add $net.1/24 dev to-$host; ip link set to-$host up
    ip -n $host addr add $net.2/24 dev eth0; ip -n $host link set eth0 up
    nsenter --net=/run/netns/$host unshare --uts sh -ec "busybox hostname $host; mount -t nfs -o vers=4.2,timeo=20 $net.1:/ $host"
done
mount -t nfs -o vers=3,nolock 127.0.0.1:$PWD/share local"#;

#[test]
#[ignore = "runs in the guest"]
fn two_clients_share_images_safely() {
    let lab = lab();
    lab.outcome(&format!("{{ {SET_UP}; }} >log 2>&1; touch ready"));
    lab.run("test -e ready || cat log /absent");
    a_key_is_added_to_an_open_volume(&lab);
    a_vm_migrates_there_and_back(&lab);
    local_locks_are_named(&lab);
    a_host_whose_lease_has_lapsed_never_writes_again(&lab);
    lab.run("umount a b local; rpc.nfsd 0; exportfs -ua; pkill -x 'rpc.mountd|rpcbind'; ip -all netns delete");
}

fn a_key_is_added_to_an_open_volume(lab: &Lab) {
    lab.write("data", noise(1, 1 << 20));
    lab.run("format a/image 1M; dd if=data of=$(ublk-crypt open a/image v -d key) bs=64k oflag=direct conv=fsync");
    lab.refuses("ublk-crypt open b/image w -d key", 5, "in use");
    lab.refuses("ublk-crypt luksFormat $QUICK -d key b/image", 5, "in use");
    lab.run(
        "echo second >second; timeout 60 ublk-crypt luksAddKey $QUICK -d key a/image second
         echo third >third; cryptsetup luksAddKey --disable-locks $QUICK -d key b/image third
         ublk-crypt suspend v; ublk-crypt resume v -d second; ublk-crypt snapshot v b/copy",
    );
    lab.kill("v", "server");
    assert!(lab.await_state("v", "active")["reason"].is_null());
    lab.run(
        "cmp data /dev/ublk-crypt/v; ublk-crypt close v
         for image in b/image a/copy; do ublk-crypt export $image - -d third | cmp - data; done",
    );
}

fn a_vm_migrates_there_and_back(lab: &Lab) {
    lab.run("ublk-crypt open a/image v -d key --vhost-user socket");
    let mut source = RawGuest::connect(lab, 1, LOG_ALL);
    assert!(source.await_used(0, begin_write(&source, 1)));
    lab.run("ublk-crypt open b/image w -d key --vhost-user far --incoming");
    let mut destination = RawGuest::connect_to(&lab.path("far"), 1, LOG_ALL);
    let done = begin_write(&destination, 2);
    assert_waits(lab, "w", &destination, done);
    start_logging(&source);
    assert_reads(&source, 1);
    source.pause();
    assert!(destination.await_used(0, done));
    lab.refuses("ublk-crypt snapshot v copy", 5, "not the one that writes");

    drop(source);
    start_logging(&destination);
    destination.pause();
    assert_reads(&RawGuest::connect(lab, 1, LOG_ALL), 2);
    drop(destination);
    assert!(lab.status("v")["reason"].is_null() && lab.status("w")["reason"].is_null());
    lab.run("await ublk-crypt close v; await ublk-crypt close w");
}

fn local_locks_are_named(lab: &Lab) {
    lab.refuses("ublk-crypt open local/image v -d key --vhost-user socket --incoming", 1, "nolock");
    lab.refuses("ublk-crypt open local/image v -d key --vhost-user socket", 0, "nolock");
    eventually("status names them", || {
        lab.status("v")["reason"].as_str()?.contains("nolock").then_some(())
    });
    lab.run("ublk-crypt close v");
}

/// One volume learns of it from its next server, and the other from its next write.
fn a_host_whose_lease_has_lapsed_never_writes_again(lab: &Lab) {
    lab.run(
        "for image in image copy; do ublk-crypt open a/$image a-$image -d key; done; ip link set to-a down
         for image in image copy; do
             await ublk-crypt open b/$image b-$image -d key; dd if=data of=/dev/ublk-crypt/b-$image bs=1M oflag=direct
         done
         ip link set to-a up; await ls a",
    );
    lab.kill("a-image", "server");
    for image in ["image", "copy"] {
        lab.run(&format!(
            "fails dd if=/dev/zero of=/dev/ublk-crypt/a-{image} bs=4k count=1 oflag=direct"
        ));
        let reason = &lab.await_state(&format!("a-{image}"), "failed")["reason"];
        assert!(reason.as_str().unwrap().contains("took back its locks"), "{reason}");
        lab.run(&format!(
            "ublk-crypt close a-{image} || true; test ! -e run/a-{image}; ublk-crypt close b-{image}
             ublk-crypt export a/{image} - -d key | cmp - data"
        ));
    }
}
