//! Volumes that another version opened. `ublk-crypt-0.1.0` is the real program of the first release.

use testkit::{Lab, Model};

use crate::{connect, serve};

fn opened_by_the_first_release(options: &str) -> Lab {
    let lab = Lab::on_disk();
    lab.run(&format!(
        "type -P ublk-crypt-0.1.0 || {{ echo run scripts/first-release >&2; false; }}
         truncate -s 32M image; cryptsetup luksFormat $QUICK -d key image {options}
         ublk-crypt-0.1.0 open image v -d key --vhost-user socket {options}; grep -q '^.1,' run/v/record.json"
    ));
    lab
}

#[test]
fn a_volume_of_the_first_release_is_shown_commanded_and_refreshed_under_load() {
    let lab = opened_by_the_first_release("");
    let mut client = connect(&lab);
    Model::new(&mut client).during(&mut client, |progress| {
        let (theirs, ours) = (lab.json("ublk-crypt-0.1.0 status v --json"), lab.status("v"));
        for (field, value) in theirs.as_object().unwrap() {
            assert_eq!(ours[field], *value, "{field}");
        }
        lab.refuses("ublk-crypt close v", 5, "in use");
        lab.run("ublk-crypt suspend v; ublk-crypt resume v -d key; ublk-crypt stats v");
        progress.await_more();
        lab.run("ublk-crypt refresh v --poll 7; grep -q '^.2,' run/v/record.json");
        assert_eq!(lab.pid("v", "keeper"), theirs["keeper_pid"]);
        progress.await_more();
        // The key that was handed over starts the next server too.
        lab.kill("v", "server");
    });
    let status = lab.await_state("v", "active");
    assert!(status["poll"] == 7 && status["restarts"] == 1, "{status}");
    client.replace_memory().unwrap();
    drop(client);
    lab.run("ublk-crypt close v; test ! -e socket; test ! -e run/v");
}

#[test]
fn a_volume_of_the_first_release_is_closed_in_any_state() {
    for state in ["idle", "suspended", "unsupervised", "dead"] {
        let lab = opened_by_the_first_release("");
        let mut client = connect(&lab);
        assert!(client.write(0, &[1; 4096]));
        let mut client = Some(client);
        match state {
            "idle" => client = None,
            "suspended" => drop(lab.run("ublk-crypt suspend v; ublk-crypt refresh v")),
            _ => lab.kill("v", "keeper"),
        }
        if state == "dead" {
            lab.kill("v", "server");
            lab.refuses("ublk-crypt import -q key image -d key", 5, "in use by v");
        }
        let force = if client.is_some() { "--force" } else { "" };
        lab.run(&format!(
            "ublk-crypt close v {force}; test ! -e run/v; ublk-crypt export image out -d key"
        ));
        assert_eq!(lab.read("out")[..4096], [1; 4096], "{state}");
    }
}

#[test]
fn the_first_releases_key_is_taken_over_only_if_the_header_can_check_it() {
    let lab = opened_by_the_first_release("--header header");
    lab.refuses("mv header away; ublk-crypt refresh v", 4, "does not exist");
    lab.run("grep -q '^.1,' run/v/record.json; mv away header; ublk-crypt refresh v");
}

#[test]
fn a_later_versions_record_is_read_as_far_as_it_can_be() {
    let lab = Lab::in_memory();
    serve(&lab, "1M", "");
    lab.run(r#"await grep Active run/v/record.json; sed -i 's/^.2,{/[3,{"novel":1,/' run/v/record.json"#);
    assert_eq!(lab.status("v")["state"], "active");
    lab.run("ublk-crypt refresh v");
    lab.kill("v", "keeper");
    lab.await_state("v", "dead");
    lab.run(
        "cp run/v/record.json saved; sed -i 's/^.2,/[3,/; s/VhostUser/Novel/' run/v/record.json",
    );
    lab.refuses("ublk-crypt import -q key image -d key", 1, "of format 3");
    lab.refuses("ublk-crypt status", 0, "of format 3");
    lab.run("cp saved run/v/record.json");
}
