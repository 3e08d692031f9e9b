//! `coracle certificate revoke` and `revoked`.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use coracle_pki::revocation::{Entry, Revocations};
use coracle_pki::server::{Files, Leaf};
use coracle_pki::{Certificate, Chain};
use http::Method;

use super::server::Server;
use crate::commands::kubeconfig_file::{self, read};
use crate::commands::print;

#[derive(clap::Args)]
#[group(skip)]
#[command(group(clap::ArgGroup::new("which").required(true)))]
pub struct Args {
    /// A certificate, or a kubeconfig that has one; every certificate for its key is revoked
    #[arg(group = "which")]
    file: Option<PathBuf>,
    /// The user in a kubeconfig that has several with a certificate
    #[arg(long, value_name = "NAME", requires = "file", conflicts_with_all = ["serial", "fingerprint"])]
    user: Option<String>,
    /// The certificate's serial number
    #[arg(long, value_name = "HEX", group = "which")]
    serial: Option<String>,
    /// The certificate's SHA-256 fingerprint, as in the audit log
    #[arg(long, value_name = "HEX", group = "which")]
    fingerprint: Option<String>,
    /// A note for the list
    #[arg(long, value_name = "TEXT", conflicts_with = "undo")]
    reason: Option<String>,
    /// Accept the certificate again
    #[arg(long)]
    undo: bool,
    #[command(flatten)]
    server: Server,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    Text,
    Json,
    Yaml,
}

#[derive(clap::Args)]
pub struct List {
    /// How to print them
    #[arg(long, short, value_name = "FORMAT", default_value = "text")]
    output: Format,
    #[command(flatten)]
    server: Server,
}

pub fn run(args: &Args) -> Result<()> {
    let mut entry = match (&args.file, &args.serial) {
        (Some(path), _) => {
            let certificate = load(path, args.user.as_deref()).with_context(|| path.display().to_string())?;
            Entry::of(&certificate)
        }
        (_, Some(serial)) => Entry::of_serial(serial).context("--serial")?,
        _ => Entry::of_fingerprint(args.fingerprint.as_deref().unwrap_or_default()).context("--fingerprint")?,
    };
    entry.reason = args.reason.clone().unwrap_or_default();
    let body = serde_json::to_vec(&entry)?;
    if args.undo {
        args.server.ask(Method::DELETE, "revoked", body)?;
        return Ok(print("The certificate is accepted again.\n")?);
    }
    let admin = Files::new(&args.server.data_dir.layout()?.server()).leaf(Leaf::Admin).certificate;
    let before = std::fs::read(&admin).ok();
    args.server.ask(Method::PUT, "revoked", body)?;
    print("Revoked. Every server refuses the certificate, and ends its connections.\n")?;
    if args.file.is_none() {
        print("Servers have no list of what was issued, so a mistyped number is accepted too: check it.\n")?;
    }
    if std::fs::read(&admin).ok() != before {
        print("It was this server's admin certificate. Its kubeconfig now has a new key: copy it again.\n")?;
    }
    Ok(())
}

fn load(path: &Path, user: Option<&str>) -> Result<Certificate> {
    let content = read(path)?;
    let certificate = match parse(&content) {
        Some(_) if user.is_some() => bail!("it is a certificate, not a kubeconfig; leave out --user"),
        Some(certificate) => certificate,
        None => parse(&of_kubeconfig(&content, path, user)?).context("its client certificate is damaged")?,
    };
    let usages = certificate.usages();
    ensure!(
        !certificate.is_authority,
        "that is a CA, which `coracle certificate rotate-ca` replaces; if it is used as a client's, give its --serial"
    );
    ensure!(
        usages.contains(&"ClientAuth") || !usages.contains(&"ServerAuth"),
        "that is a server's certificate, which the gateway never sees; only `coracle certificate rotate-ca` ends it"
    );
    Ok(certificate)
}

fn parse(pem_or_der: &[u8]) -> Option<Certificate> {
    let text = coracle_config::decode_text(pem_or_der).unwrap_or_default();
    let of_pem = Chain::parse(text.as_bytes()).or_else(|_| Chain::parse(pem_or_der)).map(|chain| chain.first().clone());
    of_pem.or_else(|_| Certificate::from_der(pem_or_der.to_vec().into())).ok()
}

/// Nothing in the file is run: it may have come from anyone.
fn of_kubeconfig(content: &[u8], path: &Path, user: Option<&str>) -> Result<Vec<u8>> {
    let kubeconfig = kubeconfig_file::parse(content, path).context("it is neither a certificate nor a kubeconfig")?;
    let named = kubeconfig.auth_infos.iter().filter(|named| user.is_none_or(|user| user == named.name));
    let holders: Vec<_> = named
        .filter_map(|named| Some((named.name.as_str(), named.auth_info.as_ref()?)))
        .filter(|(_, info)| info.client_certificate_data.is_some() || info.client_certificate.is_some())
        .collect();
    let info = match holders[..] {
        [(_, info)] => info,
        [] => bail!("it has no such user with a client certificate; a token ends with its Secret or ServiceAccount"),
        _ => bail!("choose with --user among {:?}", holders.iter().map(|(name, _)| name).collect::<Vec<_>>()),
    };
    if let Some(data) = &info.client_certificate_data {
        return STANDARD.decode(data).context("its certificate is not base64");
    }
    let file = Path::new(info.client_certificate.as_deref().unwrap_or_default());
    read(file).with_context(|| format!("its certificate is in {file:?}"))
}

pub fn list(args: &List) -> Result<()> {
    let list = Revocations::from_json(&args.server.ask(Method::GET, "revoked", Vec::new())?)?;
    let cells = |entry: &Entry| {
        let cells =
            [&entry.subject, &entry.serial, &entry.fingerprint, &entry.expires, &entry.revoked_at, &entry.reason];
        cells.map(|text| if text.is_empty() { "<none>".to_owned() } else { text.clone() })
    };
    let head = ["SUBJECT", "SERIAL", "FINGERPRINT", "EXPIRES", "REVOKED", "REASON"].map(String::from);
    Ok(print(match args.output {
        Format::Text => super::table([head].into_iter().chain(list.entries().iter().map(cells))),
        Format::Json => serde_json::to_string(list.entries())? + "\n",
        Format::Yaml => serde_saphyr::to_string(&list.entries())?,
    })?)
}
