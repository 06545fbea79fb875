fn main() -> std::process::ExitCode {
    ublk_crypt::cli::main()
}
