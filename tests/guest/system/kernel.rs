//! What programs expect of the kernel and of `/dev`.

use spacelet_vmm::Home;

use crate::network::internet::{Internet, SITE};
use crate::network::web::Web;
use crate::support::*;

#[test]
fn fuse_tun_io_uring_loop_mounts_and_core_dumps_work() {
    let sandbox = sandbox();
    let devices = python(include_str!("../../programs/devices.py"));
    assert_eq!(
        stdout(&sandbox, devices),
        "FUSE: greeting\ntun: ping\nio_uring: ring\n"
    );

    let loop_mount = "set -e; truncate -s 4M disk; mkfs.ext4 -q disk; mkdir mounted
        sudo mount -o loop disk mounted; echo kept | sudo tee mounted/file; sudo umount mounted
        debugfs -R 'cat file' disk 2>/dev/null";
    assert_eq!(stdout(&sandbox, bash(loop_mount)), "kept\nkept\n");

    let crash = "crash() { sh -c 'kill -SEGV $$'; } 2>/dev/null
        crash; [[ -e core ]] || echo none by default
        ulimit -c unlimited; crash; file --brief core";
    let output = stdout(&sandbox, bash(crash));
    assert!(
        output.starts_with("none by default\nELF 64-bit LSB core file"),
        "{output}"
    );
}

#[test]
fn the_guests_own_networks_stay_inside_and_their_other_traffic_meets_the_proxy() {
    let internet = Internet::new();
    let web = Web::hello(&internet, SITE);
    let sandbox = internet.sandbox(web.allowed());
    let script = include_str!("../../programs/bridge.sh");
    let program = bash(r#"sudo bash -c "$1""#).args([script]);
    assert_eq!(
        stdout(&sandbox, program),
        "guest\nguest\ninner\ninner\nguest\nguest\nhello\n403\n"
    );
    assert_eq!(web.requests(), ["GET /inner HTTP/1.1"]);
    assert_eq!(internet.log().dials, ["192.0.2.1:80"]);
}

#[test]
fn the_kernel_has_no_driver_for_a_network_card() {
    let cache = Home::from_env().unwrap().cache();
    let kernel = cache.build(&spacelet_guest_kernel::RECIPE, &|_| {});
    let config = std::fs::read_to_string(kernel.unwrap().path().join("config")).unwrap();
    for option in ["ETHERNET", "WLAN", "VIRTIO_NET", "PCI", "USB_SUPPORT"] {
        assert!(!config.contains(&format!("CONFIG_{option}=")), "{option}");
    }
    let script = "ls /sys/class/net /sys/bus/virtio/drivers";
    assert_eq!(
        stdout(&sandbox(), bash(script)),
        "/sys/bus/virtio/drivers:\nvirtio_blk\nvmw_vsock_virtio_transport\n\n/sys/class/net:\nlo\n"
    );
}
