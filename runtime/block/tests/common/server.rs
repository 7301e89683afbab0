fn main() -> std::process::ExitCode {
    aenv_block::block_server_main(std::env::args_os().skip(1).collect())
}
