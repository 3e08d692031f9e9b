//! `coracle config show registries`.

use std::path::PathBuf;
use std::process::ExitCode;

use coracle_registries::{Endpoint, Registries};

use super::Format;
use crate::commands::print;

#[derive(clap::Args)]
pub struct Args {
    /// The file to read [default: that of the settings]
    #[arg(long, value_name = "FILE")]
    private_registry: Option<PathBuf>,
    /// As for a node with this flag
    #[arg(long)]
    disable_default_registry_endpoint: bool,
    /// How to print
    #[arg(short, long, value_enum, default_value = "text")]
    output: Format,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let mut runtime = crate::node::locate::ambient_settings()?.runtime;
    if let Some(path) = args.private_registry {
        anyhow::ensure!(path.exists(), "{} does not exist; correct --private-registry", path.display());
        runtime.private_registry = Some(std::path::absolute(path)?);
    }
    runtime.disable_default_registry_endpoint |= args.disable_default_registry_endpoint;
    let registries = Registries::load(&runtime)?;
    for warning in registries.warnings.iter().chain(&registries.missing_files()) {
        eprintln!("warning: {warning}");
    }
    print(match args.output {
        Format::Json => serde_json::to_string_pretty(&registries.by_name)? + "\n",
        Format::Text => as_text(&registries),
    })?;
    Ok(ExitCode::SUCCESS)
}

fn as_text(registries: &Registries) -> String {
    if registries.by_name.is_empty() {
        return "No registry has a mirror or settings.\n".to_owned();
    }
    let mut text = String::new();
    for (name, registry) in &registries.by_name {
        text += &format!("{name}\n");
        for (place, endpoint) in (1..).zip(&registry.endpoints) {
            text += &format!("  {place}. {}\n", endpoint.url.as_deref().unwrap_or("the registry itself"));
            text.extend(details(endpoint).map(|detail| format!("       {detail}\n")));
        }
    }
    text
}

fn details(endpoint: &Endpoint) -> impl Iterator<Item = String> {
    let tls = &endpoint.tls;
    let rewrites = endpoint.rewrites.iter().map(|rule| format!("rewrite {} to {}", rule.pattern, rule.replacement));
    let files = [("CA", &tls.ca_file), ("certificate", &tls.cert_file), ("key", &tls.key_file)];
    let files = files.into_iter().filter_map(|(what, path)| Some(format!("{what} {}", path.as_ref()?.display())));
    let notes = [
        (tls.insecure_skip_verify, "its certificate is not verified"),
        (endpoint.has_credentials, "credentials are set"),
    ];
    rewrites.chain(files).chain(notes.into_iter().filter(|(holds, _)| *holds).map(|(_, note)| note.to_owned()))
}
