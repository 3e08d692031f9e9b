//! Asks cluster DNS for the addresses of an ExternalName. Over TCP, where no answer is cut short or easily forged.

use std::net::{IpAddr, SocketAddr};

use anyhow::{Result, anyhow, ensure};
use hickory_proto::op::{Message, Query, ResponseCode};
use hickory_proto::rr::{Name, RecordType};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::timeout;

use super::dial;
use crate::limits;

/// Those of the resolver's own family, or else of the other.
pub async fn addresses(resolvers: &[SocketAddr], host: &str) -> Result<Vec<IpAddr>> {
    let mut name = Name::from_ascii(host)?;
    name.set_fqdn(true);
    let mut outcome = Err(anyhow!("this node knows no cluster DNS"));
    for &resolver in resolvers {
        let (own, other) =
            if resolver.is_ipv4() { (RecordType::A, RecordType::AAAA) } else { (RecordType::AAAA, RecordType::A) };
        let asking = async {
            let found = ask(resolver, &name, own).await?;
            if found.is_empty() { ask(resolver, &name, other).await } else { Ok(found) }
        };
        outcome = timeout(limits::LOOKUP, asking).await.unwrap_or_else(|_| Err(anyhow!("{resolver} does not answer")));
        if outcome.is_ok() {
            break;
        }
    }
    outcome
}

async fn ask(resolver: SocketAddr, name: &Name, kind: RecordType) -> Result<Vec<IpAddr>> {
    let mut query = Message::query();
    query.metadata.recursion_desired = true;
    query.add_query(Query::query(name.clone(), kind));
    let (query, mut tcp) = (query.to_vec()?, dial::connect(resolver).await?);
    tcp.write_all(&[&u16::try_from(query.len())?.to_be_bytes()[..], &query].concat()).await?;
    let mut answer = vec![0; tcp.read_u16().await?.into()];
    tcp.read_exact(&mut answer).await?;
    let answer = Message::from_vec(&answer)?;
    let code = answer.metadata.response_code;
    ensure!(matches!(code, ResponseCode::NoError | ResponseCode::NXDomain), "{resolver} answered: {code}");
    let mut found: Vec<IpAddr> = answer.answers.iter().filter_map(|record| record.data.ip_addr()).collect();
    found.sort();
    Ok(found)
}
