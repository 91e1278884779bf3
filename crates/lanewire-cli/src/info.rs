//! `lanewire info`: the resources, the RDMA ports, the kinds of memory, the settings, and the lanes that peers would get.

use std::path::PathBuf;

use anyhow::Result;
use lanewire::{Context, MemorySupport, Resource, Setting, SettingSource};
use lanewire_fabric::{LocalPort, local_ports};
use serde_json::{Value, json};

use crate::{
    fabric::describe_ports,
    output::{explanation_json, figure, note, print, size, table},
};

#[derive(clap::Args)]
pub struct Options {
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

pub fn run(options: &Options) -> Result<()> {
    let context = Context::new()?;
    // A sandbox may hide sysfs, and the rest is still worth seeing.
    let ports = local_ports("/sys")
        .inspect_err(|error| note(format_args!("cannot list ports: {error}")))
        .unwrap_or_default();
    if options.json { print(as_json(&context, &ports)) } else { print(as_text(&context, &ports)) }
}

fn latency_us(resource: &Resource) -> f64 {
    resource.latency.as_nanos() as f64 / 1e3
}

fn as_text(context: &Context, ports: &[LocalPort]) -> String {
    let resource = |resource: &Resource| {
        vec![
            resource.name.clone(),
            resource.ip.map_or("-".into(), |ip| ip.to_string()),
            format!("{} us", figure(latency_us(resource))),
            format!("{} MiB/s", resource.bandwidth >> 20),
            size(resource.inline_limit),
            size(resource.frame_limit),
            resource.capabilities.join(", "),
        ]
    };
    let heads = ["resource", "address", "latency", "bandwidth", "inline", "frame", "capabilities"];
    let mut resources = vec![heads.map(String::from).to_vec()];
    resources.extend(context.resources().iter().map(resource));

    let setting = |setting: Setting| {
        vec![setting.name, setting.value, setting.default.into(), setting.source.to_string()]
    };
    let mut settings = vec![["setting", "value", "default", "source"].map(String::from).to_vec()];
    settings.extend(context.settings().into_iter().map(setting));

    let file =
        |path: &PathBuf| format!("{}{}", path.display(), if path.exists() { "" } else { " (not found)" });
    let files = Context::builder().files().iter().map(file).collect::<Vec<_>>().join(", then ");

    let unknown = match Context::builder().unknown_variables().join(", ") {
        names if names.is_empty() => names,
        names => format!("\nThese variables are no settings, and are ignored: {names}"),
    };

    let memory = |MemorySupport { kind, devices, .. }| match devices {
        Ok(names) if names.is_empty() => format!("{kind} memory is supported"),
        Ok(names) => format!("{kind} memory is supported, on {}", names.join(", ")),
        Err(why) => format!("{kind} memory is not available: {why}"),
    };

    format!(
        "{}\nLatency and bandwidth are the estimates that rank lanes; `lanewire bench` measures them.\n\n\
         {}\n\n{}\n\n{}\nFiles of settings: {files}{unknown}\n\n{}\n\n{}",
        table(&resources, |column| (2..6).contains(&column)),
        describe_ports(ports),
        MemorySupport::all().into_iter().map(memory).collect::<Vec<_>>().join("\n"),
        table(&settings, |_| false),
        context.explain_local_peer(),
        context.explain_remote_peer(),
    )
}

fn setting_json(Setting { name, value, source, default, help, .. }: Setting) -> Value {
    let (source, file, line) = match &source {
        SettingSource::File { path, line } => ("file".into(), Some(path.to_string_lossy()), Some(line)),
        other => (other.to_string(), None, None),
    };
    json!({ "name": name, "value": value, "default": default, "help": help, "source": source, "file": file, "line": line })
}

fn as_json(context: &Context, ports: &[LocalPort]) -> Value {
    let resource = |resource: &Resource| {
        json!({
            "name": resource.name,
            "transport": resource.transport,
            "device": resource.device,
            "ip": resource.ip,
            "capabilities": resource.capabilities,
            "inline_limit": resource.inline_limit,
            "frame_limit": resource.frame_limit,
            "latency_us": latency_us(resource),
            "bytes_per_second": resource.bandwidth,
        })
    };
    let file = |path: &PathBuf| json!({ "path": path.to_string_lossy(), "found": path.exists() });
    let memory = |MemorySupport { kind, devices, .. }| json!({ "kind": kind, "available": devices.is_ok(), "reason": devices.as_ref().err(), "devices": devices.unwrap_or_default() });
    json!({
        "version": env!("CARGO_PKG_VERSION"),
        "resources": context.resources().iter().map(resource).collect::<Value>(),
        "ports": ports,
        "memory_kinds": MemorySupport::all().into_iter().map(memory).collect::<Value>(),
        "settings": context.settings().into_iter().map(setting_json).collect::<Value>(),
        "files": Context::builder().files().iter().map(file).collect::<Value>(),
        "unknown_variables": Context::builder().unknown_variables(),
        "local_peer": explanation_json(&context.explain_local_peer()),
        "remote_peer": explanation_json(&context.explain_remote_peer()),
    })
}
