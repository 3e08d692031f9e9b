//! The three clusters that all add-ons' tests share.

use std::ops::Deref;

use parking_lot::{RecursiveRwLock, RecursiveRwLockReadGuard, RecursiveRwLockWriteGuard};

use crate::harness::{Lasting, Sandbox, busybox_image};

static PEACE: RecursiveRwLock<()> = RecursiveRwLock::new(());

pub struct World<Guard> {
    _guard: Guard,
}

impl<Guard> Deref for World<Guard> {
    type Target = Sandbox;

    fn deref(&self) -> &Sandbox {
        static CLUSTER: Lasting = Lasting::new();
        let ranges = [
            "--server-arg=--cluster-cidr=10.42.0.0/16,fd00:42::/56",
            "--server-arg=--service-cidr=10.43.0.0/16,fd00:43::/112",
        ];
        CLUSTER.get("addons", &["--agents=2", ranges[0], ranges[1]])
    }
}

/// server-1, agent-1 and agent-2, with both address families. Keep to a namespace of your own.
pub fn world() -> World<RecursiveRwLockReadGuard<'static, ()>> {
    // Readers do not queue behind a waiting `disturb`.
    World { _guard: PEACE.read() }
}

/// The same cluster, with no other test on it. Leave it as you found it.
pub fn disturb() -> World<RecursiveRwLockWriteGuard<'static, ()>> {
    World { _guard: PEACE.write() }
}

/// What an add-on checks before something happens to a cluster, and after.
type Around = (fn(&Sandbox), fn(&Sandbox));

fn around(cluster: &Sandbox, checks: &[Around], happening: impl FnOnce()) {
    cluster.load(busybox_image());
    std::thread::scope(|scope| checks.iter().for_each(|(before, _)| _ = scope.spawn(|| before(cluster))));
    happening();
    std::thread::scope(|scope| checks.iter().for_each(|(_, after)| _ = scope.spawn(|| after(cluster))));
}

#[test]
fn each_part_steps_aside_when_it_is_disabled() {
    const CHECKS: &[Around] = &[
        // one line for each add-on: (crate::NAME::before_off, crate::NAME::after_off),
        (crate::volumes::before_off, crate::volumes::after_off),
        (crate::ingress::before_off, crate::ingress::after_off),
        (crate::usage::before_off, crate::usage::after_off),
        (crate::cloud::before_off, crate::cloud::after_off),
        (crate::balancer::before_off, crate::balancer::after_off),
        (crate::manifests::before_off, crate::manifests::after_off),
        (crate::helm::before_off, crate::helm::after_off),
    ];
    let cluster = Sandbox::up(
        "addons-off",
        &["--server-arg=--default-local-storage-path=/var/lib/disk", "--server-arg=--ingress-allow-external-name"],
    );
    around(&cluster, CHECKS, || {
        let server = cluster.host("server-1");
        server.stop();
        let settings = "disable: [servicelb, traefik, local-storage, metrics-server, unwanted]\n\
                        disable-cloud-controller: true\ndisable-helm-controller: true\n";
        server.write("/etc/coracle/config.yaml.d/off.yaml", settings);
        server.start();
    });
}

/// server-1 starts first, and so leads every part until it is cut off. kubectl goes on through server-2.
#[test]
fn each_part_carries_on_when_its_server_is_lost() {
    const CHECKS: &[Around] = &[
        // one line for each add-on: (crate::NAME::before_loss, crate::NAME::after_loss),
        (crate::volumes::before_loss, crate::volumes::after_loss),
        (crate::ingress::before_loss, crate::ingress::after_loss),
        (crate::usage::before_loss, crate::usage::after_loss),
        (crate::cloud::before_loss, crate::cloud::after_loss),
        (crate::balancer::before_loss, crate::balancer::after_loss),
        (crate::manifests::before_loss, crate::manifests::after_loss),
        (crate::helm::before_loss, crate::helm::after_loss),
    ];
    let cluster = Sandbox::up("addons-ha", &["--servers=3", crate::cloud::WITHOUT_LEASE, crate::cloud::VERBOSE]);
    around(&cluster, CHECKS, || cluster.host("server-1").cut());
}
