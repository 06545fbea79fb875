//! The command line's own behaviour. Having this test also makes Cargo build the program.

use std::process::{Command, Output};

fn run(arguments: &[&str]) -> Output {
    Command::new(env!("CARGO_BIN_EXE_ublk-crypt")).args(arguments).output().unwrap()
}

#[test]
fn a_bad_argument_is_one_line_and_exit_1() {
    for (arguments, cause) in [
        (&[][..], "name a command"),
        (&["opn"], "'opn'"),
        (&["open", "disk"], "<NAME>"),
        (&["open", "disk", "../x"], "a name is"),
        (&["open", "disk", "x", "--queues", "0"], "--queues"),
        (&["open", "disk", "x", "--cpus", "1000"], "CPU 1000"),
        (&["open", "disk", "x", "--type", "plain"], "'plain'"),
    ] {
        let output = run(arguments);
        let error = String::from_utf8(output.stderr).unwrap();
        assert!(
            output.status.code() == Some(1) && error.lines().count() == 1 && error.contains(cause),
            "{arguments:?}: {error}"
        );
    }
}

#[test]
fn help_has_examples() {
    for arguments in
        [&["--help"][..], &["open", "--help"], &["help", "export"], &["help", "-t", "crypt"]]
    {
        let output = run(arguments);
        assert!(
            output.status.success()
                && String::from_utf8(output.stdout).unwrap().contains("Example"),
            "{arguments:?}"
        );
    }
}
