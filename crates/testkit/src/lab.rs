//! A scratch folder in which to run commands as a user would type them.

use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::Value;
use tempfile::TempDir;

/// Shell functions that every script may use. The file `key` holds the passphrase.
const PRELUDE: &str = r#"
set -eu -o pipefail
QUICK='-q --pbkdf pbkdf2 --pbkdf-force-iterations 1000'
# format FILE SIZE [OPTION...]: a new volume with SIZE bytes of data.
format() { truncate -s "$2" "$1"; truncate -s +2M "$1"; cryptsetup luksFormat $QUICK -d key --offset 4096 "$1" "${@:3}" >/dev/null; }
# encrypt FILE HEADER [OPTION...] and decrypt FILE HEADER: in place, by cryptsetup alone.
encrypt() { cryptsetup reencrypt --encrypt $QUICK -d key --disable-locks --force-offline-reencrypt --header "$2" "$1" "${@:3}" >/dev/null; }
decrypt() { cryptsetup reencrypt --decrypt -q -d key --disable-locks --force-offline-reencrypt --header "$2" "$1" >/dev/null; }
# await COMMAND...: tries until it succeeds, for two minutes at most.
await() { local end=$((SECONDS + 120)); until "$@" >/dev/null 2>&1; do [ $SECONDS -lt $end ] || { "$@"; return; }; sleep 0.2; done; }
# fails COMMAND...: unlike `!`, this stops the script if the command succeeds.
fails() { if "$@"; then echo "should have failed: $*" >&2; return 1; fi; }
"#;

/// The `ublk-crypt` that was built with the running test or benchmark.
pub fn program() -> PathBuf {
    let own = std::env::current_exe().expect("/proc is mounted");
    let mut candidates = own.ancestors().skip(1).take(2).map(|folder| folder.join("ublk-crypt"));
    candidates
        .find(|path| path.is_file())
        .expect("ublk-crypt is not built; run `cargo build --release`")
}

#[derive(Debug)]
pub struct Outcome {
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
}

/// Has its own runtime directory, and closes what is still open when dropped.
pub struct Lab(TempDir);

impl Lab {
    pub fn within(parent: &Path) -> Result<Self> {
        let folder = tempfile::Builder::new().prefix("ublk-crypt.").tempdir_in(parent);
        let lab =
            Self(folder.with_context(|| format!("cannot make a folder in {}", parent.display()))?);
        std::fs::write(lab.path("key"), "correct horse")?;
        Ok(lab)
    }

    pub fn on_disk() -> Self {
        Self::within("/var/tmp".as_ref()).unwrap()
    }

    pub fn in_memory() -> Self {
        Self::within("/dev/shm".as_ref()).unwrap()
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn command(&self, script: &str) -> Command {
        let inherited = std::env::var_os("PATH").unwrap_or_default();
        let own = program().parent().map(Path::to_owned);
        let folders =
            own.into_iter().chain(std::env::split_paths(&inherited)).chain(["/usr/sbin".into()]);
        let mut command = Command::new("bash");
        command
            .args(["-c", &format!("{PRELUDE}{script}")])
            .current_dir(self.0.path())
            .stdin(Stdio::null());
        command.env("PATH", std::env::join_paths(folders).expect("no folder has a colon"));
        command.env("UBLK_CRYPT_RUNTIME_DIR", self.path("run")).env("LC_ALL", "C");
        command
    }

    pub fn outcome(&self, script: &str) -> Outcome {
        let output = self.command(script).output().expect("bash runs");
        let [stdout, stderr] = [output.stdout, output.stderr]
            .map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
        Outcome {
            code: output
                .status
                .code()
                .or(output.status.signal().map(|signal| 128 + signal))
                .unwrap_or(-1),
            stdout,
            stderr,
        }
    }

    /// The script's output, trimmed.
    pub fn try_run(&self, script: &str) -> Result<String> {
        let Outcome { code, stdout, stderr } = self.outcome(script);
        ensure!(code == 0, "`{script}` exited with {code}:\n{stdout}{stderr}");
        Ok(stdout.trim().to_owned())
    }

    #[track_caller]
    pub fn run(&self, script: &str) -> String {
        match self.try_run(script) {
            Ok(output) => output,
            Err(error) => panic!("{error}"),
        }
    }

    /// Asserts the exit code, and a single line of error that names the cause.
    #[track_caller]
    pub fn refuses(&self, script: &str, code: i32, cause: &str) {
        let outcome = self.outcome(script);
        let clear = outcome.stderr.lines().count() == 1 && outcome.stderr.contains(cause);
        assert!(
            outcome.code == code && clear,
            "`{script}` should exit with {code}, naming {cause:?}: {outcome:?}"
        );
    }

    #[track_caller]
    pub fn json(&self, script: &str) -> Value {
        serde_json::from_str(&self.run(script)).expect("the output is JSON")
    }

    #[track_caller]
    pub fn status(&self, name: &str) -> Value {
        self.json(&format!("ublk-crypt status {name} --json"))
    }

    /// `role` is `keeper` or `server`.
    #[track_caller]
    pub fn pid(&self, name: &str, role: &str) -> i32 {
        crate::eventually(&format!("{name} has a {role}"), || {
            self.status(name)[format!("{role}_pid")].as_i64()
        }) as i32
    }

    /// Kills one of a volume's processes, and returns once `status` no longer shows it.
    #[track_caller]
    pub fn kill(&self, name: &str, role: &str) {
        self.end(name, role, Signal::SIGKILL)
    }

    /// The same, as if by a fault of its own.
    #[track_caller]
    pub fn crash(&self, name: &str, role: &str) {
        self.end(name, role, Signal::SIGABRT)
    }

    #[track_caller]
    fn end(&self, name: &str, role: &str, signal: Signal) {
        let pid = self.pid(name, role);
        kill(Pid::from_raw(pid), signal).expect("the process is ours");
        crate::eventually("the process is gone", || {
            (self.status(name)[format!("{role}_pid")] != pid).then_some(())
        });
    }

    #[track_caller]
    pub fn await_state(&self, name: &str, state: &str) -> Value {
        crate::eventually(&format!("{name} is {state}"), || {
            Some(self.status(name)).filter(|status| status["state"] == state)
        })
    }

    /// Asserts that a volume's processes do not run at all for a second, once they have settled.
    #[track_caller]
    pub fn assert_idle(&self, name: &str) {
        let tasks =
            format!("/proc/{{{},{}}}/task/*", self.pid(name, "keeper"), self.pid(name, "server"));
        let script = format!(
            "cpu() {{ cat {tasks}/schedstat; }}; before=$(cpu); sleep 1; [ \"$before\" = \"$(cpu)\" ]"
        );
        crate::eventually("the volume is idle", || self.try_run(&script).ok());
    }

    #[track_caller]
    pub fn read(&self, name: &str) -> Vec<u8> {
        std::fs::read(self.path(name)).unwrap()
    }

    #[track_caller]
    pub fn write(&self, name: &str, bytes: impl AsRef<[u8]>) {
        std::fs::write(self.path(name), bytes).unwrap();
    }
}

impl Drop for Lab {
    fn drop(&mut self) {
        self.outcome(
            r#"findmnt -rno TARGET | { grep "^$PWD/" || true; } | sort -r | xargs -r umount -l || true
            for folder in run/*/; do [ ! -d "$folder" ] || ublk-crypt close --force "$(basename "$folder")" || true; done"#,
        );
    }
}
