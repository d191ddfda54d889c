//! The server of one mount, which the library embeds and starts. It is not meant to be run by hand.

fn main() {
    spacelet_worker::mount_server::main()
}
