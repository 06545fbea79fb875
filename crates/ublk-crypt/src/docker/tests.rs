//! The engines' habits, through the plugin's socket.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::net::Shutdown;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::Arc;
use std::thread;
use std::time::SystemTime;

use serde_json::{Value, json};

use super::engine::Engine;
use super::keys::Keys;
use super::plugin::{Plugin, Policy};
use super::reconcile::Activity;
use super::server::accept;
use super::users::PODMAN as PODMAN_ID;
use crate::daemon::State;
use crate::volumes::Label;
use crate::volumes::test_host::TestHost;

/// The headers that each caller sends.
const DOCKER: &str = "Accept: application/vnd.docker.plugins.v1.2+json\r\n";
const PODMAN: &str = "Content-Type: application/vnd.docker.plugins.v1.1+json\r\n";
const ADMIN: &str = "";

struct Served {
    host: Arc<TestHost>,
    plugin: Arc<Plugin>,
}

fn v() -> Label {
    "v".parse().unwrap()
}

impl Served {
    /// With the volume `v`.
    fn new(creator: &str) -> Self {
        let host = TestHost::new();
        host.shell("mkdir keys; printf prod >keys/prod");
        let keys = Keys { folder: host.path("keys"), credentials: host.path("credentials") };
        let (users, names) = (host.path("users"), host.path("names"));
        let plugin = Plugin::new(host.catalog(), keys, users, names, Policy::default());
        let served = Self { plugin: Arc::new(plugin.unwrap()), host };
        let listener = UnixListener::bind(served.host.path("socket")).unwrap();
        let plugin = served.plugin.clone();
        thread::spawn(move || accept(plugin, listener));
        served.call(creator, "Create", "").unwrap();
        served
    }

    fn send(&self, caller: &str, method: &str, id: &str) -> UnixStream {
        let (uid, gid) = (nix::unistd::geteuid().to_string(), nix::unistd::getegid().to_string());
        let options = json!({ "key": "prod", "size": "16M", "uid": uid, "gid": gid });
        let body = json!({ "Name": "v", "ID": id, "Opts": options }).to_string();
        let head = format!("POST /VolumeDriver.{method} HTTP/1.0\r\n{caller}");
        let mut socket = UnixStream::connect(self.host.path("socket")).unwrap();
        write!(socket, "{head}Content-Length: {}\r\n\r\n{body}", body.len()).unwrap();
        socket
    }

    fn call(&self, caller: &str, method: &str, id: &str) -> Result<Value, String> {
        reply(self.send(caller, method, id))
    }

    fn lists(&self, caller: &str) -> bool {
        self.call(caller, "List", "").unwrap()["Volumes"][0]["Name"] == "v"
    }

    fn key_service(&self) -> UnixListener {
        fs::remove_file(self.host.path("keys/prod")).unwrap();
        UnixListener::bind(self.host.path("keys/prod")).unwrap()
    }

    /// As if the last call had been long ago.
    fn reconcile_later(&self, activity: &mut Activity) {
        File::open(self.host.path("users/v"))
            .unwrap()
            .set_modified(SystemTime::UNIX_EPOCH)
            .unwrap();
        self.plugin.reconcile(activity).unwrap();
    }
}

fn reply(socket: UnixStream) -> Result<Value, String> {
    let response = std::io::read_to_string(socket).unwrap();
    let (head, reply) = response.split_once("\r\n\r\n").unwrap();
    let reply: Value = serde_json::from_str(reply).unwrap();
    if head.contains(" 200 ") { Ok(reply) } else { Err(reply["Err"].as_str().unwrap().to_owned()) }
}

#[test]
fn a_damaged_volume_never_passes_for_a_free_name() {
    let served = Served::new(DOCKER);
    served.call(DOCKER, "Mount", "a").unwrap();
    for damage in [": >volume.json", r#"echo '{"version":2}' >volume.json"#, "rm volume.json"] {
        served.host.shell(&format!("cd volumes/v; {damage}"));
        let status = &served.call(DOCKER, "Get", "").unwrap()["Volume"]["Status"];
        assert!(status["error"].as_str().unwrap().contains("volume.json"));
        assert!(served.lists(DOCKER) && served.call(DOCKER, "Path", "").is_ok());
        for method in ["Mount", "Create", "Remove"] {
            assert!(served.call(DOCKER, method, "b").unwrap_err().contains("volume.json"));
        }
    }
    served.call(DOCKER, "Unmount", "a").unwrap();
    assert!(served.host.is_idle() && served.host.path("volumes/v/volume.luks").exists());
    served.host.shell("rm -r volumes/v");
    served.call(DOCKER, "Remove", "").unwrap();
    assert_eq!(served.call(DOCKER, "Get", "").unwrap_err(), "no such volume: v");
}

#[test]
fn either_engine_uses_a_volume_and_only_its_owner_removes_it() {
    for (owner, other) in [(DOCKER, PODMAN), (PODMAN, DOCKER)] {
        let served = Served::new(owner);
        for method in ["Get", "Create", "Mount", "Unmount"] {
            served.call(other, method, "a").unwrap();
        }
        assert!(served.lists(owner) && served.lists(ADMIN) && !served.lists(other));
        assert!(served.call(other, "Remove", "").unwrap_err().contains("belongs to"));
        served.call(owner, "Remove", "").unwrap();
    }
}

#[test]
fn a_volume_with_no_owner_goes_to_its_first_user_until_it_is_assigned() {
    let served = Served::new(ADMIN);
    for engine in [PODMAN, DOCKER] {
        served.call(engine, "Mount", "a").and(served.call(engine, "Unmount", "a")).unwrap();
    }
    assert!(served.lists(DOCKER) && served.lists(PODMAN));
    assert!(served.call(DOCKER, "Remove", "").unwrap_err().contains("belongs to podman"));
    served.plugin.assign(&v(), Engine::Docker).unwrap();
    served.call(PODMAN, "Mount", PODMAN_ID).unwrap();
    assert!(served.call(DOCKER, "Remove", "").unwrap_err().contains("in use"));
    served.call(PODMAN, "Unmount", PODMAN_ID).unwrap();
    served.call(DOCKER, "Remove", "").unwrap();
}

#[test]
fn a_key_may_come_from_a_socket_that_is_told_the_volume() {
    let served = Served::new(DOCKER);
    let service = served.key_service();
    let mount_with = |key: &str| {
        let call = served.send(DOCKER, "Mount", "a");
        let (mut client, address) = service.accept().unwrap();
        assert!(address.as_abstract_name().unwrap().ends_with(b"/cryptsetup/v"));
        client.write_all(key.as_bytes()).unwrap();
        client.shutdown(Shutdown::Both).unwrap();
        reply(call)
    };
    assert!(mount_with("").unwrap_err().contains("keys/prod: the key is empty"));
    assert!(mount_with("prod\n").unwrap_err().contains("no key available"));
    mount_with("prod").unwrap();
    // An unlocked volume needs no key.
    drop(service);
    served.call(DOCKER, "Mount", "b").unwrap();

    // A service that is down has not lost the key.
    served.host.shell("printf next >keys/next");
    let error = served.plugin.rekey(&v(), "next".parse().unwrap()).unwrap_err();
    assert!(error.to_string().contains("keys/prod"), "{error}");
}

#[test]
fn a_mount_that_the_engine_gave_up_on_is_undone() {
    let served = Served::new(PODMAN);
    let service = served.key_service();
    let mut call = served.send(PODMAN, "Mount", PODMAN_ID);
    let mut client = service.accept().unwrap().0;
    call.shutdown(Shutdown::Write).unwrap();
    assert_eq!(call.read(&mut [0]).unwrap(), 0);
    // One thread serves all connections, so by this reply it is done with the last.
    served.call(PODMAN, "Get", "").unwrap();
    client.write_all(b"prod").and(client.shutdown(Shutdown::Both)).unwrap();
    drop(served.plugin.catalog.lock(&v()).unwrap());
    assert!(served.host.is_idle());
    assert!(served.host.kernel().steps.contains(&"open volume-v".into()));
}

#[test]
fn mounts_are_counted_for_docker_and_not_for_podman() {
    let served = Served::new(DOCKER);
    for (engine, id, unmounts) in [(DOCKER, "a", 2), (PODMAN, PODMAN_ID, 1)] {
        served.call(engine, "Mount", id).and(served.call(engine, "Mount", id)).unwrap();
        for _ in 0..unmounts {
            assert!(!served.host.is_idle());
            served.call(engine, "Unmount", id).unwrap();
        }
        assert!(served.host.is_idle());
    }
}

#[test]
fn a_volume_is_revived_while_it_is_used_and_locked_when_its_unmount_never_comes() {
    let served = Served::new(DOCKER);
    let (host, activity) = (&served.host, &mut Activity::new());
    served.call(DOCKER, "Mount", "a").unwrap();
    let device = served.plugin.catalog.device(&v()).unwrap().unwrap();
    host.kernel().mounts.insert("/in/container".into(), device.number.unwrap());
    host.kernel().devices.get_mut(&device.name).unwrap().state = State::Dead;
    served.reconcile_later(activity);
    served.reconcile_later(activity);
    assert_eq!(host.kernel().devices[&device.name].state, State::Active);

    host.kernel().mounts.retain(|place, _| !place.starts_with("/in"));
    host.kernel().devices.get_mut(&device.name).unwrap().requests += 1;
    served.reconcile_later(activity);
    assert!(!host.is_idle());
    served.reconcile_later(activity);
    assert!(host.is_idle());
}

#[test]
fn a_volume_stays_unlocked_while_its_containers_other_volumes_may_be_mounting() {
    let (served, mut activity) = (Served::new(DOCKER), Activity::new());
    served.call(DOCKER, "Mount", "slow").unwrap();
    let a_minute_ago = SystemTime::now() - std::time::Duration::from_secs(60);
    File::open(served.host.path("users/v")).unwrap().set_modified(a_minute_ago).unwrap();
    (0..2).for_each(|_| served.plugin.reconcile(&mut activity).unwrap());
    assert!(served.host.path("users/v").exists());
}

#[test]
fn what_a_killed_mount_or_unmount_left_unlocked_is_locked_again() {
    let served = Served::new(DOCKER);
    for nth in 1..8 {
        assert!(served.host.kill_at(nth, || {
            served.plugin.mount(&v(), PODMAN_ID, None, &|| true).unwrap();
            served.plugin.unmount(&v(), PODMAN_ID).unwrap();
        }));
        served.reconcile_later(&mut Activity::new());
        assert!(served.host.is_idle(), "{nth}");
    }
}

#[test]
fn a_snapshot_belongs_to_the_same_engine_and_says_when_it_lacked_the_key() {
    let served = Served::new(PODMAN);
    let snapshot = |name: &str, new_name: &str| {
        served.plugin.snapshot(&name.parse().unwrap(), &new_name.parse().unwrap())
    };
    assert_eq!(snapshot("v", "a").unwrap(), None);
    served.host.shell("rm keys/prod");
    assert_eq!(snapshot("v", "z").unwrap().as_deref(), Some("prod"));
    for (name, new_name, cause) in
        [("v", "v", "exists"), ("a", "v", "exists"), ("b", "c", "no such")]
    {
        assert!(snapshot(name, new_name).unwrap_err().to_string().contains(cause));
    }
    assert_eq!(served.plugin.list(Some(Engine::Podman)).unwrap().len(), 3);
    assert!(served.plugin.list(Some(Engine::Docker)).unwrap().is_empty());
}

#[test]
fn a_volume_whose_filesystem_is_not_mounted_keeps_its_name_and_does_not_mount() {
    for is_of_earlier_release in [false, true] {
        let served = Served::new(DOCKER);
        if is_of_earlier_release {
            served.host.shell("rm names/v");
            served.plugin.learn_names().unwrap();
        }
        let (folder, elsewhere) = (served.plugin.catalog.folder(&v()), served.host.path("away"));
        fs::rename(&folder, &elsewhere).unwrap();
        assert!(served.call(DOCKER, "Get", "").is_ok() && served.lists(DOCKER));
        for method in ["Mount", "Create"] {
            assert!(served.call(DOCKER, method, "a").unwrap_err().contains("is missing"));
        }
        fs::rename(&elsewhere, &folder).unwrap();
        served
            .call(DOCKER, "Mount", "a")
            .and_then(|_| served.call(DOCKER, "Unmount", "a"))
            .unwrap();

        fs::rename(&folder, &elsewhere).unwrap();
        served.call(DOCKER, "Remove", "").unwrap();
        assert!(served.call(DOCKER, "Get", "").unwrap_err().contains("no such volume"));
    }
}
