//! The CSI driver without a cluster: csi-sanity, and what that does not try.

use std::collections::HashMap;
use std::os::unix::net::UnixStream;
use std::process::Child;

use testkit::Lab;
use tonic::client::Grpc;
use tonic::transport::Endpoint;
use tonic::{Code, Request, Status};
use ublk_crypt_csi::proto::volume_capability::{AccessMode, AccessType, MountVolume};
use ublk_crypt_csi::proto::volume_content_source::{SnapshotSource, Type, VolumeSource};
use ublk_crypt_csi::proto::*;

use crate::{is_old_kernel, lab, under_load};

/// The bytes of the lab's file `key`.
const KEY: &str = "correct horse";
const MIB: i64 = 1 << 20;
/// No volume, device or mount is left.
const NOTHING_LEFT: &str = r#"[ -z "$(find data/*/ state/*/*/ run/ -mindepth 1 ! -name .keyslot-memory)" ]; fails grep "$PWD/[^d]" /proc/mounts"#;

/// Killed when dropped.
struct Driver<'a> {
    lab: &'a Lab,
    process: Child,
    capability: VolumeCapability,
}

fn strings<const N: usize>(pairs: [(&str, &str); N]) -> HashMap<String, String> {
    pairs.into_iter().map(|(name, value)| (name.into(), value.into())).collect()
}

fn secret(key: Option<&str>) -> HashMap<String, String> {
    key.map(|key| strings([("key", key)])).unwrap_or_default()
}

fn mebibytes(count: i64) -> Option<CapacityRange> {
    Some(CapacityRange { required_bytes: count * MIB, limit_bytes: 0 })
}

fn mounted(fs: &str, flag: &str) -> Option<AccessType> {
    let (fs_type, mount_flags) = (fs.into(), vec![flag.into()]);
    Some(AccessType::Mount(MountVolume { fs_type, mount_flags, ..Default::default() }))
}

#[track_caller]
fn assert_fails<T>(outcome: Result<T, Status>, code: Code, cause: &str) {
    let status = outcome.err().expect("it should have failed");
    assert!(status.code() == code && status.message().contains(cause), "{status}");
}

impl<'a> Driver<'a> {
    /// `prefix` is a wrapper, or the folder of other programs.
    fn start(lab: &'a Lab, prefix: &str) -> Self {
        let script = format!(
            "mkdir -p run; exec {prefix}ublk-crypt-csi --endpoint unix://$PWD/socket --node-id node --data-dir data \
             --runtime-dir state --kdf-memory 1 --max-inline-size 32M --metrics-address 127.0.0.1:9809 2>>log"
        );
        lab.run("ip link set lo up");
        let access_mode = Some(AccessMode { mode: 1 });
        let capability = VolumeCapability { access_mode, access_type: mounted("", "noatime") };
        let driver = Self { lab, process: lab.command(&script).spawn().unwrap(), capability };
        testkit::eventually("the driver listens", || UnixStream::connect(lab.path("socket")).ok());
        driver
    }

    fn call<Q, A>(&self, method: &str, request: Q) -> Result<A, Status>
    where
        Q: prost::Message + 'static,
        A: prost::Message + Default + 'static,
    {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        runtime.block_on(async {
            let endpoint = Endpoint::try_from(format!("unix://{}", self.path("socket"))).unwrap();
            let mut client = Grpc::new(endpoint.connect_lazy());
            client.ready().await.unwrap();
            let method = format!("/csi.v1.{method}").parse().unwrap();
            let codec = tonic_prost::ProstCodec::default();
            Ok(client.unary(Request::new(request), method, codec).await?.into_inner())
        })
    }

    fn path(&self, name: &str) -> String {
        self.lab.path(name).display().to_string()
    }

    fn create(
        &self,
        id: &str,
        mib: i64,
        source: Option<Type>,
        key: Option<&str>,
    ) -> Result<(), Status> {
        let request = CreateVolumeRequest {
            name: id.into(),
            capacity_range: mebibytes(mib),
            volume_capabilities: vec![self.capability.clone()],
            volume_content_source: Some(VolumeContentSource { r#type: source }),
            secrets: secret(key),
            ..Default::default()
        };
        self.call("Controller/CreateVolume", request)
    }

    fn stage(&self, id: &str, key: Option<&str>) -> Result<(), Status> {
        let request = NodeStageVolumeRequest {
            volume_id: id.into(),
            staging_target_path: self.path("staging"),
            volume_capability: Some(self.capability.clone()),
            secrets: secret(key),
            ..Default::default()
        };
        self.call("Node/NodeStageVolume", request)
    }

    fn publication(&self, id: &str, target: &str) -> NodePublishVolumeRequest {
        NodePublishVolumeRequest {
            volume_id: id.into(),
            target_path: self.path(target),
            volume_capability: Some(self.capability.clone()),
            secrets: secret(Some(KEY)),
            ..Default::default()
        }
    }

    fn publish(&self, id: &str, target: &str, readonly: bool) -> Result<(), Status> {
        let request = NodePublishVolumeRequest { readonly, ..self.publication(id, target) };
        self.call("Node/NodePublishVolume", request)
    }

    fn attach(&self, id: &str, target: &str) {
        self.stage(id, Some(KEY)).and_then(|()| self.publish(id, target, false)).unwrap();
    }

    fn expand(&self, id: &str, mib: i64) -> Result<(), Status> {
        let (volume_id, volume_path, capacity_range) = (id.into(), "any".into(), mebibytes(mib));
        let request = NodeExpandVolumeRequest {
            volume_id,
            volume_path,
            capacity_range,
            ..Default::default()
        };
        self.call("Node/NodeExpandVolume", request)
    }

    fn stats(&self, id: &str, target: &str) -> NodeGetVolumeStatsResponse {
        let (volume_id, volume_path) = (id.into(), self.path(target));
        let request = NodeGetVolumeStatsRequest { volume_id, volume_path, ..Default::default() };
        self.call("Node/NodeGetVolumeStats", request).unwrap()
    }

    fn unpublish(&self, id: &str, target: &str) {
        let request =
            NodeUnpublishVolumeRequest { volume_id: id.into(), target_path: self.path(target) };
        self.call::<_, ()>("Node/NodeUnpublishVolume", request).unwrap();
        assert!(!self.lab.path(target).exists());
    }

    fn unstage(&self, id: &str) -> Result<(), Status> {
        let request = NodeUnstageVolumeRequest {
            volume_id: id.into(),
            staging_target_path: self.path("staging"),
        };
        self.call("Node/NodeUnstageVolume", request)
    }

    fn delete(&self, id: &str) -> Result<(), Status> {
        self.call(
            "Controller/DeleteVolume",
            DeleteVolumeRequest { volume_id: id.into(), ..Default::default() },
        )
    }

    fn remove(&self, id: &str, target: &str) {
        self.unpublish(id, target);
        self.unstage(id).and_then(|()| self.delete(id)).unwrap();
    }
}

impl Drop for Driver<'_> {
    fn drop(&mut self) {
        self.process.kill().and(self.process.wait()).unwrap();
    }
}

#[test]
#[ignore = "runs in the guest"]
fn csi_sanity_passes_for_mounted_and_raw_volumes() {
    let sanity = testkit::program().parent().unwrap().with_file_name("csi-sanity");
    assert!(sanity.exists(), "scripts/test puts {} in place", sanity.display());
    let lab = lab();
    lab.write("secrets", format!("NodeStageVolumeSecret: {{ key: {KEY} }}"));
    let _driver = Driver::start(&lab, "");
    for kind in ["mount", "block"] {
        let report = lab.run(&format!(
            "{} -ginkgo.no-color -csi.endpoint unix://$PWD/socket -csi.secrets secrets -csi.testvolumeaccesstype {kind} \
                 -csi.mountdir $PWD/pods -csi.stagingdir $PWD/staging -csi.testvolumesize {} -csi.testvolumeexpandsize {}
             {NOTHING_LEFT}",
            sanity.display(),
            16 * MIB,
            32 * MIB
        ));
        // It skips whatever the driver does not say that it can do.
        assert!(report.contains("SUCCESS! -- 64 Passed"), "{report}");
    }
}

#[test]
#[ignore = "runs in the guest"]
fn a_bad_key_a_full_node_and_a_kernel_without_ublk_format_nothing() {
    let lab = lab();
    lab.run("mkdir data; mount -t tmpfs -o size=100M none data");
    let driver = Driver::start(&lab, "");
    driver.create("v", 16, None, None).unwrap();
    assert_fails(driver.stage("v", None), Code::InvalidArgument, "entry `key`");
    assert_fails(driver.stage("v", Some("")), Code::InvalidArgument, "empty");
    let room: GetCapacityResponse = driver.call("Controller/GetCapacity", ()).unwrap();
    let room = room.available_capacity / MIB;
    assert_fails(driver.create("large", room + 3, None, None), Code::ResourceExhausted, "no space");
    driver.create("large", room, None, None).and_then(|()| driver.delete("large")).unwrap();
    drop(driver);

    let driver =
        Driver::start(&lab, r#"unshare -m sh -c 'mount -t tmpfs none /dev; exec "$@"' - "#);
    assert_fails(driver.create("other", 16, None, None), Code::ResourceExhausted, "ublk_drv");
    assert_fails(driver.stage("v", Some(KEY)), Code::ResourceExhausted, "ublk_drv");
    lab.run("cmp -n 1M data/volumes/v/volume.luks /dev/zero");
    drop(driver);

    let mut driver = Driver::start(&lab, "");
    driver.capability.access_type = mounted("ext4", "nonsense");
    assert_fails(driver.stage("v", Some(KEY)), Code::Internal, "mount failed");
    lab.run("test ! -e run/csi-v; cp data/volumes/v/volume.luks before; cryptsetup open --test-passphrase before -d key");
    assert_fails(driver.stage("v", Some("correct horse\n")), Code::PermissionDenied, "Secret");
    driver.capability.access_type = mounted("xfs", "");
    assert_fails(
        driver.stage("v", Some(KEY)),
        Code::InvalidArgument,
        "another volume mode or filesystem",
    );
    lab.run("cmp before data/volumes/v/volume.luks; grep stage_volume log; fails grep -r horse log data state run");
}

#[test]
#[ignore = "runs in the guest"]
fn a_volume_in_use_outlives_its_driver_and_is_upgraded_grown_and_copied() {
    let lab = lab();
    let driver = Driver::start(&lab, "");
    driver.create("v", 48, None, Some(KEY)).unwrap();
    lab.run("cryptsetup isLuks --type luks2 data/volumes/v/volume.luks");
    driver.attach("v", "mnt");
    driver.publish("v", "reader", true).unwrap();
    assert_fails(driver.publish("v", "reader", false), Code::AlreadyExists, "another mode");
    lab.run(
        "findmnt -no OPTIONS mnt | grep rw,noatime; echo kept >mnt/file; grep kept reader/file; fails touch reader/file
         mkdir next; cp $(type -P ublk-crypt ublk-crypt-csi) next; echo >>next/ublk-crypt",
    );
    drop(driver);
    under_load(&lab, || {
        let driver = Driver::start(&lab, "next/");
        lab.run("await grep 'v has moved' log");
        for role in ["keeper", "server"] {
            lab.run(&format!("cmp next/ublk-crypt /proc/{}/exe", lab.pid("csi-v", role)));
        }
        match is_old_kernel() {
            true => assert_fails(driver.expand("v", 96), Code::FailedPrecondition, "restarted"),
            false => driver.expand("v", 96).unwrap(),
        }
        let (source_volume_id, name) = ("v".into(), "s".into());
        let request = CreateSnapshotRequest { source_volume_id, name, ..Default::default() };
        driver.call::<_, ()>("Controller/CreateSnapshot", request).unwrap();
    });

    let (server, driver) = (lab.pid("csi-v", "server"), Driver::start(&lab, "next/"));
    assert_eq!(driver.stats("v", "mnt").usage[0].total > 64 * MIB, !is_old_kernel());
    assert_fails(driver.delete("v"), Code::FailedPrecondition, "in use");
    let snapshot = Some(Type::Snapshot(SnapshotSource { snapshot_id: "s".into() }));
    driver.create("restored", 128, snapshot, None).unwrap();
    driver.attach("restored", "copy");
    lab.run("grep kept copy/file; fallocate -l 80M copy/large");
    driver.remove("restored", "copy");
    assert_eq!(lab.pid("csi-v", "server"), server, "it runs this version already");

    let metric = |pattern| {
        lab.run(&format!("curl -sf http://127.0.0.1:9809/metrics >page; grep -E '{pattern}' page"))
    };
    metric(r#"^ublk_crypt_volume_bytes_total.volume="v",op="write". [0-9]{8}"#);
    metric(
        r#"^ublk_crypt_csi_call_seconds_count.method="delete_volume",code="FailedPrecondition". 1"#,
    );
    assert!(!driver.stats("v", "mnt").volume_condition.unwrap().abnormal);
    lab.kill("csi-v", "keeper");
    let condition = driver.stats("v", "mnt").volume_condition.unwrap();
    assert!(condition.abnormal && condition.message.contains("keeper has died"));
    metric(r#"^ublk_crypt_volume_healthy.volume="v". 0"#);
    driver.publish("v", "reader", true).unwrap();
    metric(r#"^ublk_crypt_volume_healthy.volume="v". 1"#);

    driver.unpublish("v", "reader");
    driver.remove("v", "mnt");
    let request = DeleteSnapshotRequest { snapshot_id: "s".into(), ..Default::default() };
    driver.call::<_, ()>("Controller/DeleteSnapshot", request).unwrap();
    lab.run(NOTHING_LEFT);
}

#[test]
#[ignore = "runs in the guest"]
fn a_raw_volume_has_its_whole_size_and_is_never_closed_under_its_node() {
    let lab = lab();
    let mut driver = Driver::start(&lab, "");
    driver.capability.access_type = Some(AccessType::Block(Default::default()));
    driver.create("v", 20, None, None).unwrap();
    // Both calls succeed, or one is told to try again.
    std::thread::scope(|scope| {
        for call in [(); 2].map(|()| scope.spawn(|| driver.stage("v", Some(KEY)))) {
            assert!(call.join().unwrap().err().is_none_or(|it| it.code() == Code::Aborted));
        }
    });
    driver.attach("v", "disk");
    assert_eq!(lab.run("blockdev --getsize64 disk"), (20 * MIB).to_string());
    assert_fails(
        driver.publish("v", "reader", true),
        Code::FailedPrecondition,
        "read-only for one pod",
    );
    assert_fails(driver.unstage("v"), Code::FailedPrecondition, "in use");
    assert_fails(driver.delete("v"), Code::FailedPrecondition, "in use");

    // While it is open, what is written stays in the page cache.
    let holder = std::fs::File::open(lab.path("disk")).unwrap();
    lab.run("dd if=key of=disk");
    let source = Some(Type::Volume(VolumeSource { volume_id: "v".into() }));
    driver.create("clone", 20, source, None).unwrap();
    drop(holder);
    driver
        .stage("clone", Some(KEY))
        .and_then(|()| driver.publish("clone", "reader", true))
        .unwrap();
    lab.run("cmp -n 13 key reader; fails dd if=key of=reader conv=fsync");
    driver.remove("clone", "reader");
    driver.remove("v", "disk");
    lab.run(NOTHING_LEFT);
}

#[test]
#[ignore = "runs in the guest"]
fn nothing_is_published_where_the_driver_cannot_see_kubelets_folder() {
    let lab = lab();
    let driver = Driver::start(&lab, "");
    driver.create("v", 16, None, None).and_then(|()| driver.stage("v", Some(KEY))).unwrap();
    for volume_context in [strings([]), strings([("csi.storage.k8s.io/ephemeral", "true")])] {
        let request =
            NodePublishVolumeRequest { volume_context, ..driver.publication("v", "unseen/mount") };
        let outcome = driver.call::<_, ()>("Node/NodePublishVolume", request);
        assert_fails(outcome, Code::FailedPrecondition, "kubeletDir");
    }
    driver.unstage("v").and_then(|()| driver.delete("v")).unwrap();
    lab.run(&format!("test ! -e unseen; {NOTHING_LEFT}"));
}

#[test]
#[ignore = "runs in the guest"]
fn an_inline_volume_ends_with_its_pod_or_its_key() {
    let lab = lab();
    let publish = |driver: &Driver, id: &str, size: &str| {
        let volume_context = strings([("csi.storage.k8s.io/ephemeral", "true"), ("size", size)]);
        let request = NodePublishVolumeRequest { volume_context, ..driver.publication(id, id) };
        driver.call::<_, ()>("Node/NodePublishVolume", request)
    };
    let driver = Driver::start(&lab, "");
    assert_fails(publish(&driver, "a", "1Gi"), Code::OutOfRange, "at most 32 MiB");
    publish(&driver, "a", "16Mi").and(publish(&driver, "b", "16Mi")).unwrap();
    drop(driver);
    // To `b`, this is a reboot.
    lab.run("echo scratch >a/file; sync a/file; umount b state/inline/mounts/b; ublk-crypt close csi.inline-b; rmdir b");
    let driver = Driver::start(&lab, "");
    publish(&driver, "a", "16Mi").unwrap();
    lab.run(
        "grep scratch a/file; fails grep -r scratch data/inline/a; await test ! -e data/inline/b",
    );
    lab.kill("csi.inline-a", "keeper");
    lab.kill("csi.inline-a", "server");
    driver.unpublish("a", "a");
    lab.run(NOTHING_LEFT);
}

#[test]
#[ignore = "runs in the guest"]
fn a_first_staging_that_is_killed_with_its_draft_open_is_finished_by_repeating_it() {
    let lab = lab();
    lab.run("mkdir traps; printf '#!/bin/sh\\nkill -9 $PPID' >traps/mkfs.ext4; chmod +x traps/*");
    let doomed = Driver::start(&lab, "env PATH=$PWD/traps:$PATH ");
    doomed.create("v", 16, None, None).unwrap();
    assert!(doomed.stage("v", Some(KEY)).is_err() && lab.path("run/csi.draft-v").exists());
    drop(doomed);
    let driver = Driver::start(&lab, "");
    lab.run("await test ! -e data/volumes/.draft-v");
    driver.attach("v", "pod");
    lab.run("touch pod/file");
    driver.remove("v", "pod");
    lab.run(NOTHING_LEFT);
}
