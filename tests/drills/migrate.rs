//! `coracle migrate` on the datastores that several servers share.

#[path = "../k3s/migrate/k3s.rs"]
pub mod k3s;
#[path = "../k3s/migrate/objects.rs"]
pub mod objects;
#[path = "../k3s/migrate/proof.rs"]
pub mod proof;

use k3s::Store;

#[test]
fn a_k3s_cluster_on_postgresql_is_taken_over_and_given_back() {
    proof::take_over_and_give_back(Store::Postgres);
}

#[test]
fn a_k3s_cluster_on_mariadb_is_taken_over_and_given_back() {
    proof::take_over_and_give_back(Store::Mariadb);
}

#[test]
fn a_k3s_cluster_on_two_members_of_etcd_is_taken_over_and_given_back() {
    proof::take_over_and_give_back(Store::Etcd);
}
