//! `coracle migrate`, from end to end. The other datastores are drills.

pub mod k3s;
pub mod objects;
pub mod proof;

#[test]
fn a_k3s_cluster_on_sqlite_is_taken_over_and_given_back() {
    proof::take_over_and_give_back(k3s::Store::Sqlite);
}
