mod choice;
mod https;
mod remembered;
mod sockets;
mod timing;

use std::time::Duration;

use crate::Servers;

fn servers(preferred: &[&str], fallback: &[&str]) -> Servers {
    let own = |list: &[&str]| list.iter().map(ToString::to_string).collect();
    Servers { preferred: own(preferred), fallback: own(fallback) }
}

async fn patiently<T>(work: impl Future<Output = T>) -> T {
    tokio::time::timeout(Duration::from_secs(120), work).await.unwrap()
}

async fn until(mut holds: impl FnMut() -> bool) {
    patiently(async {
        while !holds() {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    })
    .await;
}
